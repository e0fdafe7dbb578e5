"""Confidence maps as grayscale PNG files. Each stores its score, which a rerun reuses."""

from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from .atomic import write_atomically
from .images import open_image

SCORE_KEY = "progressive-inpaint score"
SOURCE_KEY = "progressive-inpaint source"


def write_confidence_map(confidence: np.ndarray, score: float, source: str, path: Path) -> None:
    """Write `confidence` (H, W) in 0..1, with 1 as white. `source` identifies what was scored."""
    text = PngImagePlugin.PngInfo()
    text.add_text(SCORE_KEY, repr(score))
    text.add_text(SOURCE_KEY, source)
    levels = (confidence.clip(0, 1) * 255).round().astype(np.uint8)
    with write_atomically(path) as temporary:
        Image.fromarray(levels).save(temporary, "PNG", pnginfo=text, compress_level=1)


def read_score(path: Path, source: str) -> float | None:
    """Return the stored score, or None if it is for another `source`.

    A file that is not a confidence map raises ValueError.
    """
    with open_image(path) as image:
        info = image.info
    if SCORE_KEY not in info:
        raise ValueError(f"{path} already exists and is not a confidence map")
    return float(info[SCORE_KEY]) if info.get(SOURCE_KEY) == source else None
