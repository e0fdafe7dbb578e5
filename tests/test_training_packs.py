"""Packs, and the files that earlier releases wrote."""

import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from training_helpers import read_log, run_training, write_recipe

import progressive_inpaint
from progressive_inpaint.models.checkpoint import load_checkpoint
from progressive_inpaint.training.data import archive
from progressive_inpaint.training.data.archive import DatasetArchive, get_part_path, write_pack
from progressive_inpaint.training.data.loader import BatchLoader
from progressive_inpaint.training.features import FeatureNetworks
from progressive_inpaint.training.optimization import NetworkOptimizer
from progressive_inpaint.training.recipe import read_recipe
from progressive_inpaint.training.run_directory import RunDirectory

RELEASED = Path(__file__).with_name("released") / "fa7915c"  # never regenerate these files
PART_BYTES = 3000


@pytest.fixture
def tiny_recipe(tmp_path):
    """Its feature network takes under 3 kB."""
    return read_recipe(write_recipe(tmp_path, 'extends = "smoke"\nfeatures.layers = ["conv1.2"]'))


def list_parts(path):
    return [
        get_part_path(path, index) for index in range(len(list(path.parent.glob(f"{path.name}*"))))
    ]


def test_exported_weights_include_the_label_network(tiny_recipe):
    finish = tiny_recipe.finish.model_copy(update={"features": tiny_recipe.features})
    recipe = tiny_recipe.replace_sections(finish=finish)
    weights = FeatureNetworks(recipe).export_weights()
    # The network is randomly initialized, so two are equal only if both load `weights`.
    first, second = (FeatureNetworks(recipe, weights).load_label_network() for _ in range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict())


def test_parts_fit_their_size_and_hold_every_image(photos, tmp_path, tiny_recipe):
    pack = tmp_path / "photos.pack"
    assert "10 of 10" in write_pack(photos, pack, tiny_recipe, PART_BYTES)
    assert len(list_parts(pack)) > 3
    assert all(part.stat().st_size <= PART_BYTES for part in list_parts(pack))
    dataset = DatasetArchive(pack).get_dataset()
    assert [dataset.read(name).shape[2] for name in dataset.names] == [3] * 10
    with pytest.raises(ValueError, match="later part"):
        DatasetArchive(list_parts(pack)[1])
    write_pack(photos, pack, tiny_recipe, PART_BYTES, max_part_count=3)
    assert len(list_parts(pack)) == 3
    assert 0 < len(DatasetArchive(pack).get_dataset().names) < 10


def test_parts_join_as_they_arrive(photos, tmp_path, tiny_recipe, monkeypatch):
    monkeypatch.setattr(archive, "POLL_SECONDS", 0)
    pack, older = tmp_path / "photos.pack", tmp_path / "older.pack"
    for path in pack, older:
        write_pack(photos, path, tiny_recipe, PART_BYTES)
    parts = {path: path.read_bytes() for path in list_parts(pack)[-2:]}
    (stale, _), (partial, content) = parts.items()
    stale.write_bytes(list_parts(older)[-2].read_bytes())
    partial.write_bytes(content[:-5])
    dataset = DatasetArchive(pack).get_dataset()
    loader = BatchLoader(dataset, tiny_recipe, torch.device("cpu"))
    loader.update(0)
    assert dataset.pending_count >= 2
    assert loader.cache.weights.count_nonzero() == len(loader.names) <= 7
    for path, content in parts.items():
        path.write_bytes(content)
    deadline = time.monotonic() + 30
    while loader.cache.weights.count_nonzero() < 8:
        assert time.monotonic() < deadline
        loader.update(1)
    assert not set(loader.names) & set(loader.validation_names)


def test_both_feature_networks_span_parts_and_are_waited_for(photos, tmp_path, reduced_recipe):
    recipe, pack = read_recipe(reduced_recipe), tmp_path / "photos.pack"
    torch.manual_seed(0)
    write_pack(photos, pack, recipe, 400_000)
    delayed = get_part_path(pack, 1).rename(tmp_path / "delayed")
    threading.Timer(0.3, delayed.rename, [get_part_path(pack, 1)]).start()
    actual = DatasetArchive(pack).load_feature_networks(recipe).export_weights()
    torch.manual_seed(0)
    torch.testing.assert_close(actual, FeatureNetworks(recipe).export_weights(), rtol=0, atol=0)
    assert any(name.startswith("tokens.") for name in actual)


