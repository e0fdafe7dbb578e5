"""DMFN's generator and its global and local discriminator."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blocks import FusionBlock, GeneratorOutput, make_conv
from .config import DmfnConfig, GlobalLocalConfig
from .pyramid import zero_masked_pixels


def _add_norm_and_relu(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(layer, nn.InstanceNorm2d(layer.out_channels), nn.ReLU())


def _initialize_weights(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            nn.init.normal_(layer.weight, std=0.02)


class DmfnGenerator(nn.Module):
    def __init__(self, config: DmfnConfig) -> None:
        super().__init__()
        self.config = config
        full, half, quarter = config.width, 2 * config.width, 4 * config.width
        self.stem = make_conv(4, full, 5)
        self.body = nn.Sequential(
            _add_norm_and_relu(make_conv(full, half, stride=2)),
            _add_norm_and_relu(make_conv(half, half)),
            _add_norm_and_relu(make_conv(half, quarter, stride=2)),
            *(FusionBlock(quarter) for _ in range(config.blocks)),
            _add_norm_and_relu(make_conv(quarter, quarter)),
            _add_norm_and_relu(nn.ConvTranspose2d(quarter, half, 4, 2, 1)),
            _add_norm_and_relu(make_conv(half, half)),
            _add_norm_and_relu(nn.ConvTranspose2d(half, full, 4, 2, 1)),
            _add_norm_and_relu(make_conv(full, full)),
            make_conv(full, 3),
        )
        _initialize_weights(self)

    def forward(
        self,
        image: Tensor,
        hole: Tensor,
        noise: Tensor | None = None,
        position_scale: Tensor | None = None,
    ) -> GeneratorOutput:
        """See `ProgressiveGenerator.forward`. `noise` and `position_scale` are ignored."""
        given = torch.cat([zero_masked_pixels(image * 2 - 1, hole), hole], 1).to(
            self.stem.weight.dtype
        )
        fill = (self.body(F.relu(self.stem(given))).float().tanh() + 1) / 2
        return GeneratorOutput([fill], fill)


class Branch(nn.Module):
    def __init__(self, widths: list[int], side: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(inputs, outputs, 5, 2, 2, bias=False),
                nn.BatchNorm2d(outputs),
                nn.LeakyReLU(0.2),
            )
            for inputs, outputs in pairwise([3, *widths])
        )
        self.summary = nn.Linear(widths[-1] * (side >> len(widths)) ** 2, widths[-1])

    def forward(self, image: Tensor) -> tuple[Tensor, list[Tensor]]:
        features = [image * 2 - 1]
        for layer in self.layers:
            features.append(layer(features[-1]))
        return self.summary(features[-1].flatten(1)), features[1:]


class GlobalLocalDiscriminator(nn.Module):
    def __init__(self, config: GlobalLocalConfig) -> None:
        super().__init__()
        self.config = config
        widths = [config.width * factor for factor in (1, 2, 4, 8, 8, 8)]
        self.whole = Branch(widths, config.side)
        self.local = Branch(widths[:-1], config.side // 2)
        self.logit = nn.Linear(2 * widths[-1], 1)
        _initialize_weights(self)

    def forward(self, image: Tensor, part: Tensor) -> tuple[Tensor, list[Tensor]]:
        """One logit for each image and its half-size `part`, and the local branch's features."""
        whole, _ = self.whole(image)
        local, features = self.local(part)
        return self.logit(F.leaky_relu(torch.cat([whole, local], 1), 0.2)).float(), features
