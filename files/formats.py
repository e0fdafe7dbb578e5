"""The output formats, and what each can store."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Format:
    name: str
    max_bit_depth: int
    has_alpha: bool = True
    has_cmyk: bool = False
    has_grayscale: bool = True


PNG = Format("PNG", 16)
TIFF = Format("TIFF", 32, has_cmyk=True)
WEBP = Format("WebP", 8, has_grayscale=False)
JPEG = Format("JPEG", 8, has_alpha=False, has_cmyk=True)

FORMATS = {".png": PNG, ".tif": TIFF, ".tiff": TIFF, ".webp": WEBP, ".jpg": JPEG, ".jpeg": JPEG}


def get_format(path: Path) -> Format:
    """Return the format that the suffix of `path` selects."""
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"Cannot write {path}: its name must end in one of {', '.join(FORMATS)}")
    return FORMATS[path.suffix.lower()]
