"""Animated WebP, GIF and PNG.

Pillow decodes them, and encodes each frame. The containers are assembled here, because Pillow's
animation writers hold every frame in memory and merge equal ones, which changes the frame count.
"""

import io
import struct
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import GifImagePlugin, Image, ImageOps, ImageSequence

from .. import png
from ..errors import translate_errors
from ..formats import PNG, WEBP
from ..provenance import Provenance, append_provenance
from ..raster import Metadata, Raster
from .frames import Clip, ClipFrame, FilledFrame
from .video_decoding import MAX_FRAME_PIXELS

ANIMATION_SUFFIXES = (".webp", ".gif", ".png", ".apng")
DEFAULT_DURATION_MS = 100  # what browsers give a frame that has none
GIF_COLOR_COUNT = 256


def open_animation(path: Path) -> Clip:
    with translate_errors(ValueError, f"Cannot read {path}"), Image.open(path) as image:
        if image.width * image.height > MAX_FRAME_PIXELS:
            raise ValueError(f"{image.width}x{image.height} is over the limit of 8192x4320")
        # A GIF declares neither its size nor its frame count, but ends with a trailer byte.
        if image.format == "GIF" and b"\0;" not in path.read_bytes()[-16:]:
            raise ValueError("it is truncated")
        play_count = image.info.get("loop", 1)
        if image.format == "GIF" and image.info.get("loop"):
            play_count += 1  # it counts the repetitions
        skipped = int(image.info.get("default_image", False))  # a poster for still viewers
        count = getattr(image, "n_frames", 1) - skipped
    return Clip(path, count, partial(_read_frames, path, skipped), False, play_count)


def _read_frames(path: Path, skipped: int) -> Iterator[tuple[ClipFrame, Raster]]:
    with translate_errors(ValueError, f"Cannot read {path}"), Image.open(path) as image:
        mode = "RGBA" if image.has_transparency_data else "RGB"
        metadata = Metadata(image.info.get("icc_profile") if image.mode[0] != "L" else None)
        time = Fraction(0)
        for index, frame in enumerate(ImageSequence.Iterator(image)):
            if index >= skipped:
                pixels = np.array(ImageOps.exif_transpose(frame).convert(mode))
                milliseconds = Fraction(frame.info.get("duration") or DEFAULT_DURATION_MS)
                duration = (milliseconds / 1000).limit_denominator(65535)
                yield ClipFrame(time, duration), Raster(pixels, metadata=metadata)
                time += duration


def write_animation(
    clip: Clip, frames: Iterator[FilledFrame], path: Path, provenance: Provenance
) -> list[str]:
    """Returns the names of what the format could not keep."""
    first, suffix = next(frames), path.suffix.lower()
    encode, file_format = {".gif": (_encode_gif, None), ".webp": (_encode_webp, WEBP)}.get(
        suffix, (_encode_png, PNG)
    )
    data = encode(chain([first], frames), clip.play_count)
    path.write_bytes(append_provenance(data, file_format, provenance))
    features = {
        "audio": clip.has_audio,
        "more than 8 bits": first.raster.pixels.dtype != np.uint8,
        "more than 256 colors": suffix == ".gif" and clip.path.suffix.lower() != ".gif",
    }
    return [name for name, is_lost in features.items() if is_lost]


def _convert_to_image(frame: FilledFrame) -> Image.Image:
    pixels = frame.raster.pixels
    return Image.fromarray(pixels if pixels.dtype == np.uint8 else (pixels >> 8).astype(np.uint8))


def _count_ticks(frame: ClipFrame, rate: int) -> int:
    """Return the duration in 1 / `rate` seconds, rounded so that the error does not add up."""
    return max(round((frame.time + frame.duration) * rate) - round(frame.time * rate), 1)


def _encode_still(image: Image.Image, format_name: str, **options: object) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format_name, **options)
    return buffer.getvalue()


