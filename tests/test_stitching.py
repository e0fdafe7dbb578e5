"""Crop for Inpaint and Stitch Inpainted Crops, through the Python interface."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from image_helpers import LEVEL, make_disk, make_noise, mean_inside, measure_grain

from progressive_inpaint import crop_for_inpaint, stitch_crops

DISKS = torch.cat([make_disk(400, 600, 20, 0.1, 0.2), make_disk(400, 600, 70, 0.75, 0.6)])
MASK = DISKS.amax(0, keepdim=True)


@pytest.fixture(scope="module")
def image(picture):
    return 0.1 + 0.8 * picture(400, 600) + 0.015 * make_noise(1, 1, 400, 600)


def test_each_region_gets_a_crop_and_a_small_one_keeps_its_pixels(image):
    crops, masks, _ = crop_for_inpaint(image, MASK, size=128, grow=0)
    assert [x.shape[2:] for x in crops + masks] == [(128, 128)] * 4
    assert torch.equal(
        crops[0].permute(1, 0, 2, 3)[:, masks[0][0] == 1], image[0][:, DISKS[0, 0] == 1]
    )
    assert all(x.unique().tolist() == [0, 1] and x[..., 0, :].max() == 0 for x in masks)


def test_holes_that_fit_in_one_crop_share_it(image):
    mask = torch.maximum(make_disk(400, 600, 8, 0.4), make_disk(400, 600, 8, 0.6))
    assert [len(crop_for_inpaint(image, mask, size=x).crops) for x in (128, 256)] == [2, 1]


def test_context_widens_the_crop(image):
    narrow, wide = (crop_for_inpaint(image, DISKS[1], size=128, context=x) for x in (0.2, 1.5))
    assert narrow.masks[0].mean() > 3 * wide.masks[0].mean()


def test_a_wire_is_cropped_in_pieces_at_full_resolution(image):
    mask = torch.zeros(400, 600)
    mask[torch.arange(600) // 2, torch.arange(600)] = 1
    crops, _, layout = crop_for_inpaint(image, mask, size=128, grow=1)
    assert len(crops) > 4
    assert (stitch_crops(layout, crops).image - image).abs().max() < 0.1 * LEVEL


@pytest.mark.parametrize("size", [512, 608, 1024])  # native, native with padding, enlarged
def test_unprocessed_crops_restore_the_image(image, size):
    crops, _, layout = crop_for_inpaint(image, MASK, size=size)
    assert mean_inside((stitch_crops(layout, crops).image - image).abs(), MASK) < LEVEL


@pytest.mark.parametrize("size", [64, 128, 200])
def test_crops_of_any_resolution_get_the_images_grain(image, size):
    crops, _, layout = crop_for_inpaint(image, DISKS[1], size=256)
    crops = F.interpolate(crops[0], size, mode="bicubic", antialias=True)
    detailed, plain = (stitch_crops(layout, crops, detail=x).image for x in (True, False))
    expected = measure_grain(image, DISKS[1:])
    assert measure_grain(detailed, DISKS[1:]) == pytest.approx(expected, rel=0.2)
    assert measure_grain(plain, DISKS[1:]) < 0.7 * expected


@pytest.mark.parametrize("size", [128, 512])
def test_tint_is_removed_and_new_content_is_kept(picture, size):
    image, core = picture(400, 600), make_disk(400, 600, 40, 0.75, 0.6)
    expected = torch.lerp(image, torch.tensor(0.85), core)
    crops = crop_for_inpaint(expected, MASK, size=size).crops
    gain, offset = torch.tensor([[1.05, 0.95, 1.03], [-0.02, 0.03, 0]])[..., None, None]
    layout = crop_for_inpaint(image, MASK, size=size).layout
    result = stitch_crops(layout, [crop * gain + offset for crop in crops], detail=False)
    error = (result.image - expected).abs()
    assert mean_inside(error, make_disk(400, 600, 30, 0.75, 0.6)) < LEVEL


def test_an_inpainter_removes_the_object_from_the_crops(inpainter, image):
    painted = torch.lerp(image, torch.tensor(0.0), DISKS[:1])
    for fill, expected in ((None, 0), (inpainter, 0.5)):
        crops, masks, _ = crop_for_inpaint(painted, DISKS[0], size=128, grow=0, inpainter=fill)
        assert mean_inside(crops[0], masks[0]) == pytest.approx(expected, abs=0.2)


def test_feather_fades_outward_and_is_stitched(image):
    hard, soft = (crop_for_inpaint(image, DISKS[0], size=256, feather=x) for x in (0, 16))
    assert (soft.masks[0] == 1).sum() >= hard.masks[0].sum()
    assert soft.masks[0].diff().abs().max() < 0.25
    assert stitch_crops(soft.layout, soft.crops).mask.sum() >= (soft.masks[0] > 0).sum()


def test_merge_masks_gives_one_result(inpainter, image):
    for merge_masks, expected in ((False, DISKS), (True, MASK)):
        options = {"grow": 0, "merge_masks": merge_masks}
        crops, _, layout = crop_for_inpaint(image, DISKS, size=128, **options)
        assert torch.equal(stitch_crops(layout, crops).mask, expected)
        assert torch.equal(inpainter.inpaint(image, DISKS, detail=False, **options).mask, expected)


def test_an_empty_mask_gives_no_crops_and_the_image_back(image):
    crops, masks, layout = crop_for_inpaint(image, torch.zeros(1, 64, 64))
    assert crops == masks == []
    assert torch.equal(stitch_crops(layout, crops).image, image)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"crops": torch.zeros(3, 3, 64, 64)}, "the layout has 2, got 3"),
        ({"crops": []}, "the layout has 2, got 0"),
        ({"crops": torch.zeros(2, 3, 64, 96)}, "crop 1 is 96x64, but it was cut at 128x128"),
        ({"crops": torch.full((2, 3, 64, 64), torch.nan)}, "crops has NaN"),
        ({"crops": [torch.zeros(64, 64, 3)] * 2}, "must be a float tensor"),
        ({"image": torch.zeros(1, 3, 200, 300)}, "a 600x400 image, but the image is 300x200"),
        ({"image": torch.zeros(2, 3, 400, 600)}, "is for 1, but the batch has 2"),
    ],
)
def test_stitch_errors_name_both_values(image, arguments, message):
    crops, _, layout = crop_for_inpaint(image, MASK, size=128)
    with pytest.raises(ValueError, match=message):
        stitch_crops(layout, **{"crops": crops} | arguments)


@pytest.mark.parametrize(
    "options", [{"size": 100}, {"size": 16}, {"context": -1}, {"grow": 0.5}, {"feather": 999}]
)
def test_crop_rejects_invalid_options(image, options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f"{name} must be .*, got {value}"):
        crop_for_inpaint(image, MASK, **options)


@pytest.mark.parametrize("seed", range(30))
def test_any_input_changes_exactly_the_masked_pixels(picture, seed):
    rng = np.random.default_rng(seed)
    height, width = (int(2**x) for x in rng.uniform(3, 8.5, 2))
    dtype = (torch.float32, torch.float16)[seed % 2]
    image = picture(height, width, int(rng.integers(1, 5))).repeat(2, 1, 1, 1).to(dtype)
    radii = rng.uniform(1, 1 + min(height, width) / 6, 3)
    mask = sum(make_disk(height, width, radius, *rng.random(2)) for radius in radii) > 0
    image.masked_fill_(mask, torch.nan)
    size, feather = 16 * int(rng.integers(4, 12)), seed % 3 * 2
    crops, masks, layout = crop_for_inpaint(image, mask, size=size, grow=0, feather=feather)
    for crop, crop_mask in zip(crops, masks, strict=True):
        assert crop.shape[2:] == crop_mask.shape[2:]
        assert crop.shape[2] % 16 == crop.shape[3] % 16 == 0
        assert size / 1.125 < max(crop.shape[2:]) <= size
    factor = rng.uniform(0.3, 2)
    result = stitch_crops(layout, [F.interpolate(x, scale_factor=factor) for x in crops])
    assert result.image.dtype == dtype
    assert result.image.isfinite().all()
    assert feather or torch.equal(result.mask == 1, mask.expand_as(result.mask))
    is_kept = (result.mask == 0).expand_as(image)
    assert torch.equal(result.image[is_kept], image[is_kept])
    assert image.isnan().sum() == mask.sum() * 2 * image.shape[1]


@pytest.mark.parametrize("seed", range(8))
def test_a_reduced_crop_contains_its_hole_and_needs_no_padding(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(300, 500), rng.integers(500, 700)
    mask = make_disk(height, width, 75, *rng.uniform(0.1, 0.9, 2))
    layout = crop_for_inpaint(torch.zeros(1, 3, height, width), mask, size=128, context=4).layout
    ((region,),) = layout.regions
    assert region.box[0].stop <= height and region.box[1].stop <= width
    assert mask[..., *region.box].sum() == mask.sum()
