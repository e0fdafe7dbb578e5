"""Image pyramids that never read a pixel under the hole."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor


def downsample_average(maps: Tensor, factor: int) -> Tensor:
    """Average `maps` (...,H,W) over `factor` by `factor` windows, including partial ones.

    It equals `avg_pool2d(ceil_mode=True)`, which is wrong on MPS in some torch versions.
    """
    padding = (0, -maps.shape[-1] % factor, 0, -maps.shape[-2] % factor)
    if not any(padding):
        return F.avg_pool2d(maps, factor)
    if factor == 2:  # a partial window has one row or column, so replicating it keeps its mean
        return F.avg_pool2d(F.pad(maps, padding, mode="replicate"), 2)
    coverage = F.avg_pool2d(F.pad(maps.new_ones(1, *maps.shape[-2:]), padding), factor)
    return F.avg_pool2d(F.pad(maps, padding), factor) / coverage


def build_image_pyramid(maps: Tensor, level_count: int) -> list[Tensor]:
    """`maps` and its averages over 2, 4, 8... pixels, fine to coarse."""
    pyramid = [maps]
    for _ in range(level_count - 1):
        pyramid.append(downsample_average(pyramid[-1], 2))
    return pyramid


def resize_like(maps: Tensor, like: Tensor) -> Tensor:
    """Bilinear resampling to the height and width of `like`."""
    return F.interpolate(maps, like.shape[-2:], mode="bilinear")


def build_laplacian_pyramid(maps: Tensor, level_count: int) -> list[Tensor]:
    """Band-pass levels, fine to coarse, followed by the low-pass residual."""
    pyramid = build_image_pyramid(maps, level_count)
    return [*(fine - resize_like(coarse, fine) for fine, coarse in pairwise(pyramid)), pyramid[-1]]


def apply_low_pass(maps: Tensor, size: int) -> Tensor:
    """Remove detail finer than about `size` pixels."""
    return resize_like(downsample_average(maps, size), maps)


def zero_masked_pixels(image: Tensor, hole: Tensor) -> Tensor:
    """Zero the hole. Unlike multiplication, this also removes NaN."""
    return image.masked_fill(hole > 0, 0)


def fill_pull_push(weighted: Tensor, weight: Tensor) -> Tensor:
    """Interpolate known values into the unknown pixels by the pull-push algorithm.

    `weighted` (B,C,H,W) is the values times `weight` (B,1,H,W), which is 1 where they are known.
    """
    level_count = (max(weight.shape[-2:]) - 1).bit_length() + 1
    pyramid = build_image_pyramid(torch.cat([weighted, weight], 1), level_count)
    fill = None
    for index, level in reversed(list(enumerate(pyramid))):
        values, known = level.split([weighted.shape[1], 1], 1)
        values = values / known.clamp_min(1e-8)
        if fill is not None:
            # A partly known cell gets up to 4 times its known fraction as weight. Otherwise
            # distant colors reach the boundary of the hole.
            blend_weight = (known * min(2**index, 4)).clamp_max(1)
            values = torch.lerp(resize_like(fill, known), values, blend_weight)
        fill = values
    assert fill is not None
    return fill
