"""The progressive restoring network (Eq. 1-4)."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from .blocks import (
    Attention,
    FromRgb,
    FusionBlock,
    GeneratorOutput,
    ResidualBlock,
    ToRgb,
    apply_spectral_norm,
    layer_norm_2d,
    make_conv,
)
from .config import ProgressiveConfig
from .merge import MergeBlock
from .pyramid import build_image_pyramid, fill_pull_push, resize_like, zero_masked_pixels
from .transformer import Transformer

NOISE_STD = 0.3  # of the noise that each level reads, relative to images in -1..1


class Spade(nn.Module):
    """Upsamples the coarser features and modulates them by this level's image (Eq. 3)."""

    def __init__(self, coarse_width: int, width: int, config: ProgressiveConfig) -> None:
        super().__init__()
        self.norm = F.instance_norm if config.instance_norm else layer_norm_2d
        self.narrow = make_conv(coarse_width, width, 1)
        self.scale = make_conv(width, width, config.spade_kernel)
        self.shift = make_conv(width, width, config.spade_kernel)

    def forward(self, coarse: Tensor, embedded: Tensor) -> Tensor:
        features = resize_like(self.norm(self.narrow(coarse)), embedded)
        return torch.addcmul(features + self.shift(embedded), features, self.scale(embedded))


class PixelShuffleSpade(nn.Module):
    """`Spade` with learned upsampling, which can place an edge inside a coarse cell."""

    def __init__(self, coarse_width: int, width: int, config: ProgressiveConfig) -> None:
        super().__init__()
        self.upsample = make_conv(coarse_width, 4 * width, 1)
        self.modulation = make_conv(width, 2 * width, config.spade_kernel)
        with torch.no_grad():  # ICNR: starts as nearest-neighbor upsampling
            for parameter in self.upsample.parameters():
                for phase in parameter[width:].split(width):
                    phase.copy_(parameter[:width])

    def forward(self, coarse: Tensor, embedded: Tensor) -> Tensor:
        cells = self.upsample(layer_norm_2d(coarse))
        features = rearrange(cells, "b (i j c) h w -> b (h i) (w j) c", i=2, j=2)
        features = F.layer_norm(features, features.shape[3:]).permute(0, 3, 1, 2)
        scale, shift = self.modulation(embedded).chunk(2, 1)
        return torch.addcmul(shift + embedded, features, 1 + scale)


class Level(nn.Module):
    """FromRGB, the up-sample block and ToRGB of one resolution."""

    def __init__(self, index: int, config: ProgressiveConfig) -> None:
        super().__init__()
        width = config.widths[index]
        above = config.levels - 1 - index
        self.from_rgb = FromRgb(4 + config.noise_channels, width, config.cell, config.coordinates)
        spade_class = PixelShuffleSpade if config.pixel_shuffle else Spade
        self.spade = spade_class(config.widths[index + 1], width, config) if above else None
        self.transformer = Transformer(width, config.transformer_blocks[index])
        self.body = nn.Sequential()
        for block in range(config.blocks[index]):
            self.body.append(ResidualBlock(width, normalized=not config.instance_norm))
            if block == 0 and above < config.attention_levels:
                self.body.append(Attention(width))
        if above < config.fusion_levels:
            self.body.append(FusionBlock(width, config.instance_norm))
        self.to_rgb = ToRgb(width, config.cell, config.residual)

    def forward(
        self,
        image: Tensor,
        hole: Tensor,
        noise: Tensor | None,
        coarse: Tensor | None,
        context: Tensor | None,
        position_scale: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        inputs = [image, hole] if noise is None else [image, hole, noise]
        features = self.from_rgb(torch.cat(inputs, 1))
        if context is not None:
            features = features + context
        if self.spade:
            features = self.spade(coarse, features)
        features = self.body(self.transformer(features, position_scale))
        return features, self.to_rgb(features, image, hole)


class ContextPath(nn.Module):
    """Strided features of the full-size input, so that coarse levels know of thin lines."""

    def __init__(self, config: ProgressiveConfig) -> None:
        super().__init__()
        widths = config.widths[: config.levels]
        self.from_rgb = FromRgb(4, widths[0], config.cell)
        self.down = nn.ModuleList(
            make_conv(fine, coarse, stride=2) for fine, coarse in pairwise(widths)
        )
        self.blocks = nn.ModuleList(ResidualBlock(width) for width in widths[1:])

    def forward(self, image: Tensor, hole: Tensor) -> list[Tensor]:
        features = [self.from_rgb(torch.cat([image, hole], 1))]
        for down, block in zip(self.down, self.blocks, strict=True):
            features.append(block(layer_norm_2d(down(features[-1]))))
        return features


class ProgressiveGenerator(nn.Module):
    """Fills a hole from the coarsest level to the finest, then merges the levels."""

    def __init__(self, config: ProgressiveConfig) -> None:
        super().__init__()
        self.config = config
        self.context = ContextPath(config) if config.context_path else None
        self.levels = nn.ModuleList(Level(index, config) for index in range(config.levels))
        self.merge = MergeBlock(config) if config.merge else None
        if config.spectral_norm:
            apply_spectral_norm(self)

    def forward(
        self,
        image: Tensor,
        hole: Tensor,
        noise: Tensor | None = None,
        position_scale: Tensor | None = None,
    ) -> GeneratorOutput:
        """Fill `image` (B,3,H,W), in 0..1, where `hole` (B,1,H,W) is 1. The rest of `hole` is 0.

        Inputs and outputs are fp32 whatever the dtype of the weights. `noise` is unit normal,
        (B or 1, noise_channels, H, W); the default is a fixed sample, drawn on the CPU. The scalar
        `position_scale` multiplies attention positions: training varies it, so that the
        generator works at sizes other than the crop's.
        """
        count = self.config.levels
        knowns = build_image_pyramid(zero_masked_pixels(image * 2 - 1, hole), count)
        holes = build_image_pyramid(hole, count)
        noises = self._build_noise_pyramid(noise, hole)
        start = fill_pull_push(knowns[0], 1 - hole) if self.config.residual else knowns[0]
        contexts = self.context(start, hole) if self.context else [None] * count
        levels: list[Tensor] = []
        features = None
        for index in reversed(range(count)):
            if levels:  # Eq. 2
                upsampled = resize_like(levels[0], holes[index])
                given = torch.addcmul(knowns[index], holes[index], upsampled)
            else:
                given = F.avg_pool2d(start, 1 << index)
            features, level = self.levels[index](
                given, holes[index], noises[index], features, contexts[index], position_scale
            )
            levels.insert(0, level)
        merged = self.merge(levels, hole) if self.merge else levels[0]
        return GeneratorOutput([(level + 1) / 2 for level in levels], (merged + 1) / 2)

    def _build_noise_pyramid(self, noise: Tensor | None, hole: Tensor) -> list[Tensor | None]:
        """The noise inside the hole, with a standard deviation of `NOISE_STD` at every level."""
        if not self.config.noise_channels:
            return [None] * self.config.levels
        if noise is None:
            shape = (1, self.config.noise_channels, *hole.shape[2:])
            rng = torch.Generator().manual_seed(0)
            noise = torch.randn(shape, generator=rng, device="cpu").to(hole)
        pyramid = build_image_pyramid(noise * hole, self.config.levels)
        return [level * (NOISE_STD * 2**index) for index, level in enumerate(pyramid)]
