"""The merge block: structure transfer from each level to the next finer one (Eq. 7-11)."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from .blocks import FromRgb, ToRgb, make_conv
from .config import ProgressiveConfig


class StructureTransfer(nn.Module):
    """Sums the coarser context into one small matrix and applies it to each finer query."""

    def __init__(self, coarse_width: int, width: int) -> None:
        super().__init__()
        # A bias on the keys would cancel in the softmax.
        self.keys = nn.Conv2d(coarse_width // 4, width // 2, 1, bias=False)
        self.values = make_conv(coarse_width // 4, width, 1)
        self.queries = make_conv(width, width // 2, 1)
        self.skip = make_conv(width, width)

    def forward(self, context: Tensor, structure: Tensor) -> Tensor:
        context = F.pixel_shuffle(context, 2)
        keys = self.keys(context).flatten(2).softmax(-1)  # Eq. 7: (B,K,HW)
        values = self.values(context).flatten(2).mT  # Eq. 8: (B,HW,U)
        queries = self.queries(structure).flatten(2).mT  # (B,HW,K)
        transferred = queries @ (keys @ values)  # Eq. 9, 10
        transferred = transferred.unflatten(1, structure.shape[2:]).permute(0, 3, 1, 2)
        return self.skip(structure) + transferred


class MergeBlock(nn.Module):
    def __init__(self, config: ProgressiveConfig) -> None:
        super().__init__()
        widths = config.merge_widths[: config.levels]
        self.encoders = nn.ModuleList(FromRgb(3, width, config.cell) for width in widths)
        self.start = make_conv(widths[-1], widths[-1])
        self.transfers = nn.ModuleList(
            StructureTransfer(coarse, fine) for coarse, fine in pairwise(reversed(widths))
        )
        self.to_rgb = ToRgb(widths[0], config.cell, config.residual)

    def forward(self, levels: list[Tensor], hole: Tensor) -> Tensor:
        """Join completed images in -1..1, given fine to coarse."""
        structures = [encode(level) for encode, level in zip(self.encoders, levels, strict=True)]
        context = self.start(structures.pop())
        for transfer in self.transfers:
            context = transfer(context, structures.pop())
        return self.to_rgb(F.silu(context), levels[0], hole)  # Eq. 11
