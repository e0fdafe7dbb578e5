"""The PNG chunks that libvips neither reads nor writes."""

import io
import struct
import zlib
from collections.abc import Container, Iterator, Mapping
from typing import BinaryIO

HEADER_SIZE = 33  # the signature and the IHDR chunk
INCHES_PER_METER = 1 / 0.0254
MAX_CHUNK_SIZE = 32  # cHRM is the largest that is read


def read_chunks(file: BinaryIO, chunk_types: Container[bytes]) -> dict[bytes, bytes]:
    """Return the data of the chunks of `chunk_types` that precede the pixels, by type."""
    return {
        chunk_type: file.read(size)
        for chunk_type, size in _iterate_chunks(file)
        if chunk_type in chunk_types and size <= MAX_CHUNK_SIZE
    }


def replace_chunks(data: bytes, removed: Container[bytes], added: Mapping[bytes, bytes]) -> bytes:
    """Return the PNG file `data` without the `removed` chunk types, and with `added` after IHDR."""
    file = io.BytesIO(data)
    chunks = [*added.items()]
    chunks += [
        (name, file.read(size)) for name, size in _iterate_chunks(file) if name not in removed
    ]
    pixels = memoryview(data)[file.tell() - 8 :]
    return b"".join([data[:HEADER_SIZE], *(encode_chunk(*chunk) for chunk in chunks), pixels])


def split_pixels(data: bytes) -> tuple[bytes, bytes]:
    """Return the PNG file `data` up to its first IDAT chunk, and its compressed pixels."""
    chunks, offset = [], HEADER_SIZE
    while offset < len(data):
        size, chunk_type = struct.unpack_from(">I4s", data, offset)
        if chunk_type == b"IDAT":
            chunks.append((offset, data[offset + 8 : offset + 8 + size]))
        offset += size + 12
    return data[: chunks[0][0]], b"".join(pixels for _, pixels in chunks)


def encode_chunk(chunk_type: bytes, data: bytes) -> bytes:
    body = chunk_type + data
    return struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))


def _iterate_chunks(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield the type and size of each chunk between IHDR and IDAT, with `file` at its data."""
    offset = file.seek(HEADER_SIZE)
    while len(header := file.read(8)) == 8:
        size, chunk_type = struct.unpack(">I4s", header)
        if chunk_type == b"IDAT":
            return
        yield chunk_type, size
        offset = file.seek(offset + size + 12)
