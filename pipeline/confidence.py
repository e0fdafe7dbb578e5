"""The confidence map of an image or of a region of it: two scales, in tiles of bounded size."""

import math
from collections.abc import Callable
from functools import reduce
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.config import DetectorConfig
from ..models.detector import DenseDetector, build_detector_inputs
from ..models.pyramid import downsample_average
from .morphology import get_bounding_box, sum_blocks
from .tensor_ops import Box, Size, get_size, pad_to_multiple, to_rgb
from .validation import binarize_masks, broadcast_frame_counts

# Both are in pixels of the detector's finest level.
TILE_SIZE = 1024
TILE_OVERLAP = 128  # about the detector's receptive field
COARSE_PASS_SIZE = 768  # pixels; a larger image is also scored at this size, where structure shows
HOLE_SIZE = 256  # pixels; a larger hole is rated at this size, as in training
HOLE_CONTEXT = 64  # pixels around a hole of that size
MIN_RATED_SIZE = 512  # pixels; the image is not reduced further for that
MAX_COARSE_LOGIT_GAIN = 0.5  # bounded, because a blurry patch looks sharp once it is downsampled


def predict_logits(detector: DenseDetector, image: Tensor, hole: Tensor | None = None) -> Tensor:
    """Return the logits (B,1,H,W) that each pixel of `image` (B,C,H,W) looks real."""
    (height, width), config = get_size(image), detector.config
    hole = image.new_zeros(len(image), 1, height, width) if hole is None else hole
    rgb, hole = (
        pad_to_multiple(x, config.size_multiple) for x in (to_rgb(image).clamp(0, 1), hole)
    )
    logits = detector(build_detector_inputs(rgb, hole, config)).maps[0]
    return F.interpolate(logits, get_size(rgb), mode="bilinear")[..., :height, :width]


