"""Batches of crops and masks. Each depends only on the recipe, the images and its seed."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ..acceleration import get_memory_bytes
from ..recipe import Recipe
from .augmentation import TextOverlay, apply_color_jitter, apply_sharpness_and_noise
from .cache import MAX_ASPECT_RATIO, Chunk, ChunkStream, ImageCache
from .dataset import ImageDataset, get_sampling_weights, get_split_rank
from .graphics import GRAPHIC_HEIGHT, draw_graphic
from .masks import MaskSampler
from .sampling import CPU, SeededRng, compute_stable_hash
from .scenes import generate_synthetic_scenes

logger = logging.getLogger(__name__)

CACHE_MEMORY_FRACTION = 0.3
CHUNK_SIZE = 256
MIN_START_COUNT = 1024
STREAMED_IMAGES_PER_STEP = 2
GRAPHIC_CHUNK_SIZE, GRAPHIC_CHUNK_COUNT, GRAPHIC_INTERVAL = 8, 12, 25
SYNTHETIC_TEXT_PROBABILITY = 0.35  # added to `data.text` for scenes and graphics


def get_cache_capacity(recipe: Recipe, memory_bytes: int) -> int:
    """The most training images that are held on a device with `memory_bytes`."""
    slot_bytes = 3 * MAX_ASPECT_RATIO * recipe.data.photo_side**2
    return max(
        1, min(recipe.data.cached_photos, int(CACHE_MEMORY_FRACTION * memory_bytes / slot_bytes))
    )


class BatchLoader:
    """A dataset that fits stays on the device; a larger one streams through it.

    `update` does all reading and uploading. `sample_batch` runs on the device alone.
    """

    def __init__(
        self, dataset: ImageDataset, recipe: Recipe, device: torch.device, rank: int = 0
    ) -> None:
        self.dataset, self.config, self.device = dataset, recipe.data, device
        self.seed_keys = (recipe.seed, rank)
        self.names: list[str] = []
        self._weights: list[float] = []
        self._cumulative_weights: list[float] = []
        training_names, self.validation_names = dataset.split(self.config.validation_share)
        self._add_names(training_names)
        if not self.names:
            raise ValueError(f"data.folders gives every photo in {dataset.source} a weight of 0")
        image_count = len(self.names) + dataset.pending_count
        capacity = min(image_count, get_cache_capacity(recipe, get_memory_bytes(device)))
        self.cache = ImageCache(capacity, self.config.photo_side, device)
        self.masks = MaskSampler(self.config, device)
        self.text_overlay = TextOverlay(device) if self.config.text else None
        self._streams: list[ChunkStream] = []
        self._is_streaming = image_count > capacity
        if self._is_streaming:
            self._chunk_size = min(CHUNK_SIZE, math.ceil(capacity / 4))
            interval = math.ceil(self._chunk_size / STREAMED_IMAGES_PER_STEP)
            stream = ChunkStream(self.cache, self._chunk_size, interval, self._read_random_images)
            self._streams.append(stream)
        self.graphics = self._create_graphics_cache() if self.config.graphics else None
        self._executor = ThreadPoolExecutor(1)
        self.cached_count = 0
        self._pending_chunk: Future[Chunk] | None = None
        self._is_started = False

    def update(self, step: int) -> None:
        """Make the cache hold the images of `step`.

        On a CPU the first call waits for every image that is present, which makes runs repeatable.
        An accelerator starts on `MIN_START_COUNT`, and the rest load in the background.
        """
        fraction = self.config.validation_share
        new_names = self.dataset.list_new_names()
        self._add_names([name for name in new_names if get_split_rank(name) >= fraction])
        for stream in self._streams:
            stream.update(step)
        while not self._is_streaming and self.cached_count < len(self.names):
            if self._pending_chunk is None:
                self._pending_chunk = self._executor.submit(self._read_next_chunk)
            can_start = self.device.type != "cpu" and self.cached_count >= MIN_START_COUNT
            if (self._is_started or can_start) and not self._pending_chunk.done():
                break
            chunk, self._pending_chunk = self._pending_chunk.result(), None
            self.cache.write(self.cached_count, chunk)
            self.cached_count += len(chunk.weights)
        if self.cache.is_empty:
            raise ValueError(f"none of the photos tried in {self.dataset.source} could be read")
        self._is_started = True

    def sample_batch(self, count: int, size: int, rng: SeededRng) -> tuple[Tensor, Tensor]:
        """Images (count,3,size,size) in 0..1, and their holes (count,1,size,size)."""
        config = self.config
        crop_options = (size, rng, config.zoom, config.warp, config.native)
        photos = self.cache.sample_crops(count, *crop_options)
        images, is_synthetic = photos.clone(), torch.zeros(count, 1, 1, 1, device=self.device)

        def substitute(fraction: float, from_end: bool, draw: Callable[[int], Tensor]) -> None:
            # The shapes are static: draw enough for any batch, and use each with a probability.
            drawn_count = math.ceil(fraction * count)
            rows = slice(count - drawn_count, count) if from_end else slice(drawn_count)
            is_used = rng.bernoulli(fraction * count / drawn_count, drawn_count, 1, 1, 1).float()
            images[rows].lerp_(draw(drawn_count), is_used)
            is_synthetic[rows].clamp_min_(is_used)

        if config.scenes:
            substitute(config.scenes, False, lambda n: generate_synthetic_scenes(photos, n, rng))
        if graphics := self.graphics:
            substitute(config.graphics, True, lambda n: graphics.sample_crops(n, *crop_options))
        images = apply_color_jitter(images, config.colour, rng)
        images = apply_sharpness_and_noise(images, config.sharpness, config.noise, rng)
        holes = self.masks.sample(count, size, rng)
        if self.text_overlay:
            probability = config.text + SYNTHETIC_TEXT_PROBABILITY * is_synthetic
            images = self.text_overlay.apply(images, holes, probability, rng)
        return images.contiguous(), holes

    def load_validation_cache(self, device: torch.device) -> ImageCache:
        """The validation images, or training images if none of those can be read."""
        for names in self.validation_names, self.names:
            images = self.dataset.read_images(names[: 2 * self.config.validation_crops])
            if readable := [image for image in images if image is not None]:
                return ImageCache.from_images(readable, self.config.photo_side, device)
        raise ValueError(f"none of the photos tried in {self.dataset.source} could be read")

    def sample_validation_set(self, size: int) -> tuple[Tensor, Tensor]:
        """Fixed crops of the validation images, and their holes, on the CPU."""
        count, rng = self.config.validation_crops, SeededRng("validation")
        images = self.load_validation_cache(CPU).sample_crops(count, size, rng, zoom=0.6)
        return images, MaskSampler(self.config, CPU).sample(count, size, rng)

    def _add_names(self, names: list[str]) -> None:
        if not names:
            return
        weights = get_sampling_weights(names, self.config.folders, log=not self.names)
        self._weights += [weight for weight in weights if weight]
        self.names += [name for name, weight in zip(names, weights, strict=True) if weight]
        self._cumulative_weights = list(accumulate(self._weights))

    def _read_next_chunk(self) -> Chunk:
        names = self.names[self.cached_count : self.cached_count + CHUNK_SIZE]
        weights = self._weights[self.cached_count : self.cached_count + len(names)]
        return self.cache.make_chunk(self.dataset.read_images(names), weights)

    def _read_random_images(self, chunk_index: int) -> list[np.ndarray | None]:
        rng, weights = SeededRng(*self.seed_keys, "chunk", chunk_index), self._cumulative_weights
        indices = rng.host.choices(range(len(weights)), cum_weights=weights, k=self._chunk_size)
        return self.dataset.read_images([self.names[index] for index in indices])

    def _create_graphics_cache(self) -> ImageCache:
        def draw_chunk(index: int) -> list[np.ndarray]:
            keys = [(*self.seed_keys, index, offset) for offset in range(GRAPHIC_CHUNK_SIZE)]
            return [draw_graphic(compute_stable_hash(key)) for key in keys]

        chunk_count = min(GRAPHIC_CHUNK_COUNT, math.ceil(self.config.cached_photos / 64))
        cache = ImageCache(chunk_count * GRAPHIC_CHUNK_SIZE, GRAPHIC_HEIGHT, self.device)
        self._streams.append(ChunkStream(cache, GRAPHIC_CHUNK_SIZE, GRAPHIC_INTERVAL, draw_chunk))
        return cache
