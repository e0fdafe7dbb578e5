"""The evaluation's figures against sums done here, and the command around them."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from progressive_inpaint.cli import main
from progressive_inpaint.training import evaluation


class Painter:
    """Paints holes black, or white with `detail`, and keeps what it was shown."""

    def __init__(self):
        self.shown = []

    def inpaint(self, image, mask, *, grow, seed, detail):
        self.shown.append((image, mask, grow))
        return SimpleNamespace(image=image.masked_fill(mask > 0, float(detail)))


def brightness(image):
    return image.mean((1, 2, 3))[:, None]


def test_figures_equal_a_direct_calculation():
    levels, painter = np.array([0.1, 0.2, 0.4]), Painter()
    crops = [torch.full((1, 3, 32, 32), level, dtype=torch.float32) for level in levels]
    result = evaluation.evaluate(painter, crops, brightness)
    assert result.photos == 3
    assert [(score.holes, score.method) for score in result.scores] == [
        (holes, method)
        for holes in ("10-20 %", "30-40 %", "50-60 %")
        for method in ("network", "pipeline")
    ]
    for row, score in enumerate(result.scores):
        shares = np.array([mask.mean().item() for _, mask, _ in painter.shown[row::6]])
        assert shares == pytest.approx([0.15 + 0.2 * (row // 2)] * 3, abs=0.051)
        errors = (score.method == "pipeline") - levels
        filled = levels + shares * errors
        fid = (filled.mean() - levels.mean()) ** 2 + (filled.std(ddof=1) - levels.std(ddof=1)) ** 2
        assert score.l1 == pytest.approx(np.mean(shares * abs(errors)), rel=1e-4)
        assert score.psnr == pytest.approx(np.mean(-10 * np.log10(shares * errors**2)), rel=1e-4)
        assert score.fid == pytest.approx(fid, rel=1e-3)
        assert 0 < score.ssim < 1


def test_a_perfect_fill_has_perfect_finite_figures():
    result = evaluation.evaluate(Painter(), [torch.zeros(1, 3, 32, 32)] * 2, brightness)
    for score in result.scores[::2]:
        assert (score.l1, score.psnr, score.ssim, score.fid) == (0, 100, pytest.approx(1), 0)


def test_the_inpainter_never_sees_the_truth_and_masks_follow_the_seed():
    crop = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    painters = [Painter() for _ in range(3)]
    for painter, seed in zip(painters, (0, 0, 1), strict=True):
        result = evaluation.evaluate(painter, [crop], brightness, seed)
        assert [score.fid for score in result.scores] == [None] * 6  # it takes two photos
    for image, mask, grow in painters[0].shown:
        assert image.masked_select(mask > 0).unique().tolist() == [0.5]
        assert grow == 0
    first, again, other = (painter.shown[0][1] for painter in painters)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_inception_features_tell_pictures_apart():
    features = evaluation.load_inception_features(torch.device("cpu"))
    noise = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        rough, brighter, flat = features(torch.cat([noise, noise + 0.01, noise * 0]))
    assert rough.shape == (2048,)
    assert (rough - brighter).norm() < (rough - flat).norm() / 5


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    folder.mkdir()
    for seed, size in enumerate([(40, 90), (20, 24)]):
        noise = np.random.default_rng(seed).integers(80, 120, (*size, 3), np.uint8)
        Image.fromarray(noise).save(folder / f"{seed}.png")
    (folder / "broken.jpg").write_text("not a picture")
    return folder


def test_command_prints_the_table_and_writes_scores_and_a_sheet(photos, capsys, monkeypatch):
    monkeypatch.setattr(evaluation, "load_inception_features", lambda device: brightness)
    out = photos / "report"
    out.mkdir()
    Image.new("RGB", (8, 8)).save(out / "contact-sheet.png")  # an earlier run's is not a photo
    assert main(["evaluate", str(photos), "--size", "32", "-o", str(out)]) == 0
    printed, record = capsys.readouterr(), json.loads((out / "scores.json").read_text())
    assert "broken.jpg" in printed.err
    assert "not comparable" in printed.out
    assert (record["photos"], len(record["scores"])) == (2, 6)
    for score in record["scores"]:
        assert 20 < score["psnr"] < 50
        assert f"{score['psnr']:.2f}" in printed.out
    sheet = Image.open(out / "contact-sheet.png")
    assert [side // evaluation.SHEET_TILE for side in sheet.size] == [10, 2]


def test_a_failed_download_says_what_to_do_and_the_advice_works(photos, capsys, monkeypatch):
    def offline(*args, **named):
        raise ConnectionError

    monkeypatch.setattr(evaluation.timm, "create_model", offline)
    line = ["evaluate", str(photos), "--size", "32", "--count", "1", "-o", str(photos / "report")]
    assert main(line) == 1
    assert "--no-fid" in capsys.readouterr().err
    assert main([*line, "--no-fid"]) == 0
    assert capsys.readouterr().out.startswith("Photos: 1,")


def test_a_folder_without_a_readable_photo_is_an_error(photos, tmp_path, capsys):
    for path in photos.glob("*.png"):
        path.unlink()
    assert main(["evaluate", str(photos), "--no-fid", "-o", str(tmp_path / "out")]) == 1
    assert "none of the photos could be read" in capsys.readouterr().err
