"""The pixel-wise dense detector: a global critic and a map at every level (Eq. 5, 6)."""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blocks import FromRgb, ResidualBlock, apply_spectral_norm, make_conv
from .config import DetectorConfig
from .pyramid import build_image_pyramid, downsample_average, resize_like

DETAIL_FLOOR = 3 / 255  # one 8-bit level in each of three channels


class DetectorOutput(NamedTuple):
    """Logits; higher means more likely real."""

    critic: Tensor  # (B,1,h,w), on the coarsest grid
    maps: list[Tensor]  # (B,1,H,W) at each level, fine to coarse


def _make_layer(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(make_conv(inputs, outputs), nn.LeakyReLU(0.2))


def _compute_laplacian(image: Tensor) -> Tensor:
    wide = F.pad(image, (1, 1, 1, 1), mode="replicate")
    around = wide[..., 2:, 1:-1] + wide[..., :-2, 1:-1] + wide[..., 1:-1, 2:] + wide[..., 1:-1, :-2]
    return image.sub(around, alpha=0.25)


def _describe_high_frequencies(image: Tensor) -> list[Tensor]:
    """Return the Laplacian and its log magnitude, scaled to resolve one 8-bit level."""
    detail = 64 * _compute_laplacian(image)
    size = detail.abs()
    return [2 * detail / (size + 1), (size.mean(1, keepdim=True) + 0.1).log()]


def build_detector_pyramid(maps: Tensor, config: DetectorConfig) -> list[Tensor]:
    """Return `maps` (B,C,H,W) at the size of each of the detector's levels, fine to coarse."""
    return build_image_pyramid(downsample_average(maps, config.input_stride), config.levels)


def build_detector_inputs(image: Tensor, hole: Tensor, config: DetectorConfig) -> list[Tensor]:
    """Return the levels for `image` (B,3,H,W). `hole` (B,1,H,W) is 0 if the mask is unknown."""
    parts = [image]
    if config.hints:
        red, green, blue = image.split(1, 1)
        parts += [hole, _compute_laplacian(red + green + blue).abs_()]
    # Arithmetic on interleaved channels is slow.
    finest = torch.cat([downsample_average(x, config.input_stride).contiguous() for x in parts], 1)
    return build_image_pyramid(finest, config.levels)


class DenseDetector(nn.Module):
    masked_offset: Tensor  # with `hints`: calibration adds it to the finest logits in the mask

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        self.config = config
        widths = config.widths[: config.levels]
        # The finest level reads its image with all its width; the others join the level below.
        embeds = [widths[0], *(16 for _ in widths[1:])]
        channels = 3 + 4 * config.grain + 2 * config.hints
        self.from_rgb = nn.ModuleList(FromRgb(channels, width, config.cell) for width in embeds)
        self.down = nn.ModuleList([_make_layer(widths[0], widths[0])])
        self.down.extend(
            nn.Sequential(_make_layer(fine + embed, coarse), _make_layer(coarse, coarse))
            for (fine, coarse), embed in zip(pairwise(widths), embeds[1:], strict=True)
        )
        self.critic = nn.Sequential(
            _make_layer(widths[-1], widths[-1]), make_conv(widths[-1], 1, 1)
        )
        self.up = nn.ModuleList(make_conv(coarse, fine, 1) for fine, coarse in pairwise(widths))
        self.review = nn.ModuleList(
            ResidualBlock(width) if above < config.reviewed_levels else nn.Identity()
            for above, width in enumerate(reversed(widths))
        )
        self.to_confidence = nn.ModuleList(make_conv(width, 1, 1) for width in widths)
        if config.hints:
            self.register_buffer("masked_offset", torch.zeros(1))
        if config.spectral_norm:
            apply_spectral_norm(self)
        else:
            for layer in self.down.modules():
                if isinstance(layer, nn.Conv2d):
                    nn.init.kaiming_uniform_(layer.weight, 0.2)

    def forward(self, levels: list[Tensor]) -> DetectorOutput:
        """Score the levels of `build_detector_inputs`. Without `hints`, they are RGB in 0..1."""
        stages: list[Tensor] = []
        for from_rgb, down, level in zip(self.from_rgb, self.down, levels, strict=True):
            parts = [level[:, :3] * 2 - 1]
            if self.config.grain:
                parts += _describe_high_frequencies(parts[0])
            if self.config.hints:
                parts += [2 * level[:, 3:4], (level[:, 4:] / DETAIL_FLOOR).log1p()]
            embedded = from_rgb(torch.cat(parts, 1))
            if stages:
                embedded = torch.cat([F.avg_pool2d(stages[-1], 2), embedded], 1)  # Eq. 5
            stages.append(down(embedded))
        # Deep features flow back down, or a fine map would see only a few pixels.
        top, *reviews = self.review
        contexts = [top(stages[-1])]
        for up, review, stage in zip(reversed(self.up), reviews, stages[-2::-1], strict=True):
            joined = F.leaky_relu(stage + resize_like(up(contexts[0]), stage), 0.2)
            contexts.insert(0, review(joined))
        maps = [
            resize_like(head(context).float(), level)  # Eq. 6
            for head, context, level in zip(self.to_confidence, contexts, levels, strict=True)
        ]
        if self.config.hints:
            maps[0] = maps[0] + self.masked_offset * levels[0][:, 3:4]
        return DetectorOutput(self.critic(stages[-1]).float(), maps)
