"""Options that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path

# Repeats pipeline.device.PRECISIONS, whose import would make --help wait for torch.
PRECISIONS = ("auto", "fp32", "bf16", "fp16")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `progressive_inpaint.load`."""
    group = parser.add_argument_group("model")
    group.add_argument(
        "--checkpoint", type=Path, metavar="FILE", help="weights to use (default: the bundled ones)"
    )
    group.add_argument(
        "--precision", choices=PRECISIONS, default="auto", help="number format (default: auto)"
    )
    group.add_argument("--device", help="cpu, cuda, cuda:1, xpu or mps (default: the fastest)")


def at_least(minimum: int) -> Callable[[str], int]:
    """Return an argparse type for integers of at least `minimum`."""

    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, got {text}")
        return int(text)

    return integer
