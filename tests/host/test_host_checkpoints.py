"""The loader node: search paths, cache invalidation, and errors for invalid files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from comfy_server import make_confidence_node, make_fill_node, make_loader_node, make_node
from PIL import Image
from prepare import ROOT
from safetensors.torch import save_file

from progressive_inpaint.models.checkpoint import BUNDLED

EXTRA_CHECKPOINTS = os.environ.get("PROGRESSIVE_INPAINT_EXTRA_CHECKPOINTS", "").split(os.pathsep)


@pytest.fixture
def checkpoint_directory(server):
    path = server.base_directory / "models" / "progressive_inpaint"
    path.mkdir(exist_ok=True)
    return path


@pytest.fixture
def run_with_checkpoint(server, sample_image, hole_mask):
    graph = {
        "image": server.make_source_node(sample_image),
        "mask": server.make_source_node(hole_mask),
        "fill": make_fill_node(),
        "check": make_confidence_node(image=["fill", 0]),
        "result": make_node("ProbeSink", value=["fill", 0]),
        "score": make_node("ProbeSink", value=["check", 3]),
    }
    return lambda *widgets: server.run(graph | {"load": make_loader_node(*widgets)})


@pytest.fixture(scope="module")
def training_run_directory(tmp_path_factory):
    """The directory of a real, short training run."""
    image_directory, run = (
        tmp_path_factory.mktemp("photos"),
        tmp_path_factory.mktemp("training") / "run",
    )
    source_image = Image.open(ROOT / "examples" / "photos" / "lighthouse.jpg")
    for i in range(12):
        source_image.crop((70 * i, 40 * i, 70 * i + 256, 40 * i + 256)).save(
            image_directory / f"{i}.jpg"
        )
    trainer = [sys.executable, ROOT / "training" / "train.py", image_directory, "--out", run]
    subprocess.run([*trainer, "--recipe", "smoke", "--steps", "4", "--device", "cpu"], check=True)
    return run


def list_checkpoint_options(server):
    info = server.get("/object_info/ProgressiveInpaintLoad").json()["ProgressiveInpaintLoad"]
    return info["input"]["required"]["checkpoint"][1]["options"]


def test_new_files_are_listed_without_a_restart(server, checkpoint_directory, run_with_checkpoint):
    before = list_checkpoint_options(server)
    (checkpoint_directory / "mine").mkdir()
    shutil.copy(BUNDLED, checkpoint_directory / "mine" / "café.SafeTensors")
    shutil.copy(BUNDLED, server.base_directory / "extra-models" / "elsewhere.safetensors")
    (checkpoint_directory / "notes.txt").touch()
    (checkpoint_directory / "pickled.pth").touch()

    added = {os.path.join("mine", "café.SafeTensors"), "elsewhere.safetensors"}
    assert list_checkpoint_options(server)[0] == "bundled"
    assert set(list_checkpoint_options(server)) - set(before) == added
    expected = server.load_sink_value(run_with_checkpoint("bundled"), "result")
    for name in added:
        assert torch.equal(server.load_sink_value(run_with_checkpoint(name), "result"), expected)


def test_overwritten_file_is_read_again_and_an_untouched_one_is_not(
    server, checkpoint_directory, run_with_checkpoint, training_run_directory
):
    shutil.copy(BUNDLED, checkpoint_directory / "growing.safetensors")
    first = server.load_sink_value(run_with_checkpoint("growing.safetensors"), "result")
    assert {"load", "fill"} <= run_with_checkpoint("growing.safetensors").cached
    shutil.copy(
        training_run_directory / "latest.safetensors", checkpoint_directory / "growing.safetensors"
    )
    assert not torch.equal(
        server.load_sink_value(run_with_checkpoint("growing.safetensors"), "result"), first
    )


@pytest.mark.parametrize(
    "name", ["latest.safetensors", "best.safetensors", *filter(None, EXTRA_CHECKPOINTS)]
)
def test_trained_checkpoint_opens_as_it_is(
    server, checkpoint_directory, run_with_checkpoint, training_run_directory, sample_image, name
):
    shutil.copy(
        Path(name) if name in EXTRA_CHECKPOINTS else training_run_directory / name,
        checkpoint_directory / "trained.safetensors",
    )
    run = run_with_checkpoint("trained.safetensors")
    output_image = server.load_sink_value(run, "result")
    assert "load" not in run.cached
    assert output_image.isfinite().all()
    assert not torch.equal(output_image, sample_image)
    assert 0 <= server.load_sink_value(run, "score") <= 1


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.write_bytes(BUNDLED.read_bytes()[:100_000]), "damaged"),
        (lambda path: save_file({"weight": torch.ones(2)}, path), "not a Progressive Inpaint"),
    ],
    ids=["truncated", "another model"],
)
def test_bad_checkpoint_error_names_the_file_and_the_cause(
    checkpoint_directory, run_with_checkpoint, write, cause
):
    write(checkpoint_directory / "bad.safetensors")
    run = run_with_checkpoint("bad.safetensors")
    assert run.get_message("execution_error")["node_id"] == "load"
    assert "bad.safetensors" in run.error
    assert cause in run.error


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_close_to_fp32(server, run_with_checkpoint, precision):
    exact, half = (
        server.load_sink_value(run_with_checkpoint("bundled", p), "result")
        for p in ("fp32", precision)
    )
    assert 0 < (half - exact).abs().mean() < 0.01
