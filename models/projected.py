"""The projected discriminator: dense heads on the feature maps of frozen networks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import ProjectedConfig

LOGIT_CHANNELS = 8  # summed into one logit; tensor cores need a multiple of 8


class ScaledConv(nn.Module):
    """A convolution with N(0, 1) weights, scaled at run time, in the dtype of its input.

    With `normalize` each filter has a fixed norm; otherwise the scale is 1 / sqrt(fan_in).
    """

    def __init__(
        self, inputs: int, outputs: int, kernel_size: int, stride: int = 1, normalize: bool = True
    ) -> None:
        super().__init__()
        self.stride, self.normalize = stride, normalize
        self.weight = nn.Parameter(torch.empty(outputs, inputs, kernel_size, kernel_size))
        self.bias = nn.Parameter(torch.zeros(outputs))
        nn.init.normal_(self.weight)

    def forward(self, features: Tensor) -> Tensor:
        if self.normalize:
            weight = self.weight * (1.4 * self.weight.square().sum((1, 2, 3), keepdim=True).rsqrt())
        else:
            weight = self.weight * self.weight[0].numel() ** -0.5
        weight = weight.to(features.dtype, memory_format=torch.channels_last)
        bias = self.bias.to(features.dtype)
        return F.conv2d(features, weight, bias, self.stride, weight.shape[-1] // 2)


class ProjectedHead(nn.Module):
    """Maps one feature map, plus the downsampled state of the finer head if any, to logits."""

    def __init__(self, channels: int, width: int, finer_width: int = 0) -> None:
        super().__init__()
        self.down = ScaledConv(finer_width, width, 3, stride=2) if finer_width else None
        self.lateral = ScaledConv(channels, width, 1)
        self.body = ScaledConv(width, width, 3)
        self.head = ScaledConv(width, LOGIT_CHANNELS, 1, normalize=False)

    def forward(self, features: Tensor, finer: Tensor | None = None) -> tuple[Tensor, Tensor]:
        state = self.lateral(features)
        if self.down:
            state = state + self.down(finer)
        state = F.leaky_relu(self.body(F.leaky_relu(state, 0.2)), 0.2)
        return state, self.head(state).float().sum(1, keepdim=True) * LOGIT_CHANNELS**-0.5


class ProjectedDiscriminator(nn.Module):
    def __init__(self, config: ProjectedConfig) -> None:
        super().__init__()
        self.config = config
        first, *others = config.feature_channels
        self.feature_heads = nn.ModuleList(
            map(ProjectedHead, others, config.widths, (first, *config.widths))
        )
        self.token_heads = nn.ModuleList(
            ProjectedHead(channels, config.token_width) for channels in config.token_channels
        )

    def forward(
        self, feature_maps: Sequence[Tensor], token_maps: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Logit maps (B,1,h,w) from each kind of input; higher means more likely real.

        `feature_maps` are a convolutional network's, each half the size of the one before.
        `token_maps` are a vision transformer's, layer-normalized and shaped (B,C,h,w).
        """
        state, feature_logits = feature_maps[0].relu().log1p(), []
        for head, features in zip(self.feature_heads, feature_maps[1:], strict=False):
            state, logits = head(features.relu().log1p(), state)
            feature_logits.append(logits)
        pairs = zip(self.token_heads, token_maps, strict=True)
        return feature_logits, [head(tokens)[1] for head, tokens in pairs]
