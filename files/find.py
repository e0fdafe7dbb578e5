"""Listing the image files of a directory tree."""

import os
from collections.abc import Iterable
from pathlib import Path

HEIF_SUFFIXES = (".heic", ".heif", ".hif")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif"),
    *(".png", ".apng", ".webp", ".tif", ".tiff", ".avif", ".gif", ".bmp"),
    *HEIF_SUFFIXES,
)
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".mts", ".m2ts")
RAW_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".gpr", ".iiq"),
    *(".kdc", ".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2"),
    *(".rwl", ".sr2", ".srf", ".srw", ".x3f"),
)
UNSUPPORTED_SUFFIXES = (
    *RAW_SUFFIXES,
    *(".jxl", ".jxr", ".jp2", ".j2k", ".jpf", ".jpx", ".mpo", ".avifs", ".heics", ".qoi"),
    *(".psd", ".psb", ".xcf", ".kra", ".ora", ".afphoto", ".svg", ".eps", ".pdf"),
    *(".exr", ".hdr", ".dpx", ".dds", ".tga", ".pcx", ".ico", ".dib", ".dcm", ".fits"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".pfm"),
)
# Archivers and file servers fill these with files that are named like images.
IGNORED_DIRECTORIES = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})


def find_images(
    directory: str | Path,
    exclude: Iterable[str | Path] = (),
    suffixes: tuple[str, ...] = IMAGE_SUFFIXES,
) -> list[Path]:
    """Return every file under `directory` that has one of `suffixes`, sorted by path.

    Hidden names and the `exclude` directories are skipped. Symbolic links are followed, except to
    an ancestor. A directory that cannot be listed raises OSError.
    """
    excluded = {os.path.realpath(path) for path in exclude}
    paths: list[Path] = []

    def visit_directory(parent: Path, ancestors: tuple[str, ...]) -> None:
        with os.scandir(parent) as listing:
            entries = sorted((entry.name, entry.is_dir()) for entry in listing)
        for name, is_directory in entries:
            if name.startswith(".") or name in IGNORED_DIRECTORIES:
                continue
            if is_directory:
                real_path = os.path.realpath(parent / name)
                if real_path not in excluded and real_path not in ancestors:
                    visit_directory(parent / name, (*ancestors, real_path))
            elif name.lower().endswith(suffixes):
                paths.append(parent / name)

    visit_directory(Path(directory), (os.path.realpath(directory),))
    return paths
