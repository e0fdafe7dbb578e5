"""Progressive Inpaint: a prompt-free object remover for ComfyUI and Python."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from os import PathLike

    import torch

    from .nodes import Extension
    from .pipeline.inpainter import Inpainter
    from .pipeline.stitching import crop_for_inpaint, stitch_crops

__all__ = ["crop_for_inpaint", "load", "stitch_crops"]

WEB_DIRECTORY = "./web"


def load(
    path: str | PathLike[str] | None = None,
    device: str | torch.device | None = None,
    precision: str = "auto",
) -> Inpainter:
    """Open a checkpoint (the bundled one by default) on a device (the fastest by default)."""
    from .models.checkpoint import BUNDLED
    from .pipeline.device import select_device
    from .pipeline.inpainter import Inpainter

    target = select_device(device)
    inpainter = Inpainter.from_file(BUNDLED if path is None else path, target, precision)
    inpainter.networks.to(target)
    return inpainter


def __getattr__(name: str) -> object:
    """Import the functions that need torch on first use, so that `--help` starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .pipeline import stitching

    return getattr(stitching, name)


async def comfy_entrypoint() -> Extension:
    """Called by ComfyUI. The import waits until now so that the package works without a host."""
    from .nodes import Extension

    return Extension()
