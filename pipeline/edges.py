"""Edges and thin lines: predict their sharp profile, and keep transferred texture off them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.super_resolution import FACTOR, RECEPTIVE_RADIUS, load_super_resolution
from .cells import CELL_SIZE, Cells, PatchResizer, make_bicubic_kernel
from .config import PipelineConfig
from .morphology import get_bounding_box
from .patch_search import gather_patches
from .tensor_ops import has_alpha, to_rgb, upload

MIN_STRIP_HEIGHT = 8 * RECEPTIVE_RADIUS  # coarse pixels; bounds the cost of the strips' overlap
FLOOR_WINDOW = 5  # cells; the least energy in it is that of the texture beside an edge


class EdgePredictor:
    """Runs the super-resolution network around the `cells` of the coarse `fill`."""

    def __init__(
        self, fill: Tensor, cells: Cells, scale: int, is_premultiplied: bool, config: PipelineConfig
    ) -> None:
        box = get_bounding_box(cells.is_used, RECEPTIVE_RADIUS // CELL_SIZE + 1)
        self.top, self.left = (span.start for span in box)
        part = fill[..., *(slice(CELL_SIZE * span.start, CELL_SIZE * span.stop) for span in box)]
        self.border = int(scale > FACTOR)  # coarse pixels that an enlargement reads around a cell
        head = (
            load_super_resolution(fill.device).head.weight.view(3, FACTOR**2, -1).permute(2, 1, 0)
        )
        gray_head = head.mean(2, keepdim=True)
        self.head = head if fill.shape[1] >= 3 else gray_head  # (features,subpixels,channels)
        self.features = _extract_features(to_rgb(part), self.border, config)
        if has_alpha(fill):
            self.head = F.pad(self.head, (0, 1))
        if is_premultiplied:  # alpha is a gray image of its own
            alpha = _extract_features(to_rgb(part[:, -1:]), self.border, config)
            self.features = torch.cat([self.features, alpha], 1)
            self.head = torch.cat([self.head, F.pad(gray_head, (fill.shape[1] - 1, 0))])
        self.head = self.head.contiguous()
        self.resizer = PatchResizer(_make_kernel(scale), fill.shape[1], fill.device)

    def predict_residuals(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return what bicubic interpolation misses in the (B,N) cells, as (B,N,size,size,C)."""
        size = CELL_SIZE + 2 * self.border
        rows, columns = rows - self.top, columns - self.left
        features = gather_patches(self.features, rows, columns, size, CELL_SIZE)
        pixels = (features @ self.head.flatten(1)).unflatten(4, (FACTOR, -1)).transpose(3, 4)
        shape = *rows.shape, FACTOR * size, FACTOR * size, -1
        return self.resizer.resize_patches(pixels.reshape(shape))


def compute_texture_gains(
    fill: Tensor, cells: Cells, energies: Tensor, config: PipelineConfig
) -> Tensor:
    """Return a gain (B,N) for the transferred residual of each cell, which has `energies` (B,N).

    In a texture any similar detail looks right. Where the fill has one strong orientation, a
    source's edge is never quite aligned, so the residual is reduced to the level beside the edge.
    """
    gray = F.pad(fill.mean(1, keepdim=True), [CELL_SIZE] * 4, "replicate")
    dx, dy = gray[..., :-1, :-1] - gray[..., 1:, 1:], gray[..., :-1, 1:] - gray[..., 1:, :-1]
    tensor = F.avg_pool2d(torch.cat([dx * dx, dy * dy, dx * dy], 1), 3 * CELL_SIZE - 1, CELL_SIZE)
    indices = upload(cells.indices, fill.device)
    xx, yy, xy = (component.gather(1, indices) for component in tensor.flatten(2).unbind(1))
    coherence = ((xx - yy).square() + 4 * xy.square()) / (xx + yy + energies).square()
    grid = torch.full_like(tensor[:, 0], -torch.inf)
    grid.view(len(grid), -1).scatter_(1, indices, -energies)
    floor = -F.max_pool2d(grid, FLOOR_WINDOW, 1, FLOOR_WINDOW // 2).flatten(1).gather(1, indices)
    return 1 - (config.coherence_gain * coherence).clamp_max(1) * (1 - (floor / energies).sqrt())


def _extract_features(image: Tensor, border: int, config: PipelineConfig) -> Tensor:
    """Run the network in overlapping strips of rows, and pad its features by `border`."""
    network, strips = load_super_resolution(image.device), []
    row_elements = len(image) * network.head.in_channels * image.shape[3]
    height = max(MIN_STRIP_HEIGHT, config.chunk_elements // row_elements // 2 * 2)
    for top in range(0, image.shape[2], height):
        start = max(0, top - RECEPTIVE_RADIUS)
        features = network.extract_features(image[:, :, start : top + height + RECEPTIVE_RADIUS])
        strips.append(features[:, :, top - start : top - start + height])
    features = torch.cat(strips, 2)
    return F.pad(features, [border] * 4, "replicate") if border else features


def _make_kernel(scale: int) -> np.ndarray:
    """Return the matrix from the network's pixels to a cell's, along one axis."""
    if scale > FACTOR:
        size = CELL_SIZE + 2
        return make_bicubic_kernel(size * FACTOR, size * scale)[:, scale:-scale]
    impulses = np.eye(CELL_SIZE * FACTOR, dtype=np.float32)
    return impulses.repeat(scale, 1).reshape(len(impulses), -1, FACTOR).mean(2)
