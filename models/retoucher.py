"""The retoucher: it weighs copied texture against the structure, by place and by scale."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blocks import FromRgb, ResidualBlock, layer_norm_2d, make_conv, zero_init
from .config import RetoucherConfig
from .pyramid import apply_low_pass, build_image_pyramid, build_laplacian_pyramid, resize_like

FILTERS = 6
CONTRAST_SIDE = 16
CONTRAST_FLOOR = 0.005


class Mixer(nn.Module):
    """Corrects one band of detail by a local mix of what is in it, so a flat place stays flat."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.filters = nn.Conv2d(2, FILTERS, 3, padding=1, bias=False)
        self.shares = zero_init(make_conv(width, FILTERS + 2, 1))

    def forward(self, features: Tensor, draft: Tensor, gap: Tensor) -> Tensor:
        shares = resize_like(self.shares(features), draft).float() / 4
        greys = torch.cat([_grey(draft), _grey(gap)], 1)
        filtered = self.filters(greys.to(features.dtype, memory_format=torch.channels_last))
        light = (shares[:, 2:] * filtered).sum(1, keepdim=True)
        return light + shares[:, :1] * draft + shares[:, 1:2] * gap


def _grey(image: Tensor) -> Tensor:
    return (image[:, :1] + image[:, 1:2] + image[:, 2:]) / 3


class Retoucher(nn.Module):
    def __init__(self, config: RetoucherConfig) -> None:
        super().__init__()
        self.config, widths = config, config.widths
        self.from_rgb = FromRgb(8, widths[0], 2)
        self.down = nn.ModuleList(
            make_conv(fine, coarse, stride=2) for fine, coarse in pairwise(widths)
        )
        self.blocks = nn.ModuleList(ResidualBlock(width) for width in widths[1:])
        self.up = nn.ModuleList(make_conv(coarse, fine, 1) for fine, coarse in pairwise(widths))
        self.joins = nn.ModuleList(make_conv(width, width) for width in widths[:-1])
        self.mixers = nn.ModuleList(Mixer(width) for width in (widths[0], *widths))
        self.tints = nn.ModuleList(zero_init(make_conv(width, 3, 1)) for width in widths)

    def _features(self, inputs: Tensor) -> list[Tensor]:
        """Fine to coarse, from half the size down."""
        stages = [self.from_rgb(inputs)]
        for down, block in zip(self.down, self.blocks, strict=True):
            stages.append(block(F.silu(layer_norm_2d(down(stages[-1])))))
        for level in reversed(range(len(self.up))):
            joined = stages[level] + resize_like(self.up[level](stages[level + 1]), stages[level])
            stages[level] = F.silu(self.joins[level](layer_norm_2d(joined)))
        return stages

    def forward(self, draft: Tensor, structure: Tensor, hole: Tensor) -> Tensor:
        """What to add to `draft` (B,3,H,W). It and `structure` agree outside `hole` (B,1,H,W)."""
        gap, detail = structure - draft, draft - apply_low_pass(draft, CONTRAST_SIDE)
        contrast = apply_low_pass(_grey(detail.abs()), CONTRAST_SIDE)
        unit = 0.5 / (contrast + CONTRAST_FLOOR)
        inputs = torch.cat([detail * unit, gap * unit, 2 * hole - 1, 2.5 - unit.log()], 1)
        stages, count = self._features(inputs), len(self.mixers)
        drafts, gaps = (
            build_laplacian_pyramid(draft, count + 1),
            build_laplacian_pyramid(gap, count),
        )
        contrasts, change = build_image_pyramid(contrast, count), torch.zeros_like(gaps[-1])
        for level in reversed(range(1, count)):
            features = stages[level - 1]
            change = change + self.mixers[level](features, drafts[level], gaps[level])
            change = change + self.tints[level - 1](features) * (contrasts[level] / 10)
            change = resize_like(change, gaps[level - 1])
        return hole * (change + self.mixers[0](stages[0], drafts[0], gaps[0]))
