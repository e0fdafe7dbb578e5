"""Lanczos resampling of any part of an image, at any scale and subpixel offset."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .tensor_ops import Size, get_size, upload

LOBE_COUNT = 3
BLOCK_LENGTH = 32  # output rows in one matrix product


class SampleAxis(NamedTuple):
    """Output pixel `i` covers the input from `start + i * step` to `start + (i + 1) * step`."""

    start: float
    step: float
    length: int
    bandwidth: float = 1  # of a reduction's filter, relative to the output's Nyquist frequency


def resample(image: Tensor, rows: SampleAxis, columns: SampleAxis, device: torch.device) -> Tensor:
    """Return `image` (C,H,W) as fp32 (C,h,w) on `device`. The border pixels repeat outward."""
    (row_span, *row_taps), (column_span, *column_taps) = (
        _make_taps(axis, length)
        for axis, length in zip((rows, columns), get_size(image), strict=True)
    )
    part = image[:, row_span, column_span].to(device, torch.float32).permute(1, 2, 0)
    if rows.step > 1:  # the transposition is slow, so it is applied to the smaller image
        if part.shape[2] > 1 and part.stride(2) > 1:  # so is interleaving planar channels
            return torch.cat([resample(x, rows, columns, device) for x in image.split(1)])
        part = _filter_rows(_filter_rows(part, *row_taps).transpose(0, 1), *column_taps)
        return part.permute(2, 1, 0)
    part = _filter_rows(part.transpose(0, 1), *column_taps).transpose(0, 1)
    return _filter_rows(part, *row_taps).permute(2, 0, 1)


def resize(image: Tensor, size: Size, device: torch.device) -> Tensor:
    """Return all of `image` (C,H,W) at `size`."""
    rows, columns = (
        SampleAxis(0, old / new, new) for old, new in zip(get_size(image), size, strict=True)
    )
    return resample(image, rows, columns, device)


def _make_taps(axis: SampleAxis, input_length: int) -> tuple[slice, np.ndarray, np.ndarray]:
    """Return the input span that is read, and the indices into it and weights, both (T,N)."""
    centers = axis.start + axis.step * (np.arange(axis.length) + 0.5) - 0.5
    width = max(1, axis.step / axis.bandwidth)
    radius = math.ceil(LOBE_COUNT * width)
    indices = np.floor(centers).astype(int) + np.arange(1 - radius, radius + 1)[:, None]
    distances = (indices - centers) / width
    weights = np.sinc(distances) * np.sinc(distances / LOBE_COUNT) * (abs(distances) < LOBE_COUNT)
    is_used = abs(weights).max(1) > 1e-6  # one tap remains if the grids coincide
    indices, weights = indices[is_used].clip(0, input_length - 1), weights[is_used]
    span = slice(indices.min(), indices.max() + 1)
    return span, indices - span.start, (weights / weights.sum(0)).astype(np.float32)


def _filter_rows(image: Tensor, indices: np.ndarray, weights: np.ndarray) -> Tensor:
    """Multiply `image` (H,W,C) by the banded matrix of the taps, one dense block at a time."""
    if len(indices) == 1:
        return image[upload(indices[0], image.device)]
    positions = np.arange(indices.shape[1])
    starts = indices[0, ::BLOCK_LENGTH]
    columns = indices - starts[positions // BLOCK_LENGTH]
    band = np.zeros((len(positions), columns.max() + 1), np.float32)
    np.add.at(band, (positions, columns), weights)
    rows, output = image.flatten(1), image.new_empty(len(positions), *image.shape[1:])
    blocks = (x.split(BLOCK_LENGTH) for x in (upload(band, image.device), output.flatten(1)))
    for start, block, target in zip(starts.tolist(), *blocks, strict=True):
        source = rows[start : start + block.shape[1]]
        torch.mm(block[:, : len(source)], source, out=target)
    return output
