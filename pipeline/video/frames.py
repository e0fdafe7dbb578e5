"""The input and output of video inpainting."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

type FillCallback = Callable[[int, Tensor, Tensor], Tensor]
"""`fill(frame_index, image, hole)` returns `image` (C,H,W) inpainted where `hole` (H,W) is true."""


class VideoFrame(NamedTuple):
    """The tensors of one frame, all on one device."""

    image: Tensor  # (C,H,W) with 1 to 4 channels: float in 0..1, or unsigned integer samples
    hole: Tensor  # (H,W) bool, possibly empty
    avoid: Tensor | None = None  # (H,W) bool, true where pixels must not be copied


class Patch(NamedTuple):
    """A part of a completed frame. Only its pixels in the frame's hole are meaningful."""

    window: tuple[slice, slice]
    image: Tensor  # (C,h,w) float, on the frame's device


def copy_as_float(image: Tensor) -> Tensor:
    """A copy of a frame's image, or of a crop of it, in 0..1."""
    if image.is_floating_point():
        return image.clone()
    return image.float().div_(torch.iinfo(image.dtype).max)


def paste_patches(frame: VideoFrame, patches: list[Patch]) -> Tensor:
    """A copy of the frame's image with `patches` in its hole."""
    image = copy_as_float(frame.image)
    for window, patch in patches:
        image[:, *window] = patch.to(image).where(frame.hole[window], image[:, *window])
    return image
