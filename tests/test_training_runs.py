"""The trainer as users run it."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_helpers import assert_same_weights, read_log, run_training, write_recipe

import progressive_inpaint
from progressive_inpaint.cli import main
from progressive_inpaint.models import checkpoint
from progressive_inpaint.training import loop, losses, metric_logger
from progressive_inpaint.training.optimization import NetworkOptimizer
from progressive_inpaint.training.recipe import BUILT_IN, read_recipe
from progressive_inpaint.training.run_directory import RunDirectory
from progressive_inpaint.training.tasks.generator import get_stage_history

LAUNCHER = Path(__file__).resolve().parents[1] / "training" / "train.py"


@pytest.fixture(autouse=True)
def capture_info_messages(caplog):
    caplog.set_level("INFO", "progressive_inpaint.training")


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    """Images with a structure that a tiny generator can learn in a few steps."""
    directory, rng = tmp_path_factory.mktemp("stripes"), np.random.default_rng(0)
    for index in range(12):
        columns = rng.integers(40, 215, (1, 20, 3), np.uint8)
        Image.fromarray(columns).resize((64, 40)).save(directory / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def reduced_run(stripes, reduced_recipe, tmp_path_factory):
    return run_training(stripes, tmp_path_factory.mktemp("run"), recipe=reduced_recipe)


def make_command(photos, out, *options):
    return [
        str(LAUNCHER),
        str(photos),
        "--out",
        str(out),
        "--recipe",
        "smoke",
        "--device",
        "cpu",
        *options,
    ]


def start_trainer(photos, out, *options):
    """A trainer in another process, some steps into its run."""
    process = subprocess.Popen([sys.executable, *make_command(photos, out, *options)])
    while not (out / "log.jsonl").exists() or '"step": 21' not in (out / "log.jsonl").read_text():
        assert process.poll() is None
        time.sleep(0.02)
    return process


def test_a_whole_run_leaves_finished_checkpoints_and_logs(photos, tmp_path, picture):
    run = run_training(photos, tmp_path, save_every=30)
    scores = read_log(run, "validation")
    assert [row["step"] for row in scores] == [0, 30, 60]
    best = checkpoint.load_checkpoint(run / "best.safetensors")
    assert best.provenance["validation"]["distance"] == min(row["distance"] for row in scores)
    assert best.detector is not None
    assert read_log(run, "step")[0]["gradient/hole"] > 0
    tags = EventAccumulator(str(run / "tensorboard" / "train")).Reload().Tags()
    assert "validation/distance" in tags["scalars"]
    assert tags["images"] == ["preview"]
    image = picture(40, 40)
    for name in ("best", "latest"):
        inpainter = progressive_inpaint.load(run / f"{name}.safetensors", "cpu")
        assert inpainter.inpaint(image, image[:, 0] > 0.6, grow=0).image.isfinite().all()


def test_a_killed_run_ends_like_an_unbroken_one(photos, tmp_path):
    options = ("--steps", "45", "--save-every", "10")
    process = start_trainer(photos, tmp_path / "broken", *options)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert read_log(tmp_path / "broken", "validation")[-1]["step"] < 45
    runs = (
        run_training(photos, tmp_path / "broken", steps=45),
        run_training(photos, tmp_path / "whole", steps=45),
    )
    assert_same_weights(*runs)


def test_ctrl_c_saves_and_a_second_trainer_is_refused(photos, tmp_path):
    process = start_trainer(photos, tmp_path, "--steps", "100000", "--save-every", "100000")
    try:
        with pytest.raises(ValueError, match="another trainer"):
            run_training(photos, tmp_path, steps=5)
    finally:
        process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert checkpoint.load_checkpoint(tmp_path / "latest.safetensors").provenance["steps"] >= 21


def test_two_processes_stay_in_step_and_resume(photos, tmp_path):
    # Each process ends by writing down its own weights, which the run folder alone cannot show.
    (tmp_path / "record.py").write_text(
        f"""import os, runpy, sys, torch
