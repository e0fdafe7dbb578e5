"""The allow-list through which EXIF passes, from every input format to every output format.

Any tag can hold a preview that still shows the removed object. So a tag is kept only if it is
listed and its value is a few numbers or plain text, and the block is then rebuilt from those tags.
Pillow parses, because it tolerates corrupt directories. tifftools writes, because it keeps types.
"""

import io
import re
import struct
from contextlib import suppress
from typing import Any, BinaryIO

import tifftools
from PIL import ExifTags, TiffTags
from PIL.ExifTags import IFD, Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from .raster import Tags

PREFIX = b"Exif\0\0"
MAX_NUMBER_COUNT = 8
MAX_BINARY_SIZE = 32
MAX_TEXT_SIZE = 4096

_IMAGE_TAGS = """
    DocumentName ImageDescription Make Model Software DateTime Artist HostComputer Copyright Rating
    RatingPercent XPTitle XPComment XPAuthor XPKeywords XPSubject
"""
_CAMERA_TAGS = """
    ExifVersion ColorSpace Gamma UserComment DateTimeOriginal DateTimeDigitized OffsetTime
    OffsetTimeOriginal OffsetTimeDigitized SubsecTime SubsecTimeOriginal SubsecTimeDigitized
    ExposureTime FNumber ExposureProgram ExposureMode ExposureIndex ExposureBiasValue
    ISOSpeedRatings SensitivityType StandardOutputSensitivity RecommendedExposureIndex ISOSpeed
    ShutterSpeedValue ApertureValue MaxApertureValue BrightnessValue MeteringMode LightSource Flash
    SubjectDistance SubjectDistanceRange FocalLength FocalLengthIn35mmFilm DigitalZoomRatio
    FocalPlaneXResolution FocalPlaneYResolution FocalPlaneResolutionUnit SensingMethod FileSource
    SceneType SceneCaptureType CustomRendered WhiteBalance GainControl Contrast Saturation Sharpness
    CameraOwnerName BodySerialNumber LensSpecification LensMake LensModel LensSerialNumber
"""
# By the tag that points to the directory. None is the top-level directory.
ALLOWED_TAGS: dict[int | None, set[int]] = {
    None: {*(Base[name] for name in _IMAGE_TAGS.split()), IFD.Exif, IFD.GPSInfo},
    IFD.Exif: {Base[name] for name in _CAMERA_TAGS.split()},
    IFD.GPSInfo: set(ExifTags.GPS),
}
_UNITS_PER_INCH = {2: 1, 3: 2.54}  # by ResolutionUnit
_CORRUPT_TAG_ERRORS = (LookupError, OSError, OverflowError, TypeError, ValueError, struct.error)
_BASE64_LINE = re.compile(rb"[A-Za-z0-9+/]{60}")
_PLAIN_TEXT = re.compile(r"[^\x00-\x08\x0e-\x1f]*\x00*")


def read_directory(
    file: BinaryIO, offset: int | None = None, group: int | None = None
) -> ImageFileDirectory_v2:
    """Return a directory of the TIFF file or EXIF block `file`. The default is the first."""
    file.seek(0)
    header = file.read(16)
    is_bigtiff = b"+" in header[2:4]
    byte_order = "<" if header.startswith(b"II") else ">"
    if offset is None:
        offset = struct.unpack_from(byte_order + ("8xQ" if is_bigtiff else "4xL"), header)[0]
    # Pillow recognizes BigTIFF only by its little-endian header.
    magic = b"II+\0" + bytes(12) if is_bigtiff else header[:8]
    directory = ImageFileDirectory_v2(magic, prefix=header[:2], group=group)
    file.seek(offset or 0)
    directory.load(file)
    return directory


