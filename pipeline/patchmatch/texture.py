"""Estimate and match texture energy. Without it, a blurry fill would select blurry patches."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.pyramid import apply_low_pass, downsample_average, resize_like

CELL_SIZE = 4  # pixels
SAMPLE_COUNT = 36 * 36
COLOR_BANDWIDTH = 0.25  # as a fraction of the crop's contrast
SPATIAL_BANDWIDTH = 0.06  # as a fraction of its long side
MEAN_EXPONENT = 0.7  # below 1, so that one hard edge does not dominate its neighborhood
MAX_GAIN = 2
ENERGY_FLOOR = 2e-3


def estimate_texture_energy(image: Tensor, is_unknown: Tensor) -> Tensor:
    """Return local gradient magnitudes (B,1,H,W), predicted by color and position if unknown."""
    is_known = (1 - is_unknown[..., 1:, 1:]) * (1 - is_unknown[..., :-1, :-1])
    is_known = F.pad(is_known, (0, 1, 0, 1))
    maps = _compute_gradient_magnitude(image) * is_known, is_known, image
    measured, known_fraction, color = (F.avg_pool2d(x, CELL_SIZE) for x in maps)
    powered = known_fraction * (measured / known_fraction.clamp_min(1e-6)) ** MEAN_EXPONENT
    step = math.ceil(math.sqrt(math.prod(measured.shape[2:]) / SAMPLE_COUNT))
    sums, weight, color = (downsample_average(x, step) for x in (powered, known_fraction, color))

    size = weight.shape[2:]
    axes = [torch.arange(length, device=image.device) / max(size) for length in size]
    position = torch.stack(torch.meshgrid(*axes, indexing="ij")).expand(len(image), -1, -1, -1)
    color = color - color.mean((2, 3), keepdim=True)
    contrast = color.square().mean((2, 3), keepdim=True).sqrt().mean(1, keepdim=True) + 0.01
    features = torch.cat([color / (COLOR_BANDWIDTH * contrast), position / SPATIAL_BANDWIDTH], 1)
    features = features.flatten(2).mT
    prior = weight.flatten(2).log().clamp_min(-1e4) - features.square().sum(2)[:, None] / 2
    logits = torch.baddbmm(prior, features, features.mT)
    # Subnormal weights would slow a CPU many times over.
    kernel = logits.sub_(logits.amax(2, keepdim=True)).clamp_min_(-30).softmax(2)
    predicted = (kernel @ (sums / weight.clamp_min(1e-6)).flatten(2).mT) ** (1 / MEAN_EXPONENT)
    predicted = resize_like(predicted.view_as(weight), measured)
    return resize_like(measured + (1 - known_fraction) * predicted, image)


def match_texture_energy(image: Tensor, expected: Tensor, hole: Tensor) -> Tensor:
    """Amplify the finest band in `hole` where its gradient magnitude is below `expected`."""
    return _amplify(image, expected, _compute_gradient_magnitude(image), ENERGY_FLOOR, hole)


def restore_high_frequencies(image: Tensor, reference: Tensor, hole: Tensor) -> Tensor:
    """Amplify the finest band in `hole` where it is weaker than that of `reference`."""
    expected, actual = (hole * _high_pass(x).abs().mean(1, True) for x in (reference, image))
    return _amplify(image, expected, actual, ENERGY_FLOOR / 20, hole)


def _compute_gradient_magnitude(image: Tensor) -> Tensor:
    gray = sum(image.split(1, 1), torch.zeros(())) / image.shape[1]
    return F.pad(gray.diff(dim=2).abs(), (0, 0, 0, 1)) + F.pad(gray.diff(dim=3).abs(), (0, 1))


def _high_pass(image: Tensor) -> Tensor:
    return image - apply_low_pass(image, 2)


def _amplify(image: Tensor, expected: Tensor, actual: Tensor, floor: float, hole: Tensor) -> Tensor:
    expected, actual = (downsample_average(x, 8) + floor for x in (expected, actual))
    extra_gain = resize_like((expected / actual).clamp(1, MAX_GAIN) - 1, image) * hole
    return torch.addcmul(image, extra_gain, _high_pass(image))
