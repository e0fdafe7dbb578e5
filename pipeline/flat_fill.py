"""Fill each hole whose whole boundary has one color with exactly that color."""

import numpy as np

from .compositing import Canvas
from .tensor_ops import premultiply_alpha, upload


def fill_flat_holes(canvas: Canvas, tolerance: float) -> np.ndarray:
    """Return, for each connected component, whether it was filled.

    A boundary is flat if no channel varies by more than `tolerance`.
    """
    components, (coordinates, labels) = canvas.holes.components, canvas.holes.boundary
    is_flat = np.zeros(components.labels.max() + 1, bool)
    if not len(labels):
        return is_flat
    device = canvas.image.device
    colors = canvas.image[:, *upload(coordinates, device)].float().cpu()
    visible = premultiply_alpha(colors[..., None])[..., 0] if canvas.has_transparency else colors
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    minima, maxima = (f.reduceat(visible.numpy(), starts, 1) for f in (np.minimum, np.maximum))
    is_flat[labels[starts]] = (maxima - minima).max(0) <= tolerance
    if not is_flat.any():
        return is_flat
    grid, bounds = components.rasterize(np.arange(len(is_flat))), components.measure().tolist()
    for label, boundary_colors in zip(
        labels[starts], colors.tensor_split(starts[1:].tolist(), 1), strict=True
    ):
        if is_flat[label]:
            color = boundary_colors.median(1).values
            if canvas.has_transparency:
                color = color * (color[-1] > 0)
            top, left, bottom, right, _ = bounds[label]
            box = slice(top, bottom), slice(left, right)
            canvas.composite(color.to(device)[:, None, None], box, grid.get_mask(label, box))
    return is_flat
