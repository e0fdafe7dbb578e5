from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from progressive_inpaint.files.images import read_rgb
from progressive_inpaint.models.checkpoint import build_model
from progressive_inpaint.models.config import DetectorConfig
from progressive_inpaint.models.detector import DetectorOutput
from progressive_inpaint.models.pyramid import fill_pull_push
from progressive_inpaint.pipeline import confidence
from progressive_inpaint.pipeline.assessment import compute_mean_confidence
from progressive_inpaint.training.data.degradation import (
    apply_defocus,
    apply_invisible_perturbation,
    quantize,
)
from progressive_inpaint.training.data.sampling import SeededRng
from progressive_inpaint.training.tasks.detector import (
    MASKED_MARGIN,
    MAX_FALSE_POSITIVE_RATE,
    compute_detector_losses,
    copy_bundled_weights,
    fit_platt_scaling,
)
from progressive_inpaint.training.tasks.detector_data import (
    MIN_FILL_LABEL,
    ReplayBuffer,
    label_fill,
    select_view,
)

PHOTO = Path(__file__).resolve().parents[1] / "examples" / "photos" / "lighthouse.jpg"


@pytest.fixture(scope="module")
def photo():
    return torch.tensor(read_rgb(PHOTO)).permute(2, 0, 1)[None] / 255


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 2, 3, 500), (1, 3, 77, 33), (1, 4, 40, 1700)])
def test_any_image_gets_a_map_of_its_size(inpainter, picture, shape):
    image = picture(*shape[2:], shape[1]).expand(shape).half()
    maps = inpainter.confidence(image)
    assert (maps.shape, maps.dtype) == ((shape[0], 1, *shape[2:]), torch.float16)
    assert 0 <= maps.min() <= maps.max() <= 1


def test_a_wash_is_doubted_and_the_photo_is_not(inpainter, photo):
    hole = torch.zeros_like(photo[:, :1])
    hole[..., -130:-30, 40:160] = 1
    maps = inpainter.confidence(torch.cat([photo, fill_pull_push(photo * (1 - hole), 1 - hole)]))
    assert (maps[0] < 0.5).float().mean() < 0.03
    assert (maps[1][hole[0] > 0] < 0.5).float().mean() > 0.8
    assert (maps[1][hole[0] == 0] < 0.5).float().mean() < 0.03


def test_a_blurry_patch_in_a_large_photo_is_doubted(inpainter, photo):
    sharp = photo[..., -256:, :384].repeat(1, 1, 2, 4)
    blurry = F.interpolate(F.avg_pool2d(sharp, 4), scale_factor=4, mode="bicubic").clamp(0, 1)
    patch = ..., slice(330, 450), slice(420, 560)
    sharp[patch] = blurry[patch]
    assert (inpainter.confidence(sharp)[patch] < 0.5).float().mean() > 0.8


def test_bokeh_behind_a_sharp_subject_is_not_doubted(inpainter, photo):
    rows, columns = torch.meshgrid(*(torch.arange(n * 1.0) for n in photo.shape[2:]), indexing="ij")
    subject = torch.hypot(rows - len(rows), columns - 300) < 250
    portrait = (
        torch.where(subject, photo, apply_defocus(photo, 8)).clamp(0, 1) * 255
    ).round() / 255
    assert (inpainter.confidence(portrait) < 0.5).float().mean() < 0.03


def test_tiles_leave_no_seams(inpainter, photo, monkeypatch):
    whole = inpainter.confidence(photo)
    monkeypatch.setattr(confidence, "TILE_SIZE", 128)
    assert F.l1_loss(inpainter.confidence(photo), whole) < 0.01


@pytest.mark.parametrize(("repeat_count", "width"), [(1, 114), (3, 114), (3, 500)])
def test_a_mask_rates_its_pixels_alike_with_or_without_the_rest(
    inpainter, photo, repeat_count, width
):
    image = photo[..., -301:, :].repeat(1, 1, 1, repeat_count)
    mask = torch.zeros_like(image[:, :1], dtype=torch.bool)
    mask[..., 101:203, -97 - width : -97] = mask[..., -3:, -5:] = True
    image = fill_pull_push(image * ~mask, (~mask).float())
    inside = inpainter.confidence(image, mask=mask, mask_is_fill=True)
    assert (inside[~mask] == 1).all()
    assert inside[mask].mean() < 0.3
    expected = inside.where(mask, inpainter.confidence(image))
    actual = inpainter.confidence(image, mask=mask, mask_only=False, mask_is_fill=True)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("repeat_count", [1, 3])
def test_a_loose_mask_keeps_the_values_of_its_pixels(inpainter, photo, repeat_count):
    image = photo[..., -301:, :].repeat(1, 1, 1, repeat_count)
    hole, mask = torch.zeros(2, 1, 1, *image.shape[2:], dtype=torch.bool)
    hole[..., 101:203, -211:-97] = mask[..., 50:250, -280:-30] = True
    image = fill_pull_push(image * ~hole, (~hole).float())
    expected, actual = inpainter.confidence(image), inpainter.confidence(image, mask=mask)
    assert (actual[~mask] == 1).all()
    assert F.l1_loss(actual[mask], expected[mask]) < 0.01


def test_masks_broadcast_and_an_empty_mask_selects_the_whole_image(inpainter, photo):
    image, masks = photo[..., :64, :64], torch.zeros(3, 64, 64)
    masks[0, :8] = masks[1, -8:] = 1
    whole, union = inpainter.confidence(image), inpainter.confidence(image, mask=masks.amax(0))
    assert torch.equal(inpainter.confidence(image, mask=masks[:2]), union)
    expected = union.where(masks.amax(0) > 0, whole)
    assert torch.equal(inpainter.confidence(image, mask=masks), expected)
    batch = inpainter.confidence(image.repeat(3, 1, 1, 1), mask=masks)
    torch.testing.assert_close(batch[:1], inpainter.confidence(image, mask=masks[0]))
    torch.testing.assert_close(batch[2], whole[0])
    with pytest.raises(ValueError, match="same number of frames"):
        inpainter.confidence(image.repeat(2, 1, 1, 1), mask=masks)


def test_a_clean_fill_scores_above_a_scrambled_one_however_it_is_saved(inpainter, photo):
    photo = F.interpolate(photo, (360, 540), mode="area")
    masks = torch.zeros(2, 1, 360, 540)
    masks[0, :, 15:85, 400:480] = masks[1, :, 90:200, 115:215] = 1
    fills = quantize(inpainter.inpaint(photo, masks, grow=0).image)
    versions = [fills] + [
        torch.cat([apply_invisible_perturbation(fill, SeededRng(seed)) for fill in fills.split(1)])
        for seed in range(3)
    ]
    scores = torch.stack(
        [
            compute_mean_confidence(inpainter.confidence(x, mask=masks, mask_is_fill=True), masks)
            for x in versions
        ]
    )
    assert scores[:, 0].min() > scores[:, 1].max() + 0.1
    assert (scores - scores[0]).abs().max() < 0.06


def test_nan_is_refused(inpainter):
    with pytest.raises(ValueError, match="frame 1 of the image has NaN"):
        inpainter.confidence(torch.full((1, 3, 8, 8), torch.nan))


def create_oracle(inputs, gain):
    """Return a detector whose logit falls with the red channel. It records its `inputs`."""

    def predict(levels):
        inputs.append(levels[0])
        maps = [gain * (0.5 - level[:, :1]) for level in levels]
        return DetectorOutput(maps[-1], maps)

    predict.config = DetectorConfig(levels=4, input_stride=2)
    return predict


def test_a_sample_takes_any_index_in_the_mosaic_and_keeps_its_label():
    views, inputs = torch.zeros(5, 5, 16, 16), []
    views[0] = 1
    for seed in range(40):
        losses = compute_detector_losses(create_oracle(inputs, 40), views, 1, SeededRng(seed))
        assert sum(losses.values()) < 1e-3
    assert (torch.cat(inputs).amax(0) == 1).all()


def test_the_consistency_loss_penalizes_sensitivity_to_invisible_changes():
    views = torch.full((6, 5, 16, 16), 0.5)
    robust, sensitive = (
        compute_detector_losses(create_oracle([], gain), views, 3, SeededRng(0))["consistency"]
        for gain in (1, 1000)
    )
    assert robust < 0.01 < 0.2 < sensitive


def test_a_perturbation_changes_a_photo_by_a_few_levels(photo):
    for seed in range(16):
        perturbed = apply_invisible_perturbation(photo, SeededRng(seed))
        assert 0 < 255 * F.l1_loss(perturbed, photo) < 4
        assert torch.equal(perturbed, quantize(perturbed))


@pytest.mark.parametrize("hints", [True, False])
def test_a_new_detector_starts_from_the_bundled_one(inpainter, hints):
    bundled, image = inpainter.networks.detector, torch.full((1, 3, 64, 64), 0.3)  # no hint is set
    detector = build_model(replace(bundled.config, hints=hints))
    copy_bundled_weights(detector)
    actual, expected = (confidence.predict_logits(x, image) for x in (detector, bundled))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_a_replay_buffer_creates_each_sample_once_and_depends_only_on_the_step():
    created = []
    buffer = ReplayBuffer(lambda index: created.append(index) or index, capacity=8, interval=2)
    for step in range(30):
        samples = buffer.update(step)
    assert created == list(range(16))
    assert samples == ReplayBuffer(int, 8, 2).update(29) == list(range(8, 16))


def test_a_broken_shape_is_labeled_worse_than_other_grain_at_the_same_feature_distance():
    target, hole = torch.full((1, 3, 64, 64), 0.5), torch.zeros(1, 1, 64, 64)
    hole[..., 16:48, 16:48] = 1
    checkerboard = (torch.arange(64)[:, None] + torch.arange(64)) % 2 - 0.5
    grain, shape = (
        label_fill(target + 0.4 * hole * error, target, hole, [torch.full((1, 1, 4, 4), 0.3)])
        for error in (checkerboard, 0.5)
    )
    assert grain[0, 4, 32, 32] < 0.3 < 0.5 < shape[0, 4, 32, 32]
    assert (shape[:, 4:] * (1 - hole) == 0).all()


def test_a_fill_without_its_mask_has_a_minimum_label_unless_it_is_exact():
    target, hole = torch.full((1, 3, 32, 32), 0.5), torch.ones(1, 1, 32, 32)
    exact, tinted = (label_fill(target + x, target, hole, [0 * hole]) for x in (0, 0.02))
    assert (exact[:, 4:] == 0).all()
    assert tinted[:, 4].max() < 0.1 < MIN_FILL_LABEL < tinted[:, 5].min()


@pytest.mark.parametrize(("mask_probability", "expected"), [(1, [1, 0.25]), (0, [0, 0.75])])
def test_a_view_has_the_label_for_its_mask(mask_probability, expected):
    sample = torch.tensor([0, 0, 0, 1, 0.25, 0.75]).view(1, 6, 1, 1)
    assert select_view(sample, mask_probability, SeededRng(0)).flatten()[3:].tolist() == expected


@pytest.mark.parametrize(("real_mean", "raised"), [(9.0, False), (-1.0, True)])
def test_calibration_finds_the_true_odds_unless_real_photos_would_be_doubted(real_mean, raised):
    detector = build_model(
        DetectorConfig(levels=4, widths=(8,) * 4, spectral_norm=False, hints=True)
    )
    head = detector.to_confidence[0]
    head.weight.data.fill_(1)
    head.bias.data.zero_()
    scores = torch.linspace(-4, 4, 1001)
    real = real_mean + scores / 4
    fit_platt_scaling(detector, scores, (2 * scores - 1).sigmoid(), real)
    slope, offset = head.weight.mean().item(), head.bias.item()
    assert slope == pytest.approx(2, abs=0.02)
    assert offset + detector.masked_offset.item() == pytest.approx(MASKED_MARGIN - 1, abs=0.02)
    if raised:
        assert (slope * real + offset < 0).float().mean() == pytest.approx(
            MAX_FALSE_POSITIVE_RATE, abs=0.002
        )
    else:
        assert offset == pytest.approx(-1, abs=0.02)
