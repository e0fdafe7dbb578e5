"""Writing the confidence maps of finished results, and listing the results by score."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ..files.decoding import read_raster
from ..files.maps import read_score, write_confidence_map
from ..files.provenance import hash_bytes, hash_file
from ..pipeline.assessment import compute_mean_confidence
from ..pipeline.inpainter import Inpainter
from .filling import describe_failure
from .jobs import JobPaths
from .reading import JobReader, convert_to_tensor
from .report import Report, create_progress_bar, escape_control_characters


def rank_results(
    inpainter: Inpainter,
    jobs: Sequence[JobPaths],
    reader: JobReader,
    report: Report,
    overwrite: bool,
) -> None:
    """Print each result's mean confidence inside its mask, lowest first.

    Scores are computed from the result files, so a finished directory can be ranked.
    """
    scores: list[tuple[float, Path]] = []
    weights = torch.cat([x.flatten() for x in inpainter.networks.detector.parameters()])
    detector_hash = hash_bytes(weights.float().cpu().numpy().tobytes())
    for job in create_progress_bar("Scoring", len(jobs), jobs):
        try:
            score = _score_result(inpainter, detector_hash, job, reader, overwrite)
            scores.append((score, job.output))
        except Exception as error:
            product = "confidence map" if job.confidence else "score"
            report.add_failure(f"No {product} for {job.output}: {describe_failure(error)}")
    lines = (
        f"{score:.3f}  {escape_control_characters(str(path))}\n" for score, path in sorted(scores)
    )
    with suppress(BrokenPipeError):  # a reader such as `head` may exit early
        print("".join(lines), end="", flush=True)


def _score_result(
    inpainter: Inpainter, detector_hash: str, job: JobPaths, reader: JobReader, overwrite: bool
) -> float:
    """Return the score of the job's map, which is reused if nothing that it depends on changed.

    A job without a map is scored only inside its mask, which is faster.
    """
    if job.confidence is None:
        return _compute_map(inpainter, job, reader)[1]
    source = hash_file(job.output) + hash_file(job.mask) + detector_hash
    score = (
        read_score(job.confidence, source) if job.confidence.exists() and not overwrite else None
    )
    if score is None:
        confidence, score = _compute_map(inpainter, job, reader)
        write_confidence_map(confidence[0, 0].cpu().numpy(), score, source, job.confidence)
    return score


def _compute_map(inpainter: Inpainter, job: JobPaths, reader: JobReader) -> tuple[Tensor, float]:
    image, mask = convert_to_tensor(read_raster(job.output)), reader.read_mask(job)
    confidence = inpainter.confidence(
        image, mask=mask, mask_only=job.confidence is None, mask_is_fill=True
    )
    return confidence, float(compute_mean_confidence(confidence, mask))
