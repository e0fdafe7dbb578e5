"""Measure by how much a fill was enlarged, by comparing it with the image around it.

Each cell of the hole is paired with the known cell that resembles it most in the coarser
octaves. A real image, in focus or not, then has as much energy in the next octave as its pair.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.pyramid import build_image_pyramid, downsample_average
from .crops import CropBatch
from .patch_search import select_positions
from .tensor_ops import get_size, to_rgb, upload

OCTAVE_COUNT = 4
CELL_SIZE = 2 ** (OCTAVE_COUNT - 1)  # pixels
MAX_CELL_COUNTS = (512, 4096)  # in the hole, and outside it
ENERGY_FLOOR = 0.25 / 255  # the finest octave of 8-bit rounding error
MAX_NOISELESS_ENERGY = 0.4 / 255
MIN_DEFICIT = 0.15  # natural log; an enlargement by 1.5 has about 0.6
# The summed deficits of octaves 1 and 2 after a bicubic enlargement by each factor.
DEFICITS, FACTORS = (0.2, 0.58, 0.82, 1.45), (2, 3, 4, 8)


def measure_enlargement(fill: Tensor, crops: CropBatch, min_deficit: float = MIN_DEFICIT) -> int:
    """Return the factor, from 1 to 8, by which `fill` (1,C,h,w) has less resolution than `crops`.

    A hole that is too thin to measure counts as having the full resolution.
    """
    masks = torch.from_numpy(np.concatenate([crops.is_target, crops.is_source])[:, None])
    coverage = _average_neighbors(downsample_average(masks.float(), CELL_SIZE)).flatten(1).numpy()
    if coverage[0].max() < 0.5 or coverage[1].max() < 1:
        return 1
    features = _describe_cells(to_rgb(fill).mean(1, keepdim=True))
    selections = (coverage >= coverage.max(1, keepdims=True) - 0.01)[:, None]
    inside, outside = (
        features[upload(indices[:: len(indices) // count + 1].copy(), fill.device)]
        for is_selected, count in zip(selections, MAX_CELL_COUNTS, strict=True)
        for indices in select_positions(is_selected)
    )
    differences = [
        outside[torch.cdist(inside[:, coarser:], outside[:, coarser:]).argmin(1)] - inside
        for coarser in range(1, OCTAVE_COUNT)
    ]
    # Subtracting the next octave's difference corrects for an imperfect pair.
    columns = [x[:, octave] - x[:, octave + 1] for octave, x in enumerate(differences)]
    columns += [differences[0][:, 0], inside[:, 0].exp() - ENERGY_FLOOR]
    finest, *coarser, uncorrected, energy = torch.stack(columns).median(1).values.tolist()
    # A large enlargement empties the next octave too. Unlike defocus, it also removes the noise.
    deficit = uncorrected if energy < MAX_NOISELESS_ENERGY else min(finest, uncorrected)
    sampling_error = np.count_nonzero(selections[0]) ** -0.5
    if deficit < min_deficit + sampling_error:
        return 1
    return round(np.interp(sum(coarser), DEFICITS, FACTORS))


def _describe_cells(gray: Tensor) -> Tensor:
    """Return features (N,D): each octave's log energy from fine to coarse, brightness, position."""
    pyramid, padded = build_image_pyramid(gray, OCTAVE_COUNT), F.pad(gray, [2] * 4, "replicate")
    # Fourth differences respond to the top of the spectrum, which any enlargement empties.
    bands = [(padded[..., 2:-2].diff(4, 2).abs() + padded[..., 2:-2, :].diff(4, 3).abs()) / 16]
    bands += [(level - _average_neighbors(level)).abs() for level in pyramid[1:]]
    energies = [downsample_average(band, CELL_SIZE >> octave) for octave, band in enumerate(bands)]
    energies = (_average_neighbors(torch.cat(energies, 1)[0]) + ENERGY_FLOOR).log()
    size = get_size(energies)
    positions = upload(np.indices(size, np.float32) / max(size), gray.device)
    return torch.cat([energies, 2 * pyramid[-1][0], 2 * positions]).flatten(1).T


def _average_neighbors(maps: Tensor) -> Tensor:
    return F.avg_pool2d(F.pad(maps, [1] * 4, "replicate"), 3, 1)
