"""What a run tells its user: a progress bar, a JSON-lines log and TensorBoard."""

import json
import logging
import math
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torchvision.utils import make_grid
from tqdm import tqdm

logger = logging.getLogger(__name__)

COLLAPSE_STEPS = 300


class MetricLogger:
    def __init__(self, directory: Path, task_name: str, step: int) -> None:
        self.task_name = task_name
        self.log_path = directory / "log.jsonl"
        self.writer = SummaryWriter(directory / "tensorboard" / task_name, purge_step=step + 1)
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}"
        self.bar = tqdm(total=1, bar_format=layout, mininterval=1, miniters=0, smoothing=0.1)
        self.bar_values: dict[str, float] = {}

    def show_progress(self, step: int, fraction: float) -> None:
        self.bar.set_description_str(f"{self.task_name} step {step}", refresh=False)
        self.bar.update(min(fraction, 1) - self.bar.n)

    def log_metrics(self, step: int, kind: str, metrics: dict[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        record = {"task": self.task_name, "step": step, "kind": kind} | finite
        with self.log_path.open("a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)
        for name, value in metrics.items():
            self.writer.add_scalar(f"{kind}/{name}", value, step)
            if kind == "validation" or name == "crops_per_second":
                self.bar_values[name] = value
        self.bar.set_postfix(self.bar_values, refresh=False)

    def log_preview(self, step: int, rows: Tensor) -> None:
        """`rows` is (samples,columns,3,H,W) in 0..1."""
        grid = make_grid(rows.flatten(0, 1).clamp(0, 1), nrow=rows.shape[1])
        self.writer.add_image("preview", grid, step)

    def close(self) -> None:
        self.bar.close()
        self.writer.close()


class MetricAccumulator:
    """Sums a fixed set of scalars on the device, at one address, until they are collected."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.sums: Tensor | None = None  # the last element is the count

    def add(self, metrics: dict[str, Tensor]) -> None:
        values = [value.detach().float() for value in metrics.values()]
        row = torch.stack([*values, torch.ones_like(values[0])])
        if self.sums is None:
            self.names, self.sums = list(metrics), row
        else:
            self.sums.add_(row)

    def collect_means(self) -> dict[str, float]:
        if self.sums is None:
            return {}
        *sums, count = self.sums.tolist()
        self.sums.zero_()
        return {name: total / count for name, total in zip(self.names, sums, strict=True)}


class CollapseMonitor:
    """Warns of a discriminator whose loss or whose margin stays at zero for `COLLAPSE_STEPS`."""

    def __init__(self) -> None:
        self.collapsed_steps = 0

    def update(self, loss: float, margin: float, step_count: int) -> None:
        previous = self.collapsed_steps
        self.collapsed_steps = previous + step_count if min(loss, abs(margin)) < 1e-3 else 0
        if previous < COLLAPSE_STEPS <= self.collapsed_steps:
            symptom = "never been wrong" if loss < 1e-3 else "scored real and filled images alike"
            logger.warning(
                "The discriminator has collapsed: for %d steps it has %s. Try a %s critic_rate.",
                self.collapsed_steps,
                symptom,
                "lower" if loss < 1e-3 else "different",
            )
