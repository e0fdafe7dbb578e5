"""For each stage of a recipe: start-up time, crops a second, and how much of a step is data.

python benchmarks/trainer.py PHOTOS [--recipe default] [--device cuda] [--steps 20]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from progressive_inpaint.training.acceleration import GRAPH_WARMUP_CALLS, Acceleration
from progressive_inpaint.training.data.dataset import ImageDataset
from progressive_inpaint.training.data.loader import BatchLoader
from progressive_inpaint.training.distributed import init_distributed
from progressive_inpaint.training.features import FeatureNetworks
from progressive_inpaint.training.recipe import read_recipe
from progressive_inpaint.training.tasks.generator import GeneratorTask


def measure_seconds(function: Callable[[], object], count: int, device: torch.device) -> float:
    """The total time of `count` calls, until the device is idle."""
    start_time = time.perf_counter()
    for _ in range(count):
        function()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", type=Path, metavar="PHOTOS")
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--device")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    recipe = read_recipe(args.recipe)
    with init_distributed(args.device) as context:
        device = context.device
        dataset = ImageDataset.from_directory(args.photos, recipe.data.photo_side)
        loader = BatchLoader(dataset, recipe, device)
        loader.update(0)
        acceleration = Acceleration.select(device, compile=None, cuda_graph=True)
        print(f"{device}, {context.dtype}, {acceleration}\n")
        print(
            "| Crop | Batch | Start-up, s | Crops a second | Data / step |\n|--:|--:|--:|--:|--:|"
        )
        for stage in recipe.stages:
            networks = FeatureNetworks(recipe)
            networks.move_to(device, context.dtype)
            stage_recipe = recipe.replace_sections(stages=[stage])
            task = GeneratorTask(stage_recipe, None, loader, networks, context, acceleration)
            startup = measure_seconds(task.train_step, GRAPH_WARMUP_CALLS + 1, device)
            seconds = measure_seconds(task.train_step, args.steps, device)
            sample = partial(loader.sample_batch, task.micro_batch_size, stage.crop, task.rng)
            data_seconds = measure_seconds(sample, args.steps * task.accumulation_count, device)
            print(
                f"| {stage.crop} | {stage.batch} | {startup:.0f} "
                f"| {args.steps * stage.batch / seconds:.1f} | {data_seconds / seconds:.3f} |"
            )


if __name__ == "__main__":
    main()
