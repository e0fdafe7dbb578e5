"""Clips with a known background, rendered from photos, and the scores of their fills."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

WIDTH, HEIGHT, FRAME_COUNT, NOISE_SIGMA = 640, 360, 24, 1.5


class Shot(NamedTuple):
    """Rates are per frame."""

    pan_px: float = 0
    rotation_radians: float = 0
    log_zoom: float = 0
    mask_shift_px: float = 0
    parallax: float = 0  # the speed of a near layer, relative to the background's
    walker_px: float = 0  # the speed of an unmasked foreground object, which crosses the hole
    exposure_swing: float = 0  # the amplitude of the gain's logarithm
    has_cut: bool = False


SHOTS = {
    "static": Shot(),
    "pan": Shot(pan_px=10.3),
    "moving": Shot(mask_shift_px=14),
    "handheld": Shot(pan_px=4.6, rotation_radians=0.003, log_zoom=0.004, mask_shift_px=-9),
    "parallax": Shot(pan_px=5.3, parallax=2.1),
    "foreground": Shot(mask_shift_px=9, walker_px=-13),
    "exposure": Shot(pan_px=10.3, exposure_swing=0.25),
    "cut": Shot(pan_px=10.3, has_cut=True),
}


class Clip(NamedTuple):
    ground_truth: np.ndarray  # (T,H,W,3) uint8
    holes: np.ndarray  # (T,H,W) bool

    def erase_holes(self) -> np.ndarray:
        return np.where(self.holes[..., None], np.uint8(128), self.ground_truth)

    def measure_psnr(self, fills: np.ndarray) -> float:
        """The mean over the frames of the PSNR in the hole, in dB."""
        errors = fills.astype(np.float32) - self.ground_truth
        mean_squares = [np.mean(e[hole] ** 2) for e, hole in zip(errors, self.holes, strict=True)]
        return float(np.mean(10 * np.log10(255**2 / np.array(mean_squares))))

    def score(self, fills: np.ndarray) -> tuple[float, float]:
        """PSNR, and flicker: the error's mean change between frames in the hole, in levels."""
        changes = np.abs(np.diff(fills.astype(np.float32) - self.ground_truth, axis=0))
        return self.measure_psnr(fills), float(changes[self.holes[1:] & self.holes[:-1]].mean())


def read_photo(path: Path) -> Image.Image:
    photo = Image.open(path).convert("RGB")
    size = (1280, round(1280 * photo.height / photo.width))
    return photo.resize(size, Image.Resampling.LANCZOS)


def render_view(photo: Image.Image, shot: Shot, time: float, speed: float = 1) -> Image.Image:
    shift, angle = speed * shot.pan_px * time, shot.rotation_radians * time
    cos, sin = (math.exp(shot.log_zoom * time) * f(angle) for f in (math.cos, math.sin))
    x = photo.width / 2 + shift - cos * WIDTH / 2 + sin * HEIGHT / 2
    y = photo.height / 2 + shift / 5 - sin * WIDTH / 2 - cos * HEIGHT / 2
    matrix = (cos, -sin, x, sin, cos, y)
    return photo.transform(
        (WIDTH, HEIGHT), Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC
    )


def render_clip(photos: Sequence[Image.Image], shot: Shot, rng: np.random.Generator) -> Clip:
    """`photos[0]` is the background. `photos[1]` gives the other layers and the second shot."""
    near_layer = photos[1].convert("RGBA")
    skyline = [(x, near_layer.height / 2 + 40 + 25 * math.sin(x / 70)) for x in range(0, 1281, 10)]
    ImageDraw.Draw(near_layer).polygon([(0, 0), *skyline, (1280, 0)], (0, 0, 0, 0))
    walker, outline = photos[1].crop((600, 400, 660, 600)), Image.new("L", (60, 200))
    ImageDraw.Draw(outline).ellipse((0, 0, 59, 199), 255)

    frames, holes = [], []
    for index in range(FRAME_COUNT):
        time = index - FRAME_COUNT / 2
        frame = render_view(photos[1] if shot.has_cut and time >= 0 else photos[0], shot, time)
        if shot.parallax:
            layer = render_view(near_layer, shot, time, shot.parallax)
            frame.paste(layer, mask=layer)
        if shot.walker_px:
            frame.paste(walker, (round(WIDTH / 2 - 30 + shot.walker_px * time), 60), outline)
        pixels = np.asarray(frame) * math.exp(shot.exposure_swing * math.sin(time / 3))
        pixels += rng.normal(0, NOISE_SIGMA, pixels.shape)
        frames.append(pixels.round().clip(0, 255).astype(np.uint8))
        mask, center = Image.new("1", frame.size), WIDTH / 2 + shot.mask_shift_px * time
        ImageDraw.Draw(mask).rounded_rectangle((center - 45, 120, center + 45, 290), 30, 1)
        holes.append(np.asarray(mask))
    return Clip(np.stack(frames), np.stack(holes))
