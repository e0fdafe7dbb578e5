"""Crop the holes out for another inpainter, and stitch its results back as guides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import validation
from .compositing import Canvas
from .config import PipelineConfig
from .crop_planning import CropSizer, Region, plan_crops
from .device import retry_on_out_of_memory
from .guide import DESCRIPTOR, fill_from_guide, plan_guided_tasks
from .holes import Holes
from .inpainter import Inpainter, ProgressCallback
from .inputs import FrameSequence
from .morphology import dilate_and_feather_mask, sum_blocks
from .resampling import resize
from .tensor_ops import Box, Size, allocate_results, get_size, upload

SIZE_MULTIPLE = 16
MIN_SIZE, MAX_SIZE = 64, 8192
MAX_CONTEXT = 16.0
MIN_ENLARGEMENT = 1.125  # an image this close to `size` keeps its pixels
MAX_WIDENING = 1.3  # of a box, to reach an integer scale, at which stitching is faster
MAX_CROP_COUNT = 32  # for each image; beyond it, holes share larger and coarser crops


@dataclass(frozen=True)
class CropRegion:
    """Where one crop came from. `box` may extend past the image, whose border then repeats."""

    box: Box
    crop_size: Size
    holes: Holes  # in `box`; other regions' holes and the padding are avoided


@dataclass(frozen=True)
class CropLayout:
    """All that `stitch_crops` needs besides the crops. It refers to the image, without a copy."""

    image: Tensor  # (B,C,H,W)
    regions: list[list[CropRegion]]  # for each result, in the order of the crops

    @property
    def crop_count(self) -> int:
        return sum(map(len, self.regions))


class CropResult(NamedTuple):
    crops: list[Tensor]  # each (1,C,h,w)
    masks: list[Tensor]  # each (1,1,h,w), 1 where the crop is to be filled
    layout: CropLayout


class StitchResult(NamedTuple):
    image: Tensor  # (B,C,H,W)
    mask: Tensor  # (B,1,H,W), 1 where a pixel may have changed


@torch.no_grad()
def crop_for_inpaint(
    image: Tensor,
    mask: Tensor,
    *,
    size: int = 1024,
    context: float = 1.5,
    grow: int = 4,
    feather: int = 0,
    merge_masks: bool = False,
    inpainter: Inpainter | None = None,
    observer: ProgressCallback | None = None,
) -> CropResult:
    """Return a crop of `image` (B,C,H,W) around each region of `mask`, at most `size` long.

    `context` is the least margin, in multiples of a hole's depth. `feather` fades the masks
    outward over that many image pixels. `inpainter` fills the holes in the crops first.
    """
    _check_crop_options(size, context, grow, feather)
    frames = FrameSequence(image, mask, None, None, grow, merge_masks)
    source = image
    if inpainter:
        options = {"grow": grow, "merge_masks": merge_masks, "observer": observer}
        source = inpainter.inpaint(image, mask, **options).image
    plan_regions = lru_cache(maxsize=1)(partial(_plan_regions, size, context, feather))
    result = CropResult([], [], CropLayout(image, []))
    for index, frame in enumerate(frames):
        regions = plan_regions(frame.holes) if frame.holes else []
        result.layout.regions.append([region for region, _ in regions])
        for region, crop_mask in regions:
            result.crops.append(_extract_crop(source[index % len(source)], region)[None])
            result.masks.append(crop_mask.to(image, copy=True))
            if observer:
                observer(1 if inpainter else (index + 1) / len(frames), None)
    return result


@torch.no_grad()
def stitch_crops(
    layout: CropLayout,
    crops: Sequence[Tensor] | Tensor,
    *,
    image: Tensor | None = None,
    detail: bool = True,
    seed: int = 0,
    device: str | torch.device | None = None,
    observer: ProgressCallback | None = None,
) -> StitchResult:
    """Blend the holes of `crops`, of any resolution, into `image` or else the layout's image.

    `crops` is a batch (B,C,h,w) or a sequence of batches. `device` defaults to the image's.
    """
    validation.check_integer("seed", seed, 0, validation.MAX_SEED)
    image = layout.image if image is None else image
    _check_image(layout, image)
    guides = iter(_split_crops(layout, crops))
    device = torch.device(device or image.device)
    config = PipelineConfig() if device.type == "cpu" else PipelineConfig().for_accelerator()
    count, done_count = len(layout.regions), 0
    result = StitchResult(*allocate_results(image, count))
    result.image.copy_(image)

    def fill_canvas(canvas: Canvas, memory_divisor: int) -> None:
        reduced = config.reduce_memory(memory_divisor)
        for task in plan_guided_tasks(canvas, reduced):
            fill_from_guide(task, reduced, seed, detail, device)

    for index, regions in enumerate(layout.regions):
        for region in regions:
            target = result.image[index, :, *region.box]
            canvas = Canvas(_pad_to_box(target, region.box), region.holes, next(guides))
            retry_on_out_of_memory(partial(fill_canvas, canvas))
            inside = np.s_[: target.shape[1], : target.shape[2]]
            target.copy_(canvas.image[:, *inside])
            is_changed = upload(region.holes.weights[inside] > 0, image.device)
            result.mask[index, 0, *region.box].masked_fill_(is_changed, 1)
            done_count += 1
            if observer:
                observer(done_count / layout.crop_count, None)
        if image is not layout.image:
            validation.check_finite(result.image[index], index)
    return result


def _plan_regions(
    size: int, context: float, feather: int, holes: Holes
) -> list[tuple[CropRegion, Tensor]]:
    """Return each region of one frame, with its crop's mask (1,1,h,w)."""
    outer = Holes(dilate_and_feather_mask(holes.weights > 0, feather)) if feather else holes
    config = PipelineConfig(
        target_depth=math.inf,
        context=context,
        max_crop_pixels=size**2,
        tile_size=size * 3 // 4,
        max_frame_pixels=MAX_CROP_COUNT * size**2,
        min_margin=size // 32,
        reduced_margin=size // 32,
    )
    descriptor = replace(DESCRIPTOR, size_multiple=1, min_size=size, max_size=size)
    plan, regions = plan_crops(outer.components, config, descriptor), []
    for crop in plan.crops:
        rows, columns = crop.target_box
        bounds = Region(rows.start, columns.start, rows.stop, columns.stop, crop.depth)
        sizer = CropSizer(outer.weights.shape, config, descriptor, config.min_margin, 1, True)
        box, crop_size = _choose_box(bounds, sizer, size)
        weights = outer.weights[box]
        rows, columns = (
            slice(x.start, x.start + n) for x, n in zip(box, weights.shape, strict=True)
        )
        own = weights * plan.labels.get_mask(crop.label, (rows, columns))
        padding = _get_padding(weights.shape, box)
        avoid_mask = np.pad(own != weights, padding, constant_values=True)
        region = CropRegion(box, crop_size, Holes(np.pad(own, padding), avoid_mask))
        # Other regions' holes are masked too, or the inpainter would continue their objects.
        inner_mask, outer_mask = (
            np.pad(x.weights[box] > 0, padding, mode="edge") for x in (holes, outer)
        )
        regions.append((region, _make_crop_mask(inner_mask, outer_mask, feather, crop_size)))
    return regions


