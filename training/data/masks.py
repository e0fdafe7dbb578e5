"""Training masks, drawn on the device. Each is (count,1,size,size), and 1 means fill."""

import math
import string
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ...files.find import find_images
from ...pipeline.polarity import is_mask_inverted
from ...pipeline.validation import MASK_THRESHOLD
from ..recipe import DataConfig
from .cache import ImageCache
from .sampling import SeededRng, make_pixel_grid, rotate_points

type MaskGenerator = Callable[[int, int, SeededRng], Tensor]  # (count, size, rng) to boolean masks

FIELD_SIZE = 48  # smooth shapes are drawn as distance fields of this size, then upsampled
BITMAP_SIZE = 256
MAX_BITMAP_COUNT = 4000
MIN_HOLE_FRACTION, MAX_HOLE_FRACTION = 0.005, 0.86  # of a procedural mask


def _upsample_field(field: Tensor, size: int) -> Tensor:
    return F.interpolate(field, size, mode="bilinear")


def _draw_walk_field(radius: Tensor, size: int, rng: SeededRng) -> Tensor:
    """Signed distance to random walks, one for each `radius` (count,walks,1,1,1)."""
    count, walks = radius.shape[:2]
    shape = (count, walks, 4, 1, 1)
    angle = rng.uniform(0, math.tau, count, walks, 1, 1, 1) + rng.normal(*shape).cumsum(2)
    length = rng.uniform(0.05, 0.3, *shape)
    step_x, step_y = length * angle.cos(), length * angle.sin()
    x, y = make_pixel_grid(size, rng.device)
    offsets = []
    for axis, step in ((x, step_x), (y, step_y)):
        start = step.cumsum(2) - step
        center = rng.uniform(-0.45, 0.45, count, walks, 1, 1, 1)
        offsets.append(axis - (start - start[:, :, 2:3] + center))
    x, y = offsets
    along = ((x * step_x + y * step_y) / length.square()).clamp(0, 1)
    distance = torch.hypot(x - along * step_x, y - along * step_y)
    return (distance - radius).amin((1, 2))[:, None]


def _draw_stroke_field(walks: Tensor, size: int, rng: SeededRng) -> Tensor:
    radius = rng.log_uniform(0.02, 0.11, len(walks), 10, 1, 1, 1)
    used = torch.arange(10, device=rng.device).view(1, -1, 1, 1, 1) < walks.view(-1, 1, 1, 1, 1)
    return _upsample_field(_draw_walk_field(torch.where(used, radius, -9), FIELD_SIZE, rng), size)


def draw_strokes(count: int, size: int, rng: SeededRng) -> Tensor:
    return _draw_stroke_field(rng.uniform(0.5, 10, count), size, rng) < 0


def draw_scratches(count: int, size: int, rng: SeededRng) -> Tensor:
    return _draw_walk_field(rng.uniform(0.6, 2.5, count, 3, 1, 1, 1) / size, size, rng) < 0


def _sample_shape_coordinates(
    count: int, size: int, rng: SeededRng, angle: float
) -> tuple[Tensor, Tensor]:
    """Coordinates in which each of three shapes, the later ones often absent, has radius 1."""
    shape = (count, 3, 1, 1)
    x, y = make_pixel_grid(size, rng.device)
    x, y = x - rng.uniform(-0.33, 0.33, *shape), y - rng.uniform(-0.33, 0.33, *shape)
    x, y = rotate_points(x, y, angle * rng.normal(*shape))
    radius = rng.uniform(0.1, 0.33, *shape)
    radius[:, 1:] *= torch.where(rng.bernoulli(0.45, count, 2, 1, 1), 0.7, 1e-3)
    aspect = rng.log_uniform(0.55, 1.5, *shape)
    return x / (radius * aspect), y * aspect / radius


def draw_boxes(count: int, size: int, rng: SeededRng) -> Tensor:
    x, y = _sample_shape_coordinates(count, size, rng, angle=0)
    return (torch.maximum(x.abs(), y.abs()) < 0.9).any(1, keepdim=True)


def draw_blobs(count: int, size: int, rng: SeededRng) -> Tensor:
    distance = torch.hypot(*_sample_shape_coordinates(count, FIELD_SIZE, rng, angle=0.6)).amin(
        1, keepdim=True
    )
    for cells, amount in ((6, 0.2), (14, 0.07)):
        noise = F.interpolate(rng.normal(count, 1, cells, cells), FIELD_SIZE, mode="bicubic")
        distance = distance + amount * noise
    return _upsample_field(distance, size) < 1


def draw_unions(count: int, size: int, rng: SeededRng) -> Tensor:
    """Large holes."""
    return (
        draw_strokes(count, size, rng) | draw_boxes(count, size, rng) | draw_blobs(count, size, rng)
    )