runpy.run_path({str(LAUNCHER)!r})
from progressive_inpaint.cli import main
from progressive_inpaint.training import runner
run_loop = runner.run_training_loop
def run_and_record(task, run, *rest):
    done = run_loop(task, run, *rest)
    state = task.generator.network.state_dict(), task.critic.network.state_dict()
    torch.save((task.step, *state), run.path / ("rank" + os.environ["RANK"]))
    return done
runner.run_training_loop = run_and_record
sys.exit(main(["train", *sys.argv[2:]]))
"""
    )
    for steps in (6, 12):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        arguments = make_command(photos, tmp_path / "run", "--steps", str(steps))
        subprocess.run(
            [
                sys.executable,
                *torchrun,
                f"--master-port={port}",
                tmp_path / "record.py",
                *arguments,
            ],
            check=True,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
        )
        first, second = (torch.load(tmp_path / "run" / f"rank{rank}") for rank in (0, 1))
        assert first[0] == steps
        torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert [row["step"] for row in read_log(tmp_path / "run", "validation")] == [0, 6, 12]
    assert (
        checkpoint.load_checkpoint(tmp_path / "run" / "latest.safetensors").provenance["images"]
        == 12 * 8
    )


def test_a_run_keeps_its_recipe_and_refuses_another(photos, tmp_path, monkeypatch):
    run = run_training(photos, tmp_path / "run", steps=2)
    other = write_recipe(tmp_path, 'extends = "smoke"\nseed = 5')
    for options in ({"recipe": other}, {"recipe": "paper"}, {"init": "bundled"}):
        with pytest.raises(ValueError, match="contradicts"):
            run_training(photos, run, steps=4, **options)
    whole = run_training(photos, tmp_path / "whole", steps=6)
    monkeypatch.setitem(BUILT_IN, "smoke", BUILT_IN["paper"])  # as if an upgrade had changed it
    run_training(photos, run, steps=4)
    assert_same_weights(run_training(photos, run, steps=6, recipe=None), whole)


def test_a_recipe_file_resumes_after_an_upgrade_but_not_after_an_edit(
    photos, tmp_path, monkeypatch
):
    recipe = write_recipe(tmp_path, 'extends = "smoke"')
    run = run_training(photos, tmp_path / "run", steps=1, recipe=recipe)
    with monkeypatch.context() as patch:
        patch.setitem(BUILT_IN, "smoke", BUILT_IN["paper"])
        run_training(photos, run, steps=2, recipe=recipe)
    with pytest.raises(ValueError, match=r"contradicts .*\(seed\)"):
        run_training(photos, run, recipe=write_recipe(tmp_path, 'extends = "smoke"\nseed = 1'))


def test_checkpoints_in_a_foreign_folder_are_not_overwritten(photos, tmp_path):
    (tmp_path / "best.safetensors").write_bytes(b"precious")
    with pytest.raises(ValueError, match="not a run"):
        run_training(photos, tmp_path, steps=1)
    assert (tmp_path / "best.safetensors").read_bytes() == b"precious"


def test_a_run_survives_having_its_checkpoints_moved_away(photos, tmp_path):
    run = run_training(photos, tmp_path / "run", steps=3)
    for path in run.glob("*.safetensors"):
        path.unlink()
    assert_same_weights(
        run_training(photos, run, steps=6, recipe=None),
        run_training(photos, tmp_path / "whole", steps=6),
    )
    assert (run / "best.safetensors").exists()


def test_broken_files_are_named_and_the_run_folder_is_not_trained_on(photos, tmp_path, caplog):
    directory = shutil.copytree(photos, tmp_path / "photos")
    (directory / "broken.jpg").write_bytes(b"not a photo")
    (directory / "notes.txt").write_text("junk")
    (directory / "run").mkdir()
    Image.new("RGB", (40, 40)).save(directory / "run" / "preview.png")
    run_training(directory, directory / "run", steps=1)
    assert "broken.jpg" in caplog.text
    assert "notes.txt" not in caplog.text
    assert "10 photos to train on, 1 held out" in caplog.text


def test_an_empty_folder_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="no photos in"):
        run_training(tmp_path, tmp_path / "run")


def test_non_finite_steps_are_skipped_and_counted(photos, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(losses, "region_l1_loss", lambda fills, *_: fills[0].sum() * torch.nan)
    scores = read_log(run_training(photos, tmp_path, steps=3), "validation")
    assert scores[-1]["skipped"] == 3
    assert scores[-1]["distance"] == scores[0]["distance"]
    assert "No improvement on step 0" in caplog.text


def test_a_collapsed_discriminator_is_reported(photos, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(metric_logger, "COLLAPSE_STEPS", 3)
    start = checkpoint.load_checkpoint(
        run_training(photos, tmp_path / "a", steps=4) / "best.safetensors"
    )
    assert "has collapsed" not in caplog.text
    for layer in start.critic.from_rgb:
        layer.conv.bias.data.fill_(-1e4)  # its features are all zero
    checkpoint.save_checkpoint(start, tmp_path / "blind.safetensors")
    run_training(photos, tmp_path / "b", steps=4, init=str(tmp_path / "blind.safetensors"))
    assert "discriminator has collapsed" in caplog.text


def test_the_reduced_default_recipe_improves_with_every_loss(reduced_run):
    first, last = read_log(reduced_run, "validation")
    assert (last["step"], last["skipped"]) == (30, 0)
    assert last["distance"] < 0.98 * first["distance"]
    metrics = read_log(reduced_run, "step")[-1]
    terms = ("fill", "coarse", "cosine", "token_cosine", "adversarial", "adversarial_tokens")
    assert all(metrics[name] > 0 for name in (*terms, "critic", "crops_per_second"))


def test_the_reduced_default_recipe_resumes_exactly(
    stripes, reduced_recipe, reduced_run, tmp_path, caplog
):
    run_training(stripes, tmp_path, recipe=reduced_recipe, steps=20)
    assert_same_weights(run_training(stripes, tmp_path, recipe=reduced_recipe), reduced_run)
    distance = read_log(tmp_path, "validation")[0]["distance"]
    assert (
        f"Improved on step 0: the validation distance fell from {distance:.4f}"
        in caplog.messages[-2]
    )


def test_fine_tuning_needs_no_critic_and_moves_the_average(
    stripes, reduced_recipe, reduced_run, tmp_path
):
    trained = checkpoint.load_checkpoint(reduced_run / "latest.safetensors")
    # After this many steps, an average that counted them would be too slow to move.
    bare = checkpoint.Checkpoint(trained.generator, provenance={"steps": 10**6})
    checkpoint.save_checkpoint(bare, tmp_path / "bare.safetensors")
    text = Path(reduced_recipe).read_text().replace("average_steps = 10", "average_steps = 1000")
    options = {"recipe": write_recipe(tmp_path, text), "init": str(tmp_path / "bare.safetensors")}
    run = run_training(stripes, tmp_path / "run", **options)
    before, after = read_log(run, "validation")
    assert before["distance"] == read_log(reduced_run, "validation")[-1]["distance"]
    assert after["distance"] < 1.02 * before["distance"]
    state = RunDirectory(run).read_state("train")
    initial, final, average = (
        torch.cat([x.flatten() for x in weights.values()])
        for weights in (
            trained.generator.state_dict(),
            state["generator"]["network"],
            state["average"],
        )
    )
    assert (average - initial).norm() > 0.8 * (final - initial).norm() > 0
    assert [row["adversarial"] > 0 for row in read_log(run, "step")] == [False, True]


def test_a_schedule_in_minutes_ends_annealed_across_a_resumption(photos, tmp_path, monkeypatch):
    seconds, rates = iter(range(10**6)), []
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    set_rate = NetworkOptimizer.set_learning_rate

    def record_rate(optimizer, rate, step):
        rates.append(rate)
        set_rate(optimizer, rate, step)

    monkeypatch.setattr(NetworkOptimizer, "set_learning_rate", record_rate)
    recipe = write_recipe(tmp_path, 'extends = "smoke"\nstages.final_rate = 1e-9')
    run = run_training(photos, tmp_path / "run", recipe=recipe, schedule_minutes=0.1, steps=2)
    with pytest.raises(ValueError, match="--schedule-minutes contradicts"):
        run_training(photos, run, recipe=recipe, schedule_minutes=5.0)
    run_training(photos, run, recipe=recipe, minutes=1.0)
    assert rates[::2] == pytest.approx([1e-3 * (1 - step / 6) for step in range(6)], rel=1e-4)


@pytest.mark.parametrize("name", ["train", "pack"])
def test_file_names_cannot_drive_the_terminal(photos, tmp_path, capfd, name):
    directory = shutil.copytree(photos, tmp_path / "photos")
    (directory / "\x1b]0;title\x07.jpg").write_bytes(b"not a photo")
    options = ["--steps", "1", "--device", "cpu"] if name == "train" else []
    out = str(tmp_path / "out\x1b[2J")
    assert main([name, str(directory), "--out", out, "--recipe", "smoke", *options]) == 0
    output = "".join(capfd.readouterr())
    assert r"\x1b]0;title\x07.jpg" in output and r"out\x1b[2J" in output
    assert "\x1b" not in output and "\x07" not in output


def test_a_failed_write_is_raised_and_keeps_the_earlier_state(photos, tmp_path, monkeypatch):
    run_training(photos, tmp_path, steps=1)

    def fail(descriptor):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        run_training(photos, tmp_path, steps=2)
    assert RunDirectory(tmp_path).read_state("train")["step"] == 1


def test_init_starts_where_the_checkpoint_ended(photos, tmp_path):
    first = run_training(photos, tmp_path / "first", steps=3)
    second = run_training(
        photos, tmp_path / "second", steps=5, init=str(first / "latest.safetensors")
    )
    assert (
        read_log(second, "validation")[0]["distance"]
        == read_log(first, "validation")[-1]["distance"]
    )
    assert checkpoint.load_checkpoint(second / "latest.safetensors").provenance["steps"] == 8


def test_a_fine_tuning_run_resumes_with_its_checkpoints_moved_away(photos, tmp_path):
    init = str(run_training(photos, tmp_path / "first", steps=1) / "latest.safetensors")
    options = {"init": init, "recipe": write_recipe(tmp_path, 'extends = "smoke"')}
    run = run_training(photos, tmp_path / "run", steps=1, **options)
    for path in run.glob("*.safetensors"):
        path.unlink()
    run_training(photos, run, steps=2, **options)
    assert checkpoint.load_checkpoint(run / "latest.safetensors").provenance["steps"] == 3


def test_init_takes_up_a_longer_recipe_where_the_checkpoint_left_it(photos, tmp_path):
    stages = [
        f"[[stages]]\nsteps = {steps}\ncrop = 32\nbatch = 1\nrate = 1e-3\nlosses.hole = 1\n"
        for steps in (1, 2, 3, 4)
    ]
    init = None
    for count, steps, expected in (1, 1, [1]), (3, 5, [2, 3]), (4, 4, [4]), (2, 2, [2]):
        recipe = write_recipe(tmp_path, 'extends = "smoke"\n' + "".join(stages[:count]))
        for _ in range(2):  # the same command resumes
            run = run_training(photos, tmp_path / str(count), steps=steps, init=init, recipe=recipe)
        assert [stage.steps for stage in RunDirectory(run).read_config().recipe.stages] == expected
        init = str(run / "latest.safetensors")
    made = get_stage_history(checkpoint.load_checkpoint(init).provenance)
    assert [stage["steps"] for stage in made] == [1, 2, 3, 4, 2]
    recipe = write_recipe(
        tmp_path, 'extends = "smoke"\n' + "".join(stages[i] for i in (0, 3, 1, 2))
    )
    with pytest.raises(ValueError, match=r"contradicts .*\(stages\)"):
        run_training(photos, tmp_path / "3", recipe=recipe)


@pytest.mark.parametrize("init", [None, "bundled"])
def test_the_default_recipe_takes_a_step_with_full_size_networks(photos, tmp_path, init):
    text = """extends = "default"
        optimiser.warmup = 1
        features.pretrained = false
        token_features.pretrained = false
        stages.batch = 1
        data = { validation_crops = 1, cached_photos = 64 }"""
    run = run_training(
        photos, tmp_path / "run", steps=1, init=init, recipe=write_recipe(tmp_path, text)
    )
    before, after = read_log(run, "validation")
    assert after["skipped"] == 0 and after["distance"] != before["distance"]
    assert all(value > 0 for key, value in read_log(run, "step")[0].items() if "gradient/c" in key)
    provenance = checkpoint.load_checkpoint(run / "best.safetensors").provenance
    assert provenance["licence"] == ("CC-BY-SA-4.0" if init else None)


@pytest.mark.parametrize("name", ["paper", "dmfn"])
def test_the_papers_take_a_step_with_full_size_networks_and_all_losses(photos, tmp_path, name):
    text = f"""extends = "{name}"
        features.pretrained = false
        generator.side = 64
        stages = {{ batch = 2, crop = 64 }}
        data.validation_crops = 1
        {"critic.side = 64" if name == "dmfn" else ""}"""
    run = run_training(photos, tmp_path / "run", steps=1, recipe=write_recipe(tmp_path, text))
    terms = read_recipe(name).stages[0].get_loss_names()
    assert all(read_log(run, "step")[0][term] for term in terms)
    assert read_log(run, "validation")[-1]["skipped"] == 0


def test_the_detector_task_resumes_exactly(photos, tmp_path):
    text = 'extends = "smoke"\ndata.validation_crops = 2'
    run_training(photos, tmp_path / "broken", steps=2, recipe=write_recipe(tmp_path, text))
    runs = [tmp_path / "broken", shutil.copytree(tmp_path / "broken", tmp_path / "whole")]
    run_training(photos, runs[0], steps=2, finish=True, recipe=None)
    assert_same_weights(
        *(run_training(photos, x, finish=True, recipe=None) for x in runs), name="best"
    )
    assert (
        checkpoint.load_checkpoint(runs[0] / "best.safetensors").provenance["finish"]["steps"] == 4
    )


def test_finish_with_init_trains_only_a_detector_and_resumes(photos, tmp_path):
    recipe = write_recipe(tmp_path, 'extends = "smoke"\ndata.validation_crops = 2')
    options = {"recipe": recipe, "init": "bundled", "finish": True}
    run_training(photos, tmp_path / "run", steps=2, **options)
    run = run_training(photos, tmp_path / "run", **options)
    assert [row["step"] for row in read_log(run, "validation", "finish")] == [0, 2, 4]
    actual, initial = map(
        checkpoint.load_checkpoint, (run / "best.safetensors", checkpoint.BUNDLED)
    )
    assert actual.provenance["finish"]["steps"] == 4
    torch.testing.assert_close(
        actual.generator.state_dict(), initial.generator.state_dict(), rtol=0, atol=0
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_cuda_graph_trains_like_eager_steps(photos, reduced_recipe, tmp_path):
    options = {"recipe": reduced_recipe, "device": "cuda", "compile": False}
    runs = [run_training(photos, tmp_path / str(x), cuda_graph=x, **options) for x in (False, True)]
    expected, actual = (read_log(run, "step")[-1]["fill"] for run in runs)
    assert actual == pytest.approx(expected, rel=0.03)
