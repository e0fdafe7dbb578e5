"""Matching each image with its mask, guide and avoid mask, and choosing the output paths."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from ..files.clips import check_clip_suffix, get_output_suffix, is_clip
from ..files.decoding import read_header
from ..files.find import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, VIDEO_SUFFIXES, find_images
from ..files.formats import FORMATS, get_format
from .report import Report


@dataclass(frozen=True)
class JobPaths:
    """The paths of one fill. In a request each may be a directory.

    In a job each is a file, except that a clip may have a directory with a file for each frame.
    """

    image: Path
    mask: Path
    output: Path
    guide: Path | None = None
    avoid: Path | None = None
    confidence: Path | None = None
    is_clip: bool = False  # `image` is a video or an animation
    merge_masks: bool = False  # a `mask` directory holds the parts of one mask

    @property
    def inputs(self) -> list[Path]:
        return [path for path in (self.image, self.mask, self.guide, self.avoid) if path]

    @property
    def outputs(self) -> list[Path]:
        return [path for path in (self.output, self.confidence) if path]

    @property
    def has_multiple_results(self) -> bool:
        return self.image.is_dir() or (
            self.mask.is_dir() and not (self.is_clip or self.merge_masks)
        )


type FrameBatch = tuple[JobPaths, ...]  # one job, or the image files that form a clip


def plan_jobs(request: JobPaths, report: Report) -> list[JobPaths]:
    """Return the jobs in frame order, and report each file that cannot become one.

    Nothing is written. An error in the request as a whole raises ValueError.
    """
    for path in request.inputs:
        if not path.exists():
            raise ValueError(f"{path} does not exist")
    index = InputIndex(request)
    if request.is_clip:
        return [_create_clip_job(request, index)]
    if not request.has_multiple_results:
        return [_create_single_job(request, index)]

    _check_output_directories(request)
    # Results are named after the images or, for one image with many masks, after the masks.
    root = request.image if request.image.is_dir() else request.mask
    for path in index.unsupported_files[root]:
        report.add_skipped(
            f"{path}: {path.suffix} is not supported. Export it as TIFF, PNG or JPEG"
        )
    if not index.files_by_stem[root]:
        raise ValueError(f"No images found in {root}")
    jobs = []
    for paths in index.files_by_stem[root].values():
        for path in paths:
            try:
                jobs.append(_create_directory_job(request, index, root, path))
            except ValueError as error:
                report.add_failure(str(error))
    return sorted(jobs, key=lambda job: _get_frame_sort_key(job.output))


def group_frame_batches(jobs: Iterable[JobPaths]) -> Iterator[FrameBatch]:
    """Yield consecutive jobs of one directory and one size. A clip file stays alone."""

    def get_clip_key(job: JobPaths) -> object:
        if job.is_clip:
            return job
        header = read_header(job.image)
        return job.output.parent, header.width, header.height

    return (tuple(batch) for _, batch in groupby(jobs, key=get_clip_key))


def list_frame_files(directory: Path) -> list[Path]:
    return sorted(find_images(directory), key=_get_frame_sort_key)


class InputIndex:
    """The image files in a request's input directories, by path without suffix or letter case."""

    def __init__(self, request: JobPaths) -> None:
        directories = [path for path in request.inputs if path.is_dir()]
        named_files = _get_file_ids(path for path in request.inputs if not path.is_dir())
        self._input_ids = set(named_files)
        self._reserved_outputs: set[str] = set()
        self.files_by_stem: dict[Path, dict[str, list[Path]]] = {}
        self.unsupported_files: dict[Path, list[Path]] = {}
        suffixes = IMAGE_SUFFIXES + VIDEO_SUFFIXES + UNSUPPORTED_SUFFIXES
        for directory in directories:
            files = self.files_by_stem[directory] = defaultdict(list)
            unsupported = self.unsupported_files[directory] = []
            for path in find_images(directory, directories + request.outputs, suffixes):
                file_id = _get_file_id(path)
                self._input_ids.add(file_id)
                if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
                    unsupported.append(path)
                elif file_id not in named_files:  # one mask for all may be among the images
                    files[_normalize_stem(path.relative_to(directory))].append(path)
            for paths in files.values():
                # A phone saves a live photo as an image and a video with the same stem.
                paths[:] = [p for p in paths if p.suffix.lower() not in VIDEO_SUFFIXES] or paths

    def find_matching_file(self, source: Path, role: str, name: Path, image: Path) -> Path:
        """Return `source` if it is a file, or else the file in it that has the stem of `name`."""
        if source not in self.files_by_stem:
            return source
        matches = self.files_by_stem[source].get(_normalize_stem(name), [])
        if not matches:
            raise ValueError(f"{image}: no {role} named {source / name.with_suffix('.*')}")
        if len(matches) > 1:
            raise ValueError(f"{image}: {' and '.join(map(str, matches))} have the same stem")
        return matches[0]

    def reserve_outputs(self, job: JobPaths) -> None:
        """Raise ValueError if an output of `job` is an input or is already reserved."""
        for output in job.outputs:
            if _get_file_id(output) in self._input_ids:
                raise ValueError(f"{output} is one of the inputs: choose another output path")
            key = _normalize_name(os.path.realpath(output))
            if key in self._reserved_outputs:
                raise ValueError(f"{output} would be written twice: choose another output path")
            self._reserved_outputs.add(key)


