"""`progressive-inpaint fill`: its arguments, and its steps in order."""

import argparse
import warnings
from pathlib import Path

from .. import load
from ..files.atomic import remove_partial_files
from . import options
from .report import Report, print_status

# The options that `Inpainter.inpaint` takes under the same names.
INPAINT_OPTIONS = ("grow", "quality", "seed", "detail", "steady")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("image", type=Path, metavar="IMAGE", help="an image, a clip, or a directory of them")
    add(
        "mask",
        type=Path,
        metavar="MASK",
        help="white or transparent means fill; one file, or a directory matched by stem; "
        "for a clip, also a directory or a clip with a mask for each frame",
    )
    add(
        "-o",
        "--out",
        type=Path,
        required=True,
        help="a .png, .tif, .webp or .jpg file; for a clip, .mp4, .mov, .webm, .mkv (lossless), "
        ".webp, .gif or .png; or a directory",
    )
    add(
        "--merge-masks",
        action="store_true",
        help="combine the masks in the directory MASK, or in MASK/STEM for each image of a "
        "directory, into one result",
    )
    add("--invert", action="store_true", help="in MASK, black or opaque means fill")
    add(
        "--overwrite",
        action="store_true",
        help="fill everything again, and replace any existing output",
    )
    add(
        "--confidence",
        type=Path,
        metavar="PATH",
        help="write confidence maps here (white looks real) and list the results worst first",
    )
    add("--rank", action="store_true", help="list the results worst first, without writing maps")

    add = parser.add_argument_group("filling").add_argument
    add(
        "--grow",
        type=options.at_least(0),
        default=4,
        metavar="PX",
        help="widen the mask; more for thick holes in images over 1024 px (default: 4)",
    )
    add(
        "--quality",
        choices=("fast", "best"),
        default="fast",
        help="best combines three fills (default: fast)",
    )
    add("--seed", type=options.at_least(0), default=0, help="another seed gives another fill")
    add(
        "--detail",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="copy the image's own texture into the hole",
    )
    add(
        "--steady", action="store_true", help="treat a directory's files, in order, as video frames"
    )
    add("--guide", type=Path, metavar="PATH", help="a rough fill to follow; a file or a directory")
    add(
        "--avoid",
        type=Path,
        metavar="PATH",
        help="a mask of what not to copy; a file or a directory",
    )
    options.add_model_arguments(parser)
    parser.set_defaults(run=run_fill)


def run_fill(args: argparse.Namespace) -> int:
    from ..files.clips import is_clip
    from .jobs import JobPaths, group_frame_batches, plan_jobs
    from .reruns import OutputState, ProvenanceTracker

    # Pillow warns of corrupt EXIF tags, which are dropped, and of sizes within our own limit.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    paths = (args.image, args.mask, args.out, args.guide, args.avoid, args.confidence)
    request = JobPaths(*paths, is_clip(args.image), args.merge_masks)
    if args.rank and request.is_clip:
        raise ValueError(f"Leave out --rank: it scores images, and {request.image} is a clip")
    report = Report()
    jobs = plan_jobs(request, report)
    batches = list(group_frame_batches(jobs)) if args.steady else [(job,) for job in jobs]
    inpaint_options = {name: getattr(args, name) for name in INPAINT_OPTIONS}
    result_options = inpaint_options | {"invert": args.invert, "precision": args.precision}
    if args.merge_masks:
        result_options["merge_masks"] = True
    tracker = ProvenanceTracker(result_options, args.checkpoint)

    states = dict.fromkeys(jobs, OutputState.PENDING)
    if not args.overwrite:
        for batch in batches:
            states |= tracker.classify_outputs(batch)
    for job in jobs:
        if states[job] is OutputState.PROTECTED:
            message = (
                f"{job.output} already exists, and is not an unedited result of {job.image}: "
                "add --overwrite to replace it"
            )
            if not request.has_multiple_results:
                raise ValueError(message)
            report.add_skipped(message)
    for directory in {output.parent for job in jobs for output in job.outputs}:
        remove_partial_files(directory)

    pending = {job for job in jobs if states[job] is OutputState.PENDING}
    filled, is_ranked = set(), args.rank or args.confidence
    if pending or (jobs and is_ranked):
        from ..pipeline.validation import check_options
        from .filling import JobRunner
        from .ranking import rank_results
        from .reading import JobReader

        check_options(args.grow, args.quality, args.seed)  # once, not for every image
        inpainter = load(args.checkpoint, args.device, args.precision)
        reader = JobReader(args.invert, report)
        runner = JobRunner(inpainter, inpaint_options, reader, tracker, report)
        filled = runner.run_jobs(batches, pending)
        if is_ranked:
            finished = [job for job in jobs if job in filled or job not in pending]
            finished = [job for job in finished if not job.is_clip]
            rank_results(inpainter, finished, reader, report, args.overwrite)

    current_count = list(states.values()).count(OutputState.CURRENT)
    if request.has_multiple_results:
        print_status(
            f"{len(filled)} filled, {current_count} already done, "
            f"{report.failure_count} failed, {report.skipped_count} skipped"
        )
    elif current_count:
        print_status(f"{jobs[0].output} is already done: add --overwrite to fill it again")
    return 1 if report.failure_count else 0
