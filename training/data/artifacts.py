"""Synthetic inpainting artifacts, as training data for the detector."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.pyramid import downsample_average, fill_pull_push, resize_like
from .degradation import apply_resampling_blur
from .sampling import SeededRng

COPY_COUNT = 12


def _warp(image: Tensor, offsets: Tensor) -> Tensor:
    """Resample by `offsets` (1,2,H,W), in pixels."""
    height, width = image.shape[2:]
    rows = (torch.arange(height, device=image.device)[:, None] + offsets[0, 0].round()).long()
    columns = (torch.arange(width, device=image.device) + offsets[0, 1].round()).long()
    return image[:, :, rows.clamp(0, height - 1), columns.clamp(0, width - 1)]


def _make_coordinates(image: Tensor) -> Tensor:
    """Each pixel's row and column, as (1,2,H,W)."""
    axes = (torch.arange(side, device=image.device).float() for side in image.shape[2:])
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))[None]


def _blur(image: Tensor, hole: Tensor, rng: SeededRng) -> Tensor:
    return apply_resampling_blur(image, rng.log_uniform_scalar(3.5, 12))


def _fill_smooth(image: Tensor, hole: Tensor, rng: SeededRng) -> Tensor:
    return fill_pull_push(image * (1 - hole), 1 - hole)


