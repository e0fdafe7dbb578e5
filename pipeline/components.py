"""Connected components of a mask and their depths, computed on a grid of cells."""

from dataclasses import dataclass, replace

import numpy as np

from .morphology import get_bounding_box, sum_blocks
from .tensor_ops import Box, Size


@dataclass(frozen=True)
class ConnectedComponents:
    """Each array has one entry for each cell that contains a masked pixel."""

    frame_size: Size
    cell_size: int  # pixels
    rows: np.ndarray
    columns: np.ndarray
    labels: np.ndarray  # 0, 1, 2...; equal for cells that touch
    depths: np.ndarray  # approximate distance in pixels to the nearest unmasked pixel

    def select(self, is_selected: np.ndarray) -> "ConnectedComponents":
        """Return the components whose labels are true in `is_selected`, renumbered."""
        keep = is_selected[self.labels]
        labels = (is_selected.cumsum() - 1)[self.labels[keep]]
        rows, columns, depths = self.rows[keep], self.columns[keep], self.depths[keep]
        return replace(self, rows=rows, columns=columns, labels=labels, depths=depths)

    def measure(self) -> np.ndarray:
        """Return (N,5): each component's top, left, bottom, right and depth, in pixels."""
        order = np.argsort(self.labels, kind="stable")
        starts = np.flatnonzero(np.diff(self.labels[order], prepend=-1))
        corners = np.stack([self.rows, self.columns], 1)[order] * self.cell_size
        ends = np.minimum(np.maximum.reduceat(corners, starts) + self.cell_size, self.frame_size)
        depths = np.maximum.reduceat(self.depths[order], starts)
        return np.column_stack([np.minimum.reduceat(corners, starts), ends, depths])

    def rasterize(self, label_values: np.ndarray) -> "CellGrid":
        """Return a grid of `label_values[label]`, with -1 in the cells of no component."""
        values = np.full([-(-length // self.cell_size) for length in self.frame_size], -1, np.int32)
        values[self.rows, self.columns] = label_values[self.labels]
        return CellGrid(values, self.cell_size)


@dataclass(frozen=True)
class CellGrid:
    values: np.ndarray
    cell_size: int

    def get_mask(self, value: int, box: Box) -> np.ndarray:
        """Return which pixels of `box` lie in a cell that holds `value`."""
        size, (rows, columns) = self.cell_size, box
        cells = self.values[tuple(slice(x.start // size, -(-x.stop // size)) for x in box)]
        pixels = (cells == value).repeat(size, 1).repeat(size, 0)
        pixels = pixels[rows.start % size :, columns.start % size :]
        return pixels[: rows.stop - rows.start, : columns.stop - columns.start]


def label_components(mask: np.ndarray) -> ConnectedComponents:
    """Label the nonzero part of `mask` (H,W), which must not be empty."""
    height, width = mask.shape
    cell_size = 4 if height * width <= 2**20 else 8
    # The box starts on the grid, and includes a ring of empty cells.
    box = get_bounding_box(mask, 2 * cell_size)
    top, left = (span.start // cell_size for span in box)
    cropped = mask[top * cell_size : box[0].stop, left * cell_size : box[1].stop]
    areas = sum_blocks(cropped != 0, cell_size)
    rows, columns = np.nonzero(areas)
    is_solid = sum_blocks(cropped == 0, cell_size) == 0
    erosions = _count_erosions(is_solid)[rows, columns]
    # A hole thinner than 3 cells is measured as a band: half its area in 3 by 3 cells, over 3.
    padded = np.pad(areas.astype(np.int32), 1)
    local_areas = sum(padded[rows + dy, columns + dx] for dy, dx in np.ndindex(3, 3))
    band_depths = -(-local_areas // (6 * cell_size))
    depths = np.where(erosions > 1, erosions * cell_size + cell_size // 2, band_depths)
    labels = label_pixels(rows, columns)
    return ConnectedComponents(
        (height, width), cell_size, rows + top, columns + left, labels, depths
    )


def _count_erosions(mask: np.ndarray) -> np.ndarray:
    """Count the erosions that each cell survives. The array's edge does not erode."""
    counts = np.zeros(mask.shape, np.int32)
    for step in range(max(mask.shape)):
        if not mask.any():
            break
        counts += mask
        eroded = mask.copy()
        eroded[1:] &= mask[:-1]
        eroded[:-1] &= mask[1:]
        source = eroded.copy() if step % 2 else mask  # squares and crosses approximate a disk
        eroded[:, 1:] &= source[:, :-1]
        eroded[:, :-1] &= source[:, 1:]
        mask = eroded
    return counts


def label_pixels(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Label 8-connected pixels, given in row-major order, by union-find on horizontal runs."""
    row_stride = columns.max() + 3
    flat_indices = rows * row_stride + columns
    is_start = np.diff(flat_indices, prepend=-2) > 1
    starts, ends = flat_indices[is_start], flat_indices[np.roll(is_start, -1)]
    first_below = np.searchsorted(ends, starts + row_stride - 1)
    counts = np.searchsorted(starts, ends + row_stride + 1, side="right") - first_below
    upper = np.repeat(np.arange(len(starts)), counts)
    lower = np.arange(len(upper)) + np.repeat(first_below - (counts.cumsum() - counts), counts)
    roots = np.arange(len(starts))
    while (roots[upper] != roots[lower]).any():
        first, second = roots[upper], roots[lower]
        np.minimum.at(roots, np.maximum(first, second), np.minimum(first, second))
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return np.unique(roots, return_inverse=True)[1][is_start.cumsum() - 1]
