"""The one entry point that the nodes, the command line and the trainer call."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from ..models.checkpoint import BUNDLED, load_for_inference
from ..models.external import ExternalGenerator, is_external_checkpoint, load_external_generator
from . import validation
from .clip import complete_frames
from .compositing import Canvas
from .confidence import compute_confidence, select_passes
from .device import retry_on_out_of_memory, select_dtype
from .frame import InpaintOptions, inpaint_frames
from .inputs import Frame, FrameSequence
from .networks import Networks
from .preview import PREVIEW_SIZE, render_pyramid_preview
from .tensor_ops import allocate_results, get_size, upload
from .video import copy_as_float

type ProgressCallback = Callable[[float, Tensor | None], None]

MAX_PIXELS_PER_PASS = 2**25  # in the frames whose crops an accelerator batches together
BYTES_PER_CHUNK_ELEMENT = 16  # four fp32 temporaries
BYTES_PER_CROP_PIXEL = 48  # three fp32 copies of four channels


@dataclass(frozen=True)
class InpaintResult:
    image: Tensor  # (B,C,H,W)
    mask: Tensor  # (B,1,H,W), 1 where a pixel may have changed
    levels: Tensor  # (B,3,h,w), the fill of the deepest hole from coarse to fine


class Inpainter:
    """Computes on the device of its `networks`, and keeps no state between calls."""

    def __init__(self, networks: Networks) -> None:
        self.networks = networks

    @classmethod
    def from_file(
        cls,
        path: str | PathLike[str],
        device: torch.device,
        precision: str = "auto",
        generator: ExternalGenerator | None = None,
    ) -> "Inpainter":
        """Load onto the CPU, in the dtype that suits `device`. `generator` replaces the file's.

        A LaMa or MAT file, or one from an unfinished run, gets the bundled detector.
        """
        dtype = select_dtype(precision, device)
        networks: dict[str, Any]
        if is_external_checkpoint(path):
            networks = {"generator": generator or load_external_generator(path)}
        elif generator:
            networks = load_for_inference(path, dtype, ["detector"]) | {"generator": generator}
        else:
            networks = load_for_inference(path, dtype, ["generator", "detector", "retoucher"])
        if "detector" not in networks:
            networks |= load_for_inference(BUNDLED, dtype, ["detector"])
        return cls(Networks(**networks))

    @property
    def device(self) -> torch.device:
        return self.networks.get_device()

    def estimate_memory_bytes(self, height: int, width: int) -> int:
        """Return an upper estimate of the device memory that a call needs, besides the weights."""
        config = self.networks.get_config("best").for_accelerator()
        descriptor = self.networks.generator.config.descriptor
        coarse_pixels = max(config.batch_coarse_pixels, config.max_crop_pixels)
        return (
            coarse_pixels * descriptor.activation_bytes_per_pixel
            + config.chunk_elements * BYTES_PER_CHUNK_ELEMENT
            + max(height * width, config.batch_image_pixels) * BYTES_PER_CROP_PIXEL
        )

    @torch.no_grad()
    def inpaint(
        self,
        image: Tensor,
        mask: Tensor,
        *,
        guide: Tensor | None = None,
        avoid: Tensor | None = None,
        grow: int = 4,
        quality: str = "fast",
        seed: int = 0,
        detail: bool = True,
        steady: bool = False,
        merge_masks: bool = False,
        observer: ProgressCallback | None = None,
    ) -> InpaintResult:
        """Fill `image` (B,C,H,W), in 0..1, where `mask` (B,1,H,W) is above 0.1.

        `guide` is a fill that replaces the generator's, and `avoid` marks what must not be copied
        or grown into. `merge_masks` takes the union of a batch of masks, and of avoid masks.
        `observer` receives the progress from 0 to 1, and cancels by raising.
        """
        validation.check_options(grow, quality, seed)
        frames = FrameSequence(image, mask, guide, avoid, grow, merge_masks)
        options = InpaintOptions(self.networks.get_config(quality), seed, detail)
        observer = observer or (lambda fraction, preview: None)
        count, size = len(frames), get_size(image)
        previews = image.new_zeros(count, 3, *PREVIEW_SIZE)
        result = InpaintResult(*allocate_results(image, count), previews)
        if steady and count > 1:
            self._inpaint_steadily(frames, result, options, observer)
            return result
        # A CPU gains nothing from batching frames.
        pass_size = 1 if self.device.type == "cpu" else -(-MAX_PIXELS_PER_PASS // math.prod(size))
        for batch in batched(enumerate(frames), pass_size):
            first, last = batch[0][0], batch[-1][0]
            report = _make_span_callback(observer, first / count, (last + 1) / count)
            retry_on_out_of_memory(partial(self._inpaint_batch, batch, result, options, report))
            observer((last + 1) / count, result.levels[last] if batch[-1][1].holes else None)
        return result

    def _inpaint_batch(
        self,
        frames: Sequence[tuple[int, Frame]],
        result: InpaintResult,
        options: InpaintOptions,
        report_progress: Callable[[float], None],
        memory_divisor: int,
    ) -> None:
        canvases = {}
        for index, frame in frames:
            result.image[index] = frame.image
            if holes := frame.holes:
                canvases[index] = Canvas(result.image[index], holes, frame.guide)
        options = replace(options, config=options.config.reduce_memory(memory_divisor))
        levels = inpaint_frames(self.networks, list(canvases.values()), options, report_progress)
        for index, canvas in canvases.items():
            weights, box = canvas.holes.weights, canvas.holes.box
            result.mask[index, 0, *box] = upload(weights[box] > 0, result.mask.device)
            if canvas in levels:
                result.levels[index] = render_pyramid_preview(levels[canvas])

    def _inpaint_steadily(
        self,
        frames: FrameSequence,
        result: InpaintResult,
        options: InpaintOptions,
        observer: ProgressCallback,
    ) -> None:
        progress, preview = 0.0, None
        completed = complete_frames(
            self.networks, frames, options, lambda: observer(progress, None)
        )
        for index, each in enumerate(completed):
            each.composite(result.image[index].copy_(each.frame.image))
            for window, _ in each.patches:
                result.mask[index, 0, *window] = each.hole[window]
            preview = (
                render_pyramid_preview(each.levels).to(result.levels) if each.levels else preview
            )
            if preview is not None:
                result.levels[index] = preview
            progress = (index + 1) / len(frames)
            observer(progress, preview if each.levels else None)

    @torch.no_grad()
    def inpaint_clip(
        self, frames: Iterable[Frame], *, quality: str, seed: int, detail: bool
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Fill `frames` as `steady` does, holding only a window of them.

        Their images may be unsigned integer samples, which take less memory. Yields each frame's
        result (C,H,W) in 0..1, and where it may have changed, as boolean (H,W).
        """
        options = InpaintOptions(self.networks.get_config(quality), seed, detail)
        for each in complete_frames(self.networks, frames, options, lambda: None):
            image = copy_as_float(each.frame.image)
            each.composite(image)
            yield image, each.hole

    @torch.no_grad()
    def confidence(
        self,
        image: Tensor,
        observer: ProgressCallback | None = None,
        *,
        mask: Tensor | None = None,
        mask_only: bool = True,
        mask_is_fill: bool = False,
    ) -> Tensor:
        """Return how real each pixel of `image` (B,C,H,W) looks: (B,1,H,W), from 0 to 1.

        With `mask` and `mask_only`, the other pixels are not scored, which is faster, and are 1.
        `mask_is_fill` says that exactly `mask` was filled, which makes its ratings more reliable.
        """
        validation.check_image(image)
        mask = mask if mask_only or mask_is_fill else None
        passes = select_passes(mask, len(image), get_size(image), mask_only)
        observer = observer or (lambda fraction, preview: None)
        maps = image.new_ones(len(image), 1, *get_size(image))
        pass_count, done_count = sum(map(len, passes)), 0
        for index, frame in enumerate(image):
            validation.check_finite(frame, index)
            for region in passes[index]:
                span = done_count / pass_count, (done_count + 1) / pass_count
                report = _make_span_callback(observer, *span)
                inputs = self.networks.detector, frame, region, mask_is_fill
                retry_on_out_of_memory(partial(compute_confidence, *inputs, maps[index], report))
                report(1)
                done_count += 1
        return maps


def _make_span_callback(
    observer: ProgressCallback, start: float, stop: float
) -> Callable[[float], None]:
    """Return a callback that reports 0..1 to `observer` as `start`..`stop`."""
    return lambda fraction: observer(start + fraction * (stop - start), None)
