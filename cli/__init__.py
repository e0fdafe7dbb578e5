"""The `progressive-inpaint` command. Torch is imported only once there is work for it."""

import argparse
from collections.abc import Sequence

from . import evaluate, fill, pack, train
from .report import print_status

INTERRUPTED = 130
TRAIN_EXTRA = (
    "filelock",
    "pydantic",
    "tensorboard",
    "timm",
    "torchmetrics",
    "torchvision",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    args = _create_parser().parse_args(argv)
    try:
        return args.run(args)
    except (ValueError, OSError) as error:
        print_status(f"error: {error}")
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in TRAIN_EXTRA:
            raise
        print_status(
            f"error: `{args.command}` needs {package}, part of the train extra. "
            'In the project\'s directory, run: pip install ".[train]"'
        )
    except KeyboardInterrupt:
        print_status("Stopped.")
        return INTERRUPTED
    except (MemoryError, RuntimeError) as error:
        from ..pipeline.device import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        print_status(f"error: out of memory. {error}".partition("\n")[0])
    return 1


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="progressive-inpaint", description="Remove objects from photos, without a prompt."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_arguments, summary in (
        ("fill", fill.add_arguments, "Fill the masked part of a photo or clip, or of a folder."),
        ("train", train.add_arguments, "Train or fine-tune on a folder of photos."),
        ("pack", pack.add_arguments, "Pack photos into one file, to train on an offline machine."),
        ("evaluate", evaluate.add_arguments, "Measure a checkpoint on a folder of photos."),
    ):
        add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser
