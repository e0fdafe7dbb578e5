"""Reading and writing clips a frame at a time: videos through PyAV, and animated images."""

from collections.abc import Iterable
from pathlib import Path

from ..atomic import write_atomically
from ..decoding import read_header
from ..find import VIDEO_SUFFIXES
from ..provenance import Provenance
from .animations import ANIMATION_SUFFIXES, open_animation, write_animation
from .frames import Clip, ClipFrame, FilledFrame
from .video_decoding import open_video
from .video_encoding import OUTPUT_SUFFIXES, write_video

__all__ = [
    "Clip",
    "ClipFrame",
    "FilledFrame",
    "check_clip_suffix",
    "get_output_suffix",
    "is_clip",
    "open_clip",
    "write_clip",
]


def is_clip(path: Path) -> bool:
    """Return whether `path` is a video, or a WebP, GIF or PNG file with several frames."""
    suffix = path.suffix.lower()
    return path.is_file() and (
        suffix in VIDEO_SUFFIXES
        or (suffix in ANIMATION_SUFFIXES and read_header(path).frame_count > 1)
    )


def open_clip(path: Path) -> Clip:
    """Count the frames of the clip at `path`. Raises ValueError if it is truncated or corrupt."""
    return open_video(path) if path.suffix.lower() in VIDEO_SUFFIXES else open_animation(path)


def check_clip_suffix(path: Path) -> None:
    suffixes = (*OUTPUT_SUFFIXES, *ANIMATION_SUFFIXES)
    if path.suffix.lower() not in suffixes:
        raise ValueError(
            f"Cannot write {path}: a clip's name must end in one of {', '.join(suffixes)}"
        )


def get_output_suffix(path: Path) -> str:
    """Return the suffix for the result of the clip at `path`: its own, if that can be written."""
    suffix = path.suffix.lower()
    return suffix if suffix in (*OUTPUT_SUFFIXES, *ANIMATION_SUFFIXES) else ".mp4"


def write_clip(
    clip: Clip, frames: Iterable[FilledFrame], path: Path, provenance: Provenance
) -> list[str]:
    """Write the filled `frames` of `clip` atomically, in the format that the suffix selects.

    Returns the names of what the format could not keep.
    """
    write = write_animation if path.suffix.lower() in ANIMATION_SUFFIXES else write_video
    with write_atomically(path) as temporary:
        return write(clip, iter(frames), temporary, provenance)
