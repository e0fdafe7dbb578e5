"""Checks on the image, masks and options that callers pass, and their conversion to one form."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .config import QUALITY_CONFIGS
from .polarity import is_mask_inverted
from .tensor_ops import Size, get_size

MASK_THRESHOLD = 0.1
MAX_PIXELS = 256_000_000
MAX_GROW = 256
GUIDE_ASPECT_TOLERANCE = 0.07  # half the step between diffusion models' usual latent sizes
MAX_SEED = 2**64  # inclusive: ComfyUI's frontend rounds 2**64 - 1 up to the nearest double
QUALITIES = tuple(QUALITY_CONFIGS)


class InvertedMaskError(ValueError):
    """The mask selects the background. Callers can add how their interface inverts a mask."""


def check_image(image: Tensor, name: str = "image") -> None:
    if not (
        isinstance(image, Tensor)
        and image.is_floating_point()
        and image.ndim == 4
        and image.numel()
        and image.shape[1] <= 4
    ):
        raise ValueError(
            f"the {name} must be a float tensor (B,C,H,W) in 0..1 with 1 to 4 channels, "
            f"got {_describe_value(image)}"
        )
    _check_pixel_count(image, name)


def check_finite(
    frame: Tensor, index: int, hole_mask: Tensor | None = None, name: str = "image"
) -> None:
    """Reject NaN and infinity in `frame` (C,H,W), except under boolean `hole_mask` (H,W)."""
    # One sum clears nearly every frame, without allocating a tensor of the frame's size.
    if frame.sum(dtype=torch.float32).isfinite():
        return
    is_invalid = ~frame.isfinite().all(0, keepdim=True)
    if (is_invalid if hole_mask is None else is_invalid.cpu() & ~hole_mask).any():
        location = "" if hole_mask is None else " outside the mask"
        raise ValueError(f"frame {index + 1} of the {name} has NaN or infinity{location}")


def has_aspect_ratio(actual: Size, expected: Size, tolerance: float) -> bool:
    """Return whether the aspect ratios differ by at most the fraction `tolerance`, or rounding."""
    (height, width), (rows, columns) = expected, actual
    return abs(rows * width - columns * height) <= max(*actual, *expected, tolerance * rows * width)


def check_aspect_ratio(actual: Size, expected: Size, name: str, tolerance: float = 0.01) -> None:
    if not has_aspect_ratio(actual, expected, tolerance):
        (height, width), (rows, columns) = expected, actual
        raise ValueError(
            f"Use the same aspect ratio: the {name} is {columns}x{rows} "
            f"but the image is {width}x{height}"
        )


def check_mask_polarity(hole_mask: Tensor, image: Tensor, index: int, frame_count: int) -> None:
    """Raise InvertedMaskError if boolean `hole_mask` (H,W) is the background of `image` (C,H,W)."""
    if is_mask_inverted(hole_mask, image):
        percentage = 100 * int(hole_mask.count_nonzero()) // hole_mask.numel()
        frame = f"frame {index + 1}" if frame_count > 1 else "the image"
        raise InvertedMaskError(
            f"Invert the mask, or mask less: it covers {percentage}% of {frame}, so the background "
            "would be replaced. White or transparent marks what is removed."
        )


def check_mask_range(masks: Tensor, name: str = "mask") -> None:
    """Reject `masks` (N,1,H,W) that hold 8-bit labels divided by 255, which would select nothing.

    A uniform frame is empty: ComfyUI decodes some opaque images to a mask of 1/255.
    """
    if not masks.is_floating_point():
        return
    maxima = masks.amax((1, 2, 3))
    level = 255 * float(maxima.max())
    is_faint_8_bit = 0.5 < level <= 255 * MASK_THRESHOLD and abs(level - round(level)) < 0.02
    if is_faint_8_bit and (maxima > masks.amin((1, 2, 3))).any():
        raise ValueError(
            f"Threshold the {name} at 0, or paint it at full opacity: its largest value is "
            f"{round(level)}/255, as in a label image, and only values above {MASK_THRESHOLD} count"
        )


def check_integer(name: str, value: int, minimum: int, maximum: int) -> None:
    if not isinstance(value, int) or not minimum <= value <= maximum:
        raise ValueError(f"{name} must be an integer from {minimum} to {maximum}, got {value!r}")


def check_options(grow: int, quality: str, seed: int) -> None:
    check_integer("grow", grow, 0, MAX_GROW)
    check_integer("seed", seed, 0, MAX_SEED)
    if quality not in QUALITIES:
        raise ValueError(f"quality must be {' or '.join(QUALITIES)}, got {quality!r}")


def reshape_masks(mask: Tensor, name: str = "mask") -> Tensor:
    """Return a view of an (H,W), (B,H,W) or (B,1,H,W) `mask` as (N,1,H,W)."""
    if not (
        isinstance(mask, Tensor)
        and mask.numel()
        and (mask.ndim in (2, 3) or (mask.ndim == 4 and mask.shape[1] == 1))
    ):
        shapes = "(H,W), (B,H,W) or (B,1,H,W)"
        raise ValueError(f"the {name} must be a tensor {shapes}, got {_describe_value(mask)}")
    _check_pixel_count(mask, name)
    return mask.reshape(-1, 1, *get_size(mask))


def binarize_masks(mask: Tensor, size: Size, name: str = "mask") -> Tensor:
    """Return boolean (N,1,H,W) at `size`, true above MASK_THRESHOLD.

    An empty mask may have any size. Any other must have the aspect ratio of `size`.
    """
    masks = reshape_masks(mask, name)
    if masks.is_floating_point() and masks.amax().isnan():
        raise ValueError(f"the {name} has NaN values")
    binary = masks if masks.dtype == torch.bool else masks > MASK_THRESHOLD
    if get_size(binary) == tuple(size):
        return binary
    if not binary.any():
        return binary.new_zeros(len(binary), 1, *size)
    check_aspect_ratio(get_size(binary), size, name)
    if binary.shape[-1] > size[1]:
        return F.adaptive_max_pool2d(binary.float(), size) > 0  # preserves thin lines
    return F.interpolate(binary.float(), size, mode="bilinear") > 0.4


def broadcast_frame_counts(**frame_counts: int) -> int:
    """Return the number of results. Every input must have that many frames, or one."""
    result_count = max(frame_counts.values())
    if any(count not in (1, result_count) for count in frame_counts.values()):
        listing = ", ".join(f"{name} has {count}" for name, count in frame_counts.items())
        raise ValueError(f"Give each input one frame or the same number of frames: {listing}")
    return result_count


def _describe_value(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return type(value).__name__


def _check_pixel_count(tensor: Tensor, name: str) -> None:
    height, width = get_size(tensor)
    if height * width > MAX_PIXELS:
        limit = MAX_PIXELS // 10**6
        raise ValueError(f"the {name} is {width}x{height}, over the limit of {limit} megapixels")
