"""Checking candidates for copying against the boundary of each hole, and against each other.

A candidate is one source frame under one motion model. There are N candidates and K targets.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .grids import blur, make_node_positions, sample_pixels, spread
from .motion import CUT_UNCERTAINTY, MODEL_COUNT
from .pyramid import average_pixels
from .regions import NODE_SPACING

BOUNDARY_SIGMA = 1.5  # the width of the compared band around a hole, in nodes
SPREAD_SIGMAS = (2, 6)  # in nodes
MAX_GAIN = 2.5
# Color differences, in 0..1.
NOISE_ERROR = 0.01  # between two views of the same point
OUTLIER_ERROR = 0.1  # above it, two views probably show different objects
MIN_TOLERANCE = 0.03
ERROR_PER_UNCERTAIN_PIXEL = 0.002


class Match(NamedTuple):
    """How each candidate fits each target, at the nodes. A copy is `source * gain + offset`."""

    gain: Tensor  # (N,K,C)
    offset: Tensor  # (N,K,C,h,w)
    error: Tensor  # (N,K,h,w), the expected error of a copy
    color: Tensor  # (N,K,C,h,w), after the gain
    known: Tensor  # (N,K,h,w) bool, where `color` is valid


def measure_visibility(thumbnails: Tensor, trajectories: Tensor) -> Tensor:
    """The copyable fraction of the tiles around each end point of `trajectories` (S,M,3,K,h,w).

    Only the last channel of the S `thumbnails` is read. Returns (S,M,K,h,w), 0 beyond a cut.
    """
    coverage = F.avg_pool2d(F.avg_pool2d(thumbnails[:, -1:], NODE_SPACING), 3, 1, 1)
    positions, uncertainty = trajectories[:, :, :2].transpose(1, 2), trajectories[:, :, 2]
    visibility = sample_pixels(coverage, positions.flatten(2, 4)).view_as(uncertainty)
    return visibility * (uncertainty < CUT_UNCERTAINTY)


class Boundary:
    """The known pixels around the holes of the targets."""

    def __init__(self, thumbnails: Tensor, hole_nodes: Tensor) -> None:
        """`thumbnails` is (K,C+2,H,W), and `hole_nodes` (K,h,w) is true on the holes."""
        nodes = make_node_positions((hole_nodes.shape[1], hole_nodes.shape[2]), thumbnails.device)
        sampled = sample_pixels(thumbnails[:, :-1], nodes.expand(len(thumbnails), -1, -1, -1))
        proximity = blur(hole_nodes[:, None].float(), BOUNDARY_SIGMA) + 1e-3
        self._color, self._weight = sampled[:, :-1], (sampled[:, -1:] > 0.99) * proximity
        # A generated fill errs by about the local contrast, so a copy may err by as much.
        deviation = (self._color - spread(self._color, self._weight, SPREAD_SIGMAS[1:])).abs()
        contrast = spread(deviation.mean(1, keepdim=True), self._weight, SPREAD_SIGMAS[1:])
        self.tolerance = contrast[:, 0] + MIN_TOLERANCE

    def measure_atypicality(self) -> Tensor:
        """(K,), how far each boundary is from the median one, as when a passer-by touches it."""
        median = self._color.sort(0).values[len(self._color) // 2]
        difference = (self._color - median).abs().mean(1, keepdim=True)
        return average_pixels(difference, self._weight).flatten()

    def match(self, thumbnails: list[Tensor], trajectories: Tensor) -> Match:
        """Compare with N `thumbnails` at the end points of `trajectories` (N,3,K,h,w)."""
        sampled = torch.cat(
            [
                sample_pixels(thumbnail[None, :-1], trajectory[None, :2].flatten(2, 3))
                for thumbnail, trajectory in zip(thumbnails, trajectories, strict=True)
            ]
        )
        sampled = sampled.unflatten(2, (len(self._color), -1)).transpose(1, 2).contiguous()
        color, known = sampled[:, :, :-1], sampled[:, :, -1:] > 0.99
        weight = self._weight * known

        gain = self._fit_gain(color, weight)
        for _ in range(2):
            difference = torch.addcmul(self._color, color, gain, value=-1).abs_().mean(2, True)
            gain = self._fit_gain(color, weight / difference.add_(NOISE_ERROR).square_())
        color = color * gain
        residual = self._color - color
        difference = residual.abs().mean(2, keepdim=True)
        error = spread(difference, weight, SPREAD_SIGMAS)[:, :, 0]
        error += NOISE_ERROR + ERROR_PER_UNCERTAIN_PIXEL * trajectories[:, 2]
        # What the gain leaves, such as a moving shadow, is interpolated across the hole.
        offset = spread(
            residual / (1 + (difference / OUTLIER_ERROR).square()), weight, SPREAD_SIGMAS
        )
        offset = F.softshrink(offset, NOISE_ERROR / 3)
        return Match(gain[..., 0, 0], offset, error, color, known[:, :, 0])

    def _fit_gain(self, color: Tensor, weight: Tensor) -> Tensor:
        prior = 0.01 * weight.sum((3, 4), keepdim=True) + 1e-6  # a gain of 1 where it is black
        target, source = ((each * weight).sum((3, 4), True) for each in (self._color, color))
        return ((target + prior) / (source + prior)).clamp(1 / MAX_GAIN, MAX_GAIN)


def measure_disagreement(match: Match, votes: Tensor, models: Tensor) -> Tensor:
    """How far each candidate is from the robust mean of those with the same model in `models` (N,).

    They count by `votes` (N,K,h,w). This finds a foreground that crosses the hole in a few
    sources without touching the boundary.
    """
    votes = votes * match.known
    membership = (models == torch.arange(MODEL_COUNT, device=models.device)[:, None]).float()
    deviation = torch.zeros_like(votes)
    for _ in range(3):
        weight = (votes / deviation.add_(2 * NOISE_ERROR).square_())[:, :, None]
        mean = (membership @ (match.color * weight).flatten(1)).unflatten(1, match.color.shape[1:])
        total = (membership @ weight.flatten(1)).unflatten(1, weight.shape[1:])
        deviation = (match.color - (mean / total.clamp_min(1e-12))[models]).abs_().mean(2)
    known = match.known.float()
    excess = (deviation - MIN_TOLERANCE).clamp_min_(0) * known
    return blur(excess, 0.8) / blur(known, 0.8).clamp_min(0.01)
