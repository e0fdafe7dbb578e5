"""What the fill looks like, on pictures whose right answer is known."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from image_helpers import LEVEL, make_disk, make_noise, mean_inside, measure_grain
from PIL import Image, ImageDraw, ImageFont


def make_gradient(height, width, across, down, bowl):
    x, y = torch.linspace(-1, 1, width), torch.linspace(-1, 1, height)[:, None]
    ramp = across * x + down * y + bowl * (x * x + y * y)
    return torch.stack([0.5 + ramp, 0.45 + 0.6 * ramp, 0.55 - 0.8 * ramp])[None]


@pytest.mark.parametrize("detail", [True, False])
@pytest.mark.parametrize(("size", "radius"), [(256, 20), (400, 80), (1400, 260)])
@pytest.mark.parametrize(
    "slopes", [(0, 0, 0), (0.05, 0, 0), (0, 0.4, 0), (0.2, 0.2, 0), (0, 0, -0.2)]
)
def test_flat_color_and_gradients_are_continued(inpainter, size, radius, slopes, detail):
    image, mask = make_gradient(size, size, *slopes), make_disk(size, size, radius, 0.45)
    filled = inpainter.inpaint(image, mask, grow=0, detail=detail).image
    assert mean_inside((filled - image).abs(), mask) < 2 * LEVEL


@pytest.mark.parametrize("size", [200, 2000])
def test_a_mask_two_pixels_too_tight_leaves_no_trace(inpainter, size):
    mask = make_disk(size, size, size / 12)
    image = 0.2 + 0.8 * F.max_pool2d(mask, 5, 1, 2).expand(1, 3, -1, -1)
    assert (inpainter.inpaint(image, mask).image - 0.2).abs().max() < 2 * LEVEL


@pytest.mark.parametrize(("size", "radius"), [(300, 45), (2000, 300)])
def test_grain_comes_back_at_the_photos_own_resolution(inpainter, picture, size, radius):
    image, mask = (
        picture(size, size) + 0.02 * make_noise(1, 1, size, size),
        make_disk(size, size, radius),
    )
    sharp = inpainter.inpaint(image, mask, grow=0).image
    assert measure_grain(sharp, mask) == pytest.approx(measure_grain(image, mask), rel=0.2)


def test_a_straight_edge_runs_through_the_hole(inpainter):
    is_below = (torch.arange(240)[:, None] > 100 + 0.15 * torch.arange(320)).float()
    image, mask = 0.25 + 0.5 * is_below + 0.02 * make_noise(1, 3, 240, 320), make_disk(240, 320, 40)
    wrong = ((inpainter.inpaint(image, mask).image - image).abs() > 0.15).float()
    assert mean_inside(wrong, mask) < 0.05


@pytest.mark.parametrize(("size", "radius"), [(300, 45), (1500, 220)])
def test_best_is_another_fill_with_the_same_grain(inpainter, picture, size, radius):
    image, mask = (
        picture(size, size) + 0.02 * make_noise(1, 1, size, size),
        make_disk(size, size, radius),
    )
    fast, best = (inpainter.inpaint(image, mask, grow=0, quality=q).image for q in ("fast", "best"))
    assert torch.equal(best * (1 - mask), image * (1 - mask))
    assert mean_inside((best - fast).abs(), mask) > LEVEL
    assert measure_grain(best, mask) == pytest.approx(measure_grain(image, mask), rel=0.2)


def test_dust_and_a_wire_are_removed(inpainter, picture):
    image, dust = (
        picture(900, 1200),
        F.max_pool2d((make_noise(1, 1, 900, 1200) > 3.3).float(), 7, 1, 3),
    )
    image = image + 0.012 * make_noise(1, 1, 900, 1200, seed=1)
    wire = ((torch.arange(900)[:, None] - 0.7 * torch.arange(1200)).abs() < 4).float()[None, None]
    for mask in (dust, wire):
        filled = inpainter.inpaint(torch.maximum(image, mask), mask, grow=0).image
        assert mean_inside((filled - image).abs(), mask) < 0.04
        assert measure_grain(filled, mask) == pytest.approx(measure_grain(image, mask), rel=0.3)


@pytest.mark.parametrize("channels", [2, 4])
def test_alpha_is_filled_with_the_color(inpainter, picture, channels):
    image, mask = picture(100, 100, channels), make_disk(100, 100, 15)
    image[:, -1:] = 0.7 * (1 - mask)
    assert (inpainter.inpaint(image, mask).image[:, -1] - 0.7).abs().max() < 2 * LEVEL


def test_outpainting_ignores_the_gray_padding(inpainter):
    inner = torch.tensor([0.1, 0.3, 0.8]).view(3, 1, 1) + 0.02 * make_noise(1, 3, 120, 120)
    mask = F.pad(torch.zeros(1, 1, 120, 120), (48, 48, 0, 48), value=1)
    filled = inpainter.inpaint(F.pad(inner, (48, 48, 0, 48), value=0.5), mask).image
    assert [mean_inside(c, mask[0, 0]) for c in filled[0]] == pytest.approx(
        [0.1, 0.3, 0.8], abs=0.02
    )
    assert measure_grain(filled, mask) > 0.5 * measure_grain(inner, torch.ones(1))


@pytest.mark.parametrize("guide_size", [50, 300, 700])
def test_a_guide_sets_the_structure_and_the_photo_the_grain(inpainter, guide_size):
    # Only the guide knows of a light square under the hole, like the band outside it.
    clean, mask = torch.full((1, 3, 300, 300), 0.3), make_disk(300, 300, 60, y=0.6)
    clean[..., 50:100, :], clean[..., 156:204, 126:174] = 0.7, 0.7
    image = clean + 0.02 * make_noise(1, 1, 300, 300)
    guide = F.interpolate(clean, guide_size, mode="area") + 0.04  # with a tint, as diffusion leaves
    filled = inpainter.inpaint(image, mask, guide=guide).image
    assert filled[..., 168:192, 138:162].mean() == pytest.approx(0.7, abs=0.03)
    assert mean_inside((filled - clean).abs(), mask) < 0.04
    assert measure_grain(filled, mask) > 0.7 * measure_grain(image, mask)


@pytest.mark.parametrize("size", [200, 1600])
def test_nothing_is_copied_from_what_is_to_be_avoided(inpainter, size):
    # The red channel has grain everywhere but in a strip far from the hole.
    image, mask = 0.5 + 0.03 * make_noise(1, 3, size, size), make_disk(size, size, size / 7)
    avoid = torch.zeros_like(mask)
    avoid[..., size // 4 :] = 1
    image[:, :1] = 0.5 + (image[:, :1] - 0.5) * avoid
    free, bound = (inpainter.inpaint(image, mask, avoid=a).image[:, :1] for a in (None, avoid))
    deep = make_disk(size, size, size / 8)
    assert measure_grain(bound, deep) < 0.15 * measure_grain(free, deep)


def test_with_nothing_to_copy_the_networks_fill_is_kept(inpainter, picture):
    image, mask = picture(120, 120), make_disk(120, 120, 20)
    fills = (
        inpainter.inpaint(image, mask, avoid=1 - mask, detail=d, grow=0).image
        for d in (True, False)
    )
    difference = torch.sub(*fills).abs()  # from retouching alone
    assert mean_inside(difference, mask) < LEVEL and difference.max() < 6 * LEVEL


def make_static_clip(picture, size, frames, seed=0):
    return (picture(size, size, seed=seed) + 0.015 * make_noise(frames, 3, size, size)).clamp(0, 1)


@pytest.mark.parametrize(("size", "quality"), [(200, "best"), (600, "fast")])
def test_a_steady_fill_flickers_no_more_than_the_shot(inpainter, picture, size, quality):
    frames, mask = make_static_clip(picture, size, 4), make_disk(size, size, size / 6)
    change = inpainter.inpaint(frames, mask, steady=True, quality=quality).image.diff(dim=0).abs()
    assert max(mean_inside(step, mask[0]) for step in change) < 1.5 * mean_inside(change, 1 - mask)


def test_a_scene_cut_starts_afresh(inpainter, picture):
    frames, mask = (
        torch.cat([make_static_clip(picture, 200, 2), make_static_clip(picture, 200, 1, seed=1)]),
        make_disk(200, 200, 30),
    )
    together = inpainter.inpaint(frames, mask, steady=True).image
    assert torch.equal(together[2:], inpainter.inpaint(frames[2:], mask).image)


def test_steady_follows_a_moving_mask_and_a_panning_camera(inpainter, picture):
    wide = picture(160, 260)
    frames = torch.cat([wide[..., 6 * n : 6 * n + 200] for n in range(4)])
    masks = torch.cat([make_disk(160, 200, 18, 0.3 + 0.1 * n) * (n != 2) for n in range(4)])
    filled = inpainter.inpaint(frames * (1 - masks), masks, steady=True).image
    assert torch.equal(filled[2], frames[2])
    assert mean_inside((filled - frames).abs(), masks) < 0.08
    assert measure_grain(filled, masks) > 0.6 * measure_grain(frames, masks)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_edges_continue_through_dense_dust(inpainter, channels):
    bands = ((torch.arange(1400)[:, None] + 0.4 * torch.arange(1800)) % 400 < 200).float()
    image = 0.25 + 0.5 * bands + 0.01 * make_noise(1, channels, 1400, 1800)
    dust = F.max_pool2d((make_noise(1, 1, 1400, 1800, seed=1) > 3.4).float(), 9, 1, 4)
    filled = inpainter.inpaint(image * (1 - dust), dust, grow=0).image
    assert mean_inside(((filled - image).abs() > 0.2).float(), dust) < 0.005
    assert measure_grain(filled, dust) == pytest.approx(measure_grain(image, dust), rel=0.3)


@pytest.mark.parametrize("size", [160, 1400])
@pytest.mark.parametrize("quality", ["fast", "best"])
def test_a_gray_image_stored_as_rgb_stays_gray(inpainter, picture, size, quality):
    image = (2 * picture(size, size, 1) - 0.5).clamp(0, 1).expand(-1, 3, -1, -1)
    filled = inpainter.inpaint(image, make_disk(size, size, size / 5), quality=quality).image
    assert (filled - filled[:, :1]).abs().max() < 1e-6


@pytest.mark.parametrize("size", [160, 1400])
def test_sepia_keeps_its_tone(inpainter, picture, size):
    exponents = torch.tensor([0.8, 1.0, 1.4]).view(3, 1, 1)
    image, mask = picture(size, size, 1) ** exponents, make_disk(size, size, size / 5)
    filled = inpainter.inpaint(image, mask).image
    assert mean_inside((filled - filled[:, 1:2] ** exponents).abs(), mask) < LEVEL


@pytest.mark.parametrize("size", [200, 1600])
def test_a_cutout_keeps_a_hard_edge_and_hidden_colors_have_no_influence(inpainter, picture, size):
    alpha, mask = make_disk(size, size, 0.35 * size), make_disk(size, size, size / 9, x=0.85)
    color = picture(size, size)
    images = [torch.cat([torch.where(alpha > 0, color, hidden), alpha], 1) for hidden in (0, 1)]
    first, second = (inpainter.inpaint(image, mask).image for image in images)
    is_visible = first[:, 3:] > 0
    assert torch.equal(first * is_visible, second * is_visible)
    assert mean_inside(((first[:, 3:] - 0.5).abs() < 0.45).float(), mask) < 0.1
    assert mean_inside((first[:, 3:] - alpha).abs(), mask) < 0.15
    assert mean_inside((first[:, :3] - color).abs(), mask * is_visible) < 0.15


@pytest.mark.parametrize("grow", [4, 40])
def test_growth_does_not_overwrite_what_is_avoided(inpainter, picture, grow):
    image, mask, avoid = picture(200, 200), make_disk(200, 200, 30), make_disk(200, 200, 30, x=0.75)
    result = inpainter.inpaint(image, mask, avoid=avoid, grow=grow)
    is_protected = avoid > mask
    assert torch.equal(result.image * is_protected, image * is_protected)
    assert not (result.mask * is_protected).any()
    assert (result.image != image).any(1, True)[mask > 0].all()


@pytest.mark.parametrize("paper", [(255, 255, 255), (247, 240, 223), (20, 24, 30)])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
def test_text_erased_from_a_document_becomes_exactly_the_paper(inpainter, paper, mode):
    page, mask = Image.new("RGB", (400, 300), paper), torch.zeros(1, 1, 300, 400)
    for top in range(20, 280, 36):
        text = "The quick brown fox jumps"
        ImageDraw.Draw(page).text((30, top), text, (128, 0, 0), ImageFont.load_default(20))
    mask[..., 90:118, 25:300] = mask[..., 198:226, 25:300] = 1
    image = torch.tensor(np.atleast_3d(page.convert(mode))).permute(2, 0, 1)[None] / 255
    expected = torch.where(mask > 0, image[..., :1, :1], image)
    assert torch.equal(inpainter.inpaint(image, mask).image, expected)


def test_each_flat_hole_gets_its_own_color_beside_a_textured_one(inpainter, picture):
    image = picture(120, 360)
    image[..., :120], image[..., 120:240] = 0.2, 0.9
    mask = sum(make_disk(120, 360, 25, x) for x in (1 / 6, 1 / 2, 5 / 6))
    filled = inpainter.inpaint(image * (1 - mask), mask).image
    assert torch.equal(filled[..., :240], image[..., :240])
    assert mean_inside((filled - image).abs()[..., 240:], mask[..., 240:]) < 0.12


def test_dust_on_a_large_scan_is_filled_as_in_a_crop_of_it(inpainter, picture):
    image = picture(400, 4000) + 0.02 * make_noise(1, 1, 400, 4000)
    mask = make_disk(400, 4000, 3)
    whole = inpainter.inpaint(image, mask)
    part = inpainter.inpaint(image[..., 1800:2200], mask[..., 1800:2200])
    assert torch.equal(whole.mask[..., 1800:2200], part.mask)
    assert measure_grain(whole.image, whole.mask) > 0.75 * measure_grain(image, whole.mask)


def test_a_long_hole_has_no_seams_between_its_tiles(inpainter):
    image = make_gradient(200, 3000, 0.3, 0.1, 0) + 0.004 * make_noise(1, 3, 200, 3000)
    mask = torch.zeros(1, 1, 200, 3000)
    mask[..., 92:108, :] = 1
    row = inpainter.inpaint(image * (1 - mask), mask, grow=0).image[..., 96:104, :].mean((1, 2))
    assert F.avg_pool1d(row, 8).diff().abs().max() < 2 * LEVEL


def make_scanned_page(scale, erased_rows):
    """Return shaded, noisy paper with tightly set text and one vertical rule."""
    page = Image.new("L", (420 * scale, 260 * scale), 255)
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(18 * scale)
    for row in set(range(9)) - set(erased_rows):
        draw.text((20 * scale, (20 + 24 * row) * scale), "jumpy plaid light " * 2, 30, font)
    draw.rectangle((340 * scale, 0, 342 * scale, 260 * scale), 30)
    ink = torch.tensor(np.array(page))[None, None] / 255
    paper = torch.linspace(0.95, 0.75, page.width) * torch.tensor([1, 0.97, 0.9]).view(3, 1, 1)
    return ink * paper + 0.006 * make_noise(*ink.shape)


@pytest.mark.parametrize(("scale", "rows"), [(1, [4]), (1, [2, 3, 4]), (3, [3, 4])])
def test_lines_erased_from_a_scan_leave_paper_and_keep_the_rest(inpainter, scale, rows):
    image, expected = make_scanned_page(scale, []), make_scanned_page(scale, rows)
    mask = torch.zeros_like(image[:, :1])
    mask[..., (21 + 24 * rows[0]) * scale : (44 + 24 * rows[-1]) * scale, 15 * scale : -40] = 1
    filled = inpainter.inpaint(image, mask).image
    assert (filled - expected)[..., : 325 * scale].abs().max() < 0.1
    assert mean_inside(filled[..., 341 * scale], mask[..., 341 * scale]) < 0.55
    assert measure_grain(filled, mask) > 0.5 * measure_grain(expected, mask)


def test_growth_removes_a_dot_that_the_mask_just_missed(inpainter):
    image, mask = torch.ones(1, 3, 120, 200), torch.zeros(1, 1, 120, 200)
    mask[..., 50:70, 40:160] = 1
    image[..., 52:68, 50:150] = image[..., 47:49, 100:102] = 0
    assert inpainter.inpaint(image, mask, grow=8).image.min() == 1
