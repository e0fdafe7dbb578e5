"""Blend fills into the output. Pixels with a blend weight of 0 are never changed."""

import numpy as np
import torch
from torch import Tensor

from ..models.pyramid import fill_pull_push
from .holes import Holes
from .morphology import OPAQUE
from .tensor_ops import Box, has_alpha, premultiply_alpha, unpremultiply_alpha, upload


class Canvas:
    """A frame in progress. Later crops see what earlier ones filled."""

    def __init__(self, image: Tensor, holes: Holes, guide: Tensor | None) -> None:
        """`image` (C,H,W) starts as a copy of the input, and is modified in place."""
        self.image, self.holes, self.guide = image, holes, guide
        self.pending_weights = holes.weights.copy()  # 0 where nothing remains to be filled
        self.has_transparency = has_alpha(image) and bool(
            ((image[-1] != 1) & upload(holes.weights == 0, image.device)).any()
        )

    def avoid(self, avoid_mask: np.ndarray) -> None:
        """Exclude `avoid_mask` (H,W) from the growth and the sources. Call before any fill."""
        self.holes = self.holes.add_avoided(avoid_mask)
        self.pending_weights = self.holes.weights.copy()

    def composite(self, fill: Tensor, box: Box, is_selected: np.ndarray) -> None:
        """Blend `fill`, which broadcasts to (C,h,w), into the selected pixels (h,w) of `box`."""
        target, weights = self.image[:, *box], self.pending_weights[box] * is_selected
        self.pending_weights[box] -= weights
        weight = upload(weights, target.device).to(fill.dtype) / OPAQUE
        background = target.to(fill.dtype)
        if self.has_transparency:  # invisible colors must not tint the feather
            pair = premultiply_alpha(background), premultiply_alpha(fill)
            feathered = unpremultiply_alpha(torch.lerp(*pair, weight))
        else:
            feathered = torch.lerp(background, fill, weight)
        # Selecting instead of blending keeps NaN under the mask out of the result.
        blended = torch.where(weight < 1, feathered, fill).to(target.dtype)
        torch.where(weight > 0, blended, target, out=target)


def correct_seam(fill: Tensor, image: Tensor, is_known: Tensor) -> Tensor:
    """Paste `fill` into `image`, and carry its error on the known pixels into the hole."""
    correction = fill_pull_push((image - fill) * is_known, is_known.float())
    return torch.where(is_known, image, fill + correction)
