"""Reading mask files: by transparency, by brightness, or as labels."""

from functools import reduce
from pathlib import Path

import numpy as np

from .decoding import read_raster
from .raster import Raster, convert_to_float, get_white_level

FAINT_FRACTION = 0.1  # the pipeline's mask threshold
LOSSY_THRESHOLD = 0.3  # above a video encoder's ringing, and below a dark label color
MIN_OPAQUE_ALPHA = 0.9  # lossy encoders leave opaque pixels slightly transparent
BORDER_PX = 2  # exporting or resizing a layer leaves this much of its edge translucent
MAX_LABEL_COUNT = 128  # a soft edge has more levels
MIN_LABEL_SOLIDITY = 0.55  # the fraction of pixels that equal their upper and left neighbors
MIN_BACKGROUND_FRACTION = 0.15
MAX_MASK_COLOR_COUNT = 16  # so many colors cover half of a mask, but not of a photograph
SAMPLE_SIZE = 512


def read_mask(path: str | Path, alpha_only: bool = False) -> np.ndarray:
    """Return the mask as it is displayed: float32 (H, W) in 0..1, where 1 means fill.

    Transparent pixels are the mask, except where they are incidental to a black and white drawing.
    Otherwise a pixel counts as much as its brightest channel, or fully if it holds a label.
    `alpha_only` is for an image that serves as its own mask.
    """
    return convert_to_mask(read_raster(Path(path), any_sample_type=True), path, alpha_only)


def convert_to_mask(
    raster: Raster, path: str | Path, alpha_only: bool = False, is_lossy: bool = False
) -> np.ndarray:
    """Return `raster` as `read_mask` does. In a lossy video, faint levels are artifacts."""
    pixels = convert_to_float(raster)[..., :3] if raster.is_cmyk else raster.pixels
    if pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels, posinf=1, neginf=0)
    colors = pixels[..., :-1] if raster.has_alpha else pixels
    brightness = reduce(np.maximum, np.moveaxis(colors, 2, 0))
    alpha = _get_alpha(raster)
    if alpha is not None and (alpha_only or _is_alpha_the_mask(brightness, alpha, path)):
        return 1 - alpha
    if alpha_only:
        raise ValueError(f"Pass a separate mask: {path} is the image, and has no erased pixels")

    scale = get_white_level(brightness.dtype) if is_lossy else _get_scale(brightness)
    if not is_lossy and _has_labels(brightness, scale):
        return (brightness > 0).astype(np.float32)
    if _is_photograph(colors, scale):
        raise ValueError(
            f"Pass a mask that is white on black: {path} looks like a photograph, "
            "and has no erased pixels"
        )
    if is_lossy:
        return (brightness > int(LOSSY_THRESHOLD * scale)).astype(np.float32)
    mask = np.divide(brightness, scale, dtype=np.float32)
    return mask.clip(0, 1, out=mask)


def _sample_grid(array: np.ndarray) -> np.ndarray:
    stride = max(1, max(array.shape[:2]) // SAMPLE_SIZE)
    return array[::stride, ::stride]


def _get_alpha(raster: Raster) -> np.ndarray | None:
    """Return alpha (H, W) in 0..1, or None if the image is opaque."""
    alpha, opaque = raster.pixels[..., -1], get_white_level(raster.pixels.dtype)
    if not raster.has_alpha or alpha.min() >= MIN_OPAQUE_ALPHA * opaque:
        return None
    return np.divide(alpha, opaque, dtype=np.float32).clip(0, 1)


def _is_alpha_the_mask(brightness: np.ndarray, alpha: np.ndarray, path: str | Path) -> bool:
    """Choose between transparency and brightness. Raises ValueError if both mark a region."""
    visible = brightness[alpha >= 0.95 * alpha.max()]
    if visible.min() == visible.max() or visible.max() <= FAINT_FRACTION * brightness.max():
        return True
    sample = visible[:: max(1, len(visible) // SAMPLE_SIZE**2)] / visible.max()
    is_mostly_black = np.mean(sample == 0) > 0.5
    is_two_tone = np.mean((sample < 0.02) | (sample > 0.98)) > 0.9 and sample.min() < 0.02
    if not (is_mostly_black or is_two_tone):
        return True
    interior = alpha[BORDER_PX:-BORDER_PX, BORDER_PX:-BORDER_PX]
    if interior.size and interior.min() >= interior.max() / 2:
        return False
    if is_mostly_black and np.mean(alpha < 0.5) < 0.5:
        raise ValueError(
            f"Save the mask without transparency, or erase from a solid color: {path} has both "
            "white on black and transparent regions, and either could be the mask"
        )
    return True


def _get_scale(brightness: np.ndarray) -> float:
    """Return the value that means 1. Wider types than uint8 hold 0..1, 0..255 or 0..65535."""
    maximum = float(brightness.max())
    if maximum <= 1 and brightness.min() <= 0:
        return 1
    if brightness.dtype == np.uint8:
        return 255
    return maximum if maximum > 255 * FAINT_FRACTION else 1  # resampling overshoots 1


def _has_labels(brightness: np.ndarray, scale: float) -> bool:
    """Return whether each faint level forms solid regions on zero, unlike noise or a soft edge."""
    is_faint = (brightness > 0) & (brightness <= int(FAINT_FRACTION * scale))
    if not is_faint.any():
        return False
    sample = _sample_grid(brightness)
    if np.mean(sample == 0) < MIN_BACKGROUND_FRACTION or len(np.unique(sample)) > MAX_LABEL_COUNT:
        return False
    rows, columns = np.unravel_index(np.flatnonzero(is_faint), is_faint.shape)
    values = brightness[rows, columns]
    is_solid = (brightness[rows - 1, columns] == values) & (brightness[rows, columns - 1] == values)
    levels = np.unique_inverse(values).inverse_indices
    return bool(np.mean(np.bincount(levels, is_solid) / np.bincount(levels)) >= MIN_LABEL_SOLIDITY)


def _is_photograph(colors: np.ndarray, scale: float) -> bool:
    levels = (_sample_grid(colors) / scale * 255).clip(0, 255).round().astype(np.int32)
    packed = levels @ (256 ** np.arange(levels.shape[2]))
    counts = np.sort(np.unique_counts(packed).counts)
    return bool(counts[-MAX_MASK_COLOR_COUNT:].sum() < packed.size / 2)
