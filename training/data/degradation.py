"""Camera and codec degradations of real images. The detector must not take them for fills."""

import io

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ...models.pyramid import resize_like
from .augmentation import apply_color_jitter
from .sampling import SeededRng


def apply_resampling_blur(image: Tensor, factor: float) -> Tensor:
    size = [max(2, round(length / factor)) for length in image.shape[2:]]
    small = F.interpolate(image, size, mode="bilinear", antialias=True)
    return F.interpolate(small, image.shape[2:], mode="bicubic")


def _compress(image: Tensor, quality: int, kind: str = "JPEG") -> Tensor:
    file = io.BytesIO()
    pixels = (image[0].permute(1, 2, 0) * 255).round().byte().cpu().numpy()
    Image.fromarray(pixels).save(file, kind, quality=quality, subsampling=2 * (quality % 3 > 0))
    return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)[None].to(image) / 255


def apply_defocus(image: Tensor, radius: float) -> Tensor:
    """A lens spreads each point of light into a disc. Half the size is enough to draw it."""
    kernel_radius = int(radius / 2) + 1
    axis = torch.arange(-kernel_radius, kernel_radius + 1, device=image.device).float()
    disc = (radius / 2 + 0.5 - torch.hypot(axis, axis[:, None])).clamp(0, 1)
    light = F.pad(F.avg_pool2d(image.square(), 2), (kernel_radius,) * 4, mode="replicate")
    spread = F.conv2d(light, (disc / disc.sum()).expand(3, 1, -1, -1), groups=3)
    return F.interpolate(spread.clamp_min(0).sqrt(), image.shape[2:], mode="bicubic")


def _add_bokeh(image: Tensor, rng: SeededRng) -> Tensor:
    """A sharp subject, cut from elsewhere in the photo, before a background out of focus."""
    outline = torch.zeros_like(image[:, :1])
    for cells in 3, 7, 10 + rng.randint_scalar(40):
        noise = rng.normal(1, 1, cells, cells) / cells
        outline += F.interpolate(noise, image.shape[2:], mode="bicubic")
    alpha = (image.shape[3] * (outline - 0.15) * rng.log_uniform_scalar(0.3, 1)).clamp(0, 1)
    subject = apply_color_jitter(image.flip(2, 3), 1, rng)
    return torch.lerp(apply_defocus(image, rng.log_uniform_scalar(2.5, 14)), subject, alpha)


def _vary_focus(image: Tensor, rng: SeededRng) -> Tensor:
    if rng.randint_scalar(3) == 0:  # sharpened
        return torch.lerp(
            image,
            apply_resampling_blur(image, rng.log_uniform_scalar(1.3, 3)),
            -rng.log_uniform_scalar(0.3, 2),
        )
    if rng.randint_scalar(5) == 0:
        return apply_resampling_blur(image, rng.log_uniform_scalar(1.3, 5))
    if rng.randint_scalar(5) == 0:
        return _add_bokeh(image, rng)
    if rng.randint_scalar(6) == 0:  # shallow focus, which sets in gradually
        depth = resize_like(rng.normal(1, 1, 3, 3), image)
        return torch.lerp(
            image, apply_defocus(image, rng.log_uniform_scalar(2.5, 8)), (3 * depth).sigmoid()
        )
    return image


def apply_camera_degradation(image: Tensor, rng: SeededRng) -> Tensor:
    """A photo (1,3,H,W) as another camera might leave it: crisp, soft, grainy or compressed."""
    image = _vary_focus(apply_color_jitter(image, 0.5, rng), rng)
    if rng.randint_scalar(2) == 0:
        noise = rng.normal(1, 1 + 2 * rng.randint_scalar(2), *image.shape[2:])
        image = image + rng.log_uniform_scalar(0.002, 0.015) * apply_resampling_blur(
            noise, rng.log_uniform_scalar(1, 1.6)
        )
    image = image.clamp(0, 1)
    if rng.randint_scalar(5) > 1:
        return image
    return _compress(
        image,
        101 - round(rng.log_uniform_scalar(3, 70)),
        "JPEG" if rng.randint_scalar(4) else "WEBP",
    )


def apply_invisible_perturbation(image: Tensor, rng: SeededRng) -> Tensor:
    """Return `image` (1,3,H,W) lightly resampled, noised or compressed, in 8-bit values."""
    if rng.randint_scalar(8) == 0:
        image = F.interpolate(
            F.interpolate(image, scale_factor=rng.log_uniform_scalar(1.05, 1.5), mode="bicubic"),
            image.shape[2:],
            mode="bicubic",
        )
    if rng.randint_scalar(2):
        return _compress(image.clamp(0, 1), 90 + rng.randint_scalar(8))
    channel_count = 3 if rng.randint_scalar(4) else 1
    noise = rng.normal(1, channel_count, *image.shape[2:])
    return quantize(image + rng.log_uniform_scalar(0.7, 1.5) / 255 * noise)


def quantize(image: Tensor) -> Tensor:
    """Round to 8 bits, or the detector would recognize fills by their unrounded values."""
    return (image.clamp(0, 1) * 255).round() / 255
