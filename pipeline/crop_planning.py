"""Group holes into regions, and choose each region's crop and scale."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..models.config import GeneratorDescriptor
from .components import CellGrid, ConnectedComponents
from .config import PipelineConfig
from .tensor_ops import Box, Size

MIN_COARSE_MARGIN = 4  # coarse pixels: the width of one source patch
CROP_OVERHEAD_PIXELS = 16**2  # coarse pixels whose cost equals that of handling one more crop
DENSE_COUNT = 64  # more regions than this, if they are dense, are merged without bisection


class Region(NamedTuple):
    """The bounds and depth of part of the mask, in pixels."""

    top: int
    left: int
    bottom: int
    right: int
    depth: int


class Crop(NamedTuple):
    label: int  # of the cells that this crop fills, in `CropPlan.labels`
    target_box: Box  # the bounds of those cells
    top_left: tuple[int, int]
    coarse_size: Size
    scale: int  # image pixels for each coarse pixel
    depth: int  # of the hole, in image pixels
    is_tile: bool  # it fills part of a hole, and continues the parts that are filled before it

    @property
    def box(self) -> Box:
        """The crop's rows and columns. They extend past a frame that is smaller than the crop."""
        rows, columns = (
            slice(start, start + length * self.scale)
            for start, length in zip(self.top_left, self.coarse_size, strict=True)
        )
        return rows, columns


class CropPlan(NamedTuple):
    crops: list[Crop]
    labels: CellGrid


