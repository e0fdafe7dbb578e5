"""Procedural thin lines, bars and ellipses, which teach super-resolution straight edges."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

SUPERSAMPLING = 4
FILTERS = Image.Resampling.LANCZOS, Image.Resampling.BICUBIC, Image.Resampling.BOX


def draw_lines(photo: np.ndarray, rng: Generator) -> np.ndarray:
    """Return a drawing with the size, colors and faint texture of `photo`, a uint8 (N,N,3)."""
    size = len(photo) * SUPERSAMPLING
    background = Image.fromarray(photo).reduce(int(rng.choice([16, 32, 64])))
    image = background.resize((size, size), Image.Resampling.BILINEAR)
    for _ in range(rng.integers(8, 36)):
        is_sampled = rng.random() < 0.8
        color = photo[*rng.integers(len(photo), size=2)] if is_sampled else rng.integers(0, 256, 3)
        _draw_shape(ImageDraw.Draw(image), size, tuple(color.tolist()), rng)
    drawing = np.asarray(image.resize(photo.shape[:2], FILTERS[rng.integers(len(FILTERS))]))
    texture = (photo - photo.mean((0, 1))) * rng.uniform(0, 0.15)
    return (drawing + texture).clip(0, 255).round().astype(np.uint8)


def _draw_shape(
    draw: ImageDraw.ImageDraw, size: int, color: tuple[int, ...], rng: Generator
) -> None:
    angle = rng.uniform(0, np.pi)
    if rng.random() < 0.5:  # nearly horizontal or vertical, where aliasing shows most
        angle = rng.integers(2) * np.pi / 2 + rng.normal() * rng.choice([0.01, 0.1])
    axes = np.array([[np.cos(angle), np.sin(angle)], [np.sin(angle), -np.cos(angle)]])
    center, length = rng.uniform(0, size, 2), rng.uniform(0.08, 0.7) * size
    width, kind = SUPERSAMPLING * np.exp(rng.uniform(np.log(0.8), np.log(6))), rng.random()

    def transform_points(points: np.ndarray) -> list[float]:
        return (center + points @ axes).ravel().tolist()

    if kind < 0.7:
        width *= rng.uniform(3, 12) if kind < 0.3 else 1
        corners = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]]) * [length, width / 2]
        period = np.array([0, width + SUPERSAMPLING * rng.uniform(5, 20)])
        for index in range(rng.integers(2, 6) if rng.random() < 0.15 else 1):
            draw.polygon(transform_points(corners + index * period), color)
        return
    phases = np.linspace(0, 2 * np.pi, 65)
    ellipse = np.stack([np.cos(phases) / 2, np.sin(phases) * rng.uniform(0.1, 0.5)], 1) * length
    if kind < 0.8:
        draw.polygon(transform_points(ellipse), color)
    else:
        draw.line(transform_points(ellipse), color, round(width), "curve")
