"""Decoding a job's files into the tensors that the inpainter takes."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ..files.decoding import read_header, read_raster
from ..files.masks import read_mask
from ..files.provenance import Provenance
from ..files.raster import Raster, convert_to_float
from ..pipeline.inputs import Frame, FrameConverter
from ..pipeline.tensor_ops import get_size
from ..pipeline.validation import binarize_masks, check_mask_range
from .jobs import JobPaths, list_frame_files
from .report import Report, print_status


@dataclass(frozen=True)
class DecodedJob:
    """A job with its files decoded. Each tensor is a batch of one."""

    paths: JobPaths
    provenance: Provenance
    raster: Raster
    mask: Tensor
    guide: Tensor | None
    avoid: Tensor | None


class JobReader:
    """Decodes jobs. A mask or guide that consecutive jobs share is decoded once."""

    def __init__(self, invert: bool, report: Report) -> None:
        self.invert, self._report = invert, report
        self._checked_paths: set[Path] = set()
        self._read_mask = lru_cache(maxsize=1)(_read_mask)
        self._read_avoid_mask = lru_cache(maxsize=1)(_read_mask)
        self._read_guide = lru_cache(maxsize=1)(_read_guide)

    def read_job(self, job: JobPaths, provenance: Provenance) -> DecodedJob:
        decoded = DecodedJob(
            job,
            provenance,
            read_raster(job.image),
            self.read_mask(job),
            self._read_guide(job.guide) if job.guide else None,
            self._read_avoid_mask(job.avoid) if job.avoid else None,
        )
        for path in job.inputs:
            if path not in self._checked_paths and path.is_file():
                self._checked_paths.add(path)
                self._report_unread_parts(path)
        return decoded

    def read_mask(self, job: JobPaths) -> Tensor:
        if job.mask.is_dir():
            return read_merged_masks(job.mask, self.invert)
        is_own_mask = job.mask.exists() and job.mask.samefile(job.image)
        return self._read_mask(job.mask, self.invert, is_own_mask)

    def _report_unread_parts(self, path: Path) -> None:
        header = read_header(path)
        if count := header.frame_count - 1:
            message = f"{path}: {count} of its {header.frame_count} frames or pages"
            self._report.add_skipped(f"{message}. Export each as a file to use them all", count)
        if count := header.spare_channel_count:
            print_status(f"{path}: left out {count} channel(s) that are neither color nor alpha")


def convert_to_tensor(raster: Raster) -> Tensor:
    """Return `raster` as (1, C, H, W) in 0..1."""
    return rearrange(torch.from_numpy(convert_to_float(raster)), "h w c -> 1 c h w")


def convert_to_frame(converter: FrameConverter, index: int, raster: Raster, *inputs: Any) -> Frame:
    """Return a frame that shares the samples of `raster`. `inputs` are mask, guide and avoid."""
    frame = converter.convert(index, convert_to_tensor(raster), *inputs)
    if raster.is_cmyk:
        return frame
    samples = torch.from_numpy(np.require(raster.pixels, requirements=["C", "W"]))
    return replace(frame, image=rearrange(samples, "h w c -> c h w"))


def read_merged_masks(directory: Path, invert: bool) -> Tensor:
    """Return the union of the masks in `directory`, as boolean (1, 1, H, W) at the largest size."""
    parts = {}
    for path in list_frame_files(directory):
        mask, name = _read_mask(path, invert), f"mask {path}"
        check_mask_range(mask, name)
        parts[name] = binarize_masks(mask, get_size(mask), name)
    if not parts:
        raise ValueError(f"No masks found in {directory}")
    size = max(map(get_size, parts.values()))
    return torch.cat([binarize_masks(x, size, name) for name, x in parts.items()]).any(0, True)


def _read_mask(path: Path, invert: bool = False, alpha_only: bool = False) -> Tensor:
    mask = rearrange(torch.from_numpy(read_mask(path, alpha_only)), "h w -> 1 1 h w")
    return 1 - mask if invert else mask


def _read_guide(path: Path) -> Tensor:
    return convert_to_guide(read_raster(path))


def convert_to_guide(raster: Raster) -> Tensor:
    guide = convert_to_tensor(raster)
    return guide[:, :3] if raster.is_cmyk else guide
