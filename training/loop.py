"""The one training loop: step, log, validate, save."""

import signal
import time
from collections.abc import Generator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from threading import Event
from typing import Any, Protocol

from torch import Tensor

from .distributed import DistributedContext
from .metric_logger import MetricLogger
from .run_directory import RunDirectory

LOG_INTERVAL = 20


class Task(Protocol):
    name: str
    step: int
    seconds: float  # spent in this loop, over all resumptions; the loop sets it

    def get_progress(self) -> float:
        """The fraction of the schedule that is done."""
        ...

    def train_step(self) -> None: ...

    def collect_metrics(self) -> dict[str, float]:
        """Means since the last call. This is where the host waits for the device."""
        ...

    def validate_and_save(self, run: RunDirectory) -> tuple[dict[str, float], Tensor]:
        """Write checkpoints. Return the scores, and previews as (rows,columns,3,H,W)."""
        ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Limits:
    """Training stops at the first limit that is reached."""

    steps: int | None  # in all
    minutes: float | None  # from now
    stop_at_schedule_end: bool
    save_interval: int

    def get_progress(self, task: Task, elapsed_seconds: float) -> float:
        return max(
            task.step / self.steps if self.steps else 0,
            elapsed_seconds / (60 * self.minutes) if self.minutes else 0,
            task.get_progress() if self.stop_at_schedule_end else 0,
        )


def run_training_loop(
    task: Task, run: RunDirectory, context: DistributedContext, limits: Limits
) -> bool:
    """Resume `task` and train it up to `limits`. Returns False if it was interrupted."""
    state = context.broadcast_object(run.read_state(task.name) if context.is_primary else None)
    if state is not None:
        task.load_state_dict(state)
    with ExitStack() as stack:
        stop_request = stack.enter_context(_catch_stop_signals())
        logger = None
        if context.is_primary:
            logger = stack.enter_context(closing(MetricLogger(run.path, task.name, task.step)))
            stack.callback(run.wait_for_writes)
            if state is None:
                _save(task, run, logger)
        del state
        start_time, earlier_seconds = time.monotonic(), task.seconds
        is_done = limits.get_progress(task, 0) >= 1
        while not is_done:
            task.train_step()
            # All processes use the same clock, so that they change stage and stop together.
            elapsed, is_interrupted = context.all_reduce_max(
                time.monotonic() - start_time, stop_request.is_set()
            )
            task.seconds = earlier_seconds + elapsed
            progress = limits.get_progress(task, elapsed)
            is_done = progress >= 1 or bool(is_interrupted)
            if logger:
                logger.show_progress(task.step, progress)
                if task.step % LOG_INTERVAL == 1 or is_done:
                    logger.log_metrics(task.step, "step", task.collect_metrics())
                if task.step % limits.save_interval == 0 or is_done:
                    _save(task, run, logger)
        return not context.all_reduce_max(stop_request.is_set())[0]


def _save(task: Task, run: RunDirectory, logger: MetricLogger) -> None:
    # The state is written last: after a kill in between, the steps and checkpoints are redone.
    run.wait_for_writes()
    scores, preview = task.validate_and_save(run)
    run.write_state(task.name, task.state_dict())
    logger.log_metrics(task.step, "validation", scores)
    logger.log_preview(task.step, preview)


@contextmanager
def _catch_stop_signals() -> Generator[Event]:
    """Turn SIGINT and SIGTERM into a request to stop after the current step."""
    stop_request = Event()
    signals = (signal.SIGINT, signal.SIGTERM)
    previous_handlers = [signal.signal(number, lambda *_: stop_request.set()) for number in signals]
    try:
        yield stop_request
    finally:
        for number, handler in zip(signals, previous_handlers, strict=True):
            signal.signal(number, handler)
