"""Size and channel helpers for tensors whose last two axes are height and width."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

type Size = tuple[int, int]  # (height, width)
type Box = tuple[slice, slice]  # (rows, columns)


def get_size(tensor: Tensor) -> Size:
    return tensor.shape[-2], tensor.shape[-1]


def to_rgb(image: Tensor) -> Tensor:
    """Return a three-channel view of `image` (B,C,H,W), without its alpha channel."""
    return image[:, :3] if image.shape[1] >= 3 else image[:, :1].expand(-1, 3, -1, -1)


def has_alpha(image: Tensor) -> bool:
    return image.shape[-3] in (2, 4)


def premultiply_alpha(image: Tensor) -> Tensor:
    """Multiply the color of `image` (...,C,H,W) by its last channel."""
    color, alpha = image.split([image.shape[-3] - 1, 1], -3)
    return torch.cat([color * alpha, alpha], -3)


def unpremultiply_alpha(image: Tensor) -> Tensor:
    color, alpha = image.split([image.shape[-3] - 1, 1], -3)
    return torch.cat([color / alpha.clamp_min(1e-4), alpha], -3)


def pad_to_multiple(image: Tensor, multiple: int) -> Tensor:
    """Repeat the last row and column of `image` (B,C,H,W) up to a multiple of `multiple`."""
    rows, columns = (-length % multiple for length in get_size(image))
    return F.pad(image, (0, columns, 0, rows), mode="replicate") if rows or columns else image


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device`. On CUDA this does not wait for the queued kernels."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def allocate_images(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, is_channels_last: bool = False
) -> Tensor:
    """Return zeros (B,C,H,W).

    On a CPU the memory is NumPy's, which is zeroed lazily and uses huge pages where the system
    offers them. Writing a large image to it is then five times faster than to torch's.
    """
    if is_channels_last:
        return allocate_images([shape[i] for i in (0, 2, 3, 1)], dtype, device).permute(0, 3, 1, 2)
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    storage = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(storage).view(dtype).view(shape)


def allocate_results(image: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `count` zero images in the format and layout of `image`, and a zero mask for each."""
    formats = ((image.shape[1], image.stride(1) == 1), (1, False))
    images, masks = (
        allocate_images((count, channels, *get_size(image)), image.dtype, image.device, is_last)
        for channels, is_last in formats
    )
    return images, masks
