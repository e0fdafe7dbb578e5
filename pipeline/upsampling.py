"""Guided upsampling: keep every band of the coarse fill, and add the bands above it.

A network predicts the part that the fill determines (`edges.py`), and similar known patches give
the rest (`residuals.py`). A fill that was copied from the image takes both from the same source.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .cells import CELL_SIZE, Cells, Interpolator, PatchResizer, list_target_cells
from .coarse_fill import CoarseFill
from .config import PipelineConfig
from .crops import CropBatch
from .edges import EdgePredictor, compute_texture_gains
from .patch_search import gather_patches, view_patches
from .residuals import ResidualTransfer
from .tensor_ops import allocate_images, get_size, upload

# Returns values (B,N,size,size,C) for a span of the cells.
type CellSource = Callable[[slice], Tensor]


def upsample_fill(
    fill: CoarseFill, coarse: CropBatch, image: Tensor, config: PipelineConfig, seed: int
) -> Tensor:
    """Return `fill` at the resolution of `image`, which `coarse` was downsampled from.

    Only the cells that contain a target pixel are written.
    """
    cells = list_target_cells(coarse)
    interpolator = Interpolator(fill.image, image.shape[2] // fill.image.shape[2])
    if fill.source_offsets is None:
        source = _prepare_synthesis(fill.image, coarse, image, cells, config, seed)
    else:
        source = _prepare_copy(fill.source_offsets, coarse, image, cells, interpolator)

    def get_pixels(span: slice) -> Tensor:
        rows, columns = cells.get_positions(span)
        return source(span).add_(interpolator.interpolate_patches(rows, columns, CELL_SIZE))

    return _render_cells(get_pixels, cells, image, interpolator.scale, config)


def transfer_residuals(
    fill: Tensor, coarse: CropBatch, image: Tensor, config: PipelineConfig, seed: int
) -> Tensor:
    """Return only the residuals of similar patches, at the resolution of `image`."""
    cells = list_target_cells(coarse)
    transfer = ResidualTransfer(fill, coarse, image, cells, config, seed)
    return _render_cells(transfer.blend_residuals, cells, image, transfer.scale, config)


def _render_cells(
    get_pixels: CellSource, cells: Cells, image: Tensor, scale: int, config: PipelineConfig
) -> Tensor:
    """Return an image like `image` that is 0 outside `cells`."""
    output = allocate_images(image.shape, image.dtype, image.device, is_channels_last=True)
    patches = view_patches(output, CELL_SIZE * scale, CELL_SIZE * scale)
    batch_index = torch.arange(len(image), device=image.device)[:, None]
    count = max(1, config.chunk_elements // (4 * patches[:, 0, 0].numel()))
    for start in range(0, cells.rows.shape[1], count):
        span = slice(start, start + count)
        patches[batch_index, *cells.get_positions(span)] = get_pixels(span)
    return output


def _prepare_copy(
    offsets: Tensor, coarse: CropBatch, image: Tensor, cells: Cells, interpolator: Interpolator
) -> CellSource:
    """A copied fill's own source continues across cells, so it needs no blending."""
    offsets = gather_patches(offsets, cells.rows, cells.columns, 1, CELL_SIZE).flatten(2)
    rows, columns = (
        (CELL_SIZE * position + offset).clamp(0, length - CELL_SIZE)
        for position, offset, length in zip(
            (cells.rows, cells.columns), offsets.unbind(2), get_size(coarse.image), strict=True
        )
    )
    is_source = upload(coarse.is_source[:, None], image.device)
    is_valid = gather_patches(is_source, rows, columns, CELL_SIZE).all((2, 3), keepdim=True)

    def copy_detail(span: slice) -> Tensor:
        residuals = interpolator.extract_residuals(image, rows[:, span], columns[:, span])
        return residuals.mul_(is_valid[:, span])

    return copy_detail


def _prepare_synthesis(
    fill: Tensor, coarse: CropBatch, image: Tensor, cells: Cells, config: PipelineConfig, seed: int
) -> CellSource:
    transfer = ResidualTransfer(fill, coarse, image, cells, config, seed)
    predictor = EdgePredictor(fill, cells, transfer.scale, coarse.is_premultiplied, config)
    gains = compute_texture_gains(fill, cells, transfer.energies, config)
    positions = np.arange(CELL_SIZE * transfer.scale, dtype=np.float32) / transfer.scale
    gaussian = np.exp(-0.5 * ((positions[:, None] - positions) / config.grain_radius) ** 2)
    gaussian[gaussian < 1e-6] = 0  # denormal products are slow
    low_pass = PatchResizer(gaussian / gaussian.sum(0), fill.shape[1], fill.device)

    def synthesize_detail(span: slice) -> Tensor:
        edges = predictor.predict_residuals(*cells.get_positions(span))
        texture = transfer.blend_residuals(span)
        # The sources have edges of their own, which must not sharpen the fill's a second time.
        overlap, energy = ((x * edges).sum((2, 3, 4), keepdim=True) for x in (texture, edges))
        texture.addcmul_(edges, overlap / (energy + 1e-9), value=-1)
        # Grain is finer than what the network predicts, so it is kept along edges too.
        low_gains = gains[:, span, None, None, None] - config.grain_gain
        detail = low_pass.resize_patches(texture).mul_(low_gains)
        return detail.add_(texture, alpha=config.grain_gain).add_(edges, alpha=config.edge_gain)

    return synthesize_detail
