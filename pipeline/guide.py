"""Fill from another tool's result: keep all that it has, and add the detail that it lacks."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.config import GeneratorDescriptor
from ..models.pyramid import downsample_average
from .cells import CELL_SIZE
from .coarse_fill import CoarseFill
from .compositing import Canvas, correct_seam
from .config import PipelineConfig
from .crop_planning import Crop, plan_crops
from .crops import CropBatch, CropTask, composite_crops, extract_crops
from .finishing import finish_fill
from .grain import add_missing_detail
from .morphology import sum_blocks
from .patch_search import BORDER, PATCH_SIZE
from .resampling import SampleAxis, resample
from .resolution import MIN_DEFICIT, measure_enlargement
from .tensor_ops import Box, get_size, has_alpha, premultiply_alpha, to_rgb, upload
from .upsampling import upsample_fill

# The crop planner reads only the size rules, which here are the upsampler's.
DESCRIPTOR = GeneratorDescriptor(CELL_SIZE, PATCH_SIZE, 0, 0, (), 0, draws_texture=True)
MIN_MARGIN = 96  # image pixels; enough context to measure the guide's resolution and tint
MIN_COARSE_MARGIN = 40  # coarse pixels; enough source patches around a small hole
CONTEXT = 0.5  # in multiples of a hole's depth; the guide has the shapes, so only sources matter
SCALE_TOLERANCE = 0.03  # a size ratio this close to an integer is that integer
MIN_DEFICIT_IF_REDUCED = 0.45  # the filter that reduced a guide may account for less
MAX_TRIMMED_PIXELS = 63  # a VAE center-crops an image to a multiple of at most 64
GAIN_BLOCK_SIZE = 4  # coarse pixels; a difference in sharpness must not count as one in contrast
MAX_GAIN = 1.25
MAX_COMPARISONS = 2**27  # coarse hole pixels times source patches; bounds the search's time
MIN_SOURCE_COUNT = 1024
FULL_RESOLUTION_BANDWIDTH = 1.5  # an enlarged image must come back with all of its grain


class Alignment(NamedTuple):
    """Along each axis, `guide coordinate = offset + ratio * image coordinate`."""

    ratios: tuple[float, float]
    offsets: tuple[float, float]


class GuidedFill(NamedTuple):
    task: CropTask
    crops: CropBatch
    coarse: CropBatch
    alignment: Alignment
    guide: Tensor  # (1,C,h,w), the guide at the resolution of `coarse`
    gain: Tensor  # (1,C,1,1), which removes the guide's tint
    image: Tensor  # (1,C,h,w), `coarse` completed by the corrected guide


def plan_guided_tasks(canvas: Canvas, config: PipelineConfig) -> Iterator[CropTask]:
    """Plan crops at the finest integer scale at which the guide has a sample for each pixel."""
    scale = max(1, math.ceil(1 / min(_list_alignments(canvas)[0].ratios) - SCALE_TOLERANCE))
    margin = max(MIN_MARGIN, MIN_COARSE_MARGIN * scale)
    config = replace(config, min_margin=margin, context=CONTEXT)
    plan = plan_crops(canvas.holes.components, config, DESCRIPTOR, scale)
    return (CropTask(canvas, _rescale_crop(crop, scale), plan.labels) for crop in plan.crops)


def fill_from_guide(
    task: CropTask, config: PipelineConfig, seed: int, detail: bool, device: torch.device
) -> list[Tensor]:
    """Fill the crop's holes in its canvas. Return the guide before and after its correction."""
    fill, scale = _paste_guide(task, device), task.crop.scale
    if detail:
        # A guide that is finer than its integer scale already holds part of the predicted edges.
        coarseness = min(1, 1 / (max(fill.alignment.ratios) * scale))
        config = replace(config, edge_gain=config.edge_gain * math.sqrt(coarseness))
        min_deficit = MIN_DEFICIT if scale == 1 else MIN_DEFICIT_IF_REDUCED
        scale *= measure_enlargement(fill.image, fill.coarse, min_deficit)
        if scale != task.crop.scale:
            task = task._replace(crop=_rescale_crop(task.crop, scale))
            fill = _paste_guide(task, device)
    if scale == 1:
        image = fill.image[..., *task.local_target_box]
    else:
        image = _upsample_guide(fill, config, seed, detail)
    composite_crops([task], finish_fill(image, fill.crops, fill.coarse.image))
    return [fill.guide, fill.image]