def _choose_box(bounds: Region, sizer: CropSizer, size: int) -> tuple[Box, Size]:
    """Return a square around `bounds`, as far as the frame allows, and the size of its crop.

    A small hole gets more context rather than enlarged pixels.
    """
    length = max(size, *sizer.get_extent(bounds))
    if (multiple := math.ceil(length / size) * size) <= MAX_WIDENING * length:
        length = multiple
    lengths = [min(length, limit) for limit in sizer.frame_size]
    zoom = size / max(lengths)
    zoom = 1 if 1 < zoom < MIN_ENLARGEMENT else zoom
    spans, crop_size = [], []
    for axis, (length, limit) in enumerate(zip(lengths, sizer.frame_size, strict=True)):
        first, last = bounds[axis], bounds[axis + 2]
        crop_length = math.ceil(length * zoom / SIZE_MULTIPLE - 1e-6) * SIZE_MULTIPLE
        # Padding copies the whole box, so a box that is reduced anyway loses some context instead.
        can_shrink = zoom < 1 and (crop_length - SIZE_MULTIPLE) / zoom >= last - first + length / 4
        if can_shrink and round(crop_length / zoom) > limit:
            crop_length -= SIZE_MULTIPLE
        length = round(crop_length / zoom)
        start = max(0, min((first + last - length) // 2, limit - length))
        spans.append(slice(start, start + length))
        crop_size.append(crop_length)
    return (spans[0], spans[1]), (crop_size[0], crop_size[1])


def _get_padding(size: Sequence[int], box: Box) -> list[tuple[int, int]]:
    return [(0, span.stop - span.start - length) for span, length in zip(box, size, strict=True)]


def _pad_to_box(part: Tensor, box: Box) -> Tensor:
    (_, bottom), (_, right) = _get_padding(get_size(part), box)
    return F.pad(part, (0, right, 0, bottom), mode="replicate") if bottom or right else part


def _extract_crop(image: Tensor, region: CropRegion) -> Tensor:
    part = _pad_to_box(image[:, *region.box], region.box)
    minimum, maximum = part.amin(), part.amax()
    if not (maximum - minimum).isfinite():  # which is allowed under the mask
        part = part.nan_to_num(0, 0, 0)
        minimum, maximum = part.amin(), part.amax()
    crop = resize(part, region.crop_size, image.device)
    return crop.clamp_(minimum.clamp_max(0), maximum.clamp_min(1)).to(image.dtype)


def _make_crop_mask(inner: np.ndarray, outer: np.ndarray, feather: int, size: Size) -> Tensor:
    """Return a mask at `size` that is 1 in `inner`, and falls to 0 at the edge of `outer`."""

    def resize_mask(mask: np.ndarray) -> Tensor:
        factor = max(1, len(mask) // size[0])
        if mask.shape == (factor * size[0], factor * size[1]):  # many times faster
            return torch.from_numpy(sum_blocks(mask, factor) > 0)[None, None].float()
        return F.adaptive_max_pool2d(torch.from_numpy(mask)[None, None].float(), size)

    if not feather:
        return resize_mask(inner)
    ramp = resize_mask(dilate_and_feather_mask(inner, feather // 2) > 0)
    radius = round(feather / 2 * size[0] / len(inner))
    for _ in range(2):  # a box filter along each axis
        ramp = F.avg_pool2d(ramp, (1, 2 * radius + 1), 1, (0, radius), count_include_pad=False).mT
    return torch.maximum(ramp * resize_mask(outer), resize_mask(inner))


def _check_crop_options(size: int, context: float, grow: int, feather: int) -> None:
    validation.check_integer("size", size, MIN_SIZE, MAX_SIZE)
    if size % SIZE_MULTIPLE:
        raise ValueError(f"size must be a multiple of {SIZE_MULTIPLE}, got {size}")
    if not isinstance(context, int | float) or not 0 <= context <= MAX_CONTEXT:
        raise ValueError(f"context must be a number from 0 to {MAX_CONTEXT:g}, got {context!r}")
    validation.check_integer("grow", grow, 0, validation.MAX_GROW)
    validation.check_integer("feather", feather, 0, validation.MAX_GROW)


def _check_image(layout: CropLayout, image: Tensor) -> None:
    validation.check_image(image)
    (height, width), (rows, columns) = get_size(layout.image), get_size(image)
    if (rows, columns) != (height, width):
        raise ValueError(
            f"Use the image that was cropped: the layout is from a {width}x{height} image, "
            f"but the image is {columns}x{rows}"
        )
    if len(image) not in (1, len(layout.regions)):
        raise ValueError(
            f"Use the images that were cropped: the layout is for {len(layout.regions)}, "
            f"but the batch has {len(image)}"
        )


def _split_crops(layout: CropLayout, crops: Sequence[Tensor] | Tensor) -> list[Tensor]:
    """Return each crop (C,h,w), after checking that they match `layout`."""
    guides = []
    for batch in [crops] if isinstance(crops, Tensor) else crops:
        validation.check_image(batch, "crop")
        guides += batch.unbind()
    check_crop_count(len(guides), layout.crop_count)
    regions = (region for frame_regions in layout.regions for region in frame_regions)
    for index, (guide, region) in enumerate(zip(guides, regions, strict=True)):
        (height, width), (rows, columns) = region.crop_size, get_size(guide)
        tolerance = validation.GUIDE_ASPECT_TOLERANCE
        if not validation.has_aspect_ratio((rows, columns), (height, width), tolerance):
            raise ValueError(
                f"Keep each crop's aspect ratio: crop {index + 1} is {columns}x{rows}, "
                f"but it was cut at {width}x{height}"
            )
        validation.check_finite(guide, index, name="crops")
    return guides


def check_crop_count(actual: int, expected: int) -> None:
    if actual != expected:
        raise ValueError(
            f"Give one processed crop for each crop: the layout has {expected}, got {actual}"
        )
