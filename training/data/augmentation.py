"""Batched augmentation of (B,3,H,W) images in 0..1, on their device."""

import random
import string

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from .sampling import SeededRng

TEXT_PAGE_COUNT, TEXT_PAGE_SIZE = 32, 384


def apply_color_jitter(images: Tensor, probability: float, rng: SeededRng) -> Tensor:
    """Vary exposure, white balance and saturation. A few images turn gray or swap channels."""
    shape = (len(images), 1, 1, 1)
    is_jittered = rng.bernoulli(probability, *shape)
    saturation, gain, gamma = (is_jittered * rng.uniform(-0.3, 0.3, 3, *shape)).exp()
    saturation = saturation * ~rng.bernoulli(probability / 15, *shape)
    balance = (is_jittered * rng.uniform(-0.08, 0.08, len(images), 3, 1, 1)).exp()
    images = torch.where(rng.bernoulli(probability / 10, *shape), images.flip(1), images)
    images = torch.lerp(images.mean(1, keepdim=True), images * balance, saturation)
    return (images * gain.sqrt()).clamp(0, 1) ** gamma


def apply_sharpness_and_noise(
    images: Tensor, sharpness_probability: float, noise_probability: float, rng: SeededRng
) -> Tensor:
    """Sharpen or soften some images, and add luminance noise to some."""
    shape = (len(images), 1, 1, 1)
    blur_amount = rng.bernoulli(sharpness_probability, *shape) * rng.uniform(-0.7, 0.5, *shape)
    blurred = F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
    sigma = rng.bernoulli(noise_probability, *shape) * rng.uniform(0, 0.015, *shape)
    noise = sigma * rng.normal(len(images), 1, *images.shape[2:])
    return (torch.lerp(images, blurred, blur_amount) + noise).clamp(0, 1)


def _draw_text_page(seed: int) -> np.ndarray:
    rng, page = random.Random(seed), Image.new("L", (TEXT_PAGE_SIZE, TEXT_PAGE_SIZE))
    font_size = rng.choice((9, 10, 11, 12, 14, 16, 20, 28))
    font, spacing = ImageFont.load_default(font_size), round(font_size * rng.uniform(1.3, 4))
    characters = string.ascii_lowercase * 2 + string.digits + " " * 10
    for top in range(0, TEXT_PAGE_SIZE - font_size, spacing):
        line = "".join(rng.choices(characters, k=rng.randint(8, 70)))
        ImageDraw.Draw(page).text((0, top), line, 255, font)
    return np.asarray(page)


class TextOverlay:
    """Draws text outside the hole only, so that the generator learns not to continue text."""

    def __init__(self, device: torch.device) -> None:
        pages = np.stack([_draw_text_page(seed) for seed in range(TEXT_PAGE_COUNT)])
        self.pages = torch.from_numpy(pages).to(device)

    def apply(self, images: Tensor, holes: Tensor, probability: Tensor, rng: SeededRng) -> Tensor:
        """`probability` is (B,1,1,1)."""
        count, size = len(images), images.shape[-1]
        axis = torch.arange(size, device=images.device)
        rows, columns = (rng.randint(TEXT_PAGE_SIZE, 2, count, 1, 1, 1) + axis) % TEXT_PAGE_SIZE
        alpha = self.pages[rng.randint(TEXT_PAGE_COUNT, count, 1, 1, 1), rows.mT, columns] / 255
        alpha = alpha * (rng.uniform(0, 1, count, 1, 1, 1) < probability)
        color = (images.mean((1, 2, 3), keepdim=True) < 0.45).float()
        tint = rng.bernoulli(0.3, count, 1, 1, 1) * rng.uniform(0, 0.7, count, 3, 1, 1)
        return torch.lerp(images, (color - tint).abs(), alpha * (1 - F.max_pool2d(holes, 5, 1, 2)))
