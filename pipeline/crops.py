"""Batch equal-sized crops, move them to the compute device, and composite their fills."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .components import CellGrid
from .compositing import Canvas
from .config import PipelineConfig
from .crop_planning import Crop
from .morphology import get_bounding_box, sum_blocks
from .tensor_ops import Box, allocate_images, premultiply_alpha, upload

SHALLOW_DEPTH = 8  # coarse pixels; every stage treats holes up to this depth alike


class CropTask(NamedTuple):
    canvas: Canvas
    crop: Crop
    labels: CellGrid

    @property
    def local_target_box(self) -> Box:
        """The crop's `target_box`, relative to its top left corner."""
        rows, columns = (
            slice(span.start - start, span.stop - start)
            for span, start in zip(self.crop.target_box, self.crop.top_left, strict=True)
        )
        return rows, columns

    def get_target_mask(self) -> np.ndarray:
        """Return which pixels of `target_box` lie in this crop's cells."""
        return self.labels.get_mask(self.crop.label, self.crop.target_box)


@dataclass(frozen=True)
class CropBatch:
    """Pixels on the compute device, and masks (B,H,W) on the host, so that no stage waits."""

    image: Tensor  # (B,C,H,W) fp32, multiplied by `valid_fraction`
    valid_fraction: np.ndarray  # 0 in holes, in what is avoided, and past the frame
    is_source: np.ndarray  # every part of the pixel may be copied
    is_target: np.ndarray  # some part of the pixel is for this crop to fill
    scale: int  # image pixels for each pixel
    depth: float  # pixels; of the deepest hole
    is_premultiplied: bool  # the last channel is alpha, and the others are multiplied by it

    def upload_valid_fraction(self) -> Tensor:
        return upload(self.valid_fraction[:, None], self.image.device).float()

    def mirror(self) -> "CropBatch":
        names = "valid_fraction", "is_source", "is_target"
        masks = {name: getattr(self, name)[..., ::-1].copy() for name in names}
        return replace(self, image=self.image.flip(3), **masks)

    def downsample(self, factor: int) -> "CropBatch":
        """Average over `factor` by `factor` blocks."""
        if factor == 1:
            return self
        # Adding whole rows first is several times faster on a CPU than one 2D pooling.
        rows = self.image.permute(0, 2, 3, 1).unflatten(1, (-1, factor)).sum(2)
        return CropBatch(
            F.avg_pool2d(rows.permute(0, 3, 1, 2), (1, factor), divisor_override=factor**2),
            sum_blocks(self.valid_fraction, factor).astype(np.float32) / factor**2,
            sum_blocks(self.is_source, factor) == factor**2,
            sum_blocks(self.is_target, factor) > 0,
            self.scale * factor,
            self.depth / factor,
            self.is_premultiplied,
        )


def batch_tasks(tasks: Iterable[CropTask], config: PipelineConfig) -> list[list[CropTask]]:
    """Group crops of equal geometry, finest scale first. A frame's tiles run one after another."""
    groups: dict[tuple, list[CropTask]] = defaultdict(list)
    for task in tasks:
        crop = task.crop
        tile_label = crop.label if crop.is_tile else -1
        depth = max(crop.depth, SHALLOW_DEPTH * crop.scale)
        key = crop.scale, tile_label, depth, crop.coarse_size, task.canvas.has_transparency
        groups[key].append(task)
    batches = []
    for (scale, _, _, coarse_size, _), group in sorted(groups.items(), key=lambda item: item[0]):
        max_pixels = min(config.batch_coarse_pixels, config.batch_image_pixels // scale**2)
        batch_size = max(1, max_pixels // math.prod(coarse_size))
        batches += [group[start : start + batch_size] for start in range(0, len(group), batch_size)]
    return batches


def extract_crops(tasks: list[CropTask], device: torch.device) -> CropBatch:
    canvas, crop, _ = tasks[0]
    height, width = (length * crop.scale for length in crop.coarse_size)
    is_valid, is_source, is_target = np.zeros((3, len(tasks), height, width), bool)
    for index, task in enumerate(tasks):
        is_known = task.canvas.pending_weights[task.crop.box] == 0
        avoid_mask = task.canvas.holes.avoid_mask
        is_usable = is_known if avoid_mask is None else is_known & ~avoid_mask[task.crop.box]
        inside, box = np.s_[index, : len(is_known), : is_known.shape[1]], task.local_target_box
        is_source[inside] = is_usable
        # If everything is avoided the generator still needs a context, but nothing is copied.
        is_valid[inside] = is_usable if is_usable.any() else is_known
        is_target[index, *box] = task.get_target_mask() & ~is_known[box]

    shape = (len(tasks), len(canvas.image), height, width)
    image = allocate_images(shape, torch.float32, device, is_channels_last=True)
    for index, task in enumerate(tasks):
        pixels = task.canvas.image[:, *task.crop.box]
        destination = image[index, :, : pixels.shape[1], : pixels.shape[2]]
        destination.copy_(pixels, non_blocking=device.type == "cuda")
    if not is_valid.all():  # a retry after an out-of-memory error can find a crop complete
        box = get_bounding_box(~is_valid.all(0))
        image[..., *box].masked_fill_(upload(~is_valid[:, None, *box], device), 0)
    if canvas.has_transparency:
        image = premultiply_alpha(image)
    depth = max(task.crop.depth for task in tasks)
    return CropBatch(image, is_valid, is_source, is_target, 1, depth, canvas.has_transparency)


def get_target_box(tasks: list[CropTask]) -> Box:
    """Return the box, relative to the crops' corners, that contains every crop's target."""
    rows, columns = (
        slice(min(span.start for span in spans), max(span.stop for span in spans))
        for spans in zip(*(task.local_target_box for task in tasks), strict=True)
    )
    return rows, columns


def composite_crops(tasks: list[CropTask], fills: Tensor) -> None:
    """Blend `fills` (B,C,h,w), which cover `get_target_box(tasks)`, into the canvases."""
    origin, fills = get_target_box(tasks), fills.to(tasks[0].canvas.image.device)
    for task, fill in zip(tasks, fills, strict=True):
        rows, columns = (
            slice(span.start - first.start, span.stop - first.start)
            for span, first in zip(task.local_target_box, origin, strict=True)
        )
        task.canvas.composite(fill[:, rows, columns], task.crop.target_box, task.get_target_mask())
