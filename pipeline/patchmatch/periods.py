"""Find the affine transforms that map the surroundings of a hole onto themselves."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.pyramid import apply_low_pass
from ..tensor_ops import Size, get_size
from .patches import apply_box_filter

MAX_TRANSFORM_COUNT = 10
HIGH_PASS_SIZE = 9  # pixels; anything broader is lighting, not pattern
CONTRAST_FLOOR = 0.02  # a pattern of less contrast has less weight
BOUNDARY_WIDTH = 20  # pixels
BOUNDARY_POINT_COUNT = 1500
MIN_CORRELATION = 0.25  # of a shift that is worth refining
REFINEMENT_COUNT = 6
DAMPING = 0.003  # of the Gauss-Newton steps


class Pattern(NamedTuple):
    """One crop, each map (1,1,h,w)."""

    high_pass: Tensor  # contrast-normalized, so that no one edge dominates; 0 where unknown
    is_known: Tensor
    is_target: Tensor
    boundary_weight: Tensor


def extract_pattern(image: Tensor, is_known: Tensor, is_target: Tensor) -> Pattern:
    """`image` holds the smooth fill where it is not known."""
    gray, size = image.mean(1, keepdim=True), HIGH_PASS_SIZE
    # A pooled blur would add its own grid, which is periodic.
    padded = F.pad(gray, (size // 2,) * 4, mode="replicate")
    high_pass = gray - apply_box_filter(padded[0], size) / size**2
    energy = apply_low_pass(is_known * high_pass.square(), size)
    energy = energy / (apply_low_pass(is_known, size) + 1e-3)
    high_pass = is_known * high_pass * (energy + CONTRAST_FLOOR**2).rsqrt()
    proximity = apply_low_pass(apply_low_pass(is_target, BOUNDARY_WIDTH), BOUNDARY_WIDTH // 2)
    return Pattern(high_pass, is_known, is_target, is_known * proximity)


def warp_maps(maps: Tensor, transforms: Tensor, points: Tensor | None = None) -> Tensor:
    """Sample `maps` (1,C,H,W) where `transforms` (K,3,2) take `points` (h,w,3), or every pixel."""
    if points is None:
        points = _make_points(get_size(maps), maps.device)
    grid = (points.flatten(0, 1) @ transforms).unflatten(1, points.shape[:2])
    return F.grid_sample(maps.expand(len(transforms), -1, -1, -1), grid, align_corners=False)


def find_transforms(pattern: Pattern) -> Tensor:
    """Return affine maps (K,3,2), perhaps none. Each is a shift, refined to fit perspective."""
    device, size, shifts = (
        pattern.is_known.device,
        get_size(pattern.is_known),
        _find_shifts(pattern),
    )
    pixel_size = 2 / torch.tensor(size[::-1], device=device)
    transforms = torch.eye(3, 2, device=device).repeat(len(shifts), 1, 1)
    transforms[:, 2] = shifts * pixel_size
    if not len(transforms):
        return transforms
    point_count = min(BOUNDARY_POINT_COUNT, size[0] * size[1] // 3)
    weights, indices = pattern.boundary_weight.flatten()[::3].topk(point_count)
    points = _make_points(size, device).view(-1, 3)[3 * indices]
    expected = pattern.high_pass.flatten()[3 * indices]
    dy, dx = torch.gradient(pattern.high_pass, dim=(2, 3))
    maps = torch.cat([pattern.high_pass, -F.max_pool2d(-pattern.is_known, 3, 1, 1), dx, dy], 1)
    for _ in range(REFINEMENT_COUNT):  # Gauss-Newton, in pixels
        actual = warp_maps(maps, transforms, points[None])[:, :, 0]
        jacobian = (points.T[:, None] * actual[:, None, 2:]).flatten(1, 2)
        weighted = jacobian * (weights * actual[:, 1] / weights.sum().clamp_min(1e-6))[:, None]
        normal = (weighted @ jacobian.mT).cpu() + DAMPING**2 * torch.eye(6)
        gradient = weighted @ (expected - actual[:, 0])[..., None]
        steps = torch.linalg.solve_ex(normal, gradient.cpu()).result.nan_to_num()
        transforms += steps.view(-1, 3, 2).to(device) * pixel_size
    return transforms


def _find_shifts(pattern: Pattern) -> Tensor:
    """Return the x and y (K,2) of the shifts that best match the boundary and uncover the hole."""
    signal, is_known, is_target, weight = (maps[0, 0] for maps in pattern)
    size = [-(-3 * length // 64) * 32 for length in signal.shape]
    sources = torch.fft.rfft2(torch.stack([signal, is_known, signal.square()]), size)
    targets = torch.stack([weight * signal, weight * signal.square(), weight, is_target])
    targets = torch.fft.rfft2(targets, size).conj()
    products = [
        targets[0] * sources[0],
        targets[1] * sources[1] + targets[2] * sources[2],
        targets[3] * sources[1],
    ]
    product, energy, uncovered = torch.fft.irfft2(torch.stack(products), size)
    correlation = 2 * product / (energy + 0.1 * energy[0, 0] + 1e-3)
    scores = torch.fft.fftshift(correlation * (uncovered.clamp_min(0) / is_target.sum()).sqrt())
    maxima, indices = F.max_pool2d(scores[None], 8, return_indices=True)
    peaks = maxima * (maxima == F.max_pool2d(maxima, 3, 1, 1))
    peaks, order = peaks.flatten().topk(min(MAX_TRANSFORM_COUNT, peaks.numel()))
    indices = indices.flatten()[order]
    shifts = torch.stack([indices % size[1] - size[1] // 2, indices // size[1] - size[0] // 2], 1)
    # Edges and gradients correlate along the whole shift. A pattern has a minimum in between.
    x, y = (shifts.T[..., None] * torch.linspace(0, 1, 24, device=shifts.device)).round().long()
    prominence = correlation[y[:, -1], x[:, -1]] - correlation[y, x].amin(1).clamp_min(0)
    is_periodic = (torch.minimum(peaks, prominence) > MIN_CORRELATION).sum() >= 2
    return shifts[is_periodic & (peaks > MIN_CORRELATION / 2)]


def _make_points(size: Size, device: torch.device) -> Tensor:
    """Return each pixel's homogeneous coordinates (H,W,3), with x and y from -1 to 1."""
    y, x = ((2 * torch.arange(length, device=device) + 1) / length - 1 for length in size)
    x, y = torch.meshgrid(x, y, indexing="xy")
    return torch.stack([x, y, torch.ones_like(x)], -1)
