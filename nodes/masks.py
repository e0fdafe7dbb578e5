"""The widgets and messages that the nodes with a mask to fill share."""

import logging
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from typing import Any

from comfy_api.latest import io  # pyright: ignore[reportMissingImports]
from torch import Tensor

from ..pipeline.validation import MAX_GROW, InvertedMaskError

UNCHANGED_STATUS = "Nothing was masked, so the image is unchanged."
PAINT_STATUS = (
    'Paint a mask: right-click Load Image, choose "Open in MaskEditor", paint and press Save. '
    + UNCHANGED_STATUS
)
NO_DOUBT_STATUS = "Confidence Map marked nothing as doubtful, so the image is unchanged."
HIDDEN_INPUTS = [io.Hidden.dynprompt, io.Hidden.unique_id]  # for `describe_empty_mask`

logger = logging.getLogger(__name__)


def make_grow_input() -> io.Int.Input:
    return io.Int.Input(
        "grow",
        default=4,
        min=0,
        max=MAX_GROW,
        tooltip="Widens the mask by this many pixels. On images over 1024 px, thick holes grow in "
        "proportion; dust and wires do not. Raise it if an outline of the object remains.",
    )


def make_merge_masks_input() -> io.Boolean.Input:
    return io.Boolean.Input(
        "merge_masks",
        default=False,
        optional=True,  # API graphs saved without it stay valid.
        tooltip="Combines a batch of masks, such as one for each segmented object, into one. Off "
        "gives a result for each mask.",
    )


@contextmanager
def suggest_invert_node() -> Generator[None]:
    try:
        yield
    except InvertedMaskError as error:
        raise ValueError(f"{error} To invert it, add an Invert Mask node.") from error


def describe_empty_mask(hidden: Any) -> str:
    """Return the status of a node whose `mask` is empty, and log it if it is likely a mistake."""
    link = hidden.dynprompt.get_node(hidden.unique_id)["inputs"]["mask"]
    if hidden.dynprompt.get_node(link[0])["class_type"] == "ProgressiveInpaintConfidence":
        return NO_DOUBT_STATUS
    logger.warning("Progressive Inpaint: %s", PAINT_STATUS)
    return PAINT_STATUS


def describe_filled_pixels(changed_masks: Sequence[Tensor]) -> str | None:
    """Describe how many pixels of each image's mask are set, or return None if none is."""
    pixel_counts = [int(mask.count_nonzero()) for mask in changed_masks]
    if not (total := sum(pixel_counts)):
        return None
    status = f"Filled {total:,} pixels ({total / sum(x.numel() for x in changed_masks):.1%})."
    if empty_count := pixel_counts.count(0):
        status += f" Nothing was masked in {empty_count} of {len(pixel_counts)} images."
    return status
