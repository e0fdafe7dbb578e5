"""Running the trainer in this process, and reading what it wrote."""

import json

import torch
from safetensors.torch import load_file

from progressive_inpaint.training.runner import TrainArguments, train


def run_training(photos, out, **options):
    assert train(TrainArguments(photos, out, **{"recipe": "smoke", "device": "cpu"} | options)) == 0
    return out


def write_recipe(directory, text):
    (directory / "mine.toml").write_text(text)
    return str(directory / "mine.toml")


def read_log(run, kind, task="train"):
    rows = map(json.loads, (run / "log.jsonl").read_text().splitlines())
    return [row for row in rows if row["kind"] == kind and row["task"] == task]


def assert_same_weights(first, second, name="latest"):
    weights = (load_file(run / f"{name}.safetensors") for run in (first, second))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