def select_passes(
    mask: Tensor | None, image_count: int, size: Size, mask_only: bool
) -> list[list[Tensor | None]]:
    """Return each image's passes, in order: None for all of it, or a boolean (H,W) region.

    An empty mask selects the whole image, as in the scores. One image gets the union of N masks.
    """
    if mask is None:
        return [[None]] * image_count
    masks = binarize_masks(mask, size)[:, 0]
    broadcast_frame_counts(image=image_count, mask=len(masks))
    passes = []
    for group in masks.chunk(image_count):
        is_painted = [find_bounding_box(hole) is not None for hole in group]
        whole: list[Tensor | None] = [] if mask_only and all(is_painted) else [None]
        passes.append([*whole, reduce(torch.logical_or, group)] if any(is_painted) else whole)
    return passes * (image_count // len(passes))


def compute_confidence(
    detector: DenseDetector,
    image: Tensor,
    region: Tensor | None,
    is_filled: bool,
    out: Tensor,
    report_progress: Callable[[float], None],
    memory_divisor: int,
) -> None:
    """Write the confidence of `image` (C,H,W) into `out` (1,H,W).

    With `region`, boolean (H,W), only that is written. If it `is_filled`, the detector is told so.
    """
    hole = region if is_filled else None
    length = max(get_size(image))
    scale = round(length / COARSE_PASS_SIZE)
    if hole is not None and (bounds := find_bounding_box(hole)):
        extent = max(span.stop - span.start for span in bounds)
        scale = max(1, round(min(extent / HOLE_SIZE, length / MIN_RATED_SIZE)))
        context = _add_context(bounds, detector.config, scale)
        image, out = image[:, *context], out[:, *context]
        region = hole = hole[context]
    coarse = _predict_overview(detector, image, hole, scale) if scale > 1 else None
    tile_size = TILE_SIZE * detector.config.input_stride // math.isqrt(memory_divisor)
    boxes = _list_tiles(get_size(image), tile_size, region)
    for index, box in enumerate(boxes):
        report_progress(index / len(boxes))
        if coarse is None:
            logits = _predict_box(detector, image, hole, box)
        elif hole is None:
            logits = _predict_box(detector, image, None, box)
            gain = _upsample_box(coarse, scale, box).sub_(logits).div_(2)
            logits += gain.clamp_max_(MAX_COARSE_LOGIT_GAIN)
        else:  # the overview rates the shapes, and flaws at full resolution can only lower that
            logits = _predict_box(detector, image, None, box)
            logits = logits.minimum(_upsample_box(coarse, scale, box))
        values, target = logits.sigmoid_().to(out), out[:, *box]
        target.copy_(values if region is None else values.where(region[box].to(out.device), target))


def find_bounding_box(region: Tensor, top: int = 0, left: int = 0) -> Box | None:
    """Return the bounding box of `region`, boolean (H,W), offset by (`top`, `left`), or None."""
    values = region.cpu().numpy()
    if not values.any():
        return None
    rows, columns = get_bounding_box(values)
    return slice(top + rows.start, top + rows.stop), slice(
        left + columns.start, left + columns.stop
    )


def _list_tiles(size: Size, tile_size: int, hole: Tensor | None) -> list[Box]:
    """Return tiles that cover an image of `size`, or only the part of each that `hole` is in."""
    boxes = [
        (slice(top, min(top + tile_size, size[0])), slice(left, min(left + tile_size, size[1])))
        for top, left in product(*(range(0, length, tile_size) for length in size))
    ]
    if hole is None:
        return boxes
    trimmed = (find_bounding_box(hole[box], box[0].start, box[1].start) for box in boxes)
    return [box for box in trimmed if box]


def _add_context(box: Box, config: DetectorConfig, scale: int = 1) -> Box:
    """Extend `box` by the context that the detector needs, at full size and at 1 / `scale`.

    The start is on the detector's coarsest grid, so that a pixel's logit does not depend on `box`.
    """
    multiple = config.size_multiple * scale
    overlap = max(TILE_OVERLAP * config.input_stride, HOLE_CONTEXT * scale)
    rows, columns = (
        slice(max(span.start - overlap, 0) // multiple * multiple, span.stop + overlap)
        for span in box
    )
    return rows, columns


def _predict_overview(
    detector: DenseDetector, image: Tensor, hole: Tensor | None, scale: int
) -> Tensor:
    """Return the logits (1,h,w) of `image` (C,H,W) downsampled by `scale`."""
    coarse = downsample_average(image, scale)
    if hole is not None:
        hole = torch.from_numpy(sum_blocks(hole.cpu().numpy(), scale) / np.float32(scale**2))
    height, width = get_size(coarse)
    return _predict_box(detector, coarse, hole, (slice(0, height), slice(0, width)))


def _predict_box(detector: DenseDetector, image: Tensor, hole: Tensor | None, box: Box) -> Tensor:
    """Return the logits (1,h,w) of `box` in `image` (C,H,W), on the detector's device."""
    context, device = _add_context(box, detector.config), next(detector.parameters()).device
    pixels = image[None, :, *context].to(device, torch.float32)
    hint = None if hole is None else hole[None, None, *context].to(pixels)
    logits = predict_logits(detector, pixels, hint)[0]
    return _crop_to_box(logits, context[0].start, context[1].start, box)


def _upsample_box(coarse: Tensor, scale: int, box: Box) -> Tensor:
    """Return `box` of `coarse` (1,h,w) upsampled by `scale`, without upsampling the rest."""
    top, left = (max(span.start // scale - 1, 0) for span in box)
    part = coarse[None, :, top : box[0].stop // scale + 2, left : box[1].stop // scale + 2]
    upsampled = F.interpolate(part, scale_factor=scale, mode="bilinear")[0]
    return _crop_to_box(upsampled, top * scale, left * scale, box)


def _crop_to_box(maps: Tensor, top: int, left: int, box: Box) -> Tensor:
    """Return `box` of `maps` (1,h,w), whose first pixel is at (`top`, `left`) in the image."""
    rows, columns = box
    return maps[:, rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]
