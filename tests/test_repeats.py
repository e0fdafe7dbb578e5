"""Regular patterns, whose right continuation is known."""

import pytest
import torch
import torch.nn.functional as F
from image_helpers import make_disk, make_noise, mean_inside

from progressive_inpaint.pipeline.patchmatch.periods import extract_pattern, find_transforms

PATTERNS = {
    "bricks": lambda x, y: (y % 22 < 3) | ((x + y // 22 % 2 * 24) % 48 < 3),
    "railing": lambda x, y: x % 17.3 < 5,
    "mesh": lambda x, y: ((x + y) % 31 < 3) | ((x - y) % 31 < 3),
    "receding windows": lambda x, y: (
        (x / (1 + x / 2500) % 50 < 28) & ((y - 200) / (1 + x / 2500) % 64 < 40)
    ),
}


def make_pattern(name, size=400, channels=3):
    axis = torch.arange(size) * 400 / size
    y, x = torch.meshgrid(axis, axis, indexing="ij")
    lit = F.avg_pool2d(PATTERNS[name](x, y).float()[None, None], 3, 1, 1)
    return (0.25 + 0.5 * lit) * (0.8 + x / 1600) + 0.01 * make_noise(1, channels, size, size)


def measure_error_fraction(filled, image, mask):
    return mean_inside(((filled - image).abs() > 0.25).float(), mask)


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize(("size", "channels"), [(400, 3), (1600, 1)])
def test_a_pattern_keeps_its_period_across_a_deep_hole(inpainter, name, size, channels):
    image, mask = make_pattern(name, size, channels), make_disk(size, size, size / 6)
    assert measure_error_fraction(inpainter.inpaint(image, mask, grow=0).image, image, mask) < 0.02


def test_a_pattern_brings_nothing_that_is_avoided_or_masked(inpainter):
    mask = make_disk(400, 400, 50)
    avoid = make_disk(400, 400, 30, x=0.25) + make_disk(400, 400, 30, x=0.75)
    image = make_pattern("bricks")
    image[:, :1] += 0.3 * (avoid + mask)
    filled = inpainter.inpaint(image, mask, grow=0, avoid=avoid).image
    assert ((filled[:, :1] - filled[:, 1:2]) * mask).max() < 0.12


@pytest.mark.parametrize("seed", range(4))
def test_texture_is_no_pattern(picture, seed):
    hole = make_disk(200, 200, 35)
    assert len(find_transforms(extract_pattern(picture(200, 200, seed=seed), 1 - hole, hole))) == 0


@pytest.mark.parametrize("slope", [0, 0.1, 0.3, 1])
def test_a_lone_edge_is_not_multiplied(inpainter, slope):
    edge = (torch.arange(300)[:, None] - 150 > slope * (torch.arange(300) - 150)).float()
    image, mask = 0.25 + 0.5 * edge + 0.01 * make_noise(1, 3, 300, 300), make_disk(300, 300, 50)
    assert measure_error_fraction(inpainter.inpaint(image, mask).image, image, mask) < 0.02


@pytest.mark.parametrize("seed", range(8))
def test_any_hole_in_a_pattern_of_any_shape_gets_a_valid_fill(inpainter, seed):
    rng = torch.Generator().manual_seed(seed)
    height, width, radius = torch.randint(17, 220, (3,), generator=rng).tolist()
    image = make_pattern(list(PATTERNS)[seed % 4])[..., :height, :width]
    mask = make_disk(
        height,
        width,
        min(radius, 0.8 * height, 0.8 * width) / 2,
        *torch.rand(2, generator=rng).tolist(),
    )
    mask[..., 0, :3] = 0
    filled = inpainter.inpaint(image, mask, grow=0).image
    assert torch.equal(filled * (1 - mask), image * (1 - mask))
    assert 0.15 < mean_inside(filled, mask) < 0.8
