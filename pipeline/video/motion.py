"""Motion between consecutive frames, and the trajectories that it chains into.

There are M = 2 models. The dense one follows parallax and moving objects. The affine one alone is
not misled by them, and serves the background that they uncover.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .affine import apply_affine, fit_affine, invert_affine
from .flow import fit_residual_flow
from .grids import make_node_positions, sample_nodes
from .pyramid import PyramidLevel, average_pixels, build_pyramid, extract_detail

MODEL_COUNT = 2
MIN_CORRELATION = 0.4  # of aligned frames' detail; below it they belong to different shots
CUT_UNCERTAINTY = 1e4


def estimate_motion(thumbnails: Tensor, node_shape: tuple[int, int]) -> Tensor:
    """The motion between each consecutive pair of `thumbnails` (T,C+2,H,W), as (T-1,2,M,3,h,w).

    Axis 1 is the direction: forward, then backward. The channels are the displacement (x, y) and
    its uncertainty in thumbnail pixels, which is above `CUT_UNCERTAINTY` across a cut.
    """
    pyramid, device = build_pyramid(thumbnails), thumbnails.device
    model = fit_affine(pyramid)
    model = torch.cat([model, invert_affine(model)])
    earlier = torch.arange(len(thumbnails) - 1, device=device)
    target_indices = torch.cat([earlier, earlier + 1])
    targets = [level.select(target_indices) for level in pyramid[:-1]]
    sources = [level.select(target_indices.roll(len(earlier))) for level in pyramid[:-1]]
    nodes = make_node_positions(node_shape, device)
    affine = apply_affine(model, nodes)
    dense = affine + fit_residual_flow(targets, sources, model, nodes)

    round_trip = dense + sample_nodes(dense.roll(len(earlier), 0), nodes + dense)
    uncertainty = (round_trip / pyramid[-1].pixel_size).square().sum(1, keepdim=True).sqrt()
    cuts = 2 * CUT_UNCERTAINTY * _detect_cuts(targets[1], sources[1], dense).expand_as(uncertainty)
    motion = torch.cat([dense, uncertainty + cuts, affine, cuts], 1)
    return motion.view(2, -1, MODEL_COUNT, 3, *node_shape).transpose(0, 1)


def _detect_cuts(target: PyramidLevel, source: PyramidLevel, flow: Tensor) -> Tensor:
    """(B,1,1,1), true where the frames that `flow` aligns do not show the same scene."""
    warped, valid = source.warp(target.interpolate_nodes(flow))
    valid = valid * target.valid
    first, second = extract_detail(torch.cat([target.intensity, warped], 1), valid).split(1, 1)
    floor = 0.01  # two featureless crops correlate
    covariance = average_pixels(first * second, valid) + floor
    variance = average_pixels(first.square() + second.square(), valid) / 2 + floor
    return covariance < MIN_CORRELATION * variance


def chain_motion(motion: Tensor, targets: range) -> Tensor:
    """Follow the nodes of the K frames `targets` through `motion` to each of the T frames.

    Returns the trajectories (T,M,3,K,h,w): the position (x, y) and its accumulated uncertainty.
    """
    frame_count, (height, width) = len(motion) + 1, motion.shape[-2:]
    start = F.pad(make_node_positions((height, width), motion.device), (0, 0, 0, 0, 0, 1))
    trajectories = start[:, None].repeat(frame_count, MODEL_COUNT, 1, len(targets), 1, 1)
    for index in range(targets.start, frame_count - 1):
        earlier = trajectories[:, :, :, : index - targets.start + 1]
        earlier[index + 1] = advance_trajectories(earlier[index], motion[index, 0])
    for index in range(targets[-1], 0, -1):
        later = trajectories[:, :, :, max(index - targets.start, 0) :]
        later[index - 1] = advance_trajectories(later[index], motion[index - 1, 1])
    return trajectories


def advance_trajectories(trajectories: Tensor, motion: Tensor) -> Tensor:
    """Move `trajectories` (B,3,K,h,w) by `motion` (B,3,h,w)."""
    step = sample_nodes(motion, trajectories[:, :2].flatten(2, 3))
    return trajectories + step.view_as(trajectories)
