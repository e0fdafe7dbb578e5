"""The dominant affine motion between two frames, with their change of exposure.

A model is a (B,3,3) tensor. Its first two rows map a position (x, y, 1) to its displacement. The
last holds the source's gain less 1, its offset, and a zero.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .pyramid import NOISE_LEVEL, PyramidLevel, average_pixels, extract_detail

DAMPING = 1e4  # a prior of no motion, which decides in featureless regions
MAX_DEFORMATION = 0.45  # keeps the map and the gain invertible


def apply_affine(model: Tensor, positions: Tensor) -> Tensor:
    """The displacement (B,2,h,w) at `positions` (2,h,w)."""
    x, y, constant = model[:, :2, :, None, None].unbind(2)
    return torch.addcmul(constant, x, positions[0, :1]) + y * positions[1, :, :1]


def invert_affine(model: Tensor) -> Tensor:
    identity = torch.eye(3, device=model.device)
    inverse = torch.linalg.inv_ex(F.pad(model[:, :2], (0, 0, 0, 1)) + identity).inverse - identity
    gain = 1 + model[:, 2, 0]
    inverse[:, 2, 0], inverse[:, 2, 1] = 1 / gain - 1, -model[:, 2, 1] / gain
    return inverse


def compute_residual(
    target: PyramidLevel, source: PyramidLevel, model: Tensor, flow: Tensor
) -> tuple[Tensor, Tensor]:
    """The source warped by `flow`, less the target at `model`'s exposure; and its validity."""
    warped, valid = source.warp(flow)
    gain, offset = model[:, 2, :2, None, None].split(1, 1)
    return warped - torch.addcmul(offset, target.intensity, 1 + gain), valid * target.valid


def fit_affine(pyramid: list[PyramidLevel]) -> Tensor:
    """The model from each frame of `pyramid` to the next.

    Between two layers of a scene, a free fit settles on a shear that follows neither. It therefore
    competes with a pure translation, and the one with more inliers is refined.
    """
    _, coarse, middle, fine = pyramid
    count, device = len(fine.pixels) - 1, fine.pixels.device
    model = torch.zeros(2 * count, 3, 3, device=device)
    model[:, :2, 2] = _find_translation(coarse).repeat(2, 1)
    damping = torch.full((2 * count, 3, 3), DAMPING, device=device)
    damping[count:, :2, :2] = 1e13

    pairs = torch.arange(count, device=device).repeat(2)
    model = _refine(coarse.select(pairs), coarse.select(pairs + 1), model, damping, 4)
    target, source = middle.select(pairs), middle.select(pairs + 1)
    model = _refine(target, source, model, damping, 2)
    residual, valid = compute_residual(target, source, model, apply_affine(model, target.positions))
    variance = NOISE_LEVEL**2 + 0.02 * target.gradient.square().sum(1, keepdim=True)
    inliers = average_pixels(variance / (variance + residual.square()), valid)[..., 0]
    model = model[:count].where(inliers[:count] > inliers[count:], model[count:])
    # Eight parameters need the finest level's precision, but not all of its rows.
    positions = fine.positions[:, ::3]
    target = PyramidLevel(fine.pixels[:-1, :, ::3], positions, fine.pixel_size)
    source = PyramidLevel(fine.pixels[1:], positions, fine.pixel_size)
    return _refine(target, source, model, damping[:count], 2)


def _find_translation(level: PyramidLevel) -> Tensor:
    """The shift (B-1,2) from each frame to the next that maximizes their cross-correlation."""
    height, width = level.positions.shape[1:]
    size = (2 * height, 2 * width)
    detail = extract_detail(level.intensity, level.valid)
    spectra = torch.fft.rfft2(torch.cat([detail, level.valid], 1), size)
    # Partial whitening, as in phase correlation, flattens the ridges that straight edges cause.
    magnitude = spectra[:, 0].abs() + 1e-6
    spectra[:, 0] *= (magnitude / magnitude.mean((1, 2), True) + 0.3) ** -0.7
    correlation, overlap = torch.fft.irfft2(spectra[:-1].conj() * spectra[1:], size).unbind(1)
    y, x = (torch.fft.fftfreq(count, 1 / 4, device=overlap.device) for count in size)
    shifts = torch.stack(torch.meshgrid(x, y, indexing="xy"))
    # Both terms favor small shifts: repeating and featureless backgrounds match at many.
    score = correlation / (overlap + 0.1 * height * width) - 0.02 * shifts.abs().sum(0)
    return shifts.flatten(1).T[score.flatten(1).argmax(1)]


def _refine(
    target: PyramidLevel, source: PyramidLevel, model: Tensor, damping: Tensor, step_count: int
) -> Tensor:
    """Gauss-Newton steps on the intensities, reweighted with the Geman-McClure loss."""
    basis = F.pad(target.positions, (0, 0, 0, 0, 0, 1), value=1)
    geometric = ((target.gradient / target.pixel_size)[:, :, None] * basis).flatten(1, 2)
    jacobian = torch.cat([geometric, -target.pixels[:, :2]], 1).flatten(2)
    regularizer = damping.flatten(1)[:, :8].diag_embed()
    # A strong edge tolerates a larger residual, and must not outvote a wide, faint texture.
    edge_variance = 0.1 * target.gradient.square().sum(1, keepdim=True)
    for _ in range(step_count):
        flow = apply_affine(model, target.positions)
        residual, valid = compute_residual(target, source, model, flow)
        # The harmonic mean follows the best-aligned pixels, even where they are a minority.
        scale = 2 / average_pixels(1 / (residual.abs() + NOISE_LEVEL / 4), valid).clamp_min(1)
        variance = scale.square() + edge_variance
        weight = valid * variance / torch.addcmul(variance, residual, residual).square_()
        weighted = jacobian * weight.flatten(2)
        inverse = torch.linalg.inv_ex(regularizer.baddbmm(weighted, jacobian.mT)).inverse
        step = inverse @ (weighted @ residual.flatten(2).mT)
        model = model - F.pad(step[..., 0], (0, 1)).view(-1, 3, 3)
        model[:, :, :2].clamp_(-MAX_DEFORMATION, MAX_DEFORMATION)
    return model
