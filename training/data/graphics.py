"""Procedural flat art, comic pages and tables, without text."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

GRAPHIC_HEIGHT = 384
_WIDTH, _HEIGHT = 3 * GRAPHIC_HEIGHT, 2 * GRAPHIC_HEIGHT  # drawn at twice the size, to antialias


def draw_graphic(seed: int) -> np.ndarray:
    """A uint8 (384,576,3) image that depends only on `seed`."""
    draw = (_draw_flat_art, _draw_comic, _draw_layout)[seed % 3]
    return np.asarray(draw(np.random.default_rng(seed)).reduce(2).convert("RGB"))


def _sample_int(rng: Generator, low: int, high: int) -> int:
    return int(rng.integers(low, high))


def _sample_color(rng: Generator, pale: bool = False) -> tuple[int, ...]:
    color = rng.uniform(0, 255, 3)
    color += (color.mean() - color) * rng.uniform(0, 0.8)
    if pale:
        color = 255 - (255 - color) * rng.uniform(0, 0.3)
    return tuple(map(int, color))


def _sample_outline(rng: Generator) -> list[tuple[float, float]]:
    """The vertices of a polygon, an ellipse or a smooth blob."""
    radius, kind = np.exp(rng.uniform(np.log(30), np.log(420))), rng.integers(3)
    if kind == 0:
        angles = np.sort(rng.uniform(0, 2 * np.pi, rng.integers(3, 7)))
    else:
        angles = np.linspace(0, 2 * np.pi, 160)
    if kind == 2:
        radius = radius + radius * sum(
            rng.uniform(0, 0.4 / harmonic) * np.sin(harmonic * angles + rng.uniform(0, 7))
            for harmonic in range(2, 6)
        )
    aspect = np.exp(rng.normal(0, 0.3))
    x = rng.uniform(0, _WIDTH) + radius * np.cos(angles) * aspect
    y = rng.uniform(0, _HEIGHT) + radius * np.sin(angles) / aspect
    return list(zip(x.tolist(), y.tolist(), strict=True))


def _draw_flat_art(rng: Generator) -> Image.Image:
    image = Image.new("RGB", (_WIDTH, _HEIGHT), _sample_color(rng))
    if rng.random() < 0.4:
        gradient = Image.linear_gradient("L").rotate(90 * _sample_int(rng, 0, 4))
        image.paste(_sample_color(rng), mask=gradient.resize(image.size))
    draw = ImageDraw.Draw(image)
    palette = [_sample_color(rng) for _ in range(rng.integers(3, 9))]
    stroke_width = _sample_int(rng, 2, 9) if rng.random() < 0.5 else 0
    for _ in range(rng.integers(5, 26)):
        points = _sample_outline(rng)
        draw.polygon(points, palette[rng.integers(len(palette))])
        if stroke_width:
            draw.line(points + points[:2], (25, 20, 25), stroke_width, "curve")
    return image


def _draw_screentone(rng: Generator) -> Image.Image:
    """Halftone dots, hatching, speed lines or a plain tone."""
    kind = rng.integers(5)
    if kind > 2:
        return Image.new("L", (_WIDTH, _HEIGHT), int(rng.choice([255, 255, 255, 0, 200, 140])))
    x, y = np.arange(_WIDTH, dtype=np.float32), np.arange(_HEIGHT, dtype=np.float32)[:, None]
    if kind == 2:
        angle = np.arctan2(y - rng.uniform(0, _HEIGHT), x - rng.uniform(0, _WIDTH))
        count = _sample_int(rng, 150, 500)
        is_black = (rng.random(count + 1) < 0.3)[((angle / np.pi + 1) / 2 * count).astype(int)]
    else:
        angle = np.pi / 4 if rng.random() < 0.6 else rng.uniform(0, np.pi)
        cos, sin = np.float32(
            2 * np.pi / rng.uniform(8, 24) * np.array([np.cos(angle), np.sin(angle)])
        )
        slope = rng.normal(0, 0.6) if rng.random() < 0.4 else 0
        threshold = rng.uniform(-0.5, 0.7) + slope * (y / _HEIGHT - 0.5)
        wave = np.sin(x * cos + y * sin)
        wave = (wave + np.sin(y * cos - x * sin)) / 2 if kind == 0 else wave - 0.2
        is_black = wave > threshold
    return Image.fromarray(~is_black).convert("L")


def _draw_comic(rng: Generator) -> Image.Image:
    tones = [_draw_screentone(rng) for _ in range(3)] + [Image.new("L", (_WIDTH, _HEIGHT), 255)] * 2
    image = tones[0].copy()
    draw = ImageDraw.Draw(image)
    for _ in range(rng.integers(3, 12)):
        points = _sample_outline(rng)
        if rng.random() < 0.7:
            mask = Image.new("1", image.size)
            ImageDraw.Draw(mask).polygon(points, 1)
            image.paste(tones[rng.integers(5)], mask=mask)
        draw.line(points + points[:2], 0, _sample_int(rng, 2, 8), "curve")
    for _ in range(rng.integers(3)):
        x, y, gutter = rng.uniform(0, _WIDTH), rng.uniform(0, _HEIGHT), rng.uniform(18, 45)
        vertical, horizontal = (x, -20, x + gutter, _HEIGHT + 20), (-20, y, _WIDTH + 20, y + gutter)
        draw.rectangle(
            vertical if rng.random() < 0.5 else horizontal, 255, 0, _sample_int(rng, 3, 8)
        )
    return image


def _draw_layout(rng: Generator) -> Image.Image:
    """Tables and panels. Coordinates are even, so that their borders stay crisp when halved."""
    image = Image.new("RGB", (_WIDTH, _HEIGHT), _sample_color(rng, rng.random() < 0.8))
    draw = ImageDraw.Draw(image)
    for _ in range(rng.integers(3, 12)):
        left, top = (2 * _sample_int(rng, -100, length // 2) for length in image.size)
        border_color, border = _sample_color(rng, rng.random() < 0.3), 2 * _sample_int(rng, 1, 3)
        if rng.random() < 0.4:
            height, width = 2 * _sample_int(rng, 12, 45), 2 * _sample_int(rng, 30, 250)
            row_colors = [_sample_color(rng, pale=True) for _ in range(2)]
            for row, column in np.ndindex(_sample_int(rng, 3, 16), _sample_int(rng, 1, 6)):
                x, y = left + column * width, top + row * height
                box = (x, y, x + width + border - 1, y + height + border - 1)
                draw.rectangle(box, row_colors[row % 2], border_color, border)
        else:
            width, height = 2 * _sample_int(rng, 40, 450), 2 * _sample_int(rng, 20, 200)
            box = (left, top, left + width - 1, top + height - 1)
            radius, color = int(rng.choice([0, 0, 10, 18])), _sample_color(rng, rng.random() < 0.5)
            draw.rounded_rectangle(
                box, radius, color, border_color, border * _sample_int(rng, 0, 2)
            )
    return image
