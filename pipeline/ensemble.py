"""Make several fills of each crop and keep the best parts of each, for `quality="best"`."""

from dataclasses import replace

import torch
from torch import Tensor

from ..models.detector import DenseDetector
from ..models.pyramid import apply_low_pass
from .coarse_fill import CoarseFill, FillModel
from .compositing import correct_seam
from .confidence import predict_logits
from .crops import CropBatch

# Whether each candidate is mirrored, and how deep its hole is taken to be, relatively.
# A model that downsamples for itself draws a shallower hole at a finer scale.
VARIANTS = ((False, 1.0), (True, 1.0), (True, 0.6))
SELECTION_SIZE = 16  # pixels over which the detector's logits are averaged
SELECTION_SHARPNESS = 12  # of the softmax; an even mix of candidates shows ghost edges
TONE_SIZE = 8  # pixels; coarser tones are the mean of all candidates
GRAIN_SIZE = 3  # pixels


def combine_candidates(
    model: FillModel,
    detector: DenseDetector,
    crops: CropBatch,
    image: Tensor,
    hole: Tensor,
    rng: torch.Generator,
) -> CoarseFill:
    """Return, at each position, the candidate that `detector` rates as the most real."""
    candidates = []
    for is_mirrored, depth_factor in VARIANTS:
        variant = replace(crops, depth=crops.depth * depth_factor)
        if is_mirrored:
            candidates.append(_mirror(model(variant.mirror(), image.flip(3), hole.flip(3), rng)))
        else:
            candidates.append(model(variant, image, hole, rng))
    images = torch.stack([x.image.where(hole > 0, image) for x in candidates])
    logits = [apply_low_pass(predict_logits(detector, x), SELECTION_SIZE) for x in images]
    weights = (SELECTION_SHARPNESS * torch.stack(logits)).softmax(0)
    fill = (weights * images).sum(0)
    # Where candidates mix, their independent grain cancels by the norm of the weights.
    grain = fill - apply_low_pass(fill, GRAIN_SIZE)
    fill += (weights.square().sum(0).rsqrt() - 1) * hole * grain
    fill += apply_low_pass(apply_low_pass(images.mean(0) - fill, TONE_SIZE), TONE_SIZE // 2)

    offsets = [x.source_offsets for x in candidates if x.source_offsets is not None]
    selected = None
    if len(offsets) == len(candidates):
        selected = torch.stack(offsets).take_along_dim(weights.max(0, keepdim=True).indices, 0)[0]
    return CoarseFill(correct_seam(fill, image, hole == 0), candidates[0].levels, selected)


def _mirror(fill: CoarseFill) -> CoarseFill:
    """Mirror the image and its source offsets, but not the levels."""
    offsets = fill.source_offsets
    if offsets is not None:
        offsets = offsets.flip(3)
        offsets[:, 1].neg_()
    return CoarseFill(fill.image.flip(3), fill.levels, offsets)
