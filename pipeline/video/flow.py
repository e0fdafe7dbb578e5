"""The dense flow that an affine model leaves, completed across the holes."""

import torch
from torch import Tensor

from .affine import apply_affine, compute_residual
from .grids import make_gaussian_matrix, spread
from .pyramid import NOISE_LEVEL, PyramidLevel

STEP_COUNTS = (2, 3, 3)  # for each pyramid level, coarsest first
WINDOW_SIGMA = 2.5  # of the Lucas-Kanade window, in pixels of the pyramid level
PRIOR_WEIGHT = 0.03  # of the neighbors' flow, where a fully textured window has 1
COMPLETION_SIGMAS = (1, 3, 8)  # in nodes
# By how much the dense flow must lower the affine model's error to count at all, and in full.
MIN_IMPROVEMENT, FULL_IMPROVEMENT = 1.05, 1.25
MAJORITY_SHARPNESS = 3


def fit_residual_flow(
    targets: list[PyramidLevel], sources: list[PyramidLevel], model: Tensor, nodes: Tensor
) -> Tensor:
    """Pyramidal Lucas-Kanade for the displacement (B,2,h,w) to add to `model`'s at `nodes`."""
    flow = prior = nodes.new_zeros(len(model), *nodes.shape)
    texture = flow[:, :1]
    for target, source, step_count in zip(targets, sources, STEP_COUNTS, strict=True):
        rows, columns = _make_windows(target, nodes)
        affine_flow, gradient = apply_affine(model, target.positions), target.gradient
        products = torch.cat([gradient.square(), gradient[:, :1] * gradient[:, 1:]], 1)
        variance = products[:, :2].sum(1, keepdim=True) + (2 * NOISE_LEVEL) ** 2
        slope = gradient / target.pixel_size
        for _ in range(step_count):
            pixel_flow = target.interpolate_nodes(flow)
            residual, valid = compute_residual(target, source, model, affine_flow + pixel_flow)
            weight = valid / torch.addcmul(variance, residual, residual)
            projection = (slope * pixel_flow).sum(1, keepdim=True) - residual
            sums = rows @ (torch.cat([products, gradient * projection], 1).mul_(weight) @ columns)
            diagonal, cross = sums[:, :2] + PRIOR_WEIGHT, sums[:, 2:3]
            right_side = sums[:, 3:] + PRIOR_WEIGHT * prior / target.pixel_size
            determinant = diagonal[:, :1] * diagonal[:, 1:] - cross.square()
            flow = diagonal.flip(1) * right_side - cross * right_side.flip(1)
            flow = flow / determinant * target.pixel_size
            texture = sums[:, :2].sum(1, keepdim=True).square()
            prior = spread(flow, texture, COMPLETION_SIGMAS)
    errors = _measure_errors(targets[-1], sources[-1], model, nodes, flow)
    return _complete_flow(flow, texture, *errors)


def _make_windows(level: PyramidLevel, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """`rows @ image @ columns` averages an image of `level` around each node."""
    y, x = level.get_axes()
    rows = make_gaussian_matrix(nodes[1, :, 0], y, WINDOW_SIGMA * 2 / len(y))
    return rows, make_gaussian_matrix(nodes[0, 0], x, WINDOW_SIGMA * 2 / len(x)).T


def _measure_errors(
    target: PyramidLevel, source: PyramidLevel, model: Tensor, nodes: Tensor, flow: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean absolute residual around each node, without and with `flow`."""
    affine_flow, terms = apply_affine(model, target.positions), []
    for candidate in (affine_flow, affine_flow + target.interpolate_nodes(flow)):
        residual, valid = compute_residual(target, source, model, candidate)
        terms += [residual.abs() * valid, valid]
    rows, columns = _make_windows(target, nodes)
    sums = rows @ (torch.cat(terms, 1) @ columns)
    errors = sums[:, ::2] / sums[:, 1::2].clamp_min(1e-3)
    return errors[:, :1], errors[:, 1:]


def _complete_flow(
    flow: Tensor, texture: Tensor, affine_error: Tensor, dense_error: Tensor
) -> Tensor:
    """Keep `flow` only where it explains the pixels better than the affine model.

    A node without evidence follows the nearby majority, and not an average of the two motions,
    so a passing foreground does not drag the background of a hole along.
    """
    improvement = (affine_error + NOISE_LEVEL / 2) / (dense_error + NOISE_LEVEL / 2)
    moving = ((improvement - MIN_IMPROVEMENT) / (FULL_IMPROVEMENT - MIN_IMPROVEMENT)).clamp(0, 1)
    confidence = texture / (1 + (dense_error / (4 * NOISE_LEVEL)).square())
    completed = spread(torch.cat([flow * moving, moving], 1), confidence, COMPLETION_SIGMAS)
    fraction = completed[:, 2:]
    majority = ((fraction - 0.5) * MAJORITY_SHARPNESS + 0.5).clamp(0, 1)
    return completed[:, :2] * (majority / fraction.clamp_min(1e-3))
