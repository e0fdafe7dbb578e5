"""Remake the pictures in docs/images with the bundled weights: python scripts/pictures.py"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

import progressive_inpaint
from progressive_inpaint.files.images import read_rgb
from progressive_inpaint.files.masks import read_mask
from progressive_inpaint.pipeline.tensor_ops import get_size
from progressive_inpaint.pipeline.validation import binarize_masks

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = ROOT / "examples"
PINK = torch.tensor([1.0, 0.2, 0.6]).view(3, 1, 1)

inpainter = progressive_inpaint.load()


def photo(name: str) -> Tensor:
    return torch.from_numpy(read_rgb(EXAMPLES / name)).permute(2, 0, 1)[None] / 255


def painted(name: str) -> Tensor:
    mask = torch.from_numpy(read_mask(EXAMPLES / name))
    return binarize_masks(mask, get_size(mask)).float()


def box(image: Tensor, top: float, left: float, bottom: float, right: float) -> Tensor:
    """A mask from shares of the image's sides."""
    mask, (height, width) = torch.zeros_like(image[:, :1]), image.shape[2:]
    mask[..., int(top * height) : int(bottom * height), int(left * width) : int(right * width)] = 1
    return mask


def row(image: Tensor, mask: Tensor) -> list[Tensor]:
    """The masked photo, its fill with default settings, and the fill's confidence."""
    fill = inpainter.inpaint(image, mask).image
    return [
        image.lerp(PINK, 0.45 * mask),
        fill,
        inpainter.confidence(fill, mask=mask, mask_only=False, mask_is_fill=True).expand_as(fill),
    ]


def save(name: str, rows: list[list[Tensor]], size: tuple[int, int]) -> None:
    cells = [F.interpolate(x, size, mode="bilinear", antialias=True) for xs in rows for x in xs]
    sheet = make_grid(torch.cat(cells), len(rows[0]), padding=4, pad_value=1)
    to_pil_image(sheet.clamp(0, 1)).save(ROOT / "docs" / "images" / f"{name}.jpg", quality=88)


def main() -> None:
    coast, field = photo("photos/lighthouse.jpg"), photo("input/progressive-inpaint-field.jpg")
    bird = "input/progressive-inpaint-rosella.webp"
    removed = row(coast, painted("photos/lighthouse-mask.png"))
    save("before-after", [[coast, removed[1]]], (480, 720))
    good = [removed, row(field, box(field, 0.6, 0.57, 0.72, 0.69)), row(photo(bird), painted(bird))]
    save("successes", good, (280, 420))
    bad = [
        row(coast, box(coast, 0.17, 0.12, 0.42, 0.32)),
        row(photo(bird), box(photo(bird), 0.18, 0.2, 0.46, 0.4)),
        row(coast, box(coast, 0.1, 0.35, 1, 1)),
    ]
    save("failures", bad, (280, 420))


if __name__ == "__main__":
    main()
