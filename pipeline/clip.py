"""Filling the frames of a clip: propagation first, then the single-image stages for the rest."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .compositing import Canvas
from .device import retry_on_out_of_memory
from .frame import InpaintOptions, inpaint_frames
from .holes import Holes
from .inputs import Frame
from .morphology import OPAQUE
from .networks import Networks
from .video import Patch, VideoFrame, inpaint_video


class CompletedFrame(NamedTuple):
    frame: Frame
    hole: Tensor  # (H,W) bool
    patches: list[Patch]
    levels: list[Tensor]  # of a key frame's generated fill, coarse to fine; otherwise empty

    def composite(self, image: Tensor) -> None:
        """Feather the patches into `image`, a copy of the frame's."""
        if self.frame.holes:
            canvas = Canvas(image, self.frame.holes, None)
            for window, patch in self.patches:
                canvas.composite(patch.float(), window, np.ones(patch.shape[1:], bool))


def complete_frames(
    networks: Networks,
    frames: Iterable[Frame],
    options: InpaintOptions,
    poll_cancellation: Callable[[], None],
) -> Iterator[CompletedFrame]:
    """Yield the fill of each of `frames`, which are read a window ahead."""
    window: dict[int, tuple[Frame, Tensor]] = {}
    levels: dict[int, list[Tensor]] = {}
    convert_holes = lru_cache(maxsize=1)(_convert_holes)

    def read_frames() -> Iterator[VideoFrame]:
        for index, frame in enumerate(frames):
            poll_cancellation()
            hole, avoid = convert_holes(frame.holes, frame.image.shape[1:], frame.image.device)
            window[index] = frame, hole
            yield VideoFrame(frame.image, hole, avoid)

    def generate(index: int, image: Tensor, missing: Tensor, memory_divisor: int) -> Tensor:
        frame = window[index][0]
        weights = missing.cpu().numpy() * np.uint8(OPAQUE)
        canvas = Canvas(image, Holes(weights, frame.holes and frame.holes.avoid_mask), frame.guide)
        reduced = replace(options, config=options.config.reduce_memory(memory_divisor))
        generated = inpaint_frames(networks, [canvas], reduced, lambda _: poll_cancellation())
        levels[index] = generated.get(canvas, [])
        return image

    def fill(index: int, image: Tensor, missing: Tensor) -> Tensor:
        return retry_on_out_of_memory(partial(generate, index, image, missing))

    for index, patches in enumerate(inpaint_video(read_frames(), fill, networks.get_device())):
        yield CompletedFrame(*window.pop(index), patches, levels.pop(index, []))


def _convert_holes(
    holes: Holes | None, size: torch.Size, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    if holes is None:
        return torch.zeros(size, dtype=torch.bool, device=device), None
    avoid = None if holes.avoid_mask is None else torch.from_numpy(holes.avoid_mask).to(device)
    return torch.from_numpy(holes.weights > 0).to(device), avoid
