"""The sliding window over a clip, and the order of the stages for each chunk of frames."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import reduce
from itertools import groupby, islice

import torch
from torch import Tensor

from .frames import FillCallback, Patch, VideoFrame, paste_patches
from .propagation import Chunk, History, RegionPropagator
from .regions import plan_regions

WINDOW_PIXELS = 60_000_000
MIN_WINDOW_FRAMES, MAX_WINDOW_FRAMES = 18, 48
# With this many key frames in a chunk, the last is copied unchecked, which bounds the time.
MAX_KEY_FRAME_FRACTION = 0.25
MIN_KEY_FRAME_MISSING = 0.8  # relative to the target that lacks most


@torch.no_grad()
def inpaint_video(
    frames: Iterable[VideoFrame], fill: FillCallback, device: torch.device
) -> Iterator[list[Patch]]:
    """Yield the patches that cover each frame's hole, in order, computing on `device`.

    Up to `MAX_WINDOW_FRAMES` frames are read ahead, and are not modified. `fill` is called for what
    no frame shows, with a copy of a frame not yet yielded, and not necessarily in order. A change
    of the image's shape starts a new clip.
    """
    first_index = 0
    for _, clip in groupby(frames, key=lambda frame: frame.image.shape):
        first_index = yield from _inpaint_clip(clip, first_index, fill, device)


def _inpaint_clip(
    frames: Iterator[VideoFrame], first_index: int, fill: FillCallback, device: torch.device
) -> Generator[list[Patch], None, int]:
    """Returns the index of the frame after the clip."""
    window = [next(frames)]
    length = WINDOW_PIXELS // window[0].hole.numel()
    length = min(max(length, MIN_WINDOW_FRAMES), MAX_WINDOW_FRAMES)
    chunk_length = length // 3
    start, histories, previous = 0, [], None
    while True:
        window += islice(frames, start + length - len(window))
        targets = range(start, min(start + chunk_length, len(window)))
        if not targets:
            return first_index + len(window)
        chunk = Chunk(window, first_index, targets, length - chunk_length)
        histories, previous = yield from _inpaint_chunk(chunk, histories, previous, fill, device)
        # The last target stays, to link the next chunk's motion to the references.
        del window[: targets[-1]]
        first_index, start = first_index + targets[-1], 1


def _inpaint_chunk(
    chunk: Chunk,
    histories: Sequence[History],
    previous: VideoFrame | None,
    fill: FillCallback,
    device: torch.device,
) -> Generator[list[Patch], None, tuple[list[History], VideoFrame | None]]:
    """Returns the `histories` and `previous` of the next chunk."""
    frames = [chunk.frames[index] for index in chunk.targets]
    regions = plan_regions(reduce(torch.logical_or, {frame.hole for frame in frames}))
    if not regions:
        yield from ([] for _ in frames)
        return [], None
    propagators = [RegionPropagator(each, chunk, histories, previous, device) for each in regions]

    key_frames, has_gaps = _generate_key_frames(chunk, propagators, fill)

    patches = []
    for target, frame in enumerate(frames):
        if target in key_frames:
            windows = (region.hole_box.get_slices() for region in regions)
            patches = [Patch(window, key_frames[target][:, *window]) for window in windows]
        else:
            patches = _render_patches(frame, propagators, target, has_gaps[target])[0]
        yield patches
    previous = _mark_completed(frames[-1], paste_patches(frames[-1], patches))
    return [each.make_history() for each in propagators], previous


def _generate_key_frames(
    chunk: Chunk, propagators: Sequence[RegionPropagator], fill: FillCallback
) -> tuple[dict[int, Tensor], list[bool]]:
    """Complete a target that lacks much with `fill` and copy from it, until none needs `fill`.

    Returns the completed images by target, and whether each target has thin gaps left.
    """
    key_frames: dict[int, Tensor] = {}
    while True:
        counts, needed = torch.tensor([each.canvas.count_missing() for each in propagators]).unbind(
            1
        )
        needed[:, list(key_frames)] = 0
        if not needed.any():
            return key_frames, counts.any(0).tolist()
        # What is generated lasts, so it should not continue a foreground that is only passing.
        totals = (counts * needed).sum(0)
        atypicality = sum(each.boundary.measure_atypicality() for each in propagators)
        is_eligible = totals >= MIN_KEY_FRAME_MISSING * totals.max()
        target = int(torch.as_tensor(atypicality).cpu().where(is_eligible, torch.inf).argmin())
        index = chunk.targets[target]
        frame = chunk.frames[index]
        patches, copied = _render_patches(frame, propagators, target, close_gaps=False)
        image, missing = paste_patches(frame, patches), frame.hole.clone()
        for patch, is_copied in zip(patches, copied, strict=True):
            missing[patch.window] &= is_copied == 0
        generated = fill(chunk.first_index + index, image, missing)
        key_frames[target] = generated.to(image).where(missing, image)
        completed = _mark_completed(frame, key_frames[target])
        is_forced = len(key_frames) >= MAX_KEY_FRAME_FRACTION * len(chunk.targets)
        for propagator, count in zip(propagators, counts[:, target], strict=True):
            if count:
                propagator.add_key_frame(target, completed, is_forced)


def _render_patches(
    frame: VideoFrame, propagators: Sequence[RegionPropagator], target: int, close_gaps: bool
) -> tuple[list[Patch], list[Tensor]]:
    """Each region's copies, which are black where there are none, and where there are some."""
    device = frame.image.device
    rendered = [each.canvas.render(target, close_gaps).to(device) for each in propagators]
    windows = (each.region.hole_box.get_slices() for each in propagators)
    patches = [Patch(window, each[:-1]) for window, each in zip(windows, rendered, strict=True)]
    return patches, [each[-1] for each in rendered]


def _mark_completed(frame: VideoFrame, image: Tensor) -> VideoFrame:
    avoid = None if frame.avoid is None else frame.avoid & ~frame.hole
    return VideoFrame(image, torch.zeros_like(frame.hole), avoid)