def draw_borders(count: int, size: int, rng: SeededRng) -> Tensor:
    x, y = make_pixel_grid(size, rng.device)
    used = rng.uniform(0, 1, 4, count, 1, 1, 1)
    depth = rng.uniform(0.08, 0.4, 4, count, 1, 1, 1) * (used >= used.amax(0).clamp_max(0.7))
    left, right, top, bottom = 0.5 - depth
    return (x < -left) | (x > right) | (y < -top) | (y > bottom)


def draw_masks_with_fraction(
    count: int, size: int, low: float, high: float, rng: SeededRng
) -> Tensor:
    """Free-form masks that each cover a fraction between `low` and `high` of the image."""
    fraction = rng.uniform(low, high, count)
    rank = _draw_stroke_field(16 * fraction, size, rng).flatten(1).argsort(1).argsort(1)
    return (rank < fraction[:, None] * size**2).view(count, 1, size, size).float()


def _draw_text_bitmap(rng: SeededRng) -> np.ndarray:
    page = Image.new("L", (BITMAP_SIZE, BITMAP_SIZE))
    height = 14 + rng.randint_scalar(50)
    font, spacing = ImageFont.load_default(height), height + rng.randint_scalar(2 * height)
    for top in range(rng.randint_scalar(height), BITMAP_SIZE, spacing):
        line = "".join(rng.host.choices(string.ascii_letters + string.digits + " " * 5, k=24))
        ImageDraw.Draw(page).text((rng.randint_scalar(40), top), line, 255, font, stroke_width=2)
    return np.asarray(page)[..., None]


def _read_mask_bitmaps(directory: Path, rng: SeededRng) -> list[np.ndarray]:
    from ...files.masks import read_mask  # it needs pyvips, which training otherwise does not

    paths = find_images(directory)
    if not paths:
        raise ValueError(f"no masks in {directory}")
    chosen = rng.host.sample(paths, min(len(paths), MAX_BITMAP_COUNT))
    masks = (Image.fromarray(read_mask(path) > MASK_THRESHOLD).convert("L") for path in chosen)
    return [np.asarray(mask.resize((BITMAP_SIZE, BITMAP_SIZE)))[..., None] for mask in masks]


def make_bitmap_mask_generator(
    bitmaps: list[np.ndarray], zoom: float, device: torch.device
) -> MaskGenerator:
    cache = ImageCache.from_images(bitmaps, BITMAP_SIZE, device)
    return lambda count, size, rng: cache.sample_crops(count, size, rng, zoom) > 0.5


# By recipe key.
_PROCEDURAL_GENERATORS: dict[str, MaskGenerator] = {
    "strokes": draw_strokes,
    "scratches": draw_scratches,
    "boxes": draw_boxes,
    "blobs": draw_blobs,
    "union": draw_unions,
    "borders": draw_borders,
}


class MaskSampler:
    """Mixes the kinds of mask that a recipe asks for, or samples its directory of masks."""

    def __init__(self, config: DataConfig, device: torch.device) -> None:
        rng, self.is_procedural = SeededRng("bitmaps"), not config.mask_folder
        if config.mask_folder:
            bitmaps = _read_mask_bitmaps(Path(config.mask_folder), rng)
            self.generators = [(make_bitmap_mask_generator(bitmaps, 1, device), 1.0)]
            return
        generators = dict(_PROCEDURAL_GENERATORS)
        if config.masks.get("text"):
            bitmaps = [_draw_text_bitmap(rng) for _ in range(16)]
            generators["text"] = make_bitmap_mask_generator(bitmaps, 0.4, device)
        total = sum(config.masks.values())
        self.generators = [(generators[kind], w / total) for kind, w in config.masks.items() if w]

    def sample(self, count: int, size: int, rng: SeededRng) -> Tensor:
        """Resample a fixed number of candidates of each kind, which keeps all shapes static."""
        candidates, weights = [], []
        for generate, probability in self.generators:
            candidate_count = math.ceil(probability * count)
            candidates.append(generate(candidate_count, size, rng))
            weights.append(
                torch.full((candidate_count,), probability / candidate_count, device=rng.device)
            )
        masks, weights = torch.cat(candidates).float(), torch.cat(weights)
        if self.is_procedural:
            fraction = masks.mean((1, 2, 3))
            is_useful = (fraction > MIN_HOLE_FRACTION) & (fraction < MAX_HOLE_FRACTION)
            weights = weights * (is_useful + 1e-6)
        # Systematic resampling repeats few candidates. The shuffle separates kind from position.
        quantiles = (rng.uniform(0, 1, count).argsort() + rng.uniform(0, 1)) / count
        cumulative = weights.cumsum(0)
        indices = torch.searchsorted(cumulative, quantiles * cumulative[-1])
        return masks[indices.clamp_max(len(masks) - 1)]

    def sample_nontrivial_mask(self, size: int, rng: SeededRng) -> Tensor:
        """One mask that is neither empty nor rejected by `inpaint` as inverted. It synchronizes."""
        for _ in range(1000):
            hole = self.sample(1, size, rng)
            if hole.any() and not is_mask_inverted(hole[0, 0] > 0):
                return hole
        raise ValueError("every mask in data.mask_folder is empty or covers most of the image")
