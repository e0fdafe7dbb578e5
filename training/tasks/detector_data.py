"""Labeled samples for the detector: real crops, the pipeline's fills and synthetic artifacts.

A sample is (1,6,S,S): the RGB image, the hole, and two artifact labels from 0 to 1. The first
applies when the detector is given the hole, and the second when it has to find it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...models.pyramid import apply_low_pass, downsample_average, resize_like
from ...pipeline.inpainter import Inpainter
from ..data.artifacts import add_synthetic_artifact, compute_change_mask
from ..data.cache import ImageCache
from ..data.degradation import apply_camera_degradation, quantize
from ..data.loader import BatchLoader
from ..data.sampling import SeededRng
from ..features import FeatureExtractor
from ..losses import compute_cosine_distance

VIEW_CHANNELS = [3, 1, 1]
# ResNet-18 distances from the target. Up to about halfway between them, a fill still looks right.
MIN_LABEL_DISTANCE, MAX_LABEL_DISTANCE = 0.1, 0.6
SHAPE_SIZE = 4  # pixels; finer differences are texture
VISIBLE_ERROR = 0.16  # the RMS error of the shapes at which a fill is plainly wrong
# Without a mask, the detector learns to find even a good fill, but not to call it doubtful.
MIN_FILL_LABEL = 0.4
GRAPHIC_PROBABILITY = 0.18  # of a procedural graphic instead of a photo
TEXT_PROBABILITY = 0.4  # of text on a graphic


class ReplayBuffer:
    """Samples that are slow to create. One joins every `interval` steps, and the oldest leaves."""

    def __init__(
        self, create_sample: Callable[[int], Tensor], capacity: int, interval: int
    ) -> None:
        self.create_sample, self.capacity, self.interval = create_sample, capacity, interval
        self.samples: dict[int, Tensor] = {}

    def update(self, step: int) -> list[Tensor]:
        """Return the samples of `step`. Their indices depend only on `step`."""
        end = step // self.interval + self.capacity // 8 + 1
        self.samples = {
            index: self.samples[index] if index in self.samples else self.create_sample(index)
            for index in range(max(0, end - self.capacity), end)
        }
        return list(self.samples.values())


@dataclass(frozen=True)
class DetectorSampler:
    inpainter: Inpainter
    features: FeatureExtractor
    loader: BatchLoader
    size: int  # of a sample

    def sample_real_image(self, photos: ImageCache, rng: SeededRng) -> Tensor:
        """Return a (1,3,size,size) crop of a photo or, if the recipe has any, of a graphic."""
        graphics, text_overlay, size = self.loader.graphics, self.loader.text_overlay, self.size
        if graphics is None or rng.host.random() >= GRAPHIC_PROBABILITY:
            return quantize(apply_camera_degradation(_sample_crop(photos, size, rng), rng))
        image = _sample_crop(graphics, size, rng)
        if text_overlay:
            no_hole = torch.zeros_like(image[:, :1])
            image = text_overlay.apply(image, no_hole, TEXT_PROBABILITY + no_hole[..., :1, :1], rng)
        return quantize(image)

    def sample_untouched(self, photos: ImageCache, rng: SeededRng) -> Tensor:
        """Return a real image, and a hole in which nothing was filled."""
        image, hole = self._sample_image_and_hole(photos, rng)
        return _pack_sample(image, hole, torch.zeros_like(hole), torch.zeros_like(hole))

    @torch.no_grad()
    def sample_fill(self, photos: ImageCache, rng: SeededRng) -> Tensor:
        """Return the pipeline's fill, labeled by how far it is from the real image."""
        target, hole = self._sample_image_and_hole(photos, rng)
        seed, detail = rng.randint_scalar(2**31), rng.randint_scalar(20) > 0
        fill = quantize(
            self.inpainter.inpaint(target, hole, grow=0, seed=seed, detail=detail).image
        )
        feature_maps = zip(
            self.features.layer_weights, self.features(torch.cat([fill, target])), strict=True
        )
        distances = [compute_cosine_distance(x[:1], x[1:]) for weight, x in feature_maps if weight]
        return label_fill(fill, target, hole, distances)

    def sample_artifact(self, photos: ImageCache, rng: SeededRng) -> Tensor:
        """Return a synthetic bad fill, labeled wherever it changed the image."""
        target, hole = self._sample_image_and_hole(photos, rng)
        fill = quantize(add_synthetic_artifact(target, hole, rng))
        label = compute_change_mask(fill, target)
        return _pack_sample(fill, hole, label, label)

    def _sample_image_and_hole(self, photos: ImageCache, rng: SeededRng) -> tuple[Tensor, Tensor]:
        image = self.sample_real_image(photos, rng)
        return image, self.loader.masks.sample_nontrivial_mask(self.size, rng)


def label_fill(fill: Tensor, target: Tensor, hole: Tensor, distances: list[Tensor]) -> Tensor:
    """Return the sample for `fill`, given its feature `distances` from `target` at each layer.

    Features alone rate other blades of grass as wrong as a broken line. The error of the shapes
    tells them apart.
    """
    distance = torch.stack([resize_like(x, hole) for x in distances]).mean(0)
    distance = (distance - MIN_LABEL_DISTANCE) / (MAX_LABEL_DISTANCE - MIN_LABEL_DISTANCE)
    error = downsample_average(fill - target, SHAPE_SIZE).square().mean(1, keepdim=True)
    error = resize_like(apply_low_pass(error, SHAPE_SIZE).sqrt(), hole)
    label = torch.lerp(distance.clamp(0, 1), (error / VISIBLE_ERROR).tanh(), 0.4)
    floor = MIN_FILL_LABEL * compute_change_mask(fill, target)
    return _pack_sample(fill, hole, label, floor + (1 - floor) * label)


def select_view(sample: Tensor, mask_probability: float, rng: SeededRng) -> Tensor:
    """Return (1,5,S,S), augmented: the image, its hole or else zeros, and the matching label."""
    image, hole, *labels = sample.float().split([3, 1, 1, 1], 1)
    is_masked = rng.host.random() < mask_probability
    if rng.randint_scalar(4) == 0:
        image = image[:, rng.host.sample(range(3), 3)]
    view = torch.cat([image, hole * is_masked, labels[not is_masked]], 1)
    rotation_count = rng.randint_scalar(4) * (rng.randint_scalar(3) == 0)
    return view.rot90(rotation_count, (2, 3)).flip([3] * rng.randint_scalar(2))


def _pack_sample(image: Tensor, hole: Tensor, masked: Tensor, unmasked: Tensor) -> Tensor:
    return torch.cat([image, hole, hole * masked, hole * unmasked], 1).half()


def _sample_crop(cache: ImageCache, size: int, rng: SeededRng) -> Tensor:
    """Return a square crop, either downscaled or at the native resolution."""
    return cache.sample_crops(1, size, rng, zoom=0.5, native=0.5)