def read_allowed_tags(file: BinaryIO, offset: int | None = None, group: int | None = None) -> Tags:
    """Return the allowed tags of a directory and of its subdirectories, without corrupt ones."""
    directory, tags = read_directory(file, offset, group), {}
    for tag in sorted(ALLOWED_TAGS[group].intersection(directory)):
        with suppress(*_CORRUPT_TAG_ERRORS):
            value, datatype = directory[tag], directory.tagtype[tag]
            if tag in ALLOWED_TAGS:
                if children := read_allowed_tags(file, int(value), tag):
                    tags[int(tag)] = {"datatype": TiffTags.IFD, "ifds": [[_create_ifd(children)]]}
            elif data := _filter_value(value, datatype):
                tags[int(tag)] = {"datatype": datatype, "data": data}
    return tags


def read_dpi(file: BinaryIO) -> tuple[float, float] | None:
    directory = read_directory(file)
    with suppress(*_CORRUPT_TAG_ERRORS):
        scale = _UNITS_PER_INCH[directory.get(Base.ResolutionUnit, 2)]
        x, y = (float(directory[tag]) * scale for tag in (Base.XResolution, Base.YResolution))
        return x, y
    return None


def is_adobe_rgb(file: BinaryIO) -> bool:
    """Return whether `file` declares Adobe RGB as cameras do, by the interoperability index R03."""
    with suppress(*_CORRUPT_TAG_ERRORS):
        camera = read_directory(file, int(read_directory(file)[IFD.Exif]), IFD.Exif)
        interop = read_directory(file, int(camera[IFD.Interop]), IFD.Interop)
        is_uncalibrated = camera[Base.ColorSpace] == 0xFFFF
        return is_uncalibrated and interop[ExifTags.Interop.InteropIndex] == "R03"
    return False


def create_resolution_tags(dpi: tuple[float, float] | None) -> Tags:
    if dpi is None:
        return {}
    x, y = ({"datatype": TiffTags.RATIONAL, "data": [round(100 * value), 100]} for value in dpi)
    inches = {"datatype": TiffTags.SHORT, "data": [2]}
    return {Base.XResolution: x, Base.YResolution: y, Base.ResolutionUnit: inches}


def encode_tags(tags: Tags) -> bytes:
    """Return `tags` as an EXIF block without PREFIX."""
    buffer = io.BytesIO()
    tifftools.write_tiff([_create_ifd(tags)], buffer, ifdsFirst=True)
    block = buffer.getvalue()
    # tifftools gives pointers TIFF's IFD type, but EXIF requires LONG.
    for tag in (IFD.Exif, IFD.GPSInfo):
        old, new = (struct.pack("<HHI", tag, kind, 1) for kind in (TiffTags.IFD, TiffTags.LONG))
        block = block.replace(old, new)
    return block


def _create_ifd(tags: Tags) -> dict[str, Any]:
    return {"tags": tags, "path_or_fobj": io.BytesIO(), "size": 0}


def _filter_value(value: Any, datatype: int) -> bytes | list[Any] | None:
    """Return `value` as tifftools takes it, or None if it could hold an image."""
    values = value if isinstance(value, tuple) else (value,)
    if isinstance(values[0] if values else None, str | bytes):
        data = values[0].encode("latin-1") if isinstance(values[0], str) else values[0]
        if len(data) > MAX_BINARY_SIZE and not _is_plain_text(data):
            return None
        return list(data) if datatype == TiffTags.BYTE else data
    if len(values) > MAX_NUMBER_COUNT or datatype > TiffTags.DOUBLE:
        return None
    if datatype in (TiffTags.RATIONAL, TiffTags.SIGNED_RATIONAL):
        return [part for number in values for part in (number.numerator, number.denominator)]
    return list(values)


def _is_plain_text(data: bytes) -> bool:
    if len(data) > MAX_TEXT_SIZE or _BASE64_LINE.search(data.replace(b"\0", b"")):
        return False
    text = re.sub(rb"\A(ASCII\0\0\0|UNICODE\0)", b"", data)  # UserComment's character code
    for encoding in ("latin-1", "utf-16-le", "utf-16-be"):
        with suppress(UnicodeDecodeError):
            # Copyright separates the photographer from the editor with one NUL.
            if _PLAIN_TEXT.fullmatch(text.decode(encoding).replace("\0", " ", 1)):
                return True
    return False
