"""Packs: images and the feature networks in safetensors parts, for training with no network.

The parts of `NAME` are `NAME`, `NAME.2`, `NAME.3` and so on. Each has a `photos` tensor of
concatenated WebP files, whose names and lengths are in its metadata. All other tensors are feature
network weights, which come first. Format 1 is a single part with one feature network.
"""

import io
import json
import logging
import math
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, chain, count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ...files.atomic import write_atomically
from ..features import FeatureNetworks, describe_feature_networks
from ..recipe import Recipe
from .dataset import ImageDataset
from .sampling import compute_stable_hash

logger = logging.getLogger(__name__)

FORMATS = ("progressive-inpaint-pack-1", "progressive-inpaint-pack-2")
WEBP_QUALITY = 75
MIN_SHORT_SIDE = 192
SIZE_SAMPLE_COUNT = 48
HEADER_BYTES = 1024  # reserved in each part for the metadata that is not per entry
POLL_SECONDS = 1


def get_part_path(path: Path, index: int) -> Path:
    return path.with_name(f"{path.name}.{index + 1}") if index else path


def _open_part(path: Path) -> Any:
    try:
        file = safe_open(path, "pt")
        if (file.metadata() or {}).get("format") not in FORMATS:
            raise SafetensorError("it has another format")
    except SafetensorError as error:
        raise ValueError(f"{path} is neither a folder nor a photo pack: {error}") from error
    return file


class DatasetArchive:
    """Reads a pack whose later parts may still be arriving."""

    def __init__(self, path: Path) -> None:
        """Waits for the feature networks and for the first images."""
        self.path = path
        self.metadata: dict[str, str] = _open_part(path).metadata()
        if "photo_count" not in self.metadata and self.metadata["format"] != FORMATS[0]:
            raise ValueError(f"{path} is a later part of a pack: give {path.with_suffix('')}")
        self._missing = list(range(int(self.metadata.get("part_count", 1))))
        self._weights: dict[str, Tensor] = {}
        self._encoded: dict[str, np.ndarray] = {}  # views of the memory-mapped parts
        self._next_poll_time = 0.0
        self.list_new_names()
        required_count, awaited = int(self.metadata.get("required_part_count", 1)), None
        while self._missing and self._missing[0] < required_count:
            if awaited != self._missing[0]:
                awaited = self._missing[0]
                logger.info("Waiting for %s, a part of the pack.", get_part_path(path, awaited))
            time.sleep(POLL_SECONDS)
            self.list_new_names()
        if self._missing:
            logger.info(
                "%d parts of the pack are missing, and join when they arrive.", len(self._missing)
            )

    def list_new_names(self) -> list[str]:
        """Open the parts that have arrived since the last call, and return their image names."""
        if time.monotonic() < self._next_poll_time:
            return []
        self._next_poll_time = time.monotonic() + POLL_SECONDS
        names = []
        for index in list(self._missing):
            try:
                file = _open_part(get_part_path(self.path, index))
            except (OSError, ValueError):  # absent, or still being copied
                continue
            if file.metadata().get("id") != self.metadata.get("id"):  # left from an earlier pack
                continue
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
            lengths = json.loads(file.metadata()["photos"])
            if lengths:
                images = np.split(tensors.pop("photos").numpy(), np.cumsum(list(lengths.values())))
                self._encoded |= zip(lengths, images, strict=False)
            self._weights |= tensors
            self._missing.remove(index)
            names += lengths
        return names

    def get_dataset(self) -> ImageDataset:
        def read(name: str) -> np.ndarray:
            return np.asarray(Image.open(io.BytesIO(self._encoded[name].tobytes())))

        names = list(self._encoded)
        pending_count = int(self.metadata.get("photo_count", len(names))) - len(names)
        return ImageDataset(self.path, names, read, pending_count, self.list_new_names)

    def load_feature_networks(self, recipe: Recipe) -> FeatureNetworks:
        """The packed networks if they are the recipe's. Otherwise they are loaded as usual."""
        actual, expected = self.metadata["features"], describe_feature_networks(recipe)
        if actual == expected:
            return FeatureNetworks(recipe, self._weights)
        try:
            return FeatureNetworks(recipe)
        except ValueError as error:
            raise ValueError(
                f"{self.path} holds {actual}, but the recipe needs {expected}: "
                f"pack again with the same --recipe. Also, {error}"
            ) from error


@dataclass
class _Part:
    free_bytes: int
    weights: dict[str, Tensor] = field(default_factory=dict)
    images: dict[str, bytes] = field(default_factory=dict)

    def write(self, path: Path, metadata: dict[str, str]) -> int:
        tensors = dict(self.weights)
        if self.images:
            encoded = bytearray().join(self.images.values())
            tensors["photos"] = torch.frombuffer(encoded, dtype=torch.uint8)
        lengths = json.dumps({name: len(data) for name, data in self.images.items()})
        with write_atomically(path) as temporary:
            return temporary.write_bytes(save(tensors, metadata | {"photos": lengths}))


