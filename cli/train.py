"""`progressive-inpaint train`: its arguments. Heavy imports wait until it runs."""

import argparse
import logging
import math
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path

from .options import at_least
from .report import print_status

RECIPE_HELP = "default, paper, dmfn, smoke or a .toml file (default: default)"


def parse_positive_number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return value


class _StatusHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_status(record.getMessage())


@contextmanager
def print_training_log() -> Generator[None]:
    """Show the trainer's log above any progress bar, with control characters escaped."""
    logger, handler = logging.getLogger(f"{__name__.rsplit('.', 2)[0]}.training"), _StatusHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False  # a handler on the root logger would print file names unescaped
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("photos", type=Path, metavar="PHOTOS", help="a folder of photos, or a pack")
    add("--out", type=Path, required=True, metavar="RUN", help="the run folder; reuse to resume")
    add("--recipe", help=RECIPE_HELP)
    add_limit = parser.add_mutually_exclusive_group().add_argument
    add_limit(
        "--steps", type=at_least(1), metavar="N", help="stop when the run has taken N steps in all"
    )
    add_limit(
        "--minutes", type=parse_positive_number, metavar="M", help="stop after M more minutes"
    )
    add(
        "--schedule-minutes",
        type=parse_positive_number,
        metavar="M",
        help="fit the recipe's whole schedule into M minutes, so that the run ends annealed",
    )
    add(
        "--save-every", type=at_least(1), default=500, metavar="N", help="steps between saves (500)"
    )
    add("--init", metavar="FILE", help="fine-tune this checkpoint; 'bundled' names ours")
    add(
        "--finish",
        action="store_true",
        help="train only the confidence detector, for the run or --init",
    )
    add("--device", help="cpu, cuda, mps... (default: the fastest)")
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="use torch.compile (default: on CUDA, if Triton and a C compiler are installed)",
    )
    add(
        "--no-cuda-graph",
        dest="cuda_graph",
        action="store_false",
        help="launch each kernel separately, which is slower",
    )
    parser.set_defaults(run=run_command)


def run_command(args: argparse.Namespace) -> int:
    from ..training.runner import TrainArguments, train

    with print_training_log():
        return train(
            TrainArguments(**{x.name: getattr(args, x.name) for x in fields(TrainArguments)})
        )
