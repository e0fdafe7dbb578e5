"""Complete downsampled crops with the generator."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..models.checkpoint import InpaintingGenerator
from ..models.external import ExternalGenerator
from .crops import CropBatch
from .tensor_ops import get_size, has_alpha, premultiply_alpha, to_rgb, upload

# Completes an RGB image in 0..1, given its crops' masks, the image, the hole and a random state.
type FillModel = Callable[[CropBatch, Tensor, Tensor, torch.Generator], "CoarseFill"]

MIN_VALID_FRACTION = 0.6  # a coarse pixel with less is a hole: the mean of its valid part is biased
MIN_VISIBLE_ALPHA = 0.02  # below it, the color of an 8-bit pixel is mostly rounding error
TONE_KNOT_COUNT = 9  # of the piecewise linear curve from brightness to chroma
TONE_SAMPLE_COUNT = 2**15
CHROMA_HEADROOM = 1.5  # the sample can miss the most saturated pixels


class CoarseFill(NamedTuple):
    image: Tensor  # (B,C,h,w), complete, and premultiplied if the crops are
    levels: list[Tensor]  # the crops at each of the generator's levels, coarse to fine
    source_offsets: Tensor | None = None  # (B,2,h,w), to where each pixel was copied from


def run_generator(
    generator: InpaintingGenerator | ExternalGenerator,
    _: CropBatch,
    image: Tensor,
    hole: Tensor,
    rng: torch.Generator,
) -> CoarseFill:
    shape = (1, generator.config.descriptor.noise_channels, *image.shape[2:])
    noise = torch.randn(shape, generator=rng, device="cpu").numpy()
    output = generator(image, hole, upload(noise, image.device))
    return CoarseFill(output.image, output.levels[::-1])


def predict_coarse_fill(model: FillModel, crops: CropBatch, seed: int) -> CoarseFill:
    valid_fraction = crops.upload_valid_fraction()
    is_known = valid_fraction > MIN_VALID_FRACTION * valid_fraction.amax((2, 3), keepdim=True)
    image = crops.image / valid_fraction
    if not has_alpha(image):
        return _complete(model, crops, image, is_known, seed)
    if crops.is_premultiplied:
        # Invisible pixels are hidden from the model, as holes are.
        color, alpha = image[:, :-1] / image[:, -1:], image[:, -1:]
        fill = _complete(model, crops, color, is_known & (alpha > MIN_VISIBLE_ALPHA), seed)
        alpha = _complete(model, crops, alpha, is_known, seed).image
        return fill._replace(image=premultiply_alpha(torch.cat([fill.image, alpha], 1)))
    fill = _complete(model, crops, image[:, :-1], is_known, seed)
    return fill._replace(image=torch.cat([fill.image, torch.ones_like(valid_fraction)], 1))


def _complete(
    model: FillModel, crops: CropBatch, image: Tensor, is_known: Tensor, seed: int
) -> CoarseFill:
    """Complete `image` (B,1 or 3,h,w), which may hold NaN where it is not known."""
    image = torch.where(is_known, image, 0)
    # Values outside 0..1 are mapped into the model's range and back.
    offset = image.amin((1, 2, 3), keepdim=True).clamp_max(0)
    span = image.amax((1, 2, 3), keepdim=True).clamp_min(1) - offset
    image = (image - offset * is_known) / span
    output = model(crops, to_rgb(image), (~is_known).float(), create_rng(seed))
    fill = output.image.clamp(0, 1)
    fill = _limit_chroma(fill, image, is_known) if image.shape[1] == 3 else fill.mean(1, True)
    fill = torch.where(is_known, image, fill)
    return CoarseFill(
        torch.addcmul(offset, fill, span), [*output.levels, fill], output.source_offsets
    )


def _limit_chroma(fill: Tensor, image: Tensor, is_known: Tensor) -> Tensor:
    """Keep `fill` as close to the tone curve of `image` as the known pixels are.

    A gray or sepia image lies on one curve, so its fill does too. A colorful one is unaffected.
    """
    step = 1 + math.prod(get_size(image)) // TONE_SAMPLE_COUNT | 1  # odd, so that rows differ
    is_known = is_known.flatten(2)[..., ::step]
    _, chroma, basis = _split_tone(image.flatten(2)[..., ::step])
    # The constant term gives a knot with no known pixels the mean chroma.
    weights = (basis + 1e-6) * is_known
    knot_chroma = chroma @ weights.mT / weights.sum(2)[:, None].clamp_min(1e-12)
    deviation = (chroma - knot_chroma @ basis) * is_known
    limits = (CHROMA_HEADROOM * limit for limit in deviation.aminmax(dim=2, keepdim=True))

    brightness, chroma, basis = _split_tone(fill.flatten(2))
    curve = knot_chroma @ basis
    red, blue = (curve + (chroma - curve).clamp(*limits)).unbind(1)
    green = brightness - (red + blue) / 3
    return torch.stack([green + red, green, green + blue], 1).view(fill.shape)


def _split_tone(pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the brightness (B,N), chroma (B,2,N) and knot weights (B,K,N) of `pixels` (B,3,N)."""
    red, green, blue = pixels.contiguous().unbind(1)
    brightness = (red + green + blue) / 3
    knots = torch.arange(TONE_KNOT_COUNT, device=pixels.device, dtype=pixels.dtype)[:, None]
    basis = (brightness[:, None] * (TONE_KNOT_COUNT - 1) - knots).abs_().neg_().add_(1).relu_()
    return brightness, torch.stack([red - green, blue - green], 1), basis  # exactly 0 for gray


def create_rng(seed: int) -> torch.Generator:
    """Return a CPU generator. Torch reads only 32 bits of a seed, so the high ones are mixed in."""
    return torch.Generator().manual_seed(seed + (seed >> 32) * 0x9E3779B1 & 0xFFFFFFFF)
