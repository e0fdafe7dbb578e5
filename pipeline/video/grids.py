"""Sampling and smoothing on the node grid of a region.

Positions and displacements are in `grid_sample` coordinates: (x, y), from -1 to 1 over the
region's box. The outermost nodes lie on the box's edges.
"""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor


def make_node_positions(shape: tuple[int, int], device: torch.device) -> Tensor:
    """(2,h,w)."""
    y, x = (torch.linspace(-1, 1, count, device=device) for count in shape)
    return torch.stack(torch.meshgrid(x, y, indexing="xy"))


def make_pixel_centers(count: int, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device) + 0.5) * (2 / count) - 1


def sample_nodes(fields: Tensor, positions: Tensor) -> Tensor:
    """Interpolate `fields` (B,C,h,w) at `positions` (B,2,m,n), extending their edges outward."""
    grid = positions.clamp(-1, 1).permute(0, 2, 3, 1)
    return F.grid_sample(fields, grid, align_corners=True)


def sample_pixels(images: Tensor, positions: Tensor, mode: str = "bilinear") -> Tensor:
    """Interpolate `images` (B,C,H,W) at `positions` (B,2,m,n). Outside the box they are zero."""
    return F.grid_sample(images, positions.permute(0, 2, 3, 1), mode, align_corners=False)


def make_gaussian_matrix(outputs: Tensor, inputs: Tensor, sigma: float) -> Tensor:
    """The (len(outputs), len(inputs)) matrix of a Gaussian filter between two sets of positions."""
    exponent = -0.5 * ((outputs[:, None] - inputs) / sigma).square()
    # The tail is cut because subnormal numbers make a matrix product many times slower on CPUs.
    return exponent.softmax(1).where(exponent > -12, 0)


def blur(fields: Tensor, sigma: float) -> Tensor:
    """Gaussian filter over the last two axes, in two matrix products whatever `sigma` is."""
    rows, columns = (_get_blur_matrix(count, sigma, fields.device) for count in fields.shape[-2:])
    return rows @ (fields @ columns.T)


@lru_cache(maxsize=64)
def _get_blur_matrix(count: int, sigma: float, device: torch.device) -> Tensor:
    indices = torch.arange(count, device=device)
    return make_gaussian_matrix(indices, indices, sigma)


@lru_cache(maxsize=32)
def get_interpolation_matrix(pixel_count: int, node_count: int, device: torch.device) -> Tensor:
    """The matrix of linear interpolation along one axis, from the nodes to the pixel centers."""
    centers = (make_pixel_centers(pixel_count, device) + 1) * ((node_count - 1) / 2)
    return (1 - (centers[:, None] - torch.arange(node_count, device=device)).abs()).clamp_min(0)


def spread(values: Tensor, weight: Tensor, sigmas: tuple[float, ...]) -> Tensor:
    """Normalized convolution of `values` (...,C,h,w) with `weight` (...,1,h,w).

    Each of the increasing `sigmas` counts a tenth of the previous one, so nearby values dominate
    where there are any, and distant ones fill the gaps.
    """
    weighted = torch.cat([values * weight, weight], -3)
    total = weighted.mean((-2, -1), keepdim=True)
    for sigma in reversed(sigmas):
        total = blur(weighted, sigma).add_(total, alpha=0.1)
    return total[..., :-1, :, :] / total[..., -1:, :, :].clamp_min(1e-12)
