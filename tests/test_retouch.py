"""The retoucher, alone and in the pipeline."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from progressive_inpaint.files.images import read_rgb
from progressive_inpaint.models.checkpoint import build_model
from progressive_inpaint.models.config import RetoucherConfig
from progressive_inpaint.pipeline.patchmatch import stage
from progressive_inpaint.pipeline.patchmatch.stage import predict_correction
from progressive_inpaint.pipeline.patchmatch.texture import restore_high_frequencies

PHOTO = Path(__file__).resolve().parents[1] / "examples" / "photos" / "lighthouse.jpg"


@pytest.fixture(scope="module")
def random_retoucher():
    retoucher = build_model(RetoucherConfig(widths=(8, 8, 8))).requires_grad_(False)
    random = torch.Generator().manual_seed(0)
    for weight in retoucher.parameters():
        weight.normal_(std=0.3, generator=random)
    return retoucher


@pytest.mark.parametrize("size", [(1, 1), (7, 90), (65, 33)])
def test_only_the_hole_changes(random_retoucher, picture, size):
    fill, guide = (picture(*size, 3, seed) for seed in (0, 1))
    hole = (picture(*size, 1, 2) > 0.5).float()
    hole[..., 0, 0] = 1
    change = predict_correction(random_retoucher, fill, guide, hole)
    assert change.shape == fill.shape
    assert not (change * (1 - hole)).any()
    assert change[:, 0].any()


@pytest.mark.parametrize("level", [0.0, 0.4, 30.0])
def test_a_flat_color_stays_flat(random_retoucher, level):
    flat = torch.full((1, 3, 50, 70), level)
    assert (
        predict_correction(random_retoucher, flat, flat, torch.ones(1, 1, 50, 70)).abs().max()
        <= 1e-4 * level
    )


def test_exposure_does_not_change_the_correction(random_retoucher, picture):
    fill, guide, hole = picture(64, 64), picture(64, 64, seed=1), torch.ones(1, 1, 64, 64)
    dark, light = (
        predict_correction(random_retoucher, fill + lift, guide + lift, hole) for lift in (0, 2)
    )
    torch.testing.assert_close(dark, light, atol=1e-3, rtol=0)


def test_an_untrained_retoucher_changes_nothing(picture):
    given = picture(40, 40), picture(40, 40, seed=1), torch.ones(1, 1, 40, 40)
    assert not predict_correction(build_model(RetoucherConfig()), *given).any()


def test_grain_is_given_back_but_never_taken():
    rows, columns = torch.meshgrid(torch.arange(32), torch.arange(32), indexing="ij")
    ripple, hole = (-1.0) ** (rows + columns)[None, None], torch.ones(1, 1, 32, 32)
    for actual, expected in (0.06, 0.1), (0.2, 0.2):
        raised = restore_high_frequencies(0.5 + actual * ripple, 0.5 + 0.1 * ripple, hole)
        torch.testing.assert_close(raised, 0.5 + expected * ripple, atol=1e-3, rtol=0)


def test_it_brings_a_photo_nearer_the_truth_and_prints_no_grid(inpainter, monkeypatch):
    photo = torch.tensor(read_rgb(PHOTO)).permute(2, 0, 1)[None, :, -320:, :480] / 255
    hole = torch.zeros_like(photo[:, :1])
    hole[..., 30:-30, 60:110], hole[..., 200:250, 60:-40], hole[..., 40:280, 300:350] = 1, 1, 1
    retouched = inpainter.inpaint(photo, hole, grow=0).image
    monkeypatch.setattr(stage, "predict_correction", lambda *arguments: 0)
    plain = inpainter.inpaint(photo, hole, grow=0).image
    assert F.mse_loss(retouched, photo) < F.mse_loss(plain, photo)
    actual, expected = (
        (image.mean(1).diff(2, 1).diff(2, 2).abs() * hole[..., 1:-1, 1:-1]).sum()
        for image in (retouched, photo)
    )
    assert actual < 1.25 * expected


def test_a_vast_hole_keeps_its_copied_colors(inpainter, picture, monkeypatch):
    image, hole = picture(240, 360), torch.zeros(1, 1, 240, 360)
    hole[..., 30:, 120:] = 1
    retouched = inpainter.inpaint(image, hole).image
    monkeypatch.setattr(stage, "predict_correction", lambda *arguments: 0)
    assert torch.equal(retouched, inpainter.inpaint(image, hole).image)
