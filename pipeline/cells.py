"""The upsampler's unit of work: a cell of 2 by 2 coarse pixels, held as a channels-last patch."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .crops import CropBatch
from .morphology import sum_blocks
from .patch_search import BORDER, PATCH_SIZE, gather_patches, select_positions, unravel
from .tensor_ops import upload

CELL_SIZE = PATCH_SIZE // 2  # coarse pixels


class Cells(NamedTuple):
    """Positions (B,N) on the grid of cells."""

    indices: np.ndarray  # flat
    rows: Tensor
    columns: Tensor
    is_used: np.ndarray  # the grid, true where any crop of the batch has a cell

    def get_positions(self, span: slice) -> tuple[Tensor, Tensor]:
        return self.rows[:, span], self.columns[:, span]


def list_target_cells(coarse: CropBatch) -> Cells:
    """A crop with fewer cells than the others in its batch repeats its first."""
    counts = sum_blocks(coarse.is_target, CELL_SIZE)
    is_cell = counts.reshape(len(counts), -1) > 0
    indices = select_positions(is_cell)
    indices = np.where(np.take_along_axis(is_cell, indices, 1), indices, indices[:, :1])
    is_used = np.zeros(counts.shape[1:], bool)
    is_used.flat[indices] = True
    return Cells(indices, *unravel(indices, counts.shape[2], coarse.image.device), is_used)


def make_bicubic_kernel(input_length: int, output_length: int) -> np.ndarray:
    impulses = torch.eye(input_length, dtype=torch.float32, device="cpu")[None, None]
    return F.interpolate(impulses, (input_length, output_length), mode="bicubic")[0, 0].numpy()


class PatchResizer:
    """Applies the matrix `kernel` (n,m) along both axes of patches (...,n,n,C)."""

    def __init__(self, kernel: np.ndarray, channel_count: int, device: torch.device) -> None:
        self.vertical = upload(kernel.T.copy(), device)
        self.horizontal = upload(np.kron(kernel, np.eye(channel_count, dtype=np.float32)), device)

    def resize_patches(self, patches: Tensor) -> Tensor:
        resized = self.vertical @ (patches.flatten(-2) @ self.horizontal)
        return resized.unflatten(-1, (-1, patches.shape[-1]))


class Interpolator:
    """Enlarges square patches of the coarse `fill` (B,C,h,w) by `scale`."""

    def __init__(self, fill: Tensor, scale: int, size: int = CELL_SIZE) -> None:
        padded = F.pad(fill, [BORDER] * 4, mode="replicate")
        self.padded = padded.contiguous(memory_format=torch.channels_last)
        self.scale, self.size = scale, size
        length = size + 2 * BORDER
        kernel = make_bicubic_kernel(length, length * scale)[:, BORDER * scale : -BORDER * scale]
        self.resizer = PatchResizer(kernel, fill.shape[1], fill.device)

    def interpolate_patches(self, rows: Tensor, columns: Tensor, step: int = 1) -> Tensor:
        """Return the patches whose top left coarse pixels are `step` times (B,N) positions."""
        size = self.size + 2 * BORDER
        return self.resizer.resize_patches(gather_patches(self.padded, rows, columns, size, step))

    def extract_residuals(self, image: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Return patches of the full-resolution `image`, less their interpolation."""
        pixels = gather_patches(image, rows, columns, self.size * self.scale, self.scale)
        return pixels.sub_(self.interpolate_patches(rows, columns))
