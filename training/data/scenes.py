"""Procedural scenes: edges, bars, grids and bricks in perspective, cut from photo textures."""

import torch
from torch import Tensor

from .sampling import SeededRng, make_pixel_grid, rotate_points

LAYER_COUNT = 4


def _draw_shapes(count: int, size: int, rng: SeededRng) -> Tensor:
    """The coverage (count,1,size,size) of one random shape or pattern for each scene."""
    shape = (count, 1, 1, 1)
    x, y = make_pixel_grid(size, rng.device)
    depth = 1 + rng.uniform(-0.7, 0.7, *shape) * x + rng.uniform(-0.7, 0.7, *shape) * y
    angle = rng.normal(*shape) * rng.log_uniform(0.02, 1.5, *shape)
    u, v = rotate_points(x / depth, y / depth, angle + rng.bernoulli(0.5, *shape) * torch.pi / 2)
    u, v = u - rng.uniform(-0.35, 0.35, *shape), v - rng.uniform(-0.35, 0.35, *shape)
    v = v + rng.bernoulli(0.25, *shape) * rng.normal(*shape) * u.square()

    period = rng.log_uniform(7 / size, 0.35, *shape)
    length = period * rng.log_uniform(0.7, 2.5, *shape)
    bar = (period * rng.uniform(0.04, 0.25, *shape)).clamp_min(0.5 / size)
    rows = period / 2 - bar - (v % period - period / 2).abs()
    stagger = rng.bernoulli(0.4, *shape) * (v / period).floor() / 2
    columns = length / 2 - bar - ((u + stagger * length) % length - length / 2).abs()
    radius = rng.uniform(0.1, 0.5, 2, *shape)
    box = torch.maximum(u.abs() - radius[0], v.abs() - radius[1])
    region = torch.where(rng.bernoulli(0.5, *shape), v - radius[1], box - 0.15)
    weighted_distances = (
        (3, v),
        (4, v.abs() - rng.log_uniform(0.5 / size, 0.08, *shape)),
        (2, box),
        (1, torch.hypot(u, v) - radius[0]),
        (2, torch.maximum(rows, region)),
        (2, torch.maximum(torch.minimum(rows, columns), region)),
    )
    distance, total_weight = v, 0
    for weight, candidate in weighted_distances:  # reservoir sampling
        total_weight += weight
        distance = torch.where(rng.bernoulli(weight / total_weight, *shape), candidate, distance)
    return (0.5 - distance * depth * size / rng.log_uniform(1, 2.5, *shape)).clamp(0, 1)


def generate_synthetic_scenes(photos: Tensor, count: int, rng: SeededRng) -> Tensor:
    """`count` scenes whose surfaces come from `photos` (B,3,S,S)."""

    def sample_surface() -> Tensor:
        texture = photos[rng.randint(len(photos), count)]
        color = texture[..., :4, :4].mean((2, 3), keepdim=True)
        contrast = rng.log_uniform(0.08, 0.8, count, 1, 1, 1)
        return color + contrast * (texture - texture.mean((2, 3), keepdim=True))

    scene = sample_surface()
    for _ in range(LAYER_COUNT):
        alpha = _draw_shapes(count, photos.shape[-1], rng) * rng.bernoulli(0.8, count, 1, 1, 1)
        scene = torch.lerp(scene, sample_surface(), alpha)
    return scene.clamp(0, 1)
