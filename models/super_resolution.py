"""A small network that predicts what bicubic interpolation misses at edges and thin lines."""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

WEIGHTS = Path(__file__).with_name("super_resolution.safetensors")
FACTOR = 4
RECEPTIVE_RADIUS = 10  # input pixels, rounded up to the stride of the half-size branch


class SuperResolutionNetwork(nn.Module):
    """It has no biases and sees only differences, so it commutes with any gain and offset.

    A faint line is therefore sharpened like a strong one, and a flat area stays exactly flat.
    """

    def __init__(self, width: int = 16, inner_width: int = 64, block_count: int = 3) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, bias=False)
        self.downsample = nn.Conv2d(width, inner_width, 2, 2, bias=False)
        self.blocks = nn.ModuleList(
            nn.Conv2d(inner_width, inner_width, 3, padding=1, bias=False)
            for _ in range(block_count)
        )
        self.upsample = nn.ConvTranspose2d(inner_width, width, 2, 2, bias=False)
        self.fusion = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.head = nn.Conv2d(width, 3 * FACTOR**2, 1, bias=False)

    def forward(self, image: Tensor) -> Tensor:
        """Return the residual of the bicubic enlargement of `image` (B,3,h,w), of even sides."""
        return F.pixel_shuffle(self.head(self.extract_features(image)).contiguous(), FACTOR)

    def extract_features(self, image: Tensor) -> Tensor:
        padded = F.pad(image, [1] * 4, "replicate").contiguous(memory_format=torch.channels_last)
        features = F.conv2d(padded, self.stem.weight - self.stem.weight.mean((2, 3), keepdim=True))
        inner = self.downsample(features.relu())
        for block in self.blocks:
            inner = block(inner.relu()).add_(inner)
        features = self.upsample(inner.relu()).add_(features)
        return self.fusion(features.relu()).add_(features)


@cache
def load_super_resolution(device: torch.device) -> SuperResolutionNetwork:
    """Return the bundled network in fp32. Its 0.5 MB stay on `device`."""
    with torch.device("meta"):
        network = SuperResolutionNetwork()
    network.load_state_dict(load_file(WEIGHTS), assign=True)
    network.to(device, torch.float32, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network.requires_grad_(False)
