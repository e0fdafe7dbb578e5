"""A run directory: its lock, its configuration, its state files and its checkpoints."""

import json
import pickle
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from filelock import FileLock, Timeout
from torch.utils._pytree import tree_map_only

from ..files.atomic import write_atomically
from ..models.checkpoint import Checkpoint, serialize_checkpoint
from .migrations import STATE_VERSION
from .recipe import Recipe, parse_recipe


@dataclass(frozen=True)
class RunConfig:
    """What a run was started with, and must keep. The field names are keys of `run.json`."""

    recipe_name: str
    recipe: Recipe
    init: str | None
    recipe_hash: int | None  # of the recipe file's content; format 1 has none


class RunDirectory:
    """State files and checkpoints are written in order, in a background thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._config_path = path / "run.json"
        self._writer = ThreadPoolExecutor(1)
        self._writes: list[Future[None]] = []

    @contextmanager
    def lock(self) -> Generator[None]:
        """The operating system releases the lock however this process ends."""
        if not self._config_path.exists() and any(self.path.glob("*.safetensors")):
            raise ValueError(f"{self.path} holds checkpoints but is not a run; choose another")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / "lock").acquire(blocking=False)
        except Timeout:
            raise ValueError(f"another trainer is using {self.path}") from None
        with lock:
            yield

    def read_config(self) -> RunConfig | None:
        if not self._config_path.exists():
            return None
        try:
            saved = json.loads(self._config_path.read_text("utf-8-sig"))
            if saved["format_version"] > STATE_VERSION:
                raise ValueError("made by a newer release; update the pack")
            recipe = parse_recipe(saved["recipe"])
            return RunConfig(saved["recipe_name"], recipe, saved["init"], saved.get("recipe_hash"))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"cannot resume from {self._config_path}: {error}") from error

    def write_config(self, config: RunConfig) -> None:
        saved = vars(config) | {"recipe": config.recipe.model_dump(mode="json")}
        with write_atomically(self._config_path) as temporary:
            temporary.write_text(json.dumps({"format_version": STATE_VERSION} | saved, indent=1))

    def get_state_path(self, task_name: str) -> Path:
        return self.path / f"{task_name}.state"

    def read_state(self, task_name: str) -> dict[str, Any] | None:
        path = self.get_state_path(task_name)
        try:
            return torch.load(path, "cpu", weights_only=True) if path.exists() else None
        except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"{path} is damaged; start a new run with --init") from error

    def write_state(self, task_name: str, state: dict[str, Any]) -> None:
        snapshot = tree_map_only(torch.Tensor, lambda x: x.to("cpu", copy=True), state)
        snapshot["version"] = STATE_VERSION
        self._write(self.get_state_path(task_name), lambda file: torch.save(snapshot, file))

    def get_checkpoint_path(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def write_checkpoint(self, checkpoint: Checkpoint, *names: str) -> None:
        content = serialize_checkpoint(checkpoint)
        for name in names:
            self._write(self.get_checkpoint_path(name), lambda file: file.write(content))

    def wait_for_writes(self) -> None:
        """Raises the error of a write that failed."""
        writes, self._writes = self._writes, []
        for write in writes:
            write.result()

    def _write(self, path: Path, write_content: Callable[[BinaryIO], object]) -> None:
        previous = self._writes[-1] if self._writes else None

        def write() -> None:
            if previous:
                previous.result()  # a state must not get ahead of a checkpoint that failed
            with write_atomically(path) as temporary, temporary.open("wb") as file:
                write_content(file)

        self._writes.append(self._writer.submit(write))
