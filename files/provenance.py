"""A record at the end of each result: what it was made from, and a checksum of the result.

The record tells a rerun whether the result is current, and whether replacing it can lose anything.
It holds only truncated hashes.
"""

import hashlib
import io
import os
import re
import struct
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import BinaryIO

from . import png
from .formats import JPEG, PNG, WEBP, Format

KEYWORD = b"progressive-inpaint"
DIGEST_LENGTH = 16
# After the keyword: a format version, the fields of Provenance, the number of bytes that the
# checksum covers, and the checksum. At most a CRC and PNG's IEND chunk follow.
_RECORD = re.compile(KEYWORD + rb"\x001 (\w+) (\w+) (\w+) (\d+) (\w{16}).{0,16}\Z", re.DOTALL)
_TAIL_SIZE = 160
# The checksum leaves out what appending changes: RIFF's size field, and the end marker.
_SKIPPED_HEAD_SIZE, _SKIPPED_TAIL_SIZE = 8, 12


@dataclass(frozen=True)
class Provenance:
    image_path: str  # digest of the image's path, relative to the result
    image_content: str
    inputs: str  # digest of every input file and option


def hash_bytes(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]


def _hash_checked_bytes(file: BinaryIO, size: int) -> str:
    file.seek(_SKIPPED_HEAD_SIZE)
    digest = hashlib.sha256()
    while block := file.read(min(size, 2**24)):
        digest.update(block)
        size -= len(block)
    return digest.hexdigest()[:DIGEST_LENGTH]


def _create_record(file: BinaryIO, provenance: Provenance) -> bytes:
    size = file.seek(0, os.SEEK_END) - _SKIPPED_HEAD_SIZE - _SKIPPED_TAIL_SIZE
    fields = ("1", *astuple(provenance), f"{size:011}", _hash_checked_bytes(file, size))
    return KEYWORD + b"\0" + " ".join(fields).encode()


def append_video_provenance(path: Path, is_matroska: bool, provenance: Provenance) -> None:
    """Append the record to a video, in a Matroska Void element or an MP4 `free` box."""
    with path.open("rb+") as file:
        record = _create_record(file, provenance)
        file.seek(0, os.SEEK_END)
        if is_matroska:
            file.write(struct.pack(">BH", 0xEC, 0x4000 | len(record)) + record)
        else:
            file.write(struct.pack(">I4s", len(record) + 8, b"free") + record)


def append_provenance(data: bytes, file_format: Format | None, provenance: Provenance) -> bytes:
    """Return the encoded image `data` with the record in a part that decoders skip."""
    record = _create_record(io.BytesIO(data), provenance)
    if file_format is PNG:
        return data[:-12] + png.encode_chunk(b"tEXt", record) + data[-12:]
    if file_format is JPEG:
        return data[:-2] + struct.pack(">2sH", b"\xff\xfe", len(record) + 2) + record + data[-2:]
    if file_format is WEBP:
        chunk = struct.pack("<4sI", b"PRIN", len(record)) + record + bytes(len(record) % 2)
        return struct.pack("<4sI", b"RIFF", len(data) - 8 + len(chunk)) + data[8:] + chunk
    return data + record


def _find_record(file: BinaryIO) -> re.Match[bytes] | None:
    file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_SIZE, 0))
    return _RECORD.search(file.read())


def read_provenance(path: Path) -> Provenance | None:
    """Return the record of the file at `path`, or None if it has none."""
    with path.open("rb") as file:
        match = _find_record(file)
    return Provenance(*(field.decode() for field in match.groups()[:3])) if match else None


def is_unmodified(path: Path) -> bool:
    """Return whether the file at `path` has a record and still matches its checksum."""
    with path.open("rb") as file:
        if not (match := _find_record(file)):
            return False
        size = int(match[4])
        has_same_size = file.tell() - size <= _TAIL_SIZE
        return has_same_size and _hash_checked_bytes(file, size) == match[5].decode()
