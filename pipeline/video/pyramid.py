"""Masked intensity pyramids, on which motion is estimated."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .grids import blur, get_interpolation_matrix, make_pixel_centers, sample_pixels

LEVEL_COUNT = 4
NOISE_LEVEL = 0.004  # intensity differences below this carry no information


@dataclass(frozen=True)
class PyramidLevel:
    """B frames at one resolution."""

    pixels: Tensor  # (B,4,H,W): `intensity`, `valid` and `gradient`
    positions: Tensor  # (2,H,W)
    pixel_size: Tensor  # (2,1,1), in position units

    @property
    def intensity(self) -> Tensor:
        return self.pixels[:, :1]

    @property
    def valid(self) -> Tensor:
        """1 where the intensity and its gradient are clear of the hole and the frame's edge."""
        return self.pixels[:, 1:2]

    @property
    def gradient(self) -> Tensor:
        """Along x and y, per pixel."""
        return self.pixels[:, 2:]

    def select(self, indices: Tensor | slice) -> "PyramidLevel":
        return PyramidLevel(self.pixels[indices], self.positions, self.pixel_size)

    def warp(self, flow: Tensor) -> tuple[Tensor, Tensor]:
        """The intensity and validity at the end points of `flow` (B,2,H,W)."""
        warped = sample_pixels(self.pixels[:, :2], self.positions + flow)
        return warped[:, :1], (warped[:, 1:] > 0.99).float()

    def interpolate_nodes(self, fields: Tensor) -> Tensor:
        """Interpolate `fields` (B,C,h,w) from the nodes to the pixel centers."""
        rows, columns = (
            get_interpolation_matrix(self.pixels.shape[axis], fields.shape[axis], fields.device)
            for axis in (2, 3)
        )
        return rows @ (fields @ columns.T)

    def get_axes(self) -> tuple[Tensor, Tensor]:
        """The positions of the rows and of the columns."""
        return self.positions[1, :, 0], self.positions[0, 0]


def build_pyramid(thumbnails: Tensor) -> list[PyramidLevel]:
    """The levels of `thumbnails` (B,C+2,H,W), coarsest first, each twice the previous one."""
    color_count = 3 if thumbnails.shape[1] >= 5 else 1
    stack = torch.stack([thumbnails[:, :color_count].mean(1), thumbnails[:, -2]], 1)
    levels = []
    for index in range(LEVEL_COUNT):
        stack = F.avg_pool2d(stack, 2) if index else stack
        smooth = F.pad(stack, (2, 2, 2, 2))
        for _ in range(2):  # the 3x3 binomial filter, unnormalized; 1 px of padding remains
            smooth = smooth[..., 1:] + smooth[..., :-1]
            smooth = smooth[..., 1:, :] + smooth[..., :-1, :]
        intensity, clear = smooth[:, :1] / smooth[:, 1:].clamp_min(1e-3), smooth[:, 1:] > 0.8 * 16
        left, right = (..., slice(1, -1), slice(-2)), (..., slice(1, -1), slice(2, None))
        above, below = (..., slice(-2), slice(1, -1)), (..., slice(2, None), slice(1, -1))
        valid = (clear[left] & clear[right] & clear[above] & clear[below]).float()
        dx, dy = intensity[right] - intensity[left], intensity[below] - intensity[above]
        pixels = torch.cat([intensity[..., 1:-1, 1:-1], valid, dx / 2, dy / 2], 1)

        y, x = (make_pixel_centers(count, stack.device) for count in stack.shape[2:])
        positions = torch.stack(torch.meshgrid(x, y, indexing="xy"))
        pixel_size = positions[:, 1:2, 1:2] - positions[:, :1, :1]
        levels.insert(0, PyramidLevel(pixels, positions, pixel_size))
    return levels


def average_pixels(values: Tensor, weight: Tensor) -> Tensor:
    """The weighted mean of each image, as (B,C,1,1)."""
    return (values * weight).sum((2, 3), True) / weight.sum((2, 3), True).clamp_min(1e-6)


def extract_detail(intensity: Tensor, valid: Tensor) -> Tensor:
    """The high frequencies, limited to -1..1 so that exposure and strong edges count little."""
    local_mean = blur(intensity * valid, 2) / blur(valid, 2).clamp_min(1e-3)
    return ((intensity - local_mean) * valid / (6 * NOISE_LEVEL)).tanh()