def _create_single_job(request: JobPaths, index: InputIndex) -> JobPaths:
    name, output, confidence = Path(request.image.name), request.output, request.confidence
    if output.is_dir():
        output /= name.with_suffix(read_header(request.image).lossless_suffix)
    get_format(output)
    if confidence and confidence.is_dir():
        confidence /= name.with_suffix(".png")
    if confidence and confidence.suffix.lower() != ".png":
        raise ValueError(f"Cannot write {confidence}: a confidence map's name must end in .png")
    return _create_job(request, index, name, request.image, output, confidence)


def _create_clip_job(request: JobPaths, index: InputIndex) -> JobPaths:
    if request.confidence:
        raise ValueError(f"Leave out --confidence: it scores images, and {request.image} is a clip")
    output = request.output
    if output.is_dir():
        output /= request.image.stem + get_output_suffix(request.image)
    check_clip_suffix(output)
    job = replace(request, output=output)
    index.reserve_outputs(job)
    return job


def _create_directory_job(request: JobPaths, index: InputIndex, root: Path, path: Path) -> JobPaths:
    name = path.relative_to(root)
    image = index.find_matching_file(request.image, "image", name, path)
    if is_clip(image):
        output = request.output / name.with_suffix(get_output_suffix(image))
        return replace(_create_job(request, index, name, image, output, None), is_clip=True)
    output = request.output / name.with_suffix(read_header(image).lossless_suffix)
    confidence = request.confidence and request.confidence / name.with_suffix(".png")
    return _create_job(request, index, name, image, output, confidence)


def _create_job(
    request: JobPaths,
    index: InputIndex,
    name: Path,
    image: Path,
    output: Path,
    confidence: Path | None,
) -> JobPaths:
    parts = request.mask / name.with_suffix("") if request.image.is_dir() else request.mask
    merge_masks = request.merge_masks and parts.is_dir()
    job = JobPaths(
        image=image,
        mask=parts if merge_masks else index.find_matching_file(request.mask, "mask", name, image),
        output=output,
        guide=request.guide and index.find_matching_file(request.guide, "guide", name, image),
        avoid=request.avoid and index.find_matching_file(request.avoid, "avoid mask", name, image),
        confidence=confidence,
        merge_masks=merge_masks,
    )
    index.reserve_outputs(job)
    return job


def _check_output_directories(request: JobPaths) -> None:
    for output in request.outputs:
        if not output.is_dir() and (output.exists() or output.suffix.lower() in FORMATS):
            raise ValueError(f"There are several results to write, so {output} must be a directory")
        if _get_file_id(output) in _get_file_ids(request.inputs):
            raise ValueError(f"{output} is one of the inputs: choose another output directory")
    if len(_get_file_ids(request.outputs)) < len(request.outputs):
        raise ValueError("--out and --confidence must be different directories")


def _get_file_id(path: Path) -> object:
    """Return a value that is equal for all paths to one file, through links or letter case."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def _get_file_ids(paths: Iterable[Path]) -> set[object]:
    return {_get_file_id(path) for path in paths}


def _normalize_stem(name: Path) -> str:
    return _normalize_name(name.with_suffix("").as_posix())


def _normalize_name(name: str) -> str:
    # Windows and macOS ignore letter case, and macOS stores accents as combining characters.
    return unicodedata.normalize("NFC", name).casefold()


def _get_frame_sort_key(path: Path) -> tuple[Path, list[str | int]]:
    """Return a key that sorts frame2 before frame10."""
    parts = re.split(r"([0-9]+)", _normalize_name(path.stem))
    return path.parent, [int(part) if index % 2 else part for index, part in enumerate(parts)]
