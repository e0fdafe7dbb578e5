"""Grouping the holes of several frames into regions, and cropping frames to a region."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .frames import VideoFrame, copy_as_float

CONTEXT_FRACTION = 0.18  # context around the holes, relative to the frame's shorter side
MIN_CONTEXT_PX = 48
MAX_THUMBNAIL_PIXELS = 140_000  # bounds the cost of motion estimation for a region of any size
NODE_SPACING = 8  # thumbnail pixels between the nodes at which motion and weights are stored


class Box(NamedTuple):
    """A rectangle in frame pixels. It may extend beyond the frame."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def size(self) -> tuple[int, int]:
        return max(self.bottom - self.top, 0), max(self.right - self.left, 0)

    def intersect(self, other: "Box") -> "Box":
        top, left = max(self.top, other.top), max(self.left, other.left)
        bottom, right = min(self.bottom, other.bottom), min(self.right, other.right)
        return Box(top, left, max(bottom, top), max(right, left))

    def get_slices(self, origin: "Box | None" = None) -> tuple[slice, slice]:
        """The rows and columns of this box in a crop of `origin`, by default in the frame."""
        y, x = (origin.top, origin.left) if origin else (0, 0)
        return slice(self.top - y, self.bottom - y), slice(self.left - x, self.right - x)


@dataclass(frozen=True)
class Region:
    hole_box: Box  # bounds the holes that this region fills; disjoint from other regions'
    box: Box  # `hole_box` with its context; a whole number of tiles
    downscale: int  # frame pixels per thumbnail pixel

    @property
    def tile_size(self) -> int:
        """Frame pixels between nodes, which lie on the corners of the tiles."""
        return NODE_SPACING * self.downscale

    @property
    def node_shape(self) -> tuple[int, int]:
        height, width = self.box.size
        return height // self.tile_size + 1, width // self.tile_size + 1


def plan_regions(hole: Tensor) -> list[Region]:
    """Cover `hole` (H,W) with regions. Holes whose contexts would overlap share one."""
    frame = Box(0, 0, *hole.shape)
    context = max(round(CONTEXT_FRACTION * min(frame.size)), MIN_CONTEXT_PX)
    regions = []
    for hole_box in _split_at_gaps(hole.view(torch.uint8), frame, 2 * context):
        top, left, bottom, right = hole_box
        box = Box(top - context, left - context, bottom + context, right + context).intersect(frame)
        downscale = math.ceil(math.sqrt(math.prod(box.size) / MAX_THUMBNAIL_PIXELS))
        tile_size = NODE_SPACING * downscale
        # Four tiles per side leave the coarsest level of the motion pyramid four pixels.
        height, width = (max(math.ceil(side / tile_size), 4) * tile_size for side in box.size)
        box = Box(box.top, box.left, box.top + height, box.left + width)
        regions.append(Region(hole_box, box, downscale))
    return regions


def _split_at_gaps(hole: Tensor, box: Box, min_gap: int) -> list[Box]:
    """Recursive XY-cut: the bounding boxes of the parts of `hole` that `min_gap` px separate."""
    crop = hole[box.get_slices()]
    rows, columns = (_find_runs(crop.amax(axis).cpu(), min_gap) for axis in (1, 0))
    boxes = [
        Box(box.top + top, box.left + left, box.top + bottom, box.left + right)
        for top, bottom in rows
        for left, right in columns
    ]
    if len(boxes) <= 1:
        return boxes
    return [part for each in boxes for part in _split_at_gaps(hole, each, min_gap)]


def _find_runs(occupied: Tensor, min_gap: int) -> list[tuple[int, int]]:
    indices = occupied.nonzero()[:, 0]
    groups = indices.tensor_split((indices.diff() > min_gap).nonzero()[:, 0] + 1)
    return [(int(group[0]), int(group[-1]) + 1) for group in groups if len(group)]


def crop_to_box(tensor: Tensor, box: Box, origin: Box | None = None) -> Tensor:
    """Crop `tensor` (...,H,W), which covers `origin` or the frame, padding with zeros."""
    origin = origin or Box(0, 0, *tensor.shape[-2:])
    shared = box.intersect(origin)
    if shared == box:
        return tensor[..., *box.get_slices(origin)]
    crop = tensor.new_zeros(*tensor.shape[:-2], *box.size)
    if all(shared.size):
        crop[..., *shared.get_slices(box)] = tensor[..., *shared.get_slices(origin)]
    return crop


def load_crop(frame: VideoFrame, box: Box, device: torch.device) -> Tensor:
    """The frame within `box`, as (C+2,h,w): its channels, then `known` and `copyable` as 0 or 1.

    This is the only reader of input pixels, and it replaces those in the hole by zeros.
    """
    shared = box.intersect(Box(0, 0, *frame.hole.shape))
    window = shared.get_slices()
    known = ~frame.hole[window].to(device)
    copyable = known if frame.avoid is None else known & ~frame.avoid[window].to(device)
    image = copy_as_float(frame.image[:, *window]).to(device, torch.float32).where(known, 0)
    return crop_to_box(torch.cat([image, known[None], copyable[None]]), box, shared)


def make_thumbnail(crop: Tensor, region: Region) -> Tensor:
    """Area-average a crop. The channels stay premultiplied by `known`."""
    return F.avg_pool2d(crop, region.downscale) if region.downscale > 1 else crop
