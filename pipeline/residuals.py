"""Residual transfer: the detail that similar known patches have above the coarse resolution.

One patch is centered on each corner of a cell, so each cell blends a quadrant of four of them.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .cells import CELL_SIZE, Cells, Interpolator
from .config import PipelineConfig
from .crops import CropBatch
from .patch_search import PATCH_SIZE, Matches, find_sources, select_positions, unravel
from .tensor_ops import get_size, upload


class ResidualTransfer:
    """Matches the `cells` of `fill`, which completes `coarse`, a reduction of `image`.

    Residuals are extracted for each source or for each corner's match, whichever are fewer.
    """

    def __init__(
        self,
        fill: Tensor,
        coarse: CropBatch,
        image: Tensor,
        cells: Cells,
        config: PipelineConfig,
        seed: int,
    ) -> None:
        self.scale = image.shape[2] // fill.shape[2]
        interpolator = Interpolator(fill, self.scale, PATCH_SIZE)
        matches = _match_corners(interpolator.padded, coarse, cells, config, seed)
        quadrants = _extract_quadrants(interpolator, image, matches, config)
        self.table, self.cell_shape = quadrants.flatten(0, 3).flatten(1), quadrants.shape[4:]
        batch_index = torch.arange(len(fill), device=fill.device)[:, None]
        patch_indices = matches.indices + batch_index * matches.rows.shape[1]
        # A cell's top left corner contributes the bottom right quadrant of its patch, and so on.
        order = torch.arange(3, -1, -1, device=fill.device)
        self.indices = 4 * patch_indices.unflatten(1, (-1, 4)) + order  # (B,N,4), into the table
        energies = (self.table.norm(dim=1).square() / self.table.shape[1] + 1e-12)[self.indices]
        max_energy = config.max_energy_ratio * energies.log().mean(2, keepdim=True).exp()
        self.gains = (max_energy / energies).clamp_max(1).sqrt()
        self.energies = energies.minimum(max_energy).sum(2)  # (B,N), mean squares of the blends

    def blend_residuals(self, span: slice) -> Tensor:
        """Return (B,N,size,size,C) for `span` of the cells."""
        indices, gains = (x[:, span].flatten(0, 1) for x in (self.indices, self.gains))
        sums = F.embedding_bag(indices, self.table, mode="sum", per_sample_weights=gains)
        return sums.view(len(self.indices), -1, *self.cell_shape)


def _match_corners(
    padded: Tensor, coarse: CropBatch, cells: Cells, config: PipelineConfig, seed: int
) -> Matches:
    """Return the matches of the four corners of each cell, with `indices` (B,4N)."""
    (height, width), device = get_size(coarse.image), padded.device
    stride = width // CELL_SIZE + 1
    corners = (cells.indices + cells.indices // (stride - 1))[..., None]
    corners = (corners + np.array([0, 1, stride, stride + 1])).reshape(len(padded), -1)
    is_corner = np.zeros((len(padded), (height // CELL_SIZE + 1) * stride), bool)
    np.put_along_axis(is_corner, corners, True, 1)
    y, x = (CELL_SIZE * axis for axis in unravel(select_positions(is_corner), stride, device))
    matches = find_sources(padded, y, x, coarse.is_source, config, seed)
    patch_indices = upload(np.take_along_axis(is_corner.cumsum(1) - 1, corners, 1), device)
    return matches._replace(indices=matches.indices.gather(1, patch_indices))


def _extract_quadrants(
    interpolator: Interpolator, image: Tensor, matches: Matches, config: PipelineConfig
) -> Tensor:
    """Return the windowed residuals (B,K,2,2,size,size,C) of the K sources."""
    size, channel_count = CELL_SIZE * interpolator.scale, image.shape[1]
    phases = (np.arange(size, dtype=np.float32) + 0.5) * (math.pi / 2 / size)
    rising = np.sin(phases) ** config.window_exponent
    rising /= np.hypot(rising, rising[::-1])  # independent residuals add in energy
    halves = np.stack([rising, rising[::-1]])
    window = np.einsum("iy,jx,c->ijyxc", halves, halves, np.ones(channel_count, np.float32))
    window = upload(window, image.device)
    quadrants = image.new_empty(*matches.rows.shape, *window.shape)
    count = max(1, config.chunk_elements // (len(image) * window.numel()))
    tensors = matches.rows, matches.columns, quadrants
    for rows, columns, output in zip(*(x.split(count, 1) for x in tensors), strict=True):
        residuals = interpolator.extract_residuals(image, rows, columns)
        residuals = residuals.unflatten(3, (2, size)).unflatten(2, (2, size)).transpose(3, 4)
        torch.mul(residuals, window, out=output)
    for index in np.flatnonzero(~matches.has_source):
        quadrants[index] = 0
    return quadrants
