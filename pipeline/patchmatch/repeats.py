"""Continue bricks, railings and rows of windows by copying from whole periods away."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.pyramid import apply_low_pass, fill_pull_push, resize_like
from ..tensor_ops import get_size
from .periods import Pattern, extract_pattern, find_transforms, warp_maps

MAX_PIXELS = 200 * 200  # at which periods are searched
MIN_HOLE_SIZE = 16  # pixels; patches alone continue a pattern across a narrower hole
EVIDENCE_RADIUS = 40  # pixels into the hole over which the fit at the boundary counts
FIT_SHARPNESS = 14  # inverse temperature of the weights of the copies
GUIDE_ERROR_WEIGHT = 2  # against a copy that contradicts the smooth fill
AGREEMENT_SIZE = 12  # pixels
TONE_SIZE = 16  # pixels
# Each range maps a measure linearly to a certainty from 0 to 1.
FIT_RANGE = (0.45, 0.7)  # correlation with the boundary
AGREEMENT_RANGE = (0.3, 0.6)  # correlation between the copies, in the hole
COVERAGE_RANGE = (0.05, 0.15)  # certain fraction of the hole; less is chance
TONE_RANGE = (0.4, 0.7)  # contrast / (contrast + squared error in tone)


def continue_patterns(image: Tensor, is_usable: Tensor, is_target: Tensor) -> tuple[Tensor, Tensor]:
    """Return `image` with periodic patterns continued, and each pixel's certainty of one."""
    image, certainty = image.clone(), torch.zeros_like(is_target)
    is_wide = (F.avg_pool2d(is_target, min(MIN_HOLE_SIZE, *get_size(image))) == 1).flatten(1)
    for index in is_wide.any(1).nonzero()[:, 0].tolist():
        crop = slice(index, index + 1)
        image[crop], certainty[crop] = _continue_crop(image[crop], is_usable[crop], is_target[crop])
    return image, certainty


def _continue_crop(image: Tensor, is_usable: Tensor, is_target: Tensor) -> tuple[Tensor, Tensor]:
    unchanged = image, torch.zeros_like(is_target)
    scale = math.ceil(math.sqrt(is_target.numel() / MAX_PIXELS))
    size = [max(4, length // scale) for length in get_size(image)]
    maps = torch.cat([image, is_usable, is_target], 1)
    small = F.interpolate(maps, size, mode="bilinear", antialias=True)
    pattern = extract_pattern(small[:, :-2], (small[:, -2:-1] > 0.99).float(), small[:, -1:])
    transforms = find_transforms(pattern)
    if not len(transforms):
        return unchanged
    weights, certainty = _weigh_copies(pattern, transforms)
    coverage = (certainty * pattern.is_target).sum() / pattern.is_target.sum()
    if coverage < COVERAGE_RANGE[0]:
        return unchanged
    weights, lighting = _match_guide(small[:, :-2], pattern.is_known, transforms, weights)
    source = torch.cat([image * is_usable, is_usable], 1)
    total = torch.zeros_like(source)
    for transform, weight in zip(transforms.split(1), weights.split(1), strict=True):
        total += warp_maps(source, transform) * resize_like(weight, image)
    copied = total[:, :-1] / total[:, -1:].clamp_min(1e-6) + resize_like(lighting, image)
    copied = torch.lerp(image, copied, (4 * total[:, -1:]).clamp_max(1))
    certainty = resize_like(certainty * _ramp(coverage, COVERAGE_RANGE), image) * is_target
    certainty *= _compare_tones(copied, image, TONE_SIZE * scale)
    return torch.lerp(image, copied, certainty), certainty


def _ramp(values: Tensor, bounds: tuple[float, float]) -> Tensor:
    return ((values - bounds[0]) / (bounds[1] - bounds[0])).clamp(0, 1)


def _diffuse(maps: Tensor) -> Tensor:
    return apply_low_pass(apply_low_pass(maps, EVIDENCE_RADIUS // 2), EVIDENCE_RADIUS // 2 + 3)


def _measure_fit(copies: Tensor, is_valid: Tensor, pattern: Pattern) -> Tensor:
    """Return each copy's correlation with the nearby boundary. Little evidence gives 0."""
    weight, signal = pattern.boundary_weight * is_valid, pattern.high_pass
    terms = [2 * weight * copies * signal, weight * (copies.square() + signal.square())]
    product, energy = _diffuse(torch.cat(terms, 1)).split(1, 1)
    mean_product, mean_energy = (0.1 * term.mean((2, 3), keepdim=True) for term in terms)
    floor = 0.1 * _diffuse(pattern.boundary_weight) + 1e-6
    return (product + mean_product) / (energy + mean_energy + floor)


def _weigh_copies(pattern: Pattern, transforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return each copy's weight (K,1,h,w), and the certainty (1,1,h,w) of their mean."""
    interior = pattern.is_known * (2 * apply_low_pass(pattern.is_known, 4) - 1).clamp_min(0)
    maps = torch.cat([pattern.high_pass, interior], 1)
    copies, is_valid = warp_maps(maps, transforms).split(1, 1)
    fits = _measure_fit(copies, is_valid, pattern)
    weights = is_valid * (FIT_SHARPNESS * fits).exp()
    weights = weights / (weights.sum(0) + 1)
    weighted = weights * copies
    # Each copy's product with itself is left out, so that a single copy has no support.
    cross_terms = weighted.sum(0, keepdim=True).square() - weighted.square().sum(0)
    energy = (weighted * copies * (1 - weights)).sum(0, keepdim=True)
    cross_terms, energy = (apply_low_pass(x, AGREEMENT_SIZE) for x in (cross_terms, energy))
    agreement = _ramp(cross_terms / (energy + 0.02), AGREEMENT_RANGE)
    return weights, apply_low_pass(_ramp((weights * fits).sum(0), FIT_RANGE) * agreement, 4)


def _match_guide(
    image: Tensor, is_known: Tensor, transforms: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return weights that favor the copies nearest `image`, and the lighting that they lack."""
    copies = warp_maps(torch.cat([image, is_known], 1), transforms)
    maps = image - copies[:, :-1], is_known
    differences, overlap = (F.avg_pool2d(x * copies[:, -1:], 4) for x in maps)
    lighting = fill_pull_push(differences * overlap, overlap)
    errors = resize_like((differences - lighting).square().mean(1, keepdim=True), image)
    weights = weights * (-GUIDE_ERROR_WEIGHT * errors / ((weights * errors).sum(0) + 1e-3)).exp()
    weights = weights / (weights.sum(0) + 1e-9)
    return weights, (weights * resize_like(lighting, image)).sum(0, keepdim=True)


def _compare_tones(copied: Tensor, guide: Tensor, size: int) -> Tensor:
    """Return 1 where `copied` has the tones of `guide`, and 0 where they differ by its contrast."""
    tone = apply_low_pass(copied, size)
    error = (tone - apply_low_pass(guide, size)).square().mean(1, keepdim=True)
    contrast = apply_low_pass((copied - tone).square().mean(1, keepdim=True), size)
    return _ramp(contrast / (contrast + error + 1e-6), TONE_RANGE)
