"""What goes into `inpaint`, and the promises about what comes out."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import progressive_inpaint
from progressive_inpaint.pipeline import frame
from progressive_inpaint.pipeline.polarity import is_mask_inverted


def make_box(height, width, top, left, rows, columns):
    mask = torch.zeros(1, 1, height, width)
    mask[..., top : top + rows, left : left + columns] = 1
    return mask


MASK = make_box(60, 80, 20, 30, 16, 22)


@pytest.fixture
def image(picture):
    return picture(60, 80)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    height=st.integers(1, 130),
    width=st.integers(2, 130),
    channels=st.integers(1, 4),
    counts=st.sampled_from([(1, 1), (2, 1), (1, 2), (2, 2)]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.float64]),
    threshold=st.floats(0.4, 0.7),
    grow=st.sampled_from([0, 1, 4, 50]),
    quality=st.sampled_from(["fast", "fast", "fast", "best"]),
    detail=st.booleans(),
    steady=st.booleans(),
)
def test_any_size_mask_and_batch(
    any_inpainter, picture, height, width, channels, counts, dtype, threshold, **options
):
    inpainter = any_inpainter
    image = (
        torch.cat([picture(width, height, channels, seed) for seed in range(counts[0])])
        .to(dtype)
        .mT
    )
    mask = torch.cat([picture(height, width, 1, 9 + seed) for seed in range(counts[1])]) > threshold
    mask[..., 0, 0], mask[..., -1, -1] = False, True
    assume(not any(is_mask_inverted(one[0]) for one in mask))
    original = image.clone()
    result = inpainter.inpaint(image, mask, **options)

    assert torch.equal(image, original)
    assert result.image.shape == (max(counts), channels, height, width)
    assert result.image.dtype == dtype
    assert 0 <= result.image.min() <= result.image.max() <= 1
    assert torch.equal(
        torch.where(result.mask > 0, image, result.image), image.expand_as(result.image)
    )
    assert (result.mask >= mask).all()
    assert options["grow"] or torch.equal(result.mask > 0, mask.expand_as(result.mask))
    hidden = inpainter.inpaint(torch.where(mask, torch.nan, image), mask, **options)
    assert torch.equal(hidden.image, result.image)
    assert torch.equal(hidden.levels, result.levels)


@pytest.mark.parametrize("density", [0.001, 0.6])
def test_the_same_promises_at_a_size_that_is_downsampled(any_inpainter, picture, density):
    inpainter = any_inpainter
    image, mask = picture(701, 1003), make_box(701, 1003, 400, 600, 301, 403) > 0
    mask |= torch.rand(mask.shape, generator=torch.Generator().manual_seed(0)) < density
    result = inpainter.inpaint(torch.where(mask, torch.inf, image), mask, grow=0)
    assert torch.equal(torch.where(mask, image, result.image), image)
    assert (result.image - image).abs()[mask.expand_as(image)].mean() < 0.12


def test_a_result_does_not_depend_on_its_batch_but_does_on_its_seed(any_inpainter, picture, image):
    inpainter = any_inpainter
    alone = inpainter.inpaint(image, MASK, seed=3).image
    images, masks = torch.cat([4 * picture(60, 80, seed=1), image]), torch.cat([MASK.flip(2), MASK])
    assert torch.equal(inpainter.inpaint(images, masks, seed=3).image[1:], alone)
    for seed in (4, 3 + 2**32):
        assert not torch.equal(inpainter.inpaint(image, MASK, seed=seed).image, alone)


@pytest.mark.parametrize("size", [(64, 64), (60, 80)])
def test_an_empty_mask_returns_the_input(inpainter, image, size):
    result = inpainter.inpaint(image, torch.full(size, 0.0039))
    assert torch.equal(result.image, image)
    assert not result.mask.any()


@pytest.mark.parametrize(
    "mask",
    [
        MASK[0, 0],
        MASK[0],
        MASK > 0,
        MASK.byte(),
        MASK.half(),
        0.11 * MASK,
        MASK + 0.09,
        MASK.repeat_interleave(2, 2).repeat_interleave(2, 3),
    ],
)
def test_every_form_of_a_mask_gives_the_same_fill(inpainter, image, mask):
    assert torch.equal(inpainter.inpaint(image, mask).image, inpainter.inpaint(image, MASK).image)


def test_a_smaller_mask_is_enlarged_and_a_thin_line_survives_shrinking(inpainter, image):
    changed = inpainter.inpaint(image, MASK[..., ::2, ::2], grow=0).mask
    assert torch.equal(changed, MASK)
    assert inpainter.inpaint(image, make_box(600, 800, 301, 0, 1, 800), grow=0).mask.sum() == 80


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mask": torch.cat([MASK, 1 + MASK])}, "Invert the mask.*100% of frame 2"),
        ({"mask": MASK[..., :60]}, "mask is 60x60 but the image is 80x60"),
        ({"avoid": MASK[..., :60]}, "avoid mask is 60x60 but the image is 80x60"),
        ({"guide": torch.zeros(1, 3, 9, 30)}, "guide is 30x9 but the image is 80x60"),
        ({"mask": MASK.expand(3, 1, 60, 80), "image": torch.zeros(2, 3, 60, 80)}, "2, mask has 3"),
        ({"image": torch.full((1, 3, 60, 80), torch.nan)}, "frame 1 .* NaN .* outside the mask"),
        ({"guide": torch.full((1, 3, 60, 80), torch.inf)}, "guide has NaN or infinity"),
        ({"mask": MASK / MASK}, "mask has NaN"),
        ({"image": torch.zeros(1, 60, 80, 3)}, r"\(B,C,H,W\).*\(1, 60, 80, 3\)"),
        ({"image": torch.zeros(1, 3, 60, 80, dtype=torch.uint8)}, "float"),
        ({"image": torch.zeros(1).expand(1, 3, 20_000, 20_000)}, "256 megapixels"),
        ({"mask": MASK.expand(1, 3, 60, 80)}, "mask must be"),
        ({"grow": -1}, "grow must be"),
        ({"seed": 0.5}, "seed must be"),
        ({"quality": "good"}, "fast or best"),
    ],
)
def test_bad_input_is_explained(inpainter, image, changes, message):
    with pytest.raises(ValueError, match=message):
        inpainter.inpaint(**{"image": image, "mask": MASK} | changes)


def test_growth_alone_never_masks_everything(inpainter):
    result = inpainter.inpaint(torch.full((1, 3, 9, 9), 0.3), make_box(9, 9, 1, 1, 7, 7), grow=256)
    assert not result.mask.all()
    torch.testing.assert_close(result.image, torch.full_like(result.image, 0.3), atol=0.01, rtol=0)


def test_values_beyond_0_to_1_are_filled_in_kind(inpainter):
    filled = inpainter.inpaint(torch.full((1, 3, 60, 80), 2.5), MASK).image
    torch.testing.assert_close(filled, torch.full_like(filled, 2.5), atol=0.01, rtol=0)


def test_torchs_state_is_left_alone(image):
    before = torch.get_rng_state(), torch.get_num_threads()
    inpainter = progressive_inpaint.load(device="cpu")
    inpainter.confidence(inpainter.inpaint(image.requires_grad_(), MASK, quality="best").image)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == torch.get_num_threads()
    assert torch.is_grad_enabled()


def test_the_observer_receives_rising_progress_and_can_cancel(inpainter, image):
    progress_events = []
    result = inpainter.inpaint(
        image, MASK.expand(2, 1, 60, 80), observer=lambda *event: progress_events.append(event)
    )
    fractions = [fraction for fraction, _ in progress_events]
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1
    assert torch.equal(progress_events[-1][1], result.levels[1])

    def cancel(fraction, preview):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        inpainter.inpaint(image, MASK, observer=cancel)


@pytest.mark.parametrize("steady", [False, True])
def test_running_out_of_memory_retries_smaller(inpainter, picture, monkeypatch, steady):
    image, mask = picture(400, 400), make_box(400, 400, 140, 140, 120, 120)
    extract_crops, limit = frame.extract_crops, 160**2

    def extract_crops_or_raise_oom(tasks, device):
        if math.prod(tasks[0].crop.coarse_size) > limit:
            torch.empty(2**60, dtype=torch.uint8)
        return extract_crops(tasks, device)

    monkeypatch.setattr(frame, "extract_crops", extract_crops_or_raise_oom)
    filled = inpainter.inpaint(image * (1 - mask), mask, steady=steady).image
    assert F.l1_loss(filled, image) < 0.1 * mask.mean() * 1.5
    limit = 0
    with pytest.raises(RuntimeError, match="allocate"):
        inpainter.inpaint(image, mask)


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
        ),
    ],
)
def test_auto_precision_matches_fp32(picture, device):
    image, mask = picture(200, 240), make_box(200, 240, 60, 80, 70, 90)
    auto = progressive_inpaint.load(device=device)
    exact = progressive_inpaint.load(device="cpu", precision="fp32")
    fills = [each.inpaint(image, mask, grow=0, detail=False).image for each in (auto, exact)]
    assert (fills[0] - fills[1]).abs().sum() / (3 * mask.sum()) < 0.5 / 255
    assert F.l1_loss(auto.confidence(fills[1]), exact.confidence(fills[1])) < 0.01
    assert torch.equal(*(auto.inpaint(image, mask).image for _ in range(2)))


@pytest.mark.parametrize("padding", [(8, 8, 8, 8), (0, 40, 0, 0), (20, 0, 0, 50)])
@pytest.mark.parametrize("padding_value", [0.5, 0.3])
def test_the_feather_of_pad_image_is_not_filled(inpainter, picture, padding, padding_value):
    is_padding = F.pad(torch.zeros(1, 1, 120, 140), padding, value=1)
    mask = torch.maximum(is_padding, 0.5 * F.max_pool2d(is_padding, 41, 1, 20))
    image = F.pad(picture(120, 140), padding, value=padding_value)
    expected = is_padding if padding_value == 0.5 else mask.ceil()
    assert torch.equal(inpainter.inpaint(image, mask, grow=0, detail=False).mask, expected)
