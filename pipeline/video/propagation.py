"""Filling one region of a chunk of frames from the frames around it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from .canvas import Canvas
from .frames import VideoFrame
from .grids import make_node_positions, sample_nodes
from .matching import Boundary, Match, measure_disagreement, measure_visibility
from .motion import MODEL_COUNT, advance_trajectories, chain_motion, estimate_motion
from .regions import Box, Region, crop_to_box, load_crop, make_thumbnail

CPU_BATCH_SIZE, ACCELERATOR_BATCH_SIZE = 4, 16  # frame pairs whose motion is estimated together
MIN_LOOKAHEAD = 8  # the rest of the window is analyzed only if these frames leave a part unseen
MAX_REFERENCES = 10
MIN_VISIBILITY, FULL_VISIBILITY = 0.05, 0.999

# A candidate's cost is the negative logarithm of its blending weight.
ERROR_POWER = 2
DISTANCE_POWER = 1.5
BLEND_RANGE = 1.5  # candidates that cost less than the best plus this are blended
COMPLETED_COST = 9.0  # above any input frame's: what was generated is the last resort
RESAMPLED_COST = COMPLETED_COST + 2
FADE_FRAMES = 4
COMPLETED_TOLERANCE = 1.5  # relative to an input frame's, since generating again flickers


@dataclass(frozen=True)
class Chunk:
    """The frames to complete, within the window of frames that they may copy from."""

    frames: Sequence[VideoFrame]
    first_index: int  # of `frames[0]` in the clip
    targets: range  # indices into `frames`; starts at 1 if `frames[0]` ended the previous chunk
    lookahead: int  # how many later frames each target may copy from


@dataclass(frozen=True)
class Reference:
    """A crop of a frame that has left the window, or of a frame whose hole is completed."""

    frame_index: int
    crop: Tensor  # (C+2,H,W), as `load_crop` returns it; an input frame's is kept in float16
    cost: float | None  # of a completed frame. That of an input frame follows from its distance.


@dataclass(frozen=True)
class History:
    """What a region passes on to the next chunk."""

    region: Region
    references: list[Reference]
    reference_motion: Tensor  # (R,M,3,h,w), from the chunk's last target to each reference
    thumbnails: list[Tensor]  # of the window from the last target on
    motion: Tensor  # between those thumbnails


class RegionPropagator:
    """Copies from the input frames on construction, then from each key frame that is added.

    The sources are the analyzed frames of the window, followed by the references.
    """

    def __init__(
        self,
        region: Region,
        chunk: Chunk,
        histories: Sequence[History],
        previous: VideoFrame | None,
        device: torch.device,
    ) -> None:
        """`previous` is `chunk.frames[0]` as the previous chunk completed it, if that had holes."""
        self.region, self._chunk, self._device = region, chunk, device
        window, targets = region.hole_box.get_slices(), chunk.targets
        holes = torch.stack([chunk.frames[index].hole[window] for index in targets]).to(device)
        self.canvas = Canvas(region, holes, len(chunk.frames[0].image))
        self._hole_nodes = self.canvas.find_missing_nodes()

        history = max(
            filter(self._measure_overlap, histories), key=self._measure_overlap, default=None
        )
        self._thumbnails: list[Tensor] = []
        self._motion = torch.zeros(0, 2, MODEL_COUNT, 3, *region.node_shape, device=device)
        if history and history.region.box == region.box:
            self._thumbnails, self._motion = list(history.thumbnails), history.motion
        self._analyze_frames(targets.stop + MIN_LOOKAHEAD)
        if len(self._thumbnails) < len(chunk.frames) and not self._is_hole_revealed():
            self._analyze_frames(len(chunk.frames))
        self.boundary = Boundary(
            torch.stack(self._thumbnails[targets.start : targets.stop]), self._hole_nodes
        )

        self._trajectories = chain_motion(self._motion, targets)
        self._references: list[Reference] = []
        self._inherit_references(history, previous)
        self._usage = self._copy_from_sources()

    def _measure_overlap(self, history: History) -> int:
        return math.prod(history.region.hole_box.intersect(self.region.box).size)

    def _analyze_frames(self, count: int) -> None:
        """Extend the thumbnails and the motion to the first `count` frames of the window."""
        for frame in self._chunk.frames[len(self._thumbnails) : count]:
            crop = load_crop(frame, self.region.box, self._device)
            self._thumbnails.append(make_thumbnail(crop, self.region))
        batch_size = CPU_BATCH_SIZE if self._device.type == "cpu" else ACCELERATOR_BATCH_SIZE
        for start in range(len(self._motion), len(self._thumbnails) - 1, batch_size):
            batch = torch.stack(self._thumbnails[start : start + batch_size + 1])
            self._motion = torch.cat([self._motion, estimate_motion(batch, self.region.node_shape)])

    def _is_hole_revealed(self) -> bool:
        """Whether the frames analyzed after the last target show all of its hole."""
        last = self._chunk.targets[-1]
        trajectories = chain_motion(self._motion[last:], range(1))
        visibility = measure_visibility(torch.stack(self._thumbnails[last:]), trajectories)
        unseen = self._hole_nodes[-1] & (visibility.amax((0, 1, 2)) < 0.5)
        return bool(self._hole_nodes[-1].any() & ~unseen.any())

    def _inherit_references(self, history: History | None, previous: VideoFrame | None) -> None:
        box, to_first = self.region.box, self._trajectories[:1]
        trajectories = [self._trajectories]
        if history and history.references:
            old_box, count = history.region.box, len(history.references)
            for each in history.references:
                self._references.append(replace(each, crop=crop_to_box(each.crop, box, old_box)))
            scale, offset = _map_positions(box, old_box, self._device)
            positions = make_node_positions(self.region.node_shape, self._device) * scale + offset
            motion = history.reference_motion.flatten(0, 1)
            motion = sample_nodes(motion, positions.expand(len(motion), -1, -1, -1))
            motion[:, :2] /= scale
            advanced = advance_trajectories(to_first[0].repeat(count, 1, 1, 1, 1), motion)
            trajectories.append(advanced.unflatten(0, (count, MODEL_COUNT)))
        if previous:
            # It covers whatever the other references lack, but has been resampled once more.
            crop = load_crop(previous, box, self._device)
            self._references.append(Reference(self._chunk.first_index, crop, RESAMPLED_COST))
            trajectories.append(to_first)
        self._trajectories = torch.cat(trajectories)

    def _copy_from_sources(self) -> Tensor:
        """Returns the usage of each source, as `Canvas.add_copies` does."""
        frames = self._chunk.frames[: len(self._thumbnails)]
        loaders = [partial(load_crop, frame, device=self._device) for frame in frames]
        loaders += [
            partial(crop_to_box, each.crop, origin=self.region.box) for each in self._references
        ]
        thumbnails = [make_thumbnail(each.crop.float(), self.region) for each in self._references]
        thumbnails = self._thumbnails + thumbnails
        coverage = torch.stack([thumbnail[-1:] for thumbnail in thumbnails])
        visibility = measure_visibility(coverage, self._trajectories)
        visibility *= self._hole_nodes & ~self._find_redundant_nodes(visibility)

        candidates = (visibility.flatten(2).amax(2) > MIN_VISIBILITY).nonzero(as_tuple=True)
        sources = candidates[0].tolist()
        if not sources:
            return visibility.new_zeros(len(loaders))
        trajectories = self._trajectories[candidates]
        match = self.boundary.match([thumbnails[source] for source in sources], trajectories)
        weights = self._compute_weights(sources, candidates[1], match, visibility[candidates])
        return self.canvas.add_copies(loaders, sources, trajectories, match, weights)

    def _find_redundant_nodes(self, visibility: Tensor) -> Tensor:
        """(S,M,K,h,w), true where a candidate adds nothing.

        Either its hole hides the same pixels as the target's, or it is the dense model and agrees
        with the affine one throughout the hole.
        """
        targets, (height, width) = self._chunk.targets, self.region.box.size
        own = visibility[targets.start : targets.stop, 0].diagonal().movedim(2, 0)
        nodes = make_node_positions(self.region.node_shape, self._device)
        x, y = (self._trajectories[:, :, :2] - nodes[:, None]).abs_().unbind(2)
        is_still = (x < 1 / width) & (y < 1 / height)  # within half a pixel
        redundant = is_still & ((visibility - own).abs() < 0.02) & (visibility < FULL_VISIBILITY)
        x, y = self._trajectories[:, :, :2].diff(dim=1)[:, 0].abs_().unbind(1)
        differs = ((x > 0.2 / width) | (y > 0.2 / height)) & self._hole_nodes
        redundant[:, 0] |= ~differs.flatten(2).any(2)[..., None, None]
        return redundant

    def _get_priors(self) -> Tensor:
        """(S,2,K): each source's cost before it is compared, and its relative tolerance."""
        chunk, frame_count = self._chunk, len(self._thumbnails)
        indices = [*range(frame_count)]
        indices += [each.frame_index - chunk.first_index for each in self._references]
        offsets = torch.tensor(indices)[:, None] - torch.tensor(chunk.targets)
        costs = DISTANCE_POWER * offsets.abs().clamp(1, 2 * chunk.lookahead).log()
        # A frame that enters the lookahead fades in over what was generated.
        costs += (offsets - chunk.lookahead + FADE_FRAMES).clamp_min(0)
        costs[(offsets == 0) | (offsets > chunk.lookahead)] = torch.inf
        tolerances = torch.ones_like(costs)
        for source, reference in enumerate(self._references, frame_count):
            if reference.cost is not None:
                costs[source], tolerances[source] = reference.cost, COMPLETED_TOLERANCE
        return torch.stack([costs, tolerances], 1)

    def _compute_weights(
        self, sources: list[int], models: Tensor, match: Match, visibility: Tensor
    ) -> Tensor:
        """(N,K,h,w): the blending weight of each candidate, 0 for all but the best few."""
        priors, tolerances = self._get_priors()[sources].to(self._device)[..., None, None].unbind(1)
        tolerance = self.boundary.tolerance
        accepted = (match.error < tolerances * tolerance) & (visibility > MIN_VISIBILITY)
        votes = accepted * (-priors).exp() / match.error.square()
        error = (match.error + measure_disagreement(match, votes, models)) / tolerance
        costs = (priors + ERROR_POWER * error.log()).where(accepted, torch.inf)
        # Where the best is only partly copyable, all up to the best complete one stand behind it.
        limit = costs.where(visibility > FULL_VISIBILITY, torch.inf).amin(0)
        limit = limit.clamp_max(RESAMPLED_COST + 2)
        return ((limit - costs).exp() - math.exp(-BLEND_RANGE)).clamp_min(0)

    def add_key_frame(self, target: int, frame: VideoFrame, is_forced: bool) -> None:
        """Copy from `frame`, which completes `targets[target]`, to what is still missing.

        If `is_forced`, it is copied even where it disagrees with the boundary.
        """
        index = self._chunk.targets[target]
        crop = load_crop(frame, self.region.box, self._device)
        thumbnail, trajectories = make_thumbnail(crop, self.region), self._trajectories[index]
        match = self.boundary.match([thumbnail] * MODEL_COUNT, trajectories)
        visibility = measure_visibility(thumbnail[None], trajectories[None])[0]
        accepted = (visibility > 0) & self.canvas.find_missing_nodes()
        if not is_forced:
            accepted &= match.error < COMPLETED_TOLERANCE * self.boundary.tolerance
        # So small that it changes no pixel that an input frame has filled.
        weights = 1e-3 * accepted * (-4 * match.error.log()).softmax(0)
        sources = [0] * MODEL_COUNT
        loader = partial(crop_to_box, crop, origin=self.region.box)
        usage = self.canvas.add_copies([loader], sources, trajectories, match, weights)
        self._references.append(Reference(self._chunk.first_index + index, crop, COMPLETED_COST))
        self._trajectories = torch.cat([self._trajectories, trajectories[None]])
        self._usage = torch.cat([self._usage, 1e3 * usage])

    def make_history(self) -> History:
        """Keep the past sources that contribute most to the last target."""
        chunk, last, frame_count = self._chunk, self._chunk.targets[-1], len(self._thumbnails)
        usage = self._usage.tolist()
        past = [each for each in (*range(last), *range(frame_count, len(usage))) if usage[each] > 1]
        sources = sorted(past, key=usage.__getitem__, reverse=True)[:MAX_REFERENCES]
        references = []
        for source in sources:
            if source < last:
                crop = load_crop(chunk.frames[source], self.region.box, self._device)
                references.append(Reference(chunk.first_index + source, crop.half(), None))
            else:
                reference = self._references[source - frame_count]
                references.append(replace(reference, cost=reference.cost and COMPLETED_COST))
        trajectories = self._trajectories[:, :, :, -1]
        motion = trajectories[sources] - trajectories[last]
        return History(
            self.region, references, motion, self._thumbnails[last:], self._motion[last:]
        )


def _map_positions(box: Box, other: Box, device: torch.device) -> tuple[Tensor, Tensor]:
    """The scale and offset, each (2,1,1), that convert positions in `box` to those in `other`."""
    (height, width), (other_height, other_width) = box.size, other.size
    scale = [width / other_width, height / other_height]
    offset = [
        (box.left + box.right - other.left - other.right) / other_width,
        (box.top + box.bottom - other.top - other.bottom) / other_height,
    ]
    values = torch.tensor([scale, offset], device=device)[..., None, None]
    return values[0], values[1]