def test_a_pack_trains_with_no_network(photos, tmp_path, monkeypatch):
    pack = tmp_path / "photos.pack"
    write_pack(photos, pack, read_recipe("smoke"), 2**20)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    recipe = write_recipe(tmp_path, 'extends = "smoke"\nfeatures.pretrained = true')
    for _ in range(2):
        run = run_training(pack, tmp_path / "run", recipe=recipe, minutes=1e-3)
    start, first, second = (row["step"] for row in read_log(run, "validation"))
    assert start < first < second
    with pytest.raises(ValueError, match="pack again"):
        run_training(pack, tmp_path / "other", recipe="default")


@pytest.mark.parametrize("name", ["photos.pack", "photos.pack.2"])
def test_packing_overwrites_nothing_but_a_pack(photos, tmp_path, tiny_recipe, name):
    (tmp_path / name).write_bytes(b"precious")
    with pytest.raises(ValueError, match="photo pack"):
        write_pack(photos, tmp_path / "photos.pack", tiny_recipe, PART_BYTES)
    assert (tmp_path / name).read_bytes() == b"precious"


@pytest.mark.parametrize("name", ["train", "retouch", "finish"])
def test_a_format_1_run_resumes_from_its_pack(tmp_path, monkeypatch, name):
    run = shutil.copytree(RELEASED / f"stopped-in-{name}", tmp_path / "run")
    monkeypatch.chdir(RELEASED)
    run_training(Path("photos.pack"), run, recipe="tiny.toml")
    assert [row["step"] for row in read_log(run, "validation")] == ([6] if name == "train" else [])
    assert [row["step"] for row in read_log(run, "validation", "finish")] == (
        [4] if name == "finish" else [0, 4]
    )
    assert load_checkpoint(run / "best.safetensors").provenance["finish"]["steps"] == 4


@pytest.mark.parametrize("name", ["stopped-in-train", "older-smoke-run"])
def test_a_format_1_run_keeps_its_weights_momentum_and_score(photos, tmp_path, monkeypatch, name):
    monkeypatch.setattr(NetworkOptimizer, "apply_gradients", lambda optimizer: None)
    run = RunDirectory(shutil.copytree(RELEASED / name, tmp_path / "run"))
    before = run.read_state("train")
    run_training(photos, run.path, recipe=None, steps=before["step"] + 1)
    after = run.read_state("train")
    torch.testing.assert_close(
        after["generator"]["network"], before["generator"]["network"], atol=0, rtol=0
    )
    assert after["generator"]["update_count"] == before["step"]
    moments = before["generator"]["optimiser"]["state"].values()
    old = torch.cat([x.get("exp_avg", x.get("momentum_buffer")).flatten() for x in moments])
    momentum = after["generator"]["momentum"]
    new = torch.cat([momentum[key].flatten() for key in after["generator"]["network"]])
    assert torch.equal(old, new)
    # The validation crops are stored, and the random feature network follows from the seed.
    assert read_log(run.path, "validation")[0]["distance"] == pytest.approx(
        before["best"], rel=0.05
    )


@pytest.mark.parametrize(
    "path", sorted(RELEASED.glob("*/*.safetensors")), ids=lambda x: x.parent.name
)
def test_a_format_1_checkpoint_fills(path, picture):
    image, mask = picture(64, 64), torch.zeros(64, 64)
    mask[20:40, 20:40] = 1
    fill = progressive_inpaint.load(path, "cpu", "fp32").inpaint(image, mask, detail=False).image
    assert 0 < (fill - image).abs().mean() < 0.02


def test_fine_tuning_keeps_a_format_1_retoucher_across_a_resumption(photos, tmp_path):
    initial = RELEASED / "stopped-in-finish" / "best.safetensors"
    for steps in 1, 2:
        run_training(photos, tmp_path, init=str(initial), steps=steps)
    actual, expected = (
        load_checkpoint(x).retoucher for x in (tmp_path / "latest.safetensors", initial)
    )
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
