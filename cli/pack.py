"""`progressive-inpaint pack`: its arguments. Heavy imports wait until it runs."""

import argparse
from pathlib import Path

from .options import at_least
from .report import escape_control_characters
from .train import RECIPE_HELP, parse_positive_number, print_training_log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("photos", type=Path, metavar="PHOTOS", help="a folder of photos")
    add(
        "-o",
        "--out",
        type=Path,
        required=True,
        metavar="PACK",
        help="the first part; the others are PACK.2, PACK.3...",
    )
    add("--recipe", default="default", help=RECIPE_HELP)
    add(
        "--size",
        type=parse_positive_number,
        default=40,
        metavar="MIB",
        help="each part's largest size (40)",
    )
    add(
        "--parts",
        type=at_least(1),
        metavar="N",
        help="shrink the photos to fit N parts (default: no limit)",
    )
    parser.set_defaults(run=run_command)


def run_command(args: argparse.Namespace) -> int:
    from ..training.data.archive import write_pack
    from ..training.recipe import read_recipe

    recipe, part_bytes = read_recipe(args.recipe), round(args.size * 2**20)
    with print_training_log():
        print(
            escape_control_characters(
                write_pack(args.photos, args.out, recipe, part_bytes, args.parts)
            )
        )
    return 0