def _encode_webp(frames: Iterator[FilledFrame], play_count: int) -> bytes:
    def encode_chunk(name: bytes, data: bytes) -> bytes:
        return name + struct.pack("<I", len(data)) + data + bytes(len(data) % 2)

    chunks = []
    for frame in frames:
        image, profile = _convert_to_image(frame), frame.raster.metadata.icc_profile
        size = b"".join((side - 1).to_bytes(3, "little") for side in image.size)
        if not chunks:
            flags = 0x02 | 0x10 * frame.raster.has_alpha | 0x20 * bool(profile)
            chunks.append(encode_chunk(b"VP8X", struct.pack("<I", flags) + size))
            chunks.append(encode_chunk(b"ICCP", profile) if profile else b"")
            chunks.append(encode_chunk(b"ANIM", struct.pack("<IH", 0, play_count)))
        still = _encode_still(image, "WEBP", lossless=True, exact=True, method=1, quality=20)
        duration = _count_ticks(frame.source, 1000).to_bytes(3, "little")
        # At the origin, and replacing the canvas without blending.
        chunks.append(encode_chunk(b"ANMF", bytes(6) + size + duration + b"\2" + still[12:]))
    return encode_chunk(b"RIFF", b"".join([b"WEBP", *chunks]))


def _encode_png(frames: Iterator[FilledFrame], play_count: int) -> bytes:
    header, chunks, frame_count = b"", [], 0
    for frame in frames:
        image, profile = _convert_to_image(frame), frame.raster.metadata.icc_profile
        still = _encode_still(image, "PNG", compress_level=3, icc_profile=profile)
        header, pixels = png.split_pixels(still)
        duration = frame.source.duration
        delay = duration.limit_denominator(int(65535 / max(duration, 1))).as_integer_ratio()
        sequence_number = max(2 * frame_count - 1, 0)
        control = struct.pack(">5I2H2x", sequence_number, *image.size, 0, 0, *delay)
        chunks.append(png.encode_chunk(b"fcTL", control))
        if frame_count:
            chunks.append(png.encode_chunk(b"fdAT", struct.pack(">I", 2 * frame_count) + pixels))
        else:
            chunks.append(png.encode_chunk(b"IDAT", pixels))
        frame_count += 1
    control = png.encode_chunk(b"acTL", struct.pack(">II", frame_count, play_count))
    return b"".join([header, control, *chunks, png.encode_chunk(b"IEND", b"")])


def _encode_gif(frames: Iterator[FilledFrame], play_count: int) -> bytes:
    parts = []
    for frame in frames:
        image, transparency = _quantize_frame(frame)
        if not parts:
            info = {} if play_count == 1 else {"loop": max(play_count - 1, 0)}
            parts += GifImagePlugin.getheader(image.copy(), info=info | {"duration": 1})[0]
        parts += GifImagePlugin.getdata(
            image,
            offset=(0, 0),
            duration=10 * _count_ticks(frame.source, 100),
            include_color_table=True,
            **({} if transparency is None else {"transparency": transparency, "disposal": 2}),
        )
    return b"".join([*parts, b";"])


def _quantize_frame(frame: FilledFrame) -> tuple[Image.Image, int | None]:
    """Return a palette image and its transparent index. Unchanged pixels stay exact if they fit."""
    image = _convert_to_image(frame)
    rgb, is_opaque = (
        np.asarray(image.convert("RGB")),
        np.asarray(image.convert("RGBA"))[..., 3] > 127,
    )
    is_kept = is_opaque & ~frame.is_changed
    codes, indices = np.unique_inverse(rgb[is_kept] @ np.array([1 << 16, 1 << 8, 1]))
    # Pillow takes the first frame's transparency for the clip's, so every frame reserves an entry.
    limit = GIF_COLOR_COUNT - (
        frame.raster.has_alpha and not (len(codes) == 256 and is_opaque.all())
    )
    if len(codes) > limit:
        codes, indices, is_kept = codes[:0], indices[:0], np.zeros_like(is_kept)
    palette = (codes[:, None] >> [16, 8, 0]).astype(np.uint8)
    result, is_new = np.full(is_kept.shape, GIF_COLOR_COUNT - 1, np.uint8), is_opaque & ~is_kept
    result[is_kept] = indices
    if is_new.any():
        colors = Image.fromarray(rgb[None, is_new])
        if spare_count := limit - len(palette):
            added = np.array(colors.quantize(spare_count).getpalette(), np.uint8).reshape(-1, 3)
            palette = np.concatenate([palette, added])[:limit]
        reference = Image.new("P", (1, 1))
        reference.putpalette(palette.tobytes())
        result[is_new] = np.asarray(colors.quantize(palette=reference, dither=Image.Dither.NONE))[0]
    quantized = Image.fromarray(result)
    quantized.putpalette(palette.tobytes().ljust(3 * GIF_COLOR_COUNT, b"\0"))
    return quantized, None if limit == GIF_COLOR_COUNT else GIF_COLOR_COUNT - 1
