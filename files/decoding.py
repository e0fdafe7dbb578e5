"""Decoding image files at their own bit depth and in their own color space.

The decoder is selected by content. libvips reads most formats, pillow-heif reads HEIC, and Pillow
reads BMP and animated AVIF. Of several pages or frames, the first is decoded.
"""

import io
import os
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pillow_heif
import pyvips
from PIL import Image, ImageOps
from PIL.ExifTags import Base

from . import color, exif, png
from .errors import translate_errors
from .find import RAW_SUFFIXES
from .raster import Metadata, Raster

MAX_PIXELS = 256_000_000
SAMPLE_TYPES = (np.uint8, np.uint16, np.float32)
# By libvips' name for the color space.
COLOR_CHANNEL_COUNTS = {
    "b-w": 1,
    "grey16": 1,
    "srgb": 3,
    "rgb": 3,
    "rgb16": 3,
    "scrgb": 3,
    "cmyk": 4,
}
DEFAULT_DPI = 72  # what many encoders write when the resolution is unknown
MAX_DPI = 65535
_UNSPECIFIED_SAMPLE = 0  # TIFF's ExtraSamples value for a channel that is not alpha


@dataclass(frozen=True)
class Header:
    """What is known before decoding. The size is as displayed."""

    width: int
    height: int
    lossless_suffix: str = ".png"  # of an output format that stores everything
    frame_count: int = 1
    spare_channel_count: int = 0  # TIFF channels that are neither color nor alpha


type OpenedImage = tuple[Header, Callable[[], Raster]]


def read_header(path: Path) -> Header:
    with translate_errors(ValueError, f"Cannot read {path}"), path.open("rb") as file:
        return _open_image(path, file)[0]


def read_raster(path: Path, any_sample_type: bool = False) -> Raster:
    """Decode the image at `path`. One over MAX_PIXELS is rejected from its header."""
    with translate_errors(ValueError, f"Cannot read {path}"), path.open("rb") as file:
        header, decode = _open_image(path, file)
        if header.width * header.height > MAX_PIXELS:
            size = f"{header.width}x{header.height}"
            raise ValueError(f"{size} is over the limit of {MAX_PIXELS // 10**6} megapixels")
        raster = decode()
        if not any_sample_type and raster.pixels.dtype not in SAMPLE_TYPES:
            raise ValueError(
                f"expected uint8, uint16 or float32 samples, got {raster.pixels.dtype}"
            )
        return replace(raster, metadata=_add_implied_profile(raster))


def _open_image(path: Path, file: BinaryIO) -> OpenedImage:
    signature = file.read(32)
    file.seek(0)
    # Most raw files are TIFF files whose first page is a thumbnail.
    if path.suffix.lower() in RAW_SUFFIXES:
        raise ValueError("camera raw is not supported: export the image as TIFF or JPEG")
    if re.match(rb"BM|....ftypavis", signature, re.DOTALL):
        return _open_with_pillow(file)
    if re.match(rb"\xff\xd8|\x89PNG|II|MM|GIF8|RIFF....WEBP|....ftyp.*avif", signature, re.DOTALL):
        return _open_with_libvips(path, file)
    if pillow_heif.is_supported(signature):
        return _open_with_libheif(file)
    raise ValueError("expected a JPEG, PNG, WebP, TIFF, HEIC, AVIF, GIF or BMP image")


def _open_with_libvips(path: Path, file: BinaryIO) -> OpenedImage:
    # Unlike a file name, a source is never parsed for options or answered from libvips' cache.
    # The cache is off because it would keep finished images open and in memory.
    pyvips.cache_set_max(0)
    name: Any = os.fsencode(path)  # bytes, because a name need not be valid UTF-8
    source = pyvips.Source.new_from_file(name)
    image: Any = pyvips.Image.new_from_source(source, "", access="sequential", fail_on="error")

    def get_field(name: str, default: Any = None) -> Any:
        return image.get(name) if image.get_typeof(name) else default

    loader, is_cmyk = get_field("vips-loader").partition("load")[0], image.interpretation == "cmyk"
    chunk_types = {*color.COLOR_CHUNK_SIZES, b"acTL", b"pHYs"}
    chunks = png.read_chunks(file, chunk_types) if loader == "png" else {}
    spare_channels = _find_spare_channels(file, image.bands) if loader == "tiff" else set()
    upright = image.autorot()
    header = Header(
        upright.width,
        upright.height,
        ".tif" if loader == "tiff" or is_cmyk else ".png",
        int.from_bytes(chunks.get(b"acTL", b"")[:4]) or get_field("n-pages", 1),
        len(spare_channels),
    )

    def decode() -> Raster:
        channels = [index for index in range(image.bands) if index not in spare_channels]
        _check_channels(image.interpretation, len(channels))
        orientation = get_field("orientation", 1)
        # Rotation needs random access, which the sequential decoder does not give.
        decoded = image if orientation == 1 else image.copy_memory().autorot()
        if spare_channels:
            decoded = decoded[channels]
        pixels = decoded.numpy().reshape(header.height, header.width, len(channels))
        if loader == "heif":
            chunks.update(_read_avif_color_chunks(file))
        metadata = _create_metadata(
            file if loader == "tiff" else get_field("exif-data"),
            get_field("icc-profile-data"),
            chunks,
            _read_jfif_dpi(file) if loader == "jpeg" else _parse_png_dpi(chunks.get(b"pHYs", b"")),
        )
        if metadata.dpi and orientation > 4:
            metadata = replace(metadata, dpi=(metadata.dpi[1], metadata.dpi[0]))
        return Raster(pixels, is_cmyk, metadata)

    return header, decode