def _rescale_crop(crop: Crop, scale: int) -> Crop:
    """Extend `crop` to multiples of `scale`, so that its coarse pixels are a small guide's."""
    top, left = (span.start // scale * scale for span in crop.box)
    height, width = (
        max(PATCH_SIZE, math.ceil((span.stop - start) / scale / CELL_SIZE) * CELL_SIZE)
        for span, start in zip(crop.box, (top, left), strict=True)
    )
    return crop._replace(top_left=(top, left), coarse_size=(height, width), scale=scale)


def _list_alignments(canvas: Canvas) -> list[Alignment]:
    """Return the ways to make the guide's size: stretching, and resizing or not then cropping."""
    assert canvas.guide is not None
    (height, width), (rows, columns) = get_size(canvas.image), get_size(canvas.guide)
    ratios = rows / height, columns / width
    alignments = [Alignment(ratios, (0, 0))]
    ratio = max(ratios)
    offsets = (rows - ratio * height) / 2, (columns - ratio * width) / 2
    if min(offsets) < -0.5:
        alignments.append(Alignment((ratio, ratio), offsets))
    trims = height - rows, width - columns
    if min(trims) >= 0 and 0 < max(trims) <= MAX_TRIMMED_PIXELS:
        alignments.append(Alignment((1, 1), (-(trims[0] // 2), -(trims[1] // 2))))
    return alignments


def _paste_guide(task: CropTask, device: torch.device) -> GuidedFill:
    """Paste the guide into the downsampled crop, in the alignment and tone of the known pixels."""
    crops, scale = extract_crops([task], device), task.crop.scale
    coarse = crops.downsample(scale)
    is_known = upload(coarse.valid_fraction[:, None] == 1, device)
    candidates = [
        (alignment, _sample_guide(task.canvas, alignment, task.crop.box, scale, device))
        for alignment in _list_alignments(task.canvas)
    ]
    if len(candidates) > 1:
        candidates.sort(key=lambda x: float(((coarse.image - x[1]) * is_known).var((2, 3)).sum()))
    alignment, guide = candidates[0]
    gain = _fit_gain(guide, coarse)
    image = correct_seam(gain * guide, coarse.image, is_known)
    return GuidedFill(task, crops, coarse, alignment, guide, gain, image)


def _sample_guide(
    canvas: Canvas, alignment: Alignment, box: Box, scale: int, device: torch.device
) -> Tensor:
    """Return the guide over the image's `box`, downsampled by `scale`, in the image's channels."""
    assert canvas.guide is not None
    bandwidth = FULL_RESOLUTION_BANDWIDTH if scale == 1 else 1
    rows, columns = (
        SampleAxis(
            offset + ratio * span.start, ratio * scale, (span.stop - span.start) // scale, bandwidth
        )
        for span, ratio, offset in zip(box, *alignment, strict=True)
    )
    guide = _match_channels(resample(canvas.guide, rows, columns, device)[None], len(canvas.image))
    return premultiply_alpha(guide) if canvas.has_transparency else guide


def _match_channels(guide: Tensor, channel_count: int) -> Tensor:
    """Convert `guide` to the image's channels. A missing alpha is opaque."""
    color = to_rgb(guide) if channel_count > 2 else to_rgb(guide).mean(1, keepdim=True)
    if channel_count % 2:
        return color
    return torch.cat(
        [color, guide[:, -1:] if has_alpha(guide) else torch.ones_like(color[:, :1])], 1
    )


def _fit_gain(guide: Tensor, coarse: CropBatch) -> Tensor:
    """Regress the known pixels on `guide`, for each channel. The seam correction is the offset."""
    is_known = sum_blocks(coarse.valid_fraction < 1, GAIN_BLOCK_SIZE) == 0
    x, y = (downsample_average(maps, GAIN_BLOCK_SIZE) for maps in (guide, coarse.image))
    is_unclipped = (x - 0.5).abs() < 0.495
    known = upload(is_known[:, None], guide.device) * is_unclipped + 1e-12
    weight, error, slope = known, y - x, torch.zeros(())

    def average(values: Tensor) -> Tensor:
        return (values * weight).sum((2, 3), keepdim=True) / weight.sum((2, 3), keepdim=True)

    for _ in range(3):  # reweighting discounts what the other tool repainted outside the hole
        x, error = x - average(x), error - average(error)
        variance, covariance = average(x.square()), average(x * error)
        # The residual's variance shrinks the slope to 0 where the two images are unrelated.
        unexplained = average(error.square()) - covariance.square() / (variance + 1e-6)
        slope = covariance / (variance + 10 * unexplained + 1e-6)
        weight = known / (1 + ((error - slope * x) / 0.02).square())
    return (1 + slope).clamp(1 / MAX_GAIN, MAX_GAIN)


def _upsample_guide(fill: GuidedFill, config: PipelineConfig, seed: int, detail: bool) -> Tensor:
    """Return the fill of the crop's target box at full resolution."""
    task, scale, device = fill.task, fill.task.crop.scale, fill.image.device
    transferred = None
    if detail:
        source_count = MAX_COMPARISONS // max(1, np.count_nonzero(fill.coarse.is_target))
        source_count = min(config.source_count, max(MIN_SOURCE_COUNT, source_count))
        config = replace(config, source_count=source_count)
        coarse_fill = CoarseFill(fill.image, [])
        transferred = upsample_fill(coarse_fill, fill.coarse, fill.crops.image, config, seed)
        if 1 / max(fill.alignment.ratios) > scale - SCALE_TOLERANCE:  # the guide has no finer band
            return transferred[..., *task.local_target_box]

    coarse_box = [
        slice(max(0, span.start // scale - BORDER), min(-(-span.stop // scale) + BORDER, length))
        for span, length in zip(task.local_target_box, task.crop.coarse_size, strict=True)
    ]
    box = [slice(span.start * scale, span.stop * scale) for span in coarse_box]
    rows, columns = (
        slice(span.start + start, span.stop + start)
        for span, start in zip(box, task.crop.top_left, strict=True)
    )
    base, guide_base = (
        F.interpolate(maps[..., *coarse_box], scale_factor=scale, mode="bicubic")
        for maps in (fill.image, fill.guide)
    )
    own = fill.gain * (
        _sample_guide(task.canvas, fill.alignment, (rows, columns), 1, device) - guide_base
    )
    image = base + own
    if transferred is not None:
        is_target = upload(fill.crops.is_target[:, None, *box], device)
        band_count = (scale - 1).bit_length()
        image = add_missing_detail(image, own, transferred[..., *box] - base, is_target, band_count)
    target = (
        slice(span.start - outer.start, span.stop - outer.start)
        for span, outer in zip(task.local_target_box, box, strict=True)
    )
    return image[..., *target]
