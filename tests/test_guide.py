"""A guide keeps what it has, whatever its size, real resolution, framing and tint."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from image_helpers import LEVEL, make_disk, make_noise, mean_inside, measure_grain
from PIL import Image

EXAMPLE = Path(__file__).parents[1] / "examples/input/progressive-inpaint-lighthouse.webp"
MASK = make_disk(300, 450, 70)


def resize(image, size):
    return F.interpolate(image, size, mode="bicubic", antialias=True)


@pytest.fixture(scope="module")
def image(picture):
    return 0.1 + 0.8 * picture(300, 450) + 0.015 * make_noise(1, 1, 300, 450)


@pytest.fixture
def fill(inpainter):
    def run(image, guide, mask=MASK, **options):
        return inpainter.inpaint(image * (1 - mask), mask, guide=guide, grow=0, **options).image

    return run


@pytest.mark.parametrize("y", [0.15, 0.5, 0.85])
def test_a_photo_as_its_own_guide_is_unchanged(fill, y):
    photo = torch.from_numpy(np.array(Image.open(EXAMPLE).convert("RGB"))).movedim(2, 0)[None] / 255
    mask = make_disk(*photo.shape[2:], 80, x=0.3, y=y)
    assert mean_inside((fill(photo, photo, mask) - photo).abs(), mask) < 0.1 * LEVEL


def test_defocus_under_the_hole_is_not_taken_for_an_enlargement(fill, picture):
    sharp = picture(300, 450)
    photo = torch.lerp(sharp, resize(resize(sharp, (40, 60)), (300, 450)), MASK)
    photo += 1.5 * LEVEL * make_noise(1, 1, 300, 450)
    assert mean_inside((fill(photo, photo) - photo).abs(), MASK) < 0.1 * LEVEL


@pytest.mark.parametrize("is_enlarged", [False, True])
@pytest.mark.parametrize("ratio", [1.6, 2, 2.6, 4, 7.5])
def test_any_resolution_is_kept_and_gets_the_grain(fill, image, ratio, is_enlarged):
    size = round(300 / ratio), round(450 / ratio)
    small = resize(image, size)
    enlarged = torch.lerp(image, resize(small, (300, 450)), MASK)
    filled, inner = fill(image, enlarged if is_enlarged else small), make_disk(300, 450, 60)
    assert measure_grain(filled, inner) == pytest.approx(measure_grain(image, inner), rel=0.2)
    assert mean_inside((resize(filled, size) - small).abs(), make_disk(*size, 60 / ratio)) < 0.01


@pytest.mark.parametrize(
    "make_guide",
    [
        lambda image: resize(image, (416, 608)),
        lambda image: resize(image[..., 6:-6], (416, 608)),
        lambda image: image[..., 2:298, 1:449],
    ],
    ids=["stretched to a latent size", "center-cropped to one", "trimmed by a VAE"],
)
def test_a_guide_of_a_slightly_different_aspect_ratio_is_aligned(fill, image, make_guide):
    mask = make_disk(300, 450, 40, x=0.2, y=0.2)
    filled = fill(image, make_guide(image), mask, detail=False)
    assert mean_inside((filled - image).abs(), mask) < 2 * LEVEL


def test_a_gain_is_removed_from_colors_that_the_boundary_lacks(fill, image):
    image = torch.lerp(image, torch.tensor(0.9), make_disk(300, 450, 40))
    guide = image * torch.tensor([1.05, 0.95, 1.02])[:, None, None] - 0.02
    assert (fill(image, guide) - image).abs().max() < 0.5 * LEVEL


def test_without_detail_a_small_guide_is_only_enlarged(fill, image):
    guide = resize(image, (115, 173))
    difference = fill(image, guide, detail=False) - resize(guide, (300, 450))
    assert mean_inside(difference.abs(), MASK) < LEVEL


@pytest.mark.parametrize("seed", range(12))
def test_any_sizes_and_channels_change_only_the_hole(inpainter, picture, seed):
    rng = np.random.default_rng(seed)
    (height, width), (channels, guide_channels) = rng.integers(3, 90, 2), rng.integers(1, 5, 2)
    ratio = 2 ** rng.uniform(-3, 1.5)
    guide = picture(max(1, round(height * ratio)), max(1, round(width * ratio)), guide_channels)
    image, mask = (
        picture(height, width, channels),
        make_disk(height, width, 1 + min(height, width) / 5, *rng.random(2)),
    )
    result = inpainter.inpaint(image, mask, guide=guide, grow=0)
    assert torch.equal(result.image * (1 - mask), image * (1 - mask))
    assert 0 <= result.image.min() <= result.image.max() <= 1