def _open_with_libheif(file: BinaryIO) -> OpenedImage:
    heif = pillow_heif.open_heif(file, convert_hdr_to_8bit=False)

    def decode() -> Raster:
        info = heif.info
        chunks = color.convert_nclx(info.get("nclx_profile"))
        metadata = _create_metadata(info.get("exif"), info.get("icc_profile"), chunks)
        return Raster(np.atleast_3d(np.array(heif)), metadata=metadata)

    return Header(*heif.size, frame_count=len(heif)), decode


def _open_with_pillow(file: BinaryIO) -> OpenedImage:
    image = Image.open(file, formats=("BMP", "AVIF"))

    def decode() -> Raster:
        ImageOps.exif_transpose(image, in_place=True)
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
        pixels, info = np.atleast_3d(np.array(image.convert(mode))), image.info
        chunks = _read_avif_color_chunks(file) if image.format == "AVIF" else {}
        metadata = _create_metadata(
            info.get("exif"), info.get("icc_profile"), chunks, info.get("dpi")
        )
        return Raster(pixels, metadata=metadata)

    is_transposed = image.getexif().get(Base.Orientation, 1) > 4
    width, height = image.size[::-1] if is_transposed else image.size
    return Header(width, height, frame_count=getattr(image, "n_frames", 1)), decode


def _read_avif_color_chunks(file: BinaryIO) -> dict[bytes, bytes]:
    """pillow-heif cannot decode AVIF, but it parses the container."""
    file.seek(0)
    return color.convert_nclx(pillow_heif.open_heif(file).info.get("nclx_profile"))


def _find_spare_channels(file: BinaryIO, channel_count: int) -> set[int]:
    kinds = exif.read_directory(file).get(Base.ExtraSamples, ())
    indexed = enumerate(kinds, channel_count - len(kinds))
    return {index for index, kind in indexed if kind == _UNSPECIFIED_SAMPLE}


def _check_channels(color_space: str, channel_count: int) -> None:
    color_count = COLOR_CHANNEL_COUNTS.get(color_space)
    if not color_count or channel_count > min(color_count + 1, 4):
        raise ValueError(
            "expected gray or RGB with optional alpha, or CMYK, "
            f"got {color_space} with {channel_count} channels"
        )


def _read_jfif_dpi(file: BinaryIO) -> tuple[float, float] | None:
    file.seek(0)
    identifier, unit, x, y = struct.unpack(">6x5s2xBHH", file.read(18))
    scale = {1: 1, 2: 2.54}.get(unit)
    return (x * scale, y * scale) if scale and identifier == b"JFIF\0" else None


def _parse_png_dpi(chunk: bytes) -> tuple[float, float] | None:
    if chunk[8:] != b"\1":  # any other unit gives only an aspect ratio
        return None
    x, y = struct.unpack(">IIx", chunk)
    return x / png.INCHES_PER_METER, y / png.INCHES_PER_METER


def _create_metadata(
    exif_source: BinaryIO | bytes | None,
    icc_profile: bytes | None,
    chunks: dict[bytes, bytes],
    dpi: tuple[float, float] | None = None,
) -> Metadata:
    """`exif_source` is a TIFF file or an EXIF block. `dpi` is the container's resolution."""
    if isinstance(exif_source, bytes):
        exif_source = io.BytesIO(exif_source.removeprefix(exif.PREFIX))
    sizes, tags = color.COLOR_CHUNK_SIZES, {}
    color_chunks = {name: data for name, data in chunks.items() if len(data) == sizes.get(name)}
    if exif_source:
        with suppress(SyntaxError, struct.error):  # a corrupt EXIF header
            tags = exif.read_allowed_tags(exif_source)
            if dpi is None or round(dpi[0]) == DEFAULT_DPI:
                dpi = exif.read_dpi(exif_source) or dpi
            if not (icc_profile or color_chunks) and exif.is_adobe_rgb(exif_source):
                color_chunks = color.ADOBE_RGB_CHUNKS
    if dpi and not all(1 < value <= MAX_DPI for value in dpi):
        dpi = None
    return Metadata(icc_profile or None, color_chunks, tags, dpi)


def _add_implied_profile(raster: Raster) -> Metadata:
    metadata = raster.metadata
    if metadata.icc_profile or raster.is_cmyk:
        return metadata
    profile = color.create_icc_profile(metadata.color_chunks, raster.is_grayscale)
    return replace(metadata, icc_profile=profile)
