"""Layers that the networks share."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import spectral_norm


class GeneratorOutput(NamedTuple):
    """A generator's raw output, nominally in 0..1: neither clamped nor composited."""

    levels: list[Tensor]  # fine to coarse
    image: Tensor


def make_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Conv2d:
    """A convolution padded so that the output size is the input size divided by `stride`."""
    padding = dilation * (kernel_size // 2)
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation)


def zero_init(layer: nn.Conv2d) -> nn.Conv2d:
    """Zero the parameters of `layer`, so that its residual block starts as the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def apply_spectral_norm(network: nn.Module) -> None:
    """Initialize every convolution from N(0, 1), as the paper does, and spectrally normalize it."""
    for layer in list(network.modules()):
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight)
            spectral_norm(layer)


def remove_spectral_norm(network: nn.Module) -> None:
    """Replace each normalized weight by its current value, in place. Idempotent."""
    for layer in list(network.eval().modules()):
        if parametrize.is_parametrized(layer, "weight"):
            parametrize.remove_parametrizations(layer, "weight")


def layer_norm_2d(features: Tensor) -> Tensor:
    """Layer normalization over the channels of (B,C,H,W), without affine parameters."""
    return F.layer_norm(features.permute(0, 2, 3, 1), features.shape[1:2]).permute(0, 3, 1, 2)


class FromRgb(nn.Module):
    """Pixels to features, one for each `cell` by `cell` square; optionally with coordinates."""

    def __init__(self, channels: int, width: int, cell: int, coordinates: bool = False) -> None:
        super().__init__()
        self.cell = cell
        self.coordinates = coordinates
        self.conv = make_conv(channels * cell**2 + 2 * coordinates, width)

    def forward(self, pixels: Tensor) -> Tensor:
        assert self.conv.bias is not None
        cells = F.pixel_unshuffle(pixels, self.cell)
        if self.coordinates:
            axes = [torch.linspace(-1, 1, size, device=cells.device) for size in cells.shape[-2:]]
            grid = torch.stack(torch.meshgrid(*axes, indexing="ij"))
            cells = torch.cat([cells, grid.expand(len(cells), -1, -1, -1)], 1)
        return F.silu(self.conv(cells.to(self.conv.bias.dtype, memory_format=torch.channels_last)))


class ToRgb(nn.Module):
    """Features to pixels in -1..1, or to a correction of them."""

    def __init__(self, width: int, cell: int, residual: bool) -> None:
        super().__init__()
        self.cell = cell
        self.residual = residual
        self.conv = make_conv(width, 3 * cell**2)
        if residual:
            zero_init(self.conv)

    def forward(self, features: Tensor, base: Tensor, hole: Tensor) -> Tensor:
        pixels = F.pixel_shuffle(self.conv(features), self.cell).float()
        if not self.residual:
            return pixels.tanh()
        # Scale the residual by 1 / sqrt(fan_in), where fan_in = 9 * in_channels. Unscaled, each
        # optimizer step changes the output so much that the activations collapse to zero.
        return torch.addcmul(base, hole, pixels, value=(9 * self.conv.in_channels) ** -0.5)


class ResidualBlock(nn.Module):
    def __init__(self, width: int, normalized: bool = True) -> None:
        super().__init__()
        self.normalized = normalized
        self.first = make_conv(width, width)
        self.second = zero_init(make_conv(width, width))

    def forward(self, features: Tensor) -> Tensor:
        inner = self.first(features)
        return features + self.second(F.silu(layer_norm_2d(inner) if self.normalized else inner))


class Attention(nn.Module):
    """Self-attention over a coarse level, so that it sees its whole crop at any size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // 32 if width % 32 == 0 else 1
        self.project = make_conv(width, 3 * width, 1)
        self.out = zero_init(make_conv(width, width, 1))

    def forward(self, features: Tensor) -> Tensor:
        projected = self.project(layer_norm_2d(features))
        query, key, value = rearrange(
            projected, "b (t n c) h w -> t b n (h w) c", t=3, n=self.heads
        )
        mixed = F.scaled_dot_product_attention(query, key, value)
        mixed = rearrange(mixed, "b n (h w) c -> b h w (n c)", h=features.shape[2])
        return features + self.out(mixed.permute(0, 3, 1, 2))


class FusionBlock(nn.Module):
    """DMFN's dense multi-scale fusion block, as its paper draws it."""

    def __init__(self, width: int, instance_norm: bool = True) -> None:
        super().__init__()
        narrow = width // 4
        self.instance_norm = instance_norm
        self.reduce = make_conv(width, narrow)
        self.branches = nn.ModuleList(make_conv(narrow, narrow, dilation=d) for d in (1, 2, 4, 8))
        self.combine = nn.ModuleList(make_conv(narrow, narrow) for _ in range(3))
        self.fuse = (
            make_conv(width, width, 1) if instance_norm else zero_init(make_conv(width, width, 1))
        )

    def _norm(self, features: Tensor) -> Tensor:
        return F.instance_norm(features) if self.instance_norm else layer_norm_2d(features)

    def forward(self, features: Tensor) -> Tensor:
        reduced = F.relu(self._norm(self.reduce(features)))
        first, *others = (F.relu(self._norm(branch(reduced))) for branch in self.branches)
        scales = [first]
        for combine, sparse in zip(self.combine, others, strict=True):
            scales.append(combine(scales[-1] + sparse))
        fused = self.fuse(F.relu(self._norm(torch.cat(scales, 1))))
        return features + (self._norm(fused) if self.instance_norm else fused)