def _get_entry_bytes(name: str, value: Tensor | bytes) -> int:
    """An upper bound on what a weight or an encoded image adds to a part."""
    if isinstance(value, Tensor):
        return value.nbytes + len(name) + 128
    return len(value) + len(json.dumps(json.dumps({name: len(value)})))


def _encode_image(dataset: ImageDataset, short_side: int, name: str) -> bytes:
    pixels = dataset.try_read(name)
    if pixels is None:
        return b""
    image, file = Image.fromarray(pixels), io.BytesIO()
    scale = min(short_side / min(image.size), 4096 / max(image.size))
    image.thumbnail((image.width * scale, image.height * scale), Image.Resampling.LANCZOS)
    image.save(file, "WEBP", quality=WEBP_QUALITY, method=2)
    return file.getvalue()


def _encode_images(
    dataset: ImageDataset, names: list[str], short_side: int
) -> Iterator[tuple[str, bytes]]:
    """The readable images, encoded in parallel and only as far as they are consumed."""
    with ThreadPoolExecutor() as executor:
        for group in batched(names, 256):
            encodings = executor.map(partial(_encode_image, dataset, short_side), group)
            yield from ((name, data) for name, data in zip(group, encodings, strict=True) if data)


def _fit_short_side(dataset: ImageDataset, names: list[str], size: int, byte_count: float) -> int:
    """The largest short side, up to `size`, at which a sample predicts that all `names` fit."""
    sample = names[:SIZE_SAMPLE_COUNT]
    while size > MIN_SHORT_SIDE and byte_count < math.inf:
        sample_bytes = sum(len(data) for _, data in _encode_images(dataset, sample, size))
        predicted = sample_bytes * len(names) / len(sample)
        if 1.05 * predicted <= byte_count:
            break
        size = max(MIN_SHORT_SIDE, int(size * min(0.95, (byte_count / predicted) ** 0.5)))
    return size


def _fill_parts(
    entries: Iterator[tuple[str, Tensor | bytes]], part_bytes: int, max_part_count: float
) -> Iterator[_Part]:
    part, part_count = _Part(part_bytes - HEADER_BYTES), 1
    for name, value in entries:
        size = _get_entry_bytes(name, value)
        if size > part_bytes - HEADER_BYTES:
            raise ValueError(f"--size is too small: {name} needs {size / 2**20:.2f} MiB")
        if size > part.free_bytes:
            if part_count == max_part_count:
                break
            yield part
            part, part_count = _Part(part_bytes - HEADER_BYTES), part_count + 1
        part.free_bytes -= size
        if isinstance(value, Tensor):
            part.weights[name] = value
        else:
            part.images[name] = value
    yield part


def write_pack(
    directory: Path, path: Path, recipe: Recipe, part_bytes: int, max_part_count: int | None = None
) -> str:
    """Write parts of at most `part_bytes`, and return a summary.

    To stay within `max_part_count`, the images are downscaled, and then some are left out.
    """
    earlier_paths = list(takewhile(Path.exists, (get_part_path(path, i) for i in count())))
    for earlier_path in earlier_paths:
        _open_part(earlier_path)  # only an earlier pack may be replaced
    dataset = ImageDataset.from_directory(directory, recipe.data.photo_side)
    weights = FeatureNetworks(recipe).export_weights()
    weight_bytes = sum(_get_entry_bytes(*entry) for entry in weights.items())
    limit = max_part_count or math.inf
    image_bytes = limit * (part_bytes - HEADER_BYTES) - weight_bytes
    if image_bytes <= 0:
        raise ValueError(
            f"the feature networks need {weight_bytes / 2**20:.1f} MiB: raise --parts or --size"
        )
    names = sorted(dataset.names, key=partial(compute_stable_hash, "pack"))
    short_side = _fit_short_side(dataset, names, recipe.data.photo_side, image_bytes)
    entries = chain(weights.items(), _encode_images(dataset, names, short_side))
    parts = _fill_parts(entries, part_bytes, limit)

    # The first part holds the totals, so it is written last.
    metadata = {"format": FORMATS[-1], "id": secrets.token_hex(8)}
    first_part, total_bytes = next(parts), 0
    image_counts = [len(first_part.images)]
    for part in parts:
        part_path = get_part_path(path, len(image_counts))
        if part_path.exists():
            _open_part(part_path)
        total_bytes += part.write(part_path, metadata)
        image_counts.append(len(part.images))
    if not any(image_counts):
        raise ValueError(f"no photo in {directory} could be read and fit in the pack")
    totals = {
        "features": describe_feature_networks(recipe),
        "part_count": str(len(image_counts)),
        "required_part_count": str(image_counts.index(next(filter(None, image_counts))) + 1),
        "photo_count": str(sum(image_counts)),
    }
    total_bytes += first_part.write(path, metadata | totals)
    for stale_path in earlier_paths[len(image_counts) :]:
        stale_path.unlink()
    last_path = get_part_path(path, len(image_counts) - 1)
    files = f"{len(image_counts)} parts, {path} to {last_path}" if last_path != path else path
    return (
        f"Packed {sum(image_counts)} of {len(names)} photos, at a short side of up to "
        f"{short_side} px, into {files} ({total_bytes / 2**20:.1f} MiB)."
    )
