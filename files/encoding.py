"""Encoding a raster with exactly the metadata that it carries.

Nothing is copied from the source file, so no preview (in XMP, a gain map or a second page) can
reach a result. libvips encodes PNG and TIFF, which need 16 bits; its invented resolution is
replaced. Compression levels are chosen for speed over size.
"""

import io
import struct
from pathlib import Path
from typing import Any

import numpy as np
import pyvips
import tifftools
from PIL import Image
from PIL.ExifTags import Base

from . import exif, png
from .atomic import write_atomically
from .errors import translate_errors
from .formats import JPEG, PNG, TIFF, WEBP, Format, get_format
from .provenance import Provenance, append_provenance
from .raster import Metadata, Raster, get_white_level


def write_raster(raster: Raster, path: Path, provenance: Provenance | None = None) -> None:
    """Write `raster` atomically, in the format that the suffix selects. Raises OSError."""
    file_format = get_format(path)
    encoders = {PNG: _encode_png, TIFF: _encode_tiff, WEBP: _encode_webp, JPEG: _encode_jpeg}
    with translate_errors(OSError, f"Cannot write {path}"), write_atomically(path) as temporary:
        data = encoders[file_format](_convert_for_format(raster, file_format))
        if provenance:
            data = append_provenance(data, file_format, provenance)
        temporary.write_bytes(data)


def list_unsupported_features(raster: Raster, file_format: Format) -> list[str]:
    """Return the names of what `raster` loses when it is written in `file_format`."""
    bit_depth = raster.pixels.itemsize * 8
    features = {
        f"{bit_depth}-bit depth": bit_depth > file_format.max_bit_depth,
        "transparency": raster.has_alpha and not file_format.has_alpha,
        "CMYK" if raster.is_cmyk else "a grayscale profile": _needs_srgb(raster, file_format),
    }
    return [name for name, is_unsupported in features.items() if is_unsupported]


def _needs_srgb(raster: Raster, file_format: Format) -> bool:
    if raster.is_cmyk:
        return not file_format.has_cmyk
    has_gray_profile = raster.is_grayscale and raster.metadata.icc_profile is not None
    return has_gray_profile and not file_format.has_grayscale


def _convert_for_format(raster: Raster, file_format: Format) -> Raster:
    pixels, metadata = raster.pixels, raster.metadata
    if not list_unsupported_features(raster, file_format):
        return raster
    bit_depth = min(pixels.itemsize * 8, file_format.max_bit_depth)
    dtype = np.dtype(f"uint{bit_depth}")
    values = np.divide(pixels, get_white_level(pixels.dtype), dtype=np.float32)
    np.nan_to_num(values, copy=False).clip(0, 1, out=values)
    if raster.has_alpha and not file_format.has_alpha:
        values = 1 - (1 - values[..., :-1]) * values[..., -1:]  # over white
    converted = Raster(
        (values * get_white_level(dtype)).round().astype(dtype), raster.is_cmyk, metadata
    )
    if not _needs_srgb(raster, file_format):
        return converted
    options = {"embedded": True, "input_profile": "cmyk", "depth": bit_depth}
    pixels = _convert_to_libvips(converted).icc_transform("srgb", **options).numpy()
    return Raster(pixels, metadata=Metadata(exif=metadata.exif, dpi=metadata.dpi))


def _convert_to_libvips(raster: Raster) -> Any:
    gray, rgb = ("grey16", "rgb16") if raster.pixels.dtype == np.uint16 else ("b-w", "srgb")
    color_space = "cmyk" if raster.is_cmyk else gray if raster.is_grayscale else rgb
    image: Any = pyvips.Image.new_from_array(raster.pixels)
    image = image.copy(interpretation=color_space)
    if raster.metadata.icc_profile:
        image.set_type(pyvips.GValue.blob_type, "icc-profile-data", raster.metadata.icc_profile)
    return image


def _encode_exif(metadata: Metadata) -> bytes:
    tags = metadata.exif | exif.create_resolution_tags(metadata.dpi)
    return exif.encode_tags(tags) if tags else b""


def _encode_png(raster: Raster) -> bytes:
    data = _convert_to_libvips(raster).pngsave_buffer(compression=1, filter="sub", keep="icc")
    metadata, chunks = raster.metadata, dict(raster.metadata.color_chunks)
    if metadata.icc_profile:
        chunks.pop(b"sRGB", None)  # the specification forbids both
    if metadata.dpi:
        density = (round(value * png.INCHES_PER_METER) for value in metadata.dpi)
        chunks[b"pHYs"] = struct.pack(">IIB", *density, 1)
    if metadata.exif:
        chunks[b"eXIf"] = _encode_exif(metadata)
    return png.replace_chunks(data, {b"pHYs"}, chunks)


def _encode_tiff(raster: Raster) -> bytes:
    data = _convert_to_libvips(raster).tiffsave_buffer(compression="deflate", level=1, keep="icc")
    tiff, buffer = tifftools.read_tiff(io.BytesIO(data)), io.BytesIO()
    tags = tiff["ifds"][0]["tags"]
    for tag in (Base.XResolution, Base.YResolution, Base.ResolutionUnit):
        tags.pop(tag, None)
    tags |= raster.metadata.exif | exif.create_resolution_tags(raster.metadata.dpi)
    tifftools.write_tiff(tiff, buffer)
    return buffer.getvalue()


def _encode_webp(raster: Raster) -> bytes:
    return _encode_with_pillow(raster, "WEBP", lossless=True, exact=True, method=0, quality=0)


def _encode_jpeg(raster: Raster) -> bytes:
    dpi = raster.metadata.dpi or (0, 0)
    return _encode_with_pillow(raster, "JPEG", quality=95, subsampling="4:4:4", dpi=dpi)


def _encode_with_pillow(raster: Raster, format_name: str, **options: Any) -> bytes:
    height, width, channel_count = raster.pixels.shape
    mode = "CMYK" if raster.is_cmyk else ("L", "LA", "RGB", "RGBA")[channel_count - 1]
    image, buffer = Image.frombytes(mode, (width, height), raster.pixels.tobytes()), io.BytesIO()
    if block := _encode_exif(raster.metadata):
        options["exif"] = exif.PREFIX + block
    image.save(buffer, format_name, icc_profile=raster.metadata.icc_profile, **options)
    return buffer.getvalue()
