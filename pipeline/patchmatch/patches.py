"""Read square patches from channels-last maps, by flat indices into (B,H,W)."""

import torch
from torch import Tensor


def to_channels_last(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).contiguous()


def gather_flat_patches(maps: Tensor, indices: Tensor, size: int) -> Tensor:
    """Return patches (...,size*size*C) of contiguous `maps` (B,H,W,C), by top left `indices`."""
    width, channel_count = maps.shape[2:]
    # Each row of a patch is contiguous, so the gather copies whole rows.
    runs = maps.view(-1).unfold(0, size * channel_count, channel_count)
    rows = indices[..., None] + torch.arange(0, size * width, width, device=indices.device)
    return runs.index_select(0, rows.flatten()).view(*indices.shape, -1)


def apply_box_filter(maps: Tensor, size: int) -> Tensor:
    """Sum `maps` (B,H,W) over every `size` by `size` window that fits."""
    for axis in (1, 2):
        first, *others = (maps.narrow(axis, i, maps.shape[axis] - size + 1) for i in range(size))
        maps = first.clone()
        for shifted in others:
            maps += shifted
    return maps
