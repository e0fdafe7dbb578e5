"""Decoding the video stream of a file into upright RGB or RGBA frames."""

import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import av.error
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter

from ..errors import translate_errors
from ..raster import Raster
from .frames import Clip, ClipFrame

# A playlist under a video's name must not make FFmpeg open other files or addresses.
DEMUXER_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts"}
MAX_FRAME_PIXELS = 8192 * 4320
DEFAULT_FRAME_RATE = 25
# Only these decoders read the alpha channel of a WebM file.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_MATROSKA_SEGMENT = re.compile(rb"\x1a\x45\xdf\xa3.{,80}?\x18\x53\x80\x67(?=(.{8}))", re.DOTALL)


@contextmanager
def open_container(path: Path) -> Generator[InputContainer]:
    # Through a file object, because FFmpeg would parse a name such as "concat:a.mp4" as a URL.
    with (
        path.open("rb") as file,
        av.open(file, "r", container_options=DEMUXER_OPTIONS) as container,
    ):
        yield container


def get_video_stream(container: InputContainer) -> av.VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & Disposition.attached_pic:
            return stream
    raise ValueError("it has no video stream")


def get_frame_rate(stream: av.VideoStream) -> Fraction:
    return convert_rational(stream.guessed_rate or stream.average_rate or DEFAULT_FRAME_RATE)


def convert_rational(value: av.AVRational | Fraction | int) -> Fraction:
    return Fraction(value.numerator, value.denominator)


def open_video(path: Path) -> Clip:
    with translate_errors(ValueError, f"Cannot read {path}"):
        try:
            frame_count, has_audio = _inspect_packets(path)
        except (av.error.InvalidDataError, av.error.EOFError, av.error.ArgumentError) as error:
            raise ValueError("it is truncated, or is not a video") from error
    return Clip(path, frame_count, partial(_read_frames, path), is_video=True, has_audio=has_audio)


def _inspect_packets(path: Path) -> tuple[int, bool]:
    """Return the frame count and whether there is audio, without decoding."""
    with open_container(path) as container:
        stream = get_video_stream(container)
        width, height = stream.cctx.width, stream.cctx.height
        if width * height > MAX_FRAME_PIXELS:
            raise ValueError(f"{width}x{height} is over the limit of 8192x4320 for a video")
        # FFmpeg ends a truncated file without an error, so its size is compared with its index.
        ends = (
            entry.pos + entry.size for each in container.streams for entry in each.index_entries
        )
        size, expected = path.stat().st_size, max([*ends, _read_matroska_size(path)])
        if size < expected:
            raise ValueError(f"it is truncated: expected at least {expected} bytes, got {size}")
        count = sum(bool(each.size) and not each.is_discard for each in container.demux(stream))
        if not count:
            raise ValueError("it has no frames")
        return count, bool(container.streams.audio)


def _read_matroska_size(path: Path) -> int:
    """Return the size that a Matroska file declares, or 0 for a live recording or other file."""
    with path.open("rb") as file:
        match = _MATROSKA_SEGMENT.match(file.read(128))
    if not match:
        return 0
    length = 9 - match[1][0].bit_length()  # of the variable-length integer
    unknown = 2 ** (7 * length) - 1
    size = int.from_bytes(match[1][:length]) & unknown
    return 0 if size == unknown else match.end() + length + size


def _read_frames(path: Path) -> Iterator[tuple[ClipFrame, Raster]]:
    with translate_errors(ValueError, f"Cannot read {path}"), open_container(path) as container:
        stream = get_video_stream(container)
        time_base, period = convert_rational(stream.time_base), 1 / get_frame_rate(stream)
        decoder, reformatter = stream.cctx, VideoReformatter()
        if "alpha_mode" in map(str.lower, stream.metadata) and decoder.name in ALPHA_DECODERS:
            decoder = av.VideoCodecContext.create(ALPHA_DECODERS[decoder.name], "r")
        frames = (frame for packet in container.demux(stream) for frame in decoder.decode(packet))
        previous: ClipFrame | None = None
        for index, frame in enumerate(frames):
            assert isinstance(frame, av.VideoFrame)
            if frame.is_corrupt:
                raise ValueError(f"frame {index + 1} is corrupt")
            time = (frame.pts or 0) * time_base
            if previous and time <= previous.time:  # missing, repeated, or in decoding order
                time = previous.time + max(period // time_base, 1) * time_base
            previous = ClipFrame(time, frame.duration * time_base or period, frame)
            name = get_rgb_format(has_alpha(frame.format), get_bit_depth(frame.format) > 8)
            pixels = reformatter.reformat(frame, format=name).to_ndarray()
            yield previous, Raster(rotate_upright(pixels, frame))


def has_alpha(pixel_format: av.VideoFormat) -> bool:
    return any(component.is_alpha for component in pixel_format.components)


def get_bit_depth(pixel_format: av.VideoFormat) -> int:
    return pixel_format.components[0].bits


def get_rgb_format(has_alpha: bool, is_deep: bool) -> str:
    return (("rgb24", "rgb48le"), ("rgba", "rgba64le"))[has_alpha][is_deep]


def get_display_matrix(frame: av.VideoFrame) -> list[int] | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return None if matrix is None else np.frombuffer(bytes(matrix), np.int32).tolist()


def rotate_upright(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Return a view of `pixels` (H,W,...) with the rotation and mirroring of `frame` applied."""
    a, b, _, c, d = (get_display_matrix(frame) or [1, 0, 0, 0, 1])[:5]
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
