"""Make a checkpoint the bundled one: python scripts/bundle.py RUN/best.safetensors

It is stored in fp16. The discriminator is left out if the file would exceed the size limit with it.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from progressive_inpaint.files.atomic import write_atomically
from progressive_inpaint.models.checkpoint import BUNDLED, load_checkpoint, save_checkpoint

LICENSE = "CC-BY-SA-4.0"
MAX_BYTES = 50 * 2**20


def bundle_checkpoint(source: Path) -> None:
    trained = load_checkpoint(source)
    if trained.detector is None:
        raise SystemExit(f"{source} has no detector: run `train --finish` first")
    released = replace(trained, provenance=trained.provenance | {"licence": LICENSE})
    with write_atomically(BUNDLED) as temporary:
        save_checkpoint(released, temporary, half=True)
        if temporary.stat().st_size > MAX_BYTES:
            print("Leaving out the discriminator, which does not fit.")
            save_checkpoint(replace(released, critic=None), temporary, half=True)
        if temporary.stat().st_size > MAX_BYTES:
            raise SystemExit(f"{source} would be over {MAX_BYTES >> 20} MiB")
        load_checkpoint(temporary)  # raises if a weight overflowed fp16


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    bundle_checkpoint(parser.parse_args().source)
