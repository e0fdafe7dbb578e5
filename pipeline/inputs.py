"""One call's inputs: validated together, then converted one frame at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, repeat

import numpy as np
from torch import Tensor

from . import validation
from .holes import Holes, grow_holes
from .outpainting import remove_padding_feather
from .tensor_ops import Size, get_size


@dataclass(frozen=True)
class Frame:
    image: Tensor  # (C,H,W)
    holes: Holes | None  # None if nothing is masked
    guide: Tensor | None = None  # (C,h,w), of any size


class FrameConverter:
    """Converts frames one at a time. Consecutive frames with the same mask tensors share holes."""

    def __init__(self, grow: int, frame_count: int) -> None:
        """`frame_count` is the length of the clip, for error messages."""
        self._grow, self._frame_count = grow, frame_count
        self._inputs: tuple[Tensor, Tensor | None, Size] | None = None
        self._binary: Tensor | None = None
        self._holes: Holes | None = None

    def convert(
        self, index: int, image: Tensor, mask: Tensor, guide: Tensor | None, avoid: Tensor | None
    ) -> Frame:
        """Validate and convert frame number `index`. Each tensor is a batch of one."""
        size, last = get_size(image), self._inputs
        if not (last and last[0] is mask and last[1] is avoid and last[2] == size):
            binary = remove_padding_feather(_binarize(mask, size, "mask"), mask[0, 0], image[0])
            self._holes = self._find_holes(binary, avoid, image[0], index)
            self._inputs, self._binary = (mask, avoid, size), binary
        validation.check_finite(image[0], index, self._binary)
        if guide is not None:
            validation.check_aspect_ratio(
                get_size(guide), size, "guide", validation.GUIDE_ASPECT_TOLERANCE
            )
            validation.check_finite(guide[0], index, name="guide")
        return Frame(image[0], self._holes, None if guide is None else guide[0])

    def _find_holes(
        self, mask: Tensor, avoid: Tensor | None, image: Tensor, index: int
    ) -> Holes | None:
        if not np.any(mask.numpy()):
            return None
        validation.check_mask_polarity(mask, image, index, self._frame_count)
        avoid_mask = None
        if avoid is not None:
            avoid_mask = _binarize(avoid, get_size(image), "avoid mask").numpy()
        return grow_holes(mask.numpy(), self._grow, avoid_mask)


class FrameSequence:
    """Broadcasts inputs that have one frame against those that have several."""

    def __init__(
        self,
        image: Tensor,
        mask: Tensor,
        guide: Tensor | None,
        avoid: Tensor | None,
        grow: int,
        merge_masks: bool = False,
    ) -> None:
        validation.check_image(image)
        mask = validation.reshape_masks(mask)
        validation.check_mask_range(mask)
        if guide is not None:
            validation.check_image(guide, "guide")
            validation.check_aspect_ratio(
                get_size(guide), get_size(image), "guide", validation.GUIDE_ASPECT_TOLERANCE
            )
        if avoid is not None:
            avoid = validation.reshape_masks(avoid, "avoid mask")
            validation.check_mask_range(avoid, "avoid mask")
        if merge_masks:
            mask = mask.amax(0, keepdim=True)
            avoid = None if avoid is None else avoid.amax(0, keepdim=True)
        inputs = {"image": image, "mask": mask, "guide": guide, "avoid": avoid}
        self._frame_count = validation.broadcast_frame_counts(
            **{name: len(tensor) for name, tensor in inputs.items() if tensor is not None}
        )
        self._image, self._mask, self._guide, self._avoid = image, mask, guide, avoid
        self._grow = grow

    def __len__(self) -> int:
        return self._frame_count

    def __iter__(self) -> Iterator[Frame]:
        converter = FrameConverter(self._grow, len(self))
        images, masks = cycle(self._image.split(1)), cycle(self._mask.split(1))
        guides, avoid_masks = (
            repeat(None) if each is None else cycle(each.split(1))
            for each in (self._guide, self._avoid)
        )
        return map(converter.convert, range(len(self)), images, masks, guides, avoid_masks)


def _binarize(mask: Tensor, size: Size, name: str) -> Tensor:
    return validation.binarize_masks(mask, size, name)[0, 0].cpu().contiguous()