@dataclass(frozen=True)
class CropSizer:
    frame_size: Size
    config: PipelineConfig
    descriptor: GeneratorDescriptor
    min_margin: int
    min_scale: int = 1
    is_scale_fixed: bool = False

    def get_extent(self, region: Region) -> Size:
        """Return the size in image pixels of `region` with its context."""
        margin = max(
            self.config.context * region.depth, self.min_margin, MIN_COARSE_MARGIN * self.min_scale
        )
        return (
            min(round(region.bottom - region.top + 2 * margin), self.frame_size[0]),
            min(round(region.right - region.left + 2 * margin), self.frame_size[1]),
        )

    def get_scale(self, region: Region) -> int:
        if self.is_scale_fixed:
            return self.min_scale
        extent = self.get_extent(region)
        by_area = math.sqrt(math.prod(extent) / self.config.max_crop_pixels)
        by_area /= math.sqrt(self.config.downsampled_fraction) if by_area > 1 else 1
        by_depth = region.depth / self.config.target_depth
        by_length = max(extent) / (self.descriptor.max_size or math.inf)
        return max(self.min_scale, round(by_depth), math.ceil(max(by_area, by_length)))

    def is_too_long(self, region: Region) -> bool:
        """Return whether one crop would downsample `region` more than its depth allows."""
        return self.get_scale(region) > max(self.min_scale, region.depth / self.config.min_depth)

    def get_coarse_size(self, region: Region) -> Size:
        multiple, scale = self.descriptor.size_multiple, self.get_scale(region)
        height, width = (
            max(math.ceil(length / scale / multiple) * multiple, self.descriptor.min_size)
            for length in self.get_extent(region)
        )
        return height, width

    def get_cost(self, region: Region) -> int:
        return math.prod(self.get_coarse_size(region)) + CROP_OVERHEAD_PIXELS

    def make_crop(self, label: int, region: Region, is_tile: bool) -> Crop:
        """Center the crop on `region`, then shift it into the frame."""
        size, scale = self.get_coarse_size(region), self.get_scale(region)
        top, left = (
            max(0, min((region[axis] + region[axis + 2] - length) // 2, limit - length))
            for axis, limit in enumerate(self.frame_size)
            for length in [size[axis] * scale]
        )
        target_box = slice(region.top, region.bottom), slice(region.left, region.right)
        return Crop(label, target_box, (top, left), size, scale, region.depth, is_tile)


class Group(NamedTuple):
    bounds: Region
    members: list[int]  # indices of regions
    max_scale: int  # the coarsest scale that suits every member


def plan_crops(
    components: ConnectedComponents,
    config: PipelineConfig,
    descriptor: GeneratorDescriptor,
    fixed_scale: int | None = None,
) -> CropPlan:
    """Return crops that cover `components`, at `fixed_scale` if it is given.

    Otherwise the margins and then the resolution are reduced until the crops fit in
    `config.max_frame_pixels`, so no mask costs more than tiling the frame.
    """
    sizer = CropSizer(components.frame_size, config, descriptor, config.min_margin)
    if fixed_scale:
        sizer = replace(sizer, min_scale=fixed_scale, is_scale_fixed=True)
    whole_regions = _get_regions(components)
    while True:
        parts, is_tile = _split_long_components(components, whole_regions, sizer)
        regions = _get_regions(parts) if is_tile.any() else whole_regions
        if fixed_scale or _fits_budget(regions, sizer):
            break
        next_scale = sizer.min_scale + (sizer.min_margin == config.reduced_margin)
        sizer = replace(sizer, min_margin=config.reduced_margin, min_scale=next_scale)
    groups = [Group(x, [index], sizer.get_scale(x)) for index, x in enumerate(regions)]
    crop_labels, crops = np.empty(len(regions), np.int32), []
    for label, group in enumerate(_merge_groups(groups, sizer)[1]):
        crop_labels[group.members] = label
        crops.append(sizer.make_crop(label, group.bounds, bool(is_tile[group.members].any())))
    return CropPlan(crops, parts.rasterize(crop_labels))


def _get_regions(components: ConnectedComponents) -> list[Region]:
    return [Region(*row) for row in components.measure().tolist()]


def _fits_budget(regions: list[Region], sizer: CropSizer) -> bool:
    budget = sizer.config.max_frame_pixels
    if math.prod(sizer.frame_size) <= budget * sizer.min_scale**2:
        return True
    for region in regions:
        budget -= sizer.get_cost(region)
        if budget < 0:
            return False
    return True


def _split_long_components(
    components: ConnectedComponents, regions: list[Region], sizer: CropSizer
) -> tuple[ConnectedComponents, np.ndarray]:
    """Split wires and lattices along a grid. Also return which new labels are such tiles."""
    tile_size = sizer.config.tile_size * sizer.min_scale
    is_long = np.array(
        [
            max(x.bottom - x.top, x.right - x.left) > tile_size and sizer.is_too_long(x)
            for x in regions
        ]
    )
    if not is_long.any():
        return components, is_long
    depths = np.array([region.depth for region in regions])
    # A tile is several times as long as its hole is deep, so a thick part is rarely split.
    tile_cells = (np.maximum(tile_size, 6 * depths) // components.cell_size).astype(int)
    is_split, tile_cells = is_long[components.labels], tile_cells[components.labels]
    rows, columns = (is_split * (x // tile_cells) for x in (components.rows, components.columns))
    keys = (components.labels * (rows.max() + 1) + rows) * (columns.max() + 1) + columns
    _, first_cells, labels = np.unique(keys, return_index=True, return_inverse=True)
    return replace(components, labels=labels), is_split[first_cells]


def _merge_groups(groups: list[Group], sizer: CropSizer) -> tuple[int, list[Group]]:
    """Bisect recursively, and merge each subset that costs less in one crop. Return the cost."""
    if len(groups) == 1:
        return sizer.get_cost(groups[0].bounds), groups
    tops, lefts, bottoms, rights, depths = zip(*(group.bounds for group in groups), strict=True)
    bounds = Region(min(tops), min(lefts), max(bottoms), max(rights), max(depths))
    cost, max_scale = sizer.get_cost(bounds), min(group.max_scale for group in groups)
    is_allowed = sizer.get_scale(bounds) <= max_scale and not sizer.is_too_long(bounds)
    merged = cost, [Group(bounds, [i for group in groups for i in group.members], max_scale)]
    if is_allowed and cost <= CROP_OVERHEAD_PIXELS * len(groups) and len(groups) > DENSE_COUNT:
        return merged
    axis = 0 if bounds.bottom - bounds.top > bounds.right - bounds.left else 1
    groups = sorted(groups, key=lambda group: group.bounds[axis] + group.bounds[axis + 2])
    middle = len(groups) // 2
    first_cost, first = _merge_groups(groups[:middle], sizer)
    second_cost, second = _merge_groups(groups[middle:], sizer)
    if is_allowed and cost <= first_cost + second_cost:
        return merged
    return first_cost + second_cost, first + second
