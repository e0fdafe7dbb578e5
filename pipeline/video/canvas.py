"""Accumulating weighted copies in the holes of a region, tile by tile at full resolution."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from operator import itemgetter

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .grids import make_pixel_centers
from .matching import Match
from .regions import Box, Region, crop_to_box

MIN_WEIGHT = 1e-6
BICUBIC_RADIUS = 2
CPU_BLOCK_PIXELS, ACCELERATOR_BLOCK_PIXELS = 2**16, 2**21  # resampled at a time
# Gaps within this radius of a copy, up to this fraction of a hole, are interpolated: they are
# not worth a call of the generator. Camera shake leaves one at the frame's edge in every frame.
MAX_GAP_RADIUS_PX, MAX_GAP_FRACTION = 3, 0.05


class Canvas:
    """The holes of K target frames. Only the tiles that contain hole pixels are stored."""

    def __init__(self, region: Region, holes: Tensor, channel_count: int) -> None:
        """`holes` is (K,H,W) bool, within the region's `hole_box`."""
        self._region, size = region, region.tile_size
        holes = crop_to_box(holes, region.box, region.hole_box)
        tiles = rearrange(holes, "k (h y) (w x) -> k h w (y x)", y=size, x=size)
        occupied = tiles.any(3)
        self._targets, rows, columns = indices = occupied.nonzero(as_tuple=True)
        # The row of each tile in `_holes` and `_sums`. Tiles without a hole share the last row.
        self._rows = torch.full_like(occupied, len(rows), dtype=torch.long)
        self._rows[indices] = torch.arange(len(rows), device=holes.device)
        self._holes = F.pad(tiles[indices], (0, 0, 0, 1))
        # Weighted sums of the channels, then the sum of the weights.
        self._sums = torch.zeros(len(rows) + 1, channel_count + 1, size**2, device=holes.device)

        height, width = region.node_shape
        top_left = (self._targets * height + rows) * width + columns
        self._corners = torch.stack([top_left + step for step in (0, 1, width, width + 1)], 1)
        ramp = (make_pixel_centers(size, holes.device) + 1) / 2
        ramps = torch.stack([1 - ramp, ramp])
        self._bilinear_basis = (ramps[:, None, :, None] * ramps[None, :, None]).reshape(4, -1)

    def add_copies(
        self,
        crop_loaders: Sequence[Callable[[Box], Tensor]],
        sources: Sequence[int],
        trajectories: Tensor,
        match: Match,
        weights: Tensor,
    ) -> Tensor:
        """Add N candidates with `weights` (N,K,h,w), resampling each pixel's sources once.

        `sources` gives each candidate's index into `crop_loaders`, in ascending order. Returns
        how much each source contributes to the last target, about in pixels.
        """
        corner_weights = weights.flatten(1)[:, self._corners]
        used = corner_weights.amax(2) > 0
        candidates, tiles = used.nonzero(as_tuple=True)
        nodes = (candidates[:, None], self._corners[tiles])
        positions, boxes = self._fit_source_boxes(
            trajectories[:, :2].flatten(2).mT[nodes],
            torch.tensor(sources, device=weights.device)[candidates],
            len(crop_loaders),
        )
        corners = torch.cat(
            [
                positions,
                corner_weights[candidates, tiles, :, None],
                match.offset.movedim(2, 4).flatten(1, 3)[nodes],
            ],
            2,
        )
        gains = match.gain[candidates, self._targets[tiles], :, None]
        counts = used.sum(1).tolist()

        in_last_target = self._holes[:-1] * (self._targets == len(self._rows) - 1)[:, None]
        block_pixels = (
            CPU_BLOCK_PIXELS if weights.device.type == "cpu" else ACCELERATOR_BLOCK_PIXELS
        )
        block_size = max(block_pixels // self._region.tile_size**2, 1)
        usage, stop = weights.new_zeros(len(crop_loaders)), 0
        for source, group in groupby(zip(sources, counts, strict=True), key=itemgetter(0)):
            sizes = [count for _, count in group if count]
            if not sizes:
                continue
            crop = crop_loaders[source](boxes[source]).float()
            copyable = crop[None, :-1] * crop[-1]  # the channels, then `copyable`
            # A block holds one candidate, so its tiles are distinct and the sum is deterministic.
            for size in sizes:
                first, stop = stop, stop + size
                for start in range(first, stop, block_size):
                    block = slice(start, min(start + block_size, stop))
                    copies = self._resample(copyable, corners[block], gains[block])
                    self._sums.index_add_(0, tiles[block], copies)
                    usage[source] += (
                        copies[:, -1].clamp_max(1) * in_last_target[tiles[block]]
                    ).sum()
        return usage

    def _fit_source_boxes(
        self, positions: Tensor, sources: Tensor, source_count: int
    ) -> tuple[Tensor, list[Box]]:
        """The part of each source that is read, and `positions` (n,4,2) relative to that part."""
        box = self._region.box
        size = torch.tensor(box.size[::-1], device=positions.device)
        pixels = (positions + 1) * (size / 2)
        extremes = torch.cat([-pixels.amin(1), pixels.amax(1)], 1)
        bounds = extremes.new_full((source_count, 4), -1e6)
        bounds.scatter_reduce_(0, sources[:, None].expand(-1, 4), extremes, "amax")
        bounds = bounds.ceil() + BICUBIC_RADIUS
        start = (-bounds[:, :2]).clamp_min(0).minimum(size - 1)
        stop = bounds[:, 2:].minimum(size).maximum(start + 1)
        positions = (pixels - start[sources, None]) * (2 / (stop - start))[sources, None] - 1
        return positions, [
            Box(box.top + top, box.left + left, box.top + bottom, box.left + right)
            for left, top, right, bottom in torch.cat([start, stop], 1).long().tolist()
        ]

    def _resample(self, source: Tensor, corners: Tensor, gain: Tensor) -> Tensor:
        """Sample tiles whose `corners` (n,4,3+C) hold position, weight and offset, as `_sums`."""
        # Relative to one corner, so that a reduced-precision product does not round positions.
        origin = corners[:, 0, :, None]
        values = ((corners.mT - origin) @ self._bilinear_basis).add_(origin)
        mode = _select_interpolation(source.device)
        sampled = F.grid_sample(source, values[None, :, :2].mT, mode, align_corners=False)[0]
        color, coverage = sampled[:-1].transpose(0, 1), sampled[-1, :, None]
        # A sample that draws on pixels that are not copyable is renormalized, or dropped.
        weight = values[:, 2:3]
        weight = weight.addcmul(weight, (coverage - 1).abs_(), value=-10).clamp_min_(0)
        color = torch.addcmul(values[:, 3:], color, gain / coverage.clamp_min(0.5))
        return torch.cat([color.mul_(weight), weight], 1)

    def _find_missing(self) -> Tensor:
        return self._holes & (self._sums[:, -1] < MIN_WEIGHT)

    def find_missing_nodes(self) -> Tensor:
        """(K,h,w), true on the corners of the tiles that have hole pixels without a copy."""
        return F.max_pool2d(self._find_missing().any(1)[self._rows].float(), 2, 1, 1) > 0

    def count_missing(self) -> tuple[list[int], list[bool]]:
        """For each target, the hole pixels without a copy, and whether they need the generator."""
        missing = self._find_missing()
        per_tile = torch.stack([missing.sum(1), self._holes.sum(1)])
        counts, areas = per_tile[:, self._rows].sum((2, 3)).tolist()
        needed = [each > MAX_GAP_FRACTION * area for each, area in zip(counts, areas, strict=True)]
        small = [target for target, count in enumerate(counts) if count and not needed[target]]
        if small:
            masks = torch.stack([missing, self._holes & ~missing], 1)
            gaps, copied = self._assemble(masks, self._rows[small]).unbind(1)
            is_wide = (gaps & (_average_neighbors(copied.float()) == 0)).flatten(1).any(1)
            for target, value in zip(small, is_wide.tolist(), strict=True):
                needed[target] = value
        return counts, needed

    def render(self, target: int, close_gaps: bool) -> Tensor:
        """(C+1,H,W) within `hole_box`: the blended copies, then a channel that is 1 on them."""
        rows = self._rows[target, None]
        sums, hole = self._assemble(self._sums, rows)[0], self._assemble(self._holes[:, None], rows)
        copied = hole[0] & (sums[-1:] >= MIN_WEIGHT)
        image = sums / sums[-1:].clamp_min(MIN_WEIGHT) * copied
        if close_gaps:
            nearby = _average_neighbors(image)
            image = image.where(copied, nearby / nearby[-1:].clamp_min(MIN_WEIGHT))
        return image.clamp(0, 1)

    def _assemble(self, tiles: Tensor, rows: Tensor) -> Tensor:
        """Lay out `tiles` (n,c,pixels) by `rows` (k,h,w), as (k,c,H,W) within `hole_box`."""
        box, hole_box, size = self._region.box, self._region.hole_box, self._region.tile_size
        y, x = (
            slice(each.start // size, math.ceil(each.stop / size))
            for each in hole_box.get_slices(box)
        )
        image = rearrange(tiles[rows[:, y, x]], "k h w c (y x) -> k c (h y) (w x)", y=size)
        origin = Box(box.top + y.start * size, box.left + x.start * size, box.bottom, box.right)
        return image[..., *hole_box.get_slices(origin)]


@cache
def _select_interpolation(device: torch.device) -> str:
    """Bicubic, except with the older torch releases whose MPS backend refuses it."""
    probe = torch.zeros(1, 1, 1, 2, device=device)
    try:
        F.grid_sample(probe, probe, "bicubic", align_corners=False)
    except RuntimeError:
        return "bilinear"
    return "bicubic"


def _average_neighbors(images: Tensor) -> Tensor:
    radius = MAX_GAP_RADIUS_PX
    images = F.pad(images, (radius,) * 4)
    return F.avg_pool2d(F.avg_pool2d(images, (2 * radius + 1, 1), 1), (1, 2 * radius + 1), 1)
