"""A running node's progress bar, live preview and cancellation check."""

import torch
from comfy import model_management  # pyright: ignore[reportMissingImports]
from comfy.utils import ProgressBar  # pyright: ignore[reportMissingImports]
from PIL import Image
from torch import Tensor

_STEP_COUNT = 100


class ProgressReporter:
    """The inpainter's progress callback. Raises ComfyUI's interrupt exception on cancel."""

    def __init__(self) -> None:
        self._bar = ProgressBar(_STEP_COUNT)

    def __call__(self, fraction: float, preview: Tensor | None) -> None:
        # ProgressBar checks for cancellation only on the updates that it does not throttle.
        model_management.throw_exception_if_processing_interrupted()
        comfy_preview = None if preview is None else ("JPEG", _to_pil_image(preview), None)
        self._bar.update_absolute(round(fraction * _STEP_COUNT), preview=comfy_preview)


def _to_pil_image(image: Tensor) -> Image.Image:
    pixels = (image.float().clamp(0, 1) * 255).round().to("cpu", torch.uint8)
    return Image.fromarray(pixels.movedim(0, -1).numpy())
