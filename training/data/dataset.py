"""Listing, splitting, weighting and decoding the training images."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ...files.find import find_images
from ...files.images import read_rgb
from .sampling import compute_stable_hash

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageDataset:
    source: Path
    names: Sequence[str]  # paths relative to `source`, with forward slashes
    read: Callable[[str], np.ndarray]  # name to uint8 (H,W,3)
    pending_count: int = 0  # images in parts of a pack that are not present yet
    list_new_names: Callable[[], list[str]] = list  # those that arrived since the last call

    @classmethod
    def from_directory(
        cls, directory: Path, short_side: int, exclude: Iterable[Path] = ()
    ) -> "ImageDataset":
        if not directory.is_dir():
            raise ValueError(f"{directory} is not a folder")
        paths = find_images(directory, exclude=tuple(exclude))
        if not paths:
            raise ValueError(f"no photos in {directory}")
        names = ["/".join(path.parts[len(directory.parts) :]) for path in paths]
        return cls(directory, names, lambda name: read_rgb(directory / name, short_side))

    def split(self, validation_fraction: float) -> tuple[list[str], list[str]]:
        """Training and validation names, by a hash of each, so that adding files moves none.

        Each side gets at least one image; a single image is on both.
        """
        ranked = sorted((get_split_rank(name), name) for name in self.names)
        count = sum(rank < validation_fraction for rank, _ in ranked)
        count = max(1, min(count, len(ranked) - 1))
        names = [name for _, name in ranked]
        return names[count:] or names, names[:count]

    def try_read(self, name: str) -> np.ndarray | None:
        try:
            return self.read(name)
        except (OSError, ValueError) as error:
            logger.warning("Skipping %s: %s", name, error)
            return None

    def read_images(self, names: Sequence[str]) -> list[np.ndarray | None]:
        """Decode in parallel. An unreadable image is logged, and is None in the result."""
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            return list(executor.map(self.try_read, names))


def get_split_rank(name: str) -> float:
    """A number in 0..1. Names that rank below the validation fraction are held out."""
    return compute_stable_hash(name) / 2**63


def get_sampling_weights(
    names: Sequence[str], directory_weights: Mapping[str, float], log: bool = False
) -> list[float]:
    """For each name, the weight of its deepest directory in `directory_weights`, or 1."""
    prefixes = {key.replace("\\", "/").strip("/") + "/": w for key, w in directory_weights.items()}
    deepest_first = sorted(prefixes, key=len, reverse=True)
    matches = [next((key for key in deepest_first if name.startswith(key)), "") for name in names]
    if log and (used := sorted(set(matches) - {""})):
        logger.info("Folder weights: %s", ", ".join(f"{key} {prefixes[key]:g}" for key in used))
    return [prefixes.get(key, 1.0) for key in matches]
