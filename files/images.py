"""Reading images as 8-bit RGB, for training and evaluation. `decoding.py` reads losslessly."""

import io
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from .errors import translate_errors
from .find import HEIF_SUFFIXES


@contextmanager
def open_image(path: str | Path) -> Generator[Image.Image]:
    """Yield the image with only its header read. A decoding error becomes a ValueError."""
    if str(path).lower().endswith(HEIF_SUFFIXES):
        from pillow_heif import register_heif_opener

        register_heif_opener()
    with translate_errors(ValueError, f"Cannot read {path}"), Image.open(path) as image:
        yield image


def read_rgb(path: str | Path, short_side: int | None = None) -> np.ndarray:
    """Return the image as it is displayed: uint8 (H, W, 3), upright, without its alpha channel.

    It is downscaled until its short side is at most `short_side`, and never enlarged.
    """
    with open_image(path) as image:
        if short_side is not None:
            image.draft(None, (short_side, short_side))  # JPEG can decode at a fraction of its size
        ImageOps.exif_transpose(image, in_place=True)
        rgb = _convert_to_rgb(image)
        if short_side is not None and min(rgb.size) > short_side:
            width, height = (round(side * short_side / min(rgb.size)) for side in rgb.size)
            rgb = rgb.resize((width, height), Image.Resampling.LANCZOS, reducing_gap=3)
        return np.array(rgb)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips 16-bit gray at 255
        white = 1 if image.mode == "F" else 65535
        levels = np.nan_to_num(np.asarray(image, np.float32)) * (255 / white)
        image = Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, "CMYK", "RGB")
        image = transform.apply(image)
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")
