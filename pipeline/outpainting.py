"""Recognize the mask of ComfyUI's Pad Image for Outpainting."""

import torch
from torch import Tensor

from .morphology import get_bounding_box
from .tensor_ops import get_size

PADDING_VALUE = 0.5


def remove_padding_feather(binary: Tensor, mask: Tensor, image: Tensor) -> Tensor:
    """Return `binary` (H,W) without the feather that `mask` (H,W) extends into a padded `image`.

    The feather is for blending a diffusion model's result. Filling it would replace real pixels.
    """
    corners = (..., [0, 0, -1, -1], [0, -1, 0, -1])
    if not binary[corners].any() or get_size(mask) != get_size(image):
        return binary
    is_padding = (mask >= 1).cpu()
    if binary.all() or not is_padding[corners].any() or torch.equal(is_padding, binary):
        return binary
    are_rectangles = all(
        not each[get_bounding_box(~each.numpy())].any() for each in (is_padding, binary)
    )
    is_gray = (image[corners].cpu()[:, is_padding[corners]] == PADDING_VALUE).all()
    return is_padding if are_rectangles and is_gray else binary