def _find_nearest_known(hole: Tensor, coordinates: Tensor) -> Tensor:
    """Offsets (1,2,H,W) to about the nearest known pixel. Creases form where two sides meet."""
    boundary = coordinates[0][:, (F.max_pool2d(hole, 3, 1, 1) > hole)[0, 0]].T
    if not len(boundary):
        return torch.zeros_like(coordinates)
    boundary, points = boundary[:: 1 + len(boundary) // 400], coordinates[0].flatten(1).T
    return (
        boundary[torch.cdist(points, boundary).argmin(1)].T.reshape(coordinates.shape) - coordinates
    )


def _smear(image: Tensor, hole: Tensor, rng: SeededRng) -> Tensor:
    """Colors dragged in from the edge, from the nearest part of it or all in one direction."""
    coordinates = _make_coordinates(image)
    if rng.randint_scalar(4):
        offsets = _find_nearest_known(hole, coordinates)
    else:
        outward, offsets = F.normalize(rng.normal(1, 2, 1, 1)), torch.zeros_like(coordinates)
        for _ in range(24):
            offsets = offsets + 4 * outward * _warp(hole, offsets)
    smooth = _fill_smooth(image, hole, rng)
    dragged = _warp(apply_resampling_blur(smooth, rng.log_uniform_scalar(1.5, 16)), offsets)
    return torch.lerp(
        apply_resampling_blur(dragged, rng.log_uniform_scalar(1, 4)),
        smooth,
        rng.log_uniform_scalar(0.02, 0.6),
    )


def _tint(image: Tensor, hole: Tensor, rng: SeededRng) -> Tensor:
    return image + rng.log_uniform_scalar(0.03, 0.12) * F.normalize(
        rng.normal(1, 3, 1, 1) + rng.normal()
    )


def _shift_patches(image: Tensor, hole: Tensor, rng: SeededRng) -> Tensor:
    """Patches from the wrong positions, or edges that break, in the right broad color."""
    cells = 1 + rng.randint_scalar(14)
    offsets = rng.log_uniform_scalar(5, 40) * F.interpolate(
        rng.normal(1, 2, cells, cells), image.shape[2:]
    )
    wobble = resize_like(rng.normal(1, 2, 24, 24), image) * rng.log_uniform_scalar(0.5, 5)
    copied = _warp(image, _warp(offsets, wobble))
    return copied + rng.log_uniform_scalar(0.3, 1) * apply_resampling_blur(image - copied, 24)


def _blend_shifted_copies(image: Tensor, hole: Tensor, rng: SeededRng) -> Tensor:
    """Copies that disagree, averaged."""
    first, second, third = (_shift_patches(image, hole, rng) for _ in range(3))
    weight = (
        resize_like(rng.normal(1, 1, 16, 16), image).mul(rng.log_uniform_scalar(1, 6)).sigmoid()
    )
    return torch.lerp(torch.lerp(first, second, weight), third, rng.log_uniform_scalar(0.03, 0.33))


def _tile_patches(image: Tensor, hole: Tensor, rng: SeededRng) -> Tensor:
    """Small pieces of texture, each repeated over the area around it."""
    coordinates, cells = _make_coordinates(image), 2 + rng.randint_scalar(6)
    periods = rng.log_uniform(4, 40, 1, 2, cells, cells).round()
    centers = F.adaptive_avg_pool2d(coordinates, cells).round()
    periods, centers = (F.interpolate(x, image.shape[2:]) for x in (periods, centers))
    wobble = resize_like(rng.normal(1, 2, 20, 20), image)
    offsets = centers + (coordinates + wobble) % periods - coordinates
    broad = apply_resampling_blur(image, rng.log_uniform_scalar(6, 24))
    return _fill_smooth(broad, hole, rng) + _warp(image - broad, offsets)


def _match_patches(image: Tensor, hole: Tensor, rng: SeededRng) -> Tensor:
    """Shifted copies, each where its colors suit a guide best, averaged where they meet."""
    source = guide = image
    if rng.randint_scalar(3) == 0:
        source = torch.lerp(image, _tile_patches(image, hole, rng), hole)
        guide = _fill_smooth(image, hole, rng)
    radius = rng.log_uniform_scalar(12, 80)
    shifts = [[round(rng.host.gauss(0, radius)) for _ in range(2)] for _ in range(COPY_COUNT)]
    copies = torch.cat([source.roll(shift, (2, 3)) for shift in shifts])
    errors = F.avg_pool2d(copies, 4) - F.avg_pool2d(guide, 4)
    costs = apply_resampling_blur(errors.square().sum(1, True), rng.log_uniform_scalar(2, 8))
    weights = resize_like((costs == costs.amin(0)).float(), image)
    return (copies * weights).sum(0, keepdim=True) / weights.sum(0)


def _add_roughness(fill: Tensor, rng: SeededRng) -> Tensor:
    """Grain, or ragged edges, laid over a smooth fill. Neither makes it right."""
    if rng.randint_scalar(2):
        return _warp(fill, rng.log_uniform_scalar(0.4, 2) * rng.normal(1, 2, *fill.shape[2:]))
    noise = rng.normal(1, 1 + 2 * rng.randint_scalar(2), *fill.shape[2:])
    return fill + rng.log_uniform_scalar(0.002, 0.02) * apply_resampling_blur(
        noise, rng.log_uniform_scalar(1, 2)
    )


_SMOOTH_ARTIFACTS = (*[_blur] * 3, _fill_smooth, *[_smear] * 3)
_ARTIFACTS = (
    *_SMOOTH_ARTIFACTS,
    _tint,
    _shift_patches,
    _blend_shifted_copies,
    _blend_shifted_copies,
    _tile_patches,
    *[_match_patches] * 4,
)


def add_synthetic_artifact(image: Tensor, hole: Tensor, rng: SeededRng) -> Tensor:
    """`image` (1,3,H,W) with a bad fill of some kind in `hole`."""
    artifact = _ARTIFACTS[rng.randint_scalar(len(_ARTIFACTS))]
    fill = artifact(image, hole, rng)
    if artifact in _SMOOTH_ARTIFACTS and rng.randint_scalar(2):
        fill = _add_roughness(fill, rng)
    return torch.lerp(image, fill.clamp(0, 1), hole)


def compute_change_mask(fill: Tensor, target: Tensor) -> Tensor:
    """From 0 to 1, whether anything changed nearby. Blurring a clear sky is no artifact."""
    change = downsample_average((fill - target).abs().mean(1, keepdim=True), 8)
    return resize_like((change * 255 / 1.5).square().tanh(), fill)
