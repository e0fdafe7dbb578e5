"""For each patch of a coarse fill, find the most similar patch outside the hole."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .config import PipelineConfig
from .tensor_ops import get_size, upload

PATCH_SIZE = 4  # coarse pixels
BORDER = 2  # coarse pixels of padding: half a patch, and the radius of the bicubic kernel
INVALID_COST = 1e9
JITTER_SHAPE = (4093, 4)  # a table of random directions, indexed by a hash of the position
JITTER_ROW_STRIDE = 1237


class Matches(NamedTuple):
    """K source patches for each crop, and the one that each target is matched to."""

    rows: Tensor  # (B,K), of the top left corners in the fill
    columns: Tensor
    indices: Tensor  # (B,N), into K
    has_source: np.ndarray  # (B,); if not, the crop's sources are arbitrary


def select_positions(is_selected: np.ndarray, max_count: int | None = None) -> np.ndarray:
    """Return the indices (B,N) of the true entries of `is_selected` (B,M), in order.

    N is the largest count of any row, at most `max_count`. Shorter rows end in false entries.
    """
    count = max(1, int(np.count_nonzero(is_selected, axis=1).max()))
    return np.argsort(~is_selected, axis=1, kind="stable")[:, : min(count, max_count or count)]


def unravel(indices: np.ndarray, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the rows and columns of the flat `indices`, on `device`."""
    rows, columns = upload(np.stack(np.divmod(indices, width)), device)
    return rows, columns


def view_patches(image: Tensor, size: int, step: int) -> Tensor:
    """Return a view (B,rows,columns,size,size,C) of the patches of `image` (B,C,H,W)."""
    return image.unfold(2, size, step).unfold(3, size, step).movedim(1, 5)


def gather_patches(
    image: Tensor, rows: Tensor, columns: Tensor, size: int, step: int = 1
) -> Tensor:
    """Return patches (B,N,size,size,C) whose top left corners are `step` times (B,N) positions."""
    batch_index = torch.arange(len(image), device=image.device)[:, None]
    return view_patches(image, size, step)[batch_index, rows, columns]


def find_sources(
    padded: Tensor,
    target_rows: Tensor,
    target_columns: Tensor,
    is_source: np.ndarray,
    config: PipelineConfig,
    seed: int,
) -> Matches:
    """Match each of the (B,N) targets to a patch in `is_source` (B,h,w). K is at most N.

    `padded` is the coarse fill padded by BORDER, so a patch's top left corner in it is the
    patch's center in the fill.
    """
    for axis in (1, 2):
        is_source = np.lib.stride_tricks.sliding_window_view(is_source, PATCH_SIZE, axis).all(-1)
    rng, device = np.random.default_rng(seed), padded.device
    order = rng.permutation(is_source[0].size)
    is_valid = is_source.reshape(len(is_source), -1)[:, order]
    source_count = min(config.source_count, config.max_search_pairs // len(order))
    selection = select_positions(is_valid, source_count)
    rows, columns = unravel(order[selection], is_source.shape[2], device)
    has_source = is_valid.any(1)
    is_valid = upload(np.take_along_axis(is_valid, selection, 1), device)

    jitter = F.normalize(upload(rng.standard_normal(JITTER_SHAPE, np.float32), device), dim=1)
    features = _describe_patches(padded, rows + BORDER, columns + BORDER, jitter, config)
    queries = _describe_patches(padded, target_rows, target_columns, jitter, config)
    # The squared distance, less the query's own norm, is one matrix product.
    norms = features.square().sum(2).masked_fill(~is_valid, INVALID_COST)
    keys = torch.cat([-2 * features, norms[..., None]], 2).mT
    chunks = F.pad(queries, (0, 1), value=1).split(
        max(1, config.chunk_elements // norms.numel()), 1
    )
    best = torch.cat([(chunk @ keys).min(2).indices for chunk in chunks], 1)
    if best.shape[1] >= rows.shape[1]:
        return Matches(rows, columns, best, has_source)
    indices = torch.arange(best.shape[1], device=device).expand_as(best)
    return Matches(rows.gather(1, best), columns.gather(1, best), indices, has_source)


def _describe_patches(
    padded: Tensor, rows: Tensor, columns: Tensor, jitter: Tensor, config: PipelineConfig
) -> Tensor:
    """Return features (B,N,D) whose Euclidean distance is the cost of a match."""
    patches = gather_patches(padded, rows, columns, PATCH_SIZE).flatten(2, 3).mT.contiguous()
    mean = patches.mean(3)
    pattern = (patches - mean[..., None]).mean(2) * (3**0.5 / PATCH_SIZE)
    contrast = (pattern.square().sum(2, keepdim=True) / 3 + 1e-5).sqrt()
    position = torch.stack([rows, columns], 2) / max(get_size(padded))
    parts = [
        pattern,
        config.mean_weight * (mean - 0.5),
        config.contrast_weight * contrast,
        config.distance_weight * position,
        config.jitter_weight * jitter[(rows * JITTER_ROW_STRIDE + columns) % len(jitter)],
    ]
    return torch.cat(parts, 2)
