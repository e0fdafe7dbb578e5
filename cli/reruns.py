"""Deciding which existing results are current, which are outdated, and which are not ours."""

import os
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from pathlib import Path

from ..files.provenance import Provenance, hash_bytes, hash_file, is_unmodified, read_provenance
from .jobs import FrameBatch, JobPaths, list_frame_files


class OutputState(Enum):
    PENDING = auto()  # missing, or an outdated result that can be replaced
    CURRENT = auto()
    PROTECTED = auto()  # not written by `fill`, edited since, or the result of another image


class ProvenanceTracker:
    """Computes the provenance of results from file contents. Each file is hashed once."""

    def __init__(self, options: Mapping[str, object], checkpoint: Path | None) -> None:
        self._hash_file = cache(_try_hash_file)
        self._options = (sorted(options.items()), self._hash_file(checkpoint))

    def compute_provenance(self, batch: FrameBatch) -> dict[JobPaths, Provenance]:
        """Each result depends on the inputs of all frames of its batch."""
        digests = [
            [self._hash_file(path) for path in (job.image, job.mask, job.guide, job.avoid)]
            for job in batch
        ]
        inputs = hash_bytes(repr((self._options, digests)).encode())
        return {
            job: Provenance(
                _hash_image_path(job),
                self._hash_file(job.image),
                hash_bytes(f"{inputs} {index}".encode()),
            )
            for index, job in enumerate(batch)
        }

    def classify_outputs(self, batch: FrameBatch) -> dict[JobPaths, OutputState]:
        if not any(job.output.exists() for job in batch):
            return dict.fromkeys(batch, OutputState.PENDING)
        provenances = self.compute_provenance(batch)
        return {job: _classify_output(job.output, provenances[job]) for job in batch}


def _classify_output(output: Path, expected: Provenance) -> OutputState:
    if not output.exists():
        return OutputState.PENDING
    with suppress(OSError):
        if actual := read_provenance(output):
            if actual.inputs == expected.inputs:
                return OutputState.CURRENT
            # The image may have been edited or moved. With both changed, it is another image.
            is_same_image = (
                actual.image_path == expected.image_path
                or actual.image_content == expected.image_content
            )
            if is_same_image and is_unmodified(output):
                return OutputState.PENDING
    return OutputState.PROTECTED


def _try_hash_file(path: Path | None) -> str:
    """An unreadable file is reported later, when it is decoded."""
    with suppress(OSError):
        if path and path.is_dir():
            return hash_bytes("".join(map(hash_file, list_frame_files(path))).encode())
        return hash_file(path) if path else "none"
    return "unreadable"


def _hash_image_path(job: JobPaths) -> str:
    path = os.path.realpath(job.image)
    with suppress(ValueError):  # on Windows, two drives have no relative path
        path = os.path.relpath(path, os.path.realpath(job.output.parent))
    return hash_bytes(os.fsencode(Path(path).as_posix()))
