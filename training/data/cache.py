"""Images held on a device at fixed addresses, and random crops of them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from .sampling import SeededRng, rotate_points

MAX_ASPECT_RATIO = 1.5  # of a slot; a longer image keeps its center
MAX_WARP = 0.15  # radians of rotation, and the log of the stretch


class Chunk(NamedTuple):
    """Images laid out for consecutive slots, on the host."""

    pixels: Tensor  # uint8 (N,H,W,C), landscape
    shapes: Tensor  # (N,3): height and width in the slot, and 1 if the image was transposed
    weights: Tensor  # (N,), 0 for an empty slot


class ImageCache:
    """Equal slots in one tensor. Writes are in place, so a CUDA graph sees new images."""

    def __init__(
        self, capacity: int, short_side: int, device: torch.device, channels: int = 3
    ) -> None:
        self.slot_shape = (short_side, int(short_side * MAX_ASPECT_RATIO), channels)
        self.pixels = torch.empty(capacity, *self.slot_shape, dtype=torch.uint8, device=device)
        self.shapes = torch.ones(capacity, 3, device=device)
        self.weights = torch.zeros(capacity, device=device)
        self.is_empty = True

    @classmethod
    def from_images(
        cls, images: Sequence[np.ndarray], short_side: int, device: torch.device
    ) -> "ImageCache":
        cache = cls(len(images), short_side, device, images[0].shape[2])
        cache.write(0, cache.make_chunk(images))
        return cache

    def make_chunk(
        self, images: Sequence[np.ndarray | None], weights: Sequence[float] | None = None
    ) -> Chunk:
        """Lay out uint8 (H,W,C) `images`. It uses only the host, so any thread may call it."""
        max_height, max_width, _ = self.slot_shape
        pixels = np.zeros((len(images), *self.slot_shape), np.uint8)
        shapes = np.ones((len(images), 3), np.float32)
        slot_weights = np.array(weights or [1] * len(images), np.float32)
        for index, image in enumerate(images):
            if image is None:
                slot_weights[index] = 0
                continue
            if min(image.shape[:2]) > max_height:
                image = np.asarray(ImageOps.cover(Image.fromarray(image), (max_height, max_height)))
            is_portrait = image.shape[0] > image.shape[1]
            landscape = image.swapaxes(0, 1) if is_portrait else image
            left = max(0, (landscape.shape[1] - max_width) // 2)
            landscape = landscape[:, left : left + max_width]
            height, width = landscape.shape[:2]
            pixels[index, :height, :width] = landscape
            shapes[index] = height, width, is_portrait
        return Chunk(*map(torch.from_numpy, (pixels, shapes, slot_weights)))

    def write(self, first_slot: int, chunk: Chunk) -> None:
        self.is_empty &= not chunk.weights.any()
        for destination, source in zip(
            (self.pixels, self.shapes, self.weights), chunk, strict=True
        ):
            destination[first_slot : first_slot + len(source)].copy_(source)

    def sample_crops(
        self,
        count: int,
        size: int,
        rng: SeededRng,
        zoom: float = 1,
        warp: float = 0,
        native: float = 0,
    ) -> Tensor:
        """(count,C,size,size) in 0..1, each covering from `zoom` to all of an image's short side.

        Only an image smaller than `size` is enlarged. A fraction `native` of the crops is not
        resampled, and a fraction `warp` of the others is rotated and stretched.
        """
        shape, index = (count, 1, 1), rng.multinomial(self.weights, count)
        height, width, is_transposed = self.shapes[index].T[..., None, None]
        max_stride = height / size  # source pixels for each pixel of the crop
        min_stride = (zoom * max_stride).clamp_min(1).minimum(max_stride)
        stride = min_stride * (max_stride / min_stride) ** rng.uniform(0, 1, *shape).sqrt()
        is_native = rng.bernoulli(native, *shape)
        stride = torch.where(is_native, max_stride.clamp_max(1), stride)
        # 2x2 supersampling, spread in proportion to the stride, antialiases the crop.
        axis = torch.arange(2 * size, device=rng.device)
        axis = (axis // 2 - (size - 1) / 2) * stride + (axis % 2 - 0.5) * (stride - 1).clamp(0, 1.2)
        x, y = axis * (1 - 2 * rng.bernoulli(0.5, *shape).float()), axis.mT
        is_warped = rng.bernoulli(warp, *shape) & ~is_native
        angle, stretch = is_warped * rng.uniform(-MAX_WARP, MAX_WARP, 2, *shape)
        x, y = rotate_points(x * stretch.exp(), y / stretch.exp(), angle)
        swaps_axes = (is_transposed > 0) ^ rng.bernoulli(0.16 * warp, *shape)
        coordinates = []
        for position, length, slot_length in (
            (torch.where(swaps_axes, y, x), width, self.slot_shape[1]),
            (torch.where(swaps_axes, x, y), height, self.slot_shape[0]),
        ):
            offset = (rng.uniform(0, 1, *shape) * (length - size * stride).clamp_min(0)).round()
            position = position + (offset + (size * stride - 1) / 2)
            reflected = (length - 1 - (length - 1 - position.abs()).abs()).clamp_min(0)
            coordinates.append((reflected + 0.5) * (2 / slot_length) - 1)
        images = self.pixels[index].permute(0, 3, 1, 2).float()
        samples = F.grid_sample(images, torch.stack(coordinates, -1), align_corners=False)
        return F.avg_pool2d(samples, 2) / 255

    def sample_image(self, rng: SeededRng) -> Tensor:
        """One whole image, not resampled, as (1,C,H,W) in 0..1. It synchronizes."""
        index = int(rng.multinomial(self.weights, 1))
        height, width, is_transposed = self.shapes[index].long().tolist()
        image = self.pixels[index, :height, :width].permute(2, 0, 1)[None] / 255
        return image.mT if is_transposed else image


class ChunkStream:
    """Replaces the oldest chunk of a cache every `interval` steps, reading one chunk ahead.

    The contents depend only on the step, so a resumed run sees the same images.
    """

    def __init__(
        self,
        cache: ImageCache,
        chunk_size: int,
        interval: int,
        read_images: Callable[[int], Sequence[np.ndarray | None]],
    ) -> None:
        """`read_images(chunk_index)` returns `chunk_size` images."""
        self.cache, self.chunk_size, self.interval = cache, chunk_size, interval
        self._read_chunk = lambda index: cache.make_chunk(read_images(index))
        self._executor = ThreadPoolExecutor(1)
        self._loaded = range(0)
        self._prefetched: dict[int, Future[Chunk]] = {}

    def update(self, step: int) -> None:
        first, chunk_count = step // self.interval, len(self.cache.weights) // self.chunk_size
        expected = range(first, first + chunk_count)
        if expected == self._loaded:
            return
        for index in expected:
            if index not in self._loaded:
                future = self._prefetched.get(index)
                chunk = future.result() if future else self._read_chunk(index)
                self.cache.write(index % chunk_count * self.chunk_size, chunk)
        self._loaded = expected
        self._prefetched = {expected.stop: self._executor.submit(self._read_chunk, expected.stop)}
