"""`progressive-inpaint evaluate`: its arguments, and the files it writes."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from .. import load
from ..files.atomic import write_atomically
from ..files.find import find_images
from . import options
from .report import create_progress_bar, print_status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("photos", type=Path, metavar="PHOTOS", help="a directory of photos not used in training")
    add(
        "-o",
        "--out",
        type=Path,
        default=Path("evaluation"),
        metavar="DIRECTORY",
        help="where scores.json and contact-sheet.png go (default: evaluation)",
    )
    add(
        "--count",
        type=options.at_least(1),
        default=200,
        metavar="N",
        help="use at most N photos (default: 200)",
    )
    add(
        "--size",
        type=options.at_least(32),
        default=256,
        metavar="PX",
        help="side of the square that each photo is scaled and cropped to (default: 256)",
    )
    add("--seed", type=options.at_least(0), default=0, help="chooses the masks and the fills")
    add("--no-fid", action="store_true", help="leave out FID, which downloads Inception-v3")
    options.add_model_arguments(parser)
    parser.set_defaults(run=run_evaluate)


def run_evaluate(args: argparse.Namespace) -> int:
    if not args.photos.is_dir():
        raise ValueError(f"{args.photos} is not a directory")
    if args.out.resolve() == args.photos.resolve():
        raise ValueError(f"{args.out} holds the photos: choose another directory with --out")
    paths = find_images(args.photos, exclude=[args.out])
    if not paths:
        raise ValueError(f"No images found in {args.photos}")

    from ..pipeline.device import select_device
    from ..training import evaluation

    inpainter = load(args.checkpoint, args.device, args.precision)
    features = (
        None if args.no_fid else evaluation.load_inception_features(select_device(args.device))
    )
    crops = evaluation.sample_crops(
        paths, args.size, args.count, lambda reason: print_status(f"Skipped. {reason}")
    )
    with create_progress_bar("Evaluating", min(args.count, len(paths)), crops) as bar:
        result = evaluation.evaluate(inpainter, bar, features, args.seed)

    print(f"Photos: {result.photos}, at {args.size} px\n{evaluation.format_table(result.scores)}")
    if features:
        print(evaluation.FID_NOTE)
    record = {
        "checkpoint": str(args.checkpoint or "bundled"),
        "photos": result.photos,
        "size": args.size,
        "seed": args.seed,
        "scores": [asdict(score) for score in result.scores],
    }
    with write_atomically(args.out / "scores.json") as temporary:
        temporary.write_text(json.dumps(record, indent=2) + "\n")
    with write_atomically(args.out / "contact-sheet.png") as temporary:
        result.sheet.save(temporary)
    print_status(f"Wrote scores.json and contact-sheet.png in {args.out}")
    return 0
