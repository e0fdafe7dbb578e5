"""Find the marks near a hole on a plain background, such as the text beside an erased line.

A mark that does not reach the hole says nothing about what is behind it, so it is avoided: it is
neither copied nor grown into. One that does reach it, such as a table's rule, is continued.
"""

import numpy as np
from torch import Tensor

from .components import label_pixels
from .holes import Holes
from .morphology import dilate_and_feather_mask, get_bounding_box
from .tensor_ops import Box, has_alpha, premultiply_alpha, upload

MARK_CONTRAST = 0.1  # the least difference between a mark and the background
MAX_BACKGROUND_DEVIATION = 0.012  # median, on a plain boundary: paper grain and sensor noise
MAX_BOUNDARY_MARK_FRACTION = 0.07  # rules and clipped letters cover less, and halftone more
MAX_CONTEXT_MARK_FRACTION = 0.35  # with more, the mask lies inside an object and not on paper
MIN_HOLE_DEPTH = 4  # pixels; no mark fits in a shallower hole
CONTEXT = 3  # margin in which marks are found, in multiples of the hole's depth
MIN_MARGIN = 48  # pixels
FRINGE_WIDTH = 2  # pixels of antialiasing around a mark


def find_detached_marks(image: Tensor, holes: Holes) -> np.ndarray | None:
    """Return a boolean mask (H,W) of the marks in `image` (C,H,W) to avoid, or None if none."""
    grown, holes = holes, holes.ungrown or holes
    bounds, (coordinates, labels) = holes.components.measure(), holes.boundary
    is_deep = bounds[:, 4] >= MIN_HOLE_DEPTH
    if not is_deep.any():
        return None
    colors = _read_colors(image[:, *upload(coordinates, image.device), None])[..., 0]
    starts = np.searchsorted(labels, np.arange(len(bounds) + 1))
    is_hole, is_mark, other_boxes = holes.weights > 0, np.zeros(holes.weights.shape, bool), []
    for label in np.flatnonzero(is_deep):
        span, box = slice(*starts[label : label + 2]), _get_context_box(*bounds[label].tolist())
        plane = _fit_background(coordinates[:, span], colors[:, span])
        marks = None if plane is None else _find_marks(image, is_hole, box, plane)
        if marks is None:
            other_boxes.append(box)
        else:
            is_mark[box] |= marks
    if not is_mark.any():
        return None
    box = get_bounding_box(is_mark, FRINGE_WIDTH + 1)
    is_mark[box] = _select_detached(is_mark[box], is_hole[box], grown.weights[box] > 0)
    for box in other_boxes:  # another hole needs all of its context
        is_mark[box] = False
    return dilate_and_feather_mask(is_mark, FRINGE_WIDTH) > 0 if is_mark.any() else None


def _read_colors(pixels: Tensor) -> np.ndarray:
    pixels = pixels.float()
    return (premultiply_alpha(pixels) if has_alpha(pixels) else pixels).numpy(force=True)


def _get_context_box(top: int, left: int, bottom: int, right: int, depth: int) -> Box:
    margin = MIN_MARGIN + CONTEXT * depth
    return slice(max(top - margin, 0), bottom + margin), slice(
        max(left - margin, 0), right + margin
    )


def _fit_background(coordinates: np.ndarray, colors: np.ndarray) -> np.ndarray | None:
    """Return the plane (3,C) through `colors` (C,N) at `coordinates` (2,N), if they are plain."""
    if not colors.size:
        return None
    basis = np.column_stack([*coordinates, np.ones(colors.shape[1])])
    is_inlier = np.ones(len(basis), bool)
    for threshold in (2 * MARK_CONTRAST, MARK_CONTRAST):
        plane = np.linalg.lstsq(basis[is_inlier], colors.T[is_inlier], rcond=None)[0]
        deviations = abs(basis @ plane - colors.T).max(1)
        is_inlier = deviations < threshold
        if 1 - is_inlier.mean() > MAX_BOUNDARY_MARK_FRACTION:
            return None
    return plane if np.median(deviations) < MAX_BACKGROUND_DEVIATION else None


def _find_marks(
    image: Tensor, is_hole: np.ndarray, box: Box, plane: np.ndarray
) -> np.ndarray | None:
    """Return where `box` differs from `plane`, or None if too much of it does."""
    is_known = ~is_hole[box]
    rows, columns = (
        np.arange(span.start, span.start + length, dtype=np.float32)
        for span, length in zip(box, is_known.shape, strict=True)
    )
    is_mark = np.zeros_like(is_known)
    for channel, (dy, dx, offset) in zip(
        _read_colors(image[:, *box]), plane.T.tolist(), strict=True
    ):
        is_mark |= abs(channel - (dy * rows[:, None] + (dx * columns + offset))) > MARK_CONTRAST
    is_mark &= is_known
    limit = MAX_CONTEXT_MARK_FRACTION * np.count_nonzero(is_known)
    return is_mark if np.count_nonzero(is_mark) <= limit else None


def _select_detached(is_mark: np.ndarray, is_hole: np.ndarray, is_grown: np.ndarray) -> np.ndarray:
    """Drop the marks next to `is_hole`, and those inside `is_grown`, which the mask just missed."""
    if not is_hole.any():
        return is_mark
    rows, columns = np.nonzero(is_mark)
    labels = label_pixels(rows, columns)
    is_adjacent = dilate_and_feather_mask(is_hole, 1)[rows, columns] > 0
    detached = np.zeros_like(is_mark)
    detached[rows, columns] = np.isin(
        labels, np.setdiff1d(labels[~is_grown[rows, columns]], labels[is_adjacent])
    )
    return detached
