"""Dilation, bounding boxes and block sums of masks. Masks stay on the host, as NumPy arrays."""

import numpy as np

from .tensor_ops import Box

OPAQUE = 3  # the blend weight at which the fill replaces a pixel; 1 and 2 are the feather


def get_bounding_box(mask: np.ndarray, margin: int = 0) -> Box:
    """Return the box around the nonzero part of `mask` (H,W), which must not be empty."""
    rows = _get_span(mask.max(1), margin)
    return rows, _get_span(mask[rows].max(0), margin)


def sum_blocks(masks: np.ndarray, size: int) -> np.ndarray:
    """Sum `masks` (...,H,W) over `size` by `size` blocks, including partial ones at the edges."""
    *batch_shape, height, width = masks.shape
    masks = masks.view(np.uint8) if masks.dtype == bool else masks  # avoids a slow cast
    dtype = np.result_type(masks.dtype, np.min_scalar_type(size**2))
    if height % size or width % size:
        masks = np.pad(
            masks, [(0, 0)] * len(batch_shape) + [(0, -height % size), (0, -width % size)]
        )
    rows = masks.reshape(*batch_shape, -1, size, masks.shape[-1]).sum(-2, dtype=dtype)
    return sum((rows[..., offset::size] for offset in range(1, size)), rows[..., ::size])


def dilate_and_feather_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Dilate boolean `mask` (H,W) by an octagon, and return blend weights from 0 to OPAQUE.

    The feather is the outer half of the added ring.
    """
    box = get_bounding_box(mask, radius)
    dilated = mask[box].copy()
    diagonal = round(radius * 0.28) if radius > 2 else 0  # diagonal steps alone would leave gaps
    for direction in ((0, 1), (1, 0)):
        _dilate_along_line(dilated, *direction, radius - 2 * diagonal)
    weights = np.zeros(mask.shape, np.uint8)
    weights[box] = dilated
    for step_count in (diagonal - diagonal // 2, diagonal // 2):
        for direction in ((1, 1), (1, -1)):
            _dilate_along_line(dilated, *direction, step_count)
        weights[box] += dilated
    return weights


def _get_span(values: np.ndarray, margin: int) -> slice:
    first, last = np.flatnonzero(values)[[0, -1]].tolist()
    return slice(max(first - margin, 0), min(last + 1 + margin, len(values)))


def _dilate_along_line(mask: np.ndarray, dy: int, dx: int, step_count: int) -> None:
    """Dilate in place by `step_count` steps each way. The stride doubles on every pass."""
    height, width = mask.shape
    completed = 0
    while completed < step_count:
        stride = min(completed + 1, step_count - completed)
        previous = mask.copy()
        for signed_stride in (-stride, stride):
            y, x = signed_stride * dy, signed_stride * dx
            if abs(y) < height and abs(x) < width:
                target = mask[max(y, 0) : height + min(y, 0), max(x, 0) : width + min(x, 0)]
                target |= previous[max(-y, 0) : height - max(y, 0), max(-x, 0) : width - max(x, 0)]
        completed += stride
