"""Filling a video or an animated image, a frame at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ..files.clips import Clip, ClipFrame, FilledFrame, is_clip, open_clip, write_clip
from ..files.decoding import read_raster
from ..files.masks import convert_to_mask, read_mask
from ..files.provenance import Provenance
from ..files.raster import Metadata, Raster, get_white_level
from ..pipeline.inpainter import Inpainter
from ..pipeline.inputs import Frame, FrameConverter
from .jobs import JobPaths, list_frame_files
from .reading import convert_to_frame, convert_to_guide, read_merged_masks
from .report import create_progress_bar, print_status


def fill_clip(
    inpainter: Inpainter,
    job: JobPaths,
    options: Mapping[str, Any],
    invert: bool,
    provenance: Provenance,
) -> None:
    """Write the result of `job`. Truncated inputs and unequal frame counts fail before any work."""
    clip = open_clip(job.image)
    if job.merge_masks and job.mask.is_dir():
        masks = repeat(read_merged_masks(job.mask, invert))
    else:
        masks = _open_masks(job.mask, clip, invert)
    avoid_masks = _open_masks(job.avoid, clip, False) if job.avoid else repeat(None)
    guides = _open_guides(job.guide, clip) if job.guide else repeat(None)
    converter = FrameConverter(options["grow"], clip.frame_count)
    pending: deque[tuple[ClipFrame, np.dtype, Metadata]] = deque()

    # A stream that was cut between key frames can decode to fewer frames than it has packets.
    is_count_binding = not all(isinstance(each, repeat) for each in (masks, guides, avoid_masks))

    def read_frames() -> Iterator[Frame]:
        for index, (frame, raster) in enumerate(_read_counted_frames(clip, is_count_binding)):
            pending.append((frame, raster.pixels.dtype, raster.metadata))
            inputs = next(masks), next(guides), next(avoid_masks)
            yield convert_to_frame(converter, index, raster, *inputs)

    def fill_frames() -> Iterator[FilledFrame]:
        is_any_changed = False
        results = inpainter.inpaint_clip(
            read_frames(),
            quality=options["quality"],
            seed=options["seed"],
            detail=options["detail"],
        )
        with create_progress_bar("Filling", clip.frame_count, results, "frame") as bar:
            for image, is_changed in bar:
                frame, dtype, metadata = pending.popleft()
                samples = rearrange(image, "c h w -> h w c").mul_(get_white_level(dtype)).round_()
                is_any_changed |= bool(is_changed.numpy().any())
                raster = Raster(samples.numpy().astype(dtype), metadata=metadata)
                yield FilledFrame(frame, raster, is_changed.numpy())
        if not is_any_changed:
            print_status(f"{job.image}: nothing was masked in any frame")

    if lost_features := write_clip(clip, fill_frames(), job.output, provenance):
        print_status(f"{job.output}: this format does not keep {' or '.join(lost_features)}")


def _read_counted_frames(clip: Clip, is_count_binding: bool) -> Iterator[tuple[ClipFrame, Raster]]:
    """Raises ValueError if there are no frames, or not `frame_count` where that is binding."""
    count = 0
    for count, frame in enumerate(clip.read_frames(), 1):
        if is_count_binding and count > clip.frame_count:
            break
        yield frame
    if not count or (is_count_binding and count != clip.frame_count):
        raise ValueError(
            f"Re-encode {clip.path}: it declares {clip.frame_count} frames, but {count} decode"
        )


def _open_masks(path: Path, clip: Clip, invert: bool) -> Iterator[Tensor]:
    def convert_mask(mask: np.ndarray) -> Tensor:
        return torch.from_numpy(1 - mask if invert else mask)[None, None]

    alpha_only = path.samefile(clip.path)
    return _open_frames(
        path,
        clip,
        lambda file: convert_mask(read_mask(file)),
        lambda raster, source: convert_mask(
            convert_to_mask(raster, path, alpha_only, is_lossy=source.is_video)
        ),
    )


def _open_guides(path: Path, clip: Clip) -> Iterator[Tensor]:
    return _open_frames(
        path,
        clip,
        lambda file: convert_to_guide(read_raster(file)),
        lambda raster, _: convert_to_guide(raster),
    )


def _open_frames(
    path: Path,
    clip: Clip,
    read_file: Callable[[Path], Tensor],
    convert_frame: Callable[[Raster, Clip], Tensor],
) -> Iterator[Tensor]:
    """Return a tensor for each frame of `clip`, from one image, a directory or another clip."""
    if is_clip(path):
        source = open_clip(path)
        count = source.frame_count
        frames = (convert_frame(raster, source) for _, raster in _read_counted_frames(source, True))
    else:
        files = list_frame_files(path) if path.is_dir() else [path]
        count, frames = len(files), map(read_file, files)
    if count not in (1, clip.frame_count):
        raise ValueError(
            f"Give {path} one frame or as many as the clip: it has {count}, "
            f"and {clip.path} has {clip.frame_count}"
        )
    return repeat(next(frames)) if count == 1 else frames
