"""Filling jobs in order, while the next is decoded and the previous one is encoded."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from typing import Any

from einops import rearrange
from torch import Tensor

from ..files.encoding import list_unsupported_features, write_raster
from ..files.formats import get_format
from ..files.provenance import Provenance
from ..files.raster import paste_pixels
from ..pipeline.device import is_out_of_memory
from ..pipeline.inpainter import Inpainter
from ..pipeline.inputs import Frame, FrameConverter
from ..pipeline.validation import InvertedMaskError
from .clips import fill_clip
from .jobs import FrameBatch, JobPaths
from .reading import DecodedJob, JobReader, convert_to_frame, convert_to_tensor
from .report import Report, create_progress_bar, print_status
from .reruns import ProvenanceTracker


class JobRunner:
    """Runs jobs. One that fails is reported, and the others continue."""

    def __init__(
        self,
        inpainter: Inpainter,
        inpaint_options: Mapping[str, Any],
        reader: JobReader,
        tracker: ProvenanceTracker,
        report: Report,
    ) -> None:
        self._inpainter, self._options = inpainter, inpaint_options
        self._reader, self._tracker, self._report = reader, tracker, report

    def run_jobs(self, batches: Sequence[FrameBatch], pending: set[JobPaths]) -> set[JobPaths]:
        """Write the results of the `pending` jobs, and return those that succeeded."""
        # A partly written batch is filled whole, so that resuming does not change a clip.
        batches = [batch for batch in batches if not pending.isdisjoint(batch)]
        written = self._fill_images([each for each in batches if not each[0].is_clip], pending)
        for job in (batch[0] for batch in batches if batch[0].is_clip):
            provenance, options = self._tracker.compute_provenance((job,))[job], self._options
            with self._report_failure(job):
                fill_clip(self._inpainter, job, options, self._reader.invert, provenance)
                written.add(job)
        return written

    def _fill_images(self, batches: Sequence[FrameBatch], pending: set[JobPaths]) -> set[JobPaths]:
        written: set[JobPaths] = set()
        total = sum(map(len, batches))
        # Leaving the pool waits for the write in progress, also after Ctrl-C.
        with create_progress_bar("Filling", total) as bar, ThreadPoolExecutor(2) as pool:
            writing: Future[None] | None = None
            done_count = 0
            for batch, group in groupby(self._prefetch_jobs(batches, pool), key=itemgetter(0)):
                jobs = (job for _, job in group if job)
                fill_jobs = self._fill_frames if self._options["steady"] else self._fill_separately
                for job in fill_jobs(jobs, batches[batch]):
                    if writing:
                        writing.result()
                    if job.paths in pending:
                        writing = pool.submit(self._write_result, job, written)
                    bar.update()
                done_count += len(batches[batch])
                bar.update(done_count - bar.n)
            if writing:
                writing.result()
        return written

    def _prefetch_jobs(
        self, batches: Sequence[FrameBatch], pool: ThreadPoolExecutor
    ) -> Iterator[tuple[int, DecodedJob | None]]:
        """Yield each job with the index of its batch. A job that cannot be read is None."""
        jobs = (
            (index, self._read_job(job, provenance))
            for index, batch in enumerate(batches)
            for job, provenance in self._tracker.compute_provenance(batch).items()
        )
        reading = pool.submit(next, jobs, None)
        while item := reading.result():
            reading = pool.submit(next, jobs, None)
            yield item

    def _read_job(self, job: JobPaths, provenance: Provenance) -> DecodedJob | None:
        try:
            return self._reader.read_job(job, provenance)
        except ValueError as error:
            self._report.add_failure(str(error))
        except Exception as error:
            self._report.add_failure(f"{job.image}: {describe_failure(error)}")
        return None

    def _fill_separately(self, jobs: Iterable[DecodedJob], _: FrameBatch) -> Iterator[DecodedJob]:
        """Fill the rasters of `jobs` in place, and yield the jobs that succeeded."""
        for job in jobs:
            with self._report_failure(job.paths):
                image = convert_to_tensor(job.raster)
                result = self._inpainter.inpaint(
                    image, job.mask, guide=job.guide, avoid=job.avoid, **self._options
                )
                _store_fill(job, result.image[0], result.mask[0, 0] > 0)
                del image, result  # before the encoder allocates
                yield job

    def _fill_frames(self, jobs: Iterable[DecodedJob], batch: FrameBatch) -> Iterator[DecodedJob]:
        """As `_fill_separately`, for the frames of a clip. An invalid frame is left out."""
        options = {name: self._options[name] for name in ("quality", "seed", "detail")}
        converter, window = FrameConverter(self._options["grow"], 1), deque[DecodedJob]()

        def convert_frames() -> Iterator[Frame]:
            for job in jobs:
                with self._report_failure(job.paths):
                    frame = convert_to_frame(
                        converter, 0, job.raster, job.mask, job.guide, job.avoid
                    )
                    window.append(job)
                    yield frame

        try:
            for image, is_changed in self._inpainter.inpaint_clip(convert_frames(), **options):
                _store_fill(window[0], image, is_changed)
                yield window.popleft()
        except Exception as error:
            first = window[0].paths if window else batch[0]
            self._report.add_failure(f"{first.image} and later frames: {describe_failure(error)}")

    @contextmanager
    def _report_failure(self, job: JobPaths) -> Generator[None]:
        try:
            yield
        except Exception as error:
            reason = describe_failure(error)
            is_named = str(job.image) in reason
            self._report.add_failure(
                reason if is_named else f"{job.image} with {job.mask}: {reason}"
            )

    def _write_result(self, job: DecodedJob, written: set[JobPaths]) -> None:
        output = job.paths.output
        try:
            write_raster(job.raster, output, job.provenance)
        except (OSError, MemoryError) as error:
            is_named = isinstance(error, OSError)
            self._report.add_failure(str(error) if is_named else f"{output}: out of memory")
            return
        written.add(job.paths)
        file_format = get_format(output)
        if features := " or ".join(list_unsupported_features(job.raster, file_format)):
            print_status(f"{output}: {file_format.name} does not keep {features}; TIFF would")


def describe_failure(error: Exception) -> str:
    """Return why one job failed. An error that no input or memory limit explains is re-raised."""
    if is_out_of_memory(error):
        return "out of memory"
    if isinstance(error, InvertedMaskError):
        return f"{error} --invert swaps that, for black on white or strokes on a transparent layer."
    if isinstance(error, ValueError | OSError):
        return str(error)
    raise error


def _store_fill(job: DecodedJob, image: Tensor, mask: Tensor) -> None:
    is_changed = mask.cpu().numpy()
    if not is_changed.any():
        print_status(f"{job.paths.image}: nothing was masked, so the result equals the image")
    paste_pixels(job.raster, rearrange(image, "c h w -> h w c").cpu().numpy(), is_changed)
