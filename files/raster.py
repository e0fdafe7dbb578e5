"""A decoded image, and conversion between its samples and the float channels that get filled."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

type Tags = dict[int, dict[str, Any]]  # a TIFF directory, as tifftools represents it


@dataclass(frozen=True)
class Metadata:
    """All that a result inherits besides pixels. None of it can hold a preview of the image."""

    icc_profile: bytes | None = None
    color_chunks: Mapping[bytes, bytes] = field(default_factory=dict)  # by PNG chunk type
    exif: Tags = field(default_factory=dict)
    dpi: tuple[float, float] | None = None


@dataclass(frozen=True)
class Raster:
    """An upright image in its own color space.

    `pixels` is (H, W, C) in uint8, uint16 or float32. The channels are gray or RGB with optional
    alpha, or CMYK.
    """

    pixels: np.ndarray
    is_cmyk: bool = False
    metadata: Metadata = field(default_factory=Metadata)

    @property
    def has_alpha(self) -> bool:
        return not self.is_cmyk and self.pixels.shape[2] in (2, 4)

    @property
    def is_grayscale(self) -> bool:
        return self.pixels.shape[2] < 3


def get_white_level(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def convert_to_float(raster: Raster) -> np.ndarray:
    """Return the pixels as float32 (H, W, C) in 0..1.

    CMYK becomes RGB with black ink as a fourth channel, which is filled like alpha, so that the
    fill keeps the image's ink ratios. A conversion through the profile would not be reversible.
    """
    values = np.divide(raster.pixels, get_white_level(raster.pixels.dtype), dtype=np.float32)
    if raster.is_cmyk:
        values[..., :3] = (1 - values[..., :3]) * (1 - values[..., 3:])
    return values


def paste_pixels(raster: Raster, values: np.ndarray, mask: np.ndarray) -> None:
    """Store `values`, in the layout of `convert_to_float`, only where `mask` (H, W) is true."""
    coordinates = np.unravel_index(np.flatnonzero(mask), mask.shape)
    fill = values[coordinates]
    if raster.is_cmyk:
        rgb = fill[:, :3].clip(0, 1)
        inverse_black = np.maximum(1 - fill[:, 3:], rgb.max(1, keepdims=True))
        fill = 1 - np.concatenate([rgb / inverse_black.clip(min=1e-6), inverse_black], 1)
    if raster.pixels.dtype != np.float32:
        fill = (fill.clip(0, 1) * get_white_level(raster.pixels.dtype)).round()
    raster.pixels[coordinates] = fill
