"""Run the generator at a reduced size, with the trend of a smooth crop removed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.blocks import GeneratorOutput
from ...models.checkpoint import InpaintingGenerator
from ...models.pyramid import build_image_pyramid
from ..tensor_ops import get_size

MIN_KNOWN_FRACTION = 0.6  # of a downsampled pixel; with less it is a hole
TARGET_CONTRAST = 0.1  # standard deviation to which a smooth crop is stretched
MAX_GAIN = 16
MIN_EXPLAINED_VARIANCE = 0.94  # by the trend, for a crop to count as smooth


def predict_smooth_fill(
    generator: InpaintingGenerator, image: Tensor, hole: Tensor, scale: float
) -> GeneratorOutput:
    """Fill `image` (B,3,H,W), which is 0 in `hole`, at 1 / `scale` of its size and upsample it."""
    descriptor = generator.config.descriptor
    multiple = descriptor.size_multiple
    size = [
        max(round(x / scale / multiple) * multiple, descriptor.min_size) for x in get_size(hole)
    ]
    small = F.interpolate(torch.cat([image, 1 - hole], 1), size, mode="bilinear", antialias=True)
    small, weight = small[:, :3] / small[:, 3:].clamp_min(1e-6), small[:, 3:]
    is_known = (weight > MIN_KNOWN_FRACTION * weight.amax((2, 3), keepdim=True)).float()

    # Stretching a smooth crop shrinks the generator's errors in it.
    mean, trend = _compute_mean(small, is_known), _fit_trend(small, is_known)
    variances = [_compute_variance(small - base, is_known) for base in (trend, mean)]
    excess = 1 - variances[0] / variances[1] - MIN_EXPLAINED_VARIANCE
    base = torch.lerp(mean, trend, (2 * excess / (1 - MIN_EXPLAINED_VARIANCE)).clamp(0, 1))
    gain = (TARGET_CONTRAST * _compute_variance(small - base, is_known).rsqrt()).clamp(1, MAX_GAIN)
    output = generator(mean + gain * (small - base), 1 - is_known)
    fill = torch.lerp(base + (output.image - mean) / gain, small, is_known)
    bases = build_image_pyramid(base, len(output.levels))
    levels = [x + (level - mean) / gain for x, level in zip(bases, output.levels, strict=True)]
    return GeneratorOutput(levels, F.interpolate(fill, get_size(hole), mode="bicubic"))


def _compute_mean(maps: Tensor, is_known: Tensor) -> Tensor:
    return (maps * is_known).sum((2, 3), True) / is_known.sum((2, 3), True).clamp_min(1)


def _compute_variance(deviations: Tensor, is_known: Tensor) -> Tensor:
    return _compute_mean(deviations.square().mean(1, keepdim=True), is_known) + 1e-10


def _fit_trend(image: Tensor, is_known: Tensor) -> Tensor:
    """Return the quadratic surface that best fits the known pixels."""
    axes = [torch.linspace(-1, 1, length, device=image.device) for length in get_size(image)]
    y, x = torch.meshgrid(*axes, indexing="ij")
    basis = torch.stack([torch.ones_like(x), x, y, x * x, x * y, y * y]).flatten(1)
    weighted = basis * is_known.flatten(2) / basis.shape[1]
    # The ridge bounds the surface where little is known. Not every device has a solver.
    normal = (weighted @ basis.T).cpu() + torch.diag(torch.tensor([1e-9, *[1e-5] * 2, *[1e-4] * 3]))
    coefficients = torch.linalg.solve_ex(normal, (weighted @ image.flatten(2).mT).cpu()).result
    return (coefficients.nan_to_num().to(image.device).mT @ basis).view(image.shape)
