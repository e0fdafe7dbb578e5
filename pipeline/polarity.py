"""Detection of masks that select the background instead of the object.

| Mask | Verdict |
|---|---|
| Covers at most 55 % | Accepted |
| Leaves a rectangle, and the image is blank around it: outpainting | Accepted up to 98 % |
| Covers over 85 % | Inverted |
| Leaves about its share of the image's perimeter: a large hole, strokes, speckle | Accepted |
| Leaves a rectangle with equal margins: outpainting over mirrored or blurred padding | Accepted |
| Otherwise encloses what it leaves: the background of a large object | Inverted |
"""

import torch
from torch import Tensor

from .morphology import get_bounding_box
from .tensor_ops import Box, get_size

MAX_UNCHECKED_FRACTION = 0.55  # the corners of a rotated image or a panorama cover less
MAX_HOLE_FRACTION = 0.85
MAX_PADDING_FRACTION = 0.98
# An enclosing mask leaves at most this fraction of the perimeter unmasked,
MAX_UNMASKED_PERIMETER = 0.15
# and at most this multiple of the fraction of the area that it leaves unmasked.
MAX_PERIMETER_TO_AREA_RATIO = 0.7
MIN_RECTANGLE_PERIMETER = 0.8  # below 1, so that outpainting can also remove an object
MARGIN_TOLERANCE = 0.02  # of the image's height or width
BLANK_TOLERANCE = 2 / 255
BLANK_SAMPLE_SIZE = 512


def is_mask_inverted(hole_mask: Tensor, image: Tensor | None = None) -> bool:
    """Return whether filling boolean `hole_mask` (H,W) would replace `image` (C,H,W) itself.

    Without `image`, the masked pixels are assumed not to be blank.
    """
    hole_fraction = int(hole_mask.count_nonzero()) / hole_mask.numel()
    if hole_fraction <= MAX_UNCHECKED_FRACTION:
        return False
    if hole_fraction > MAX_PADDING_FRACTION:
        return True
    box = get_bounding_box((~hole_mask).numpy(force=True))
    is_rectangle = _measure_unmasked_perimeter(hole_mask[box]) >= MIN_RECTANGLE_PERIMETER
    if is_rectangle and image is not None and _is_blank_outside(image, box):
        return False
    if hole_fraction > MAX_HOLE_FRACTION:
        return True
    perimeter_limit = min(MAX_UNMASKED_PERIMETER, MAX_PERIMETER_TO_AREA_RATIO * (1 - hole_fraction))
    is_enclosing = _measure_unmasked_perimeter(hole_mask) <= perimeter_limit
    return is_enclosing and not (is_rectangle and _has_padding_margins(box, hole_mask))


def _measure_unmasked_perimeter(hole_mask: Tensor) -> float:
    edges = torch.cat([hole_mask[0], hole_mask[-1], hole_mask[:, 0], hole_mask[:, -1]])
    return 1 - int(edges.count_nonzero()) / len(edges)


def _has_padding_margins(box: Box, hole_mask: Tensor) -> bool:
    """Return whether, along each axis, `box` is centered or touches an edge."""
    return all(
        min(span.start, length - span.stop) == 0
        or abs(span.start - (length - span.stop)) <= 1 + MARGIN_TOLERANCE * length
        for span, length in zip(box, get_size(hole_mask), strict=True)
    )


def _is_blank_outside(image: Tensor, box: Box) -> bool:
    """Return whether a sample of `image` is one color outside `box` and a feathered margin."""
    stride = max(1, max(get_size(image)) // BLANK_SAMPLE_SIZE)
    samples = image[:, ::stride, ::stride].nan_to_num()
    if len(samples) in (2, 4):
        samples = samples * samples[-1:]  # colors under alpha 0 are invisible
    margin = min(span.stop - span.start for span in box) // 4
    rows, columns = (
        slice(max(span.start - margin, 0) // stride, (span.stop + margin) // stride + 1)
        for span in box
    )
    is_outside = torch.ones_like(samples[0], dtype=torch.bool)
    is_outside[rows, columns] = False
    padding = samples[:, is_outside]
    return bool(padding.numel() and (padding.amax(1) - padding.amin(1)).max() <= BLANK_TOLERANCE)
