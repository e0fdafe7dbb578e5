"""Bring an upsampled fill into the value range and alpha convention of its image."""

import torch
from torch import Tensor

from .crops import CropBatch
from .tensor_ops import has_alpha, unpremultiply_alpha

HARD_EDGE_WIDTH = 0.5  # pixels; an antialiased edge measures about this


def finish_fill(fill: Tensor, crops: CropBatch, coarse: Tensor) -> Tensor:
    """Return `fill` (B,C,h,w) with straight alpha, clamped to 0..1 or the range of `coarse`."""
    if crops.is_premultiplied:
        fill = unpremultiply_alpha(fill)
        scale = crops.image.shape[2] // coarse.shape[2]
        slope = (1.5 * scale / _measure_edge_width(crops).clamp_min(HARD_EDGE_WIDTH)).clamp_min(1)
        alpha = ((fill[:, -1:] - 0.5) * slope + 0.5).clamp(0, 1)
        fill = torch.cat([fill[:, :-1] * (alpha > 0), alpha], 1)
    elif has_alpha(fill):
        fill[:, -1] = 1
    minimum = coarse.amin((1, 2, 3), keepdim=True).clamp_max(0)
    return fill.clamp(minimum, coarse.amax((1, 2, 3), keepdim=True).clamp_min(1))


def _measure_edge_width(crops: CropBatch) -> Tensor:
    """Return the known semi-transparent area divided by the length of the known alpha edges.

    A cut-out has a width under 1 pixel, so its upsampled edge is steepened to match. Smoke, glass
    and soft shadows have a large one, and are left as they are.
    """
    alpha, is_valid = crops.image[:, -1:], crops.upload_valid_fraction()
    area = (4 * alpha * (1 - alpha)).sum((2, 3), keepdim=True)
    length = sum(
        (alpha.diff(dim=axis).abs() * (is_valid.diff(dim=axis) == 0)).sum((2, 3), keepdim=True)
        for axis in (2, 3)
    )
    return area / (length + 1e-6)
