"""Run by ComfyUI-Manager after it has installed requirements.txt. Installs and downloads nothing.

Creates the directory for the user's checkpoints, and checks the bundled weights with one fill.
"""

import io
import sys
from pathlib import Path
from types import ModuleType

PACK_DIRECTORY = Path(__file__).absolute().parent


def create_checkpoint_directory() -> None:
    """ComfyUI keeps `models` beside `custom_nodes`, also under --base-directory."""
    if PACK_DIRECTORY.parent.name == "custom_nodes":
        directory = PACK_DIRECTORY.parents[1] / "models" / "progressive_inpaint"
        directory.mkdir(parents=True, exist_ok=True)
        print(f"Progressive Inpaint: your own checkpoints go in {directory}")


def check_bundled_weights() -> None:
    """Raise ValueError unless the bundled weights load and fill a hole in a gray image."""
    import torch

    # The pack's directory can have any name, so it is registered as a package by its path.
    package = sys.modules["progressive_inpaint"] = ModuleType("progressive_inpaint")
    package.__path__ = [str(PACK_DIRECTORY)]
    from progressive_inpaint.__init__ import load  # pyright: ignore[reportMissingImports]

    mask = torch.zeros(1, 1, 64, 64)
    mask[..., 24:40, 24:40] = 1
    result = load(device="cpu").inpaint(0.5 + 0.5 * mask.expand(-1, 3, -1, -1), mask)
    if not (result.image - 0.5).abs().max() < 0.25:
        raise ValueError("a test fill did not remove a white square from a gray image")


def main() -> int:
    # On Windows a pipe is written in the ANSI code page, which cannot encode every path.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        create_checkpoint_directory()
    except OSError as error:
        print(f"Progressive Inpaint: no directory for your checkpoints: {error}", file=sys.stderr)
    try:
        check_bundled_weights()
    except ModuleNotFoundError as error:
        requirements = PACK_DIRECTORY / "requirements.txt"
        remedy = f"Install the packages in {requirements} for {sys.executable}"
        print(f"Progressive Inpaint: {error}. {remedy}", file=sys.stderr)
        return 1
    except ValueError as error:
        print(f"Progressive Inpaint: {error}. Download the pack again.", file=sys.stderr)
        return 1
    print("Progressive Inpaint is ready. Restart ComfyUI to see its nodes.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
