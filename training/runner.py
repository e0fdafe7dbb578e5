"""One `train` command: resolve the run's configuration, build its parts and run its tasks."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..models.checkpoint import BUNDLED, load_checkpoint
from .acceleration import Acceleration, run_eagerly
from .data.archive import DatasetArchive
from .data.dataset import ImageDataset
from .data.loader import BatchLoader
from .data.sampling import compute_stable_hash
from .distributed import DistributedContext, init_distributed
from .features import FeatureNetworks
from .loop import Limits, run_training_loop
from .recipe import BUILT_IN, Recipe, read_recipe
from .run_directory import RunConfig, RunDirectory
from .tasks.detector import DetectorTask
from .tasks.generator import GeneratorTask, get_stage_history

logger = logging.getLogger(__name__)

EXIT_INTERRUPTED = 130


@dataclass(frozen=True)
class TrainArguments:
    """The field names are those of the command's options."""

    photos: Path
    out: Path
    recipe: str | None = None
    steps: int | None = None
    minutes: float | None = None
    schedule_minutes: float | None = None
    save_every: int = 500
    init: str | None = None
    finish: bool = False
    device: str | None = None
    compile: bool | None = None
    cuda_graph: bool = True


def train(arguments: TrainArguments) -> int:
    """Return the exit status."""
    run = RunDirectory(arguments.out)
    with (
        init_distributed(arguments.device) as context,
        run.lock() if context.is_primary else nullcontext(),
    ):
        resolved = resolve_run_config(arguments, run) if context.is_primary else None
        resolved = context.broadcast_object(resolved)
        assert resolved is not None
        is_complete = _run_tasks(arguments, run, context, *resolved)
        if context.is_primary:
            logger.info("Saved %s. The same command resumes.", run.get_checkpoint_path("best"))
    return 0 if is_complete else EXIT_INTERRUPTED


def resolve_run_config(
    arguments: TrainArguments, run: RunDirectory
) -> tuple[RunConfig, Path | None]:
    """The configuration, and the checkpoint to start from if any. A saved run takes precedence."""
    name, init = arguments.recipe or "default", arguments.init
    if init is not None and init != "bundled":
        init = str(Path(init).resolve())
    saved = run.read_config()
    tasks = (GeneratorTask, DetectorTask) if arguments.finish else (GeneratorTask,)
    if saved is not None and any(run.get_state_path(task.name).exists() for task in tasks):
        _check_unchanged(replace(arguments, init=init), saved, run)
        return replace(
            saved, recipe_hash=saved.recipe_hash or _hash_recipe_file(arguments.recipe)
        ), None
    if arguments.finish and init is None:
        raise ValueError(
            f"--finish needs a run that has been trained, or --init, and {arguments.out} has none"
        )
    recipe = read_recipe(name)
    recipe = recipe.replace_sections(minutes=arguments.schedule_minutes or recipe.minutes)
    if init is None:
        return RunConfig(name, recipe, None, _hash_recipe_file(name)), None
    path = BUNDLED if init == "bundled" else Path(init)
    initial = load_checkpoint(path)
    stages = recipe.get_remaining_stages(get_stage_history(initial.provenance))
    sections = {"generator": initial.generator.config, "stages": stages}
    if initial.critic is not None and initial.critic.config.kind == recipe.critic.kind:
        sections["critic"] = initial.critic.config
    try:
        return RunConfig(
            name, recipe.replace_sections(**sections), init, _hash_recipe_file(name)
        ), path
    except ValueError as error:
        raise ValueError(f"recipe {name} does not suit {arguments.init}: {error}") from error


def _hash_recipe_file(name: str | None) -> int | None:
    return (
        None if name is None or name in BUILT_IN else compute_stable_hash(Path(name).read_bytes())
    )


def _check_unchanged(arguments: TrainArguments, saved: RunConfig, run: RunDirectory) -> None:
    def reject(option: str, detail: str) -> ValueError:
        return ValueError(
            f"{option} contradicts {run.path} ({detail}): leave it out to resume, "
            "or choose another --out"
        )

    if arguments.init not in (None, saved.init):
        raise reject("--init", f"it began from {saved.init or 'random weights'}")
    if arguments.schedule_minutes not in (None, saved.recipe.minutes):
        raise reject("--schedule-minutes", f"it began with {saved.recipe.minutes or 'none'}")
    # An upgrade may change a built-in recipe, and with it every file that extends one.
    name = arguments.recipe
    if name is None or (
        name == saved.recipe_name and saved.recipe_hash in (None, _hash_recipe_file(name))
    ):
        return
    requested = read_recipe(name)
    kept: dict[str, object] = {}
    if arguments.schedule_minutes or not requested.minutes:
        kept["minutes"] = saved.recipe.minutes
    if saved.init:
        stages = saved.recipe.stages
        if state := run.read_state(GeneratorTask.name):  # --finish with --init writes none
            stages = requested.get_remaining_stages(state["totals"].get("earlier_stages", []))
        kept |= {
            "generator": saved.recipe.generator,
            "critic": saved.recipe.critic,
            "stages": stages,
        }
    requested = requested.model_copy(update=kept)
    if differing := [key for key, value in requested if value != getattr(saved.recipe, key)]:
        raise reject("--recipe", ", ".join(differing))


def _load_inputs(arguments: TrainArguments, recipe: Recipe) -> tuple[ImageDataset, FeatureNetworks]:
    if arguments.photos.is_file():
        archive = DatasetArchive(arguments.photos)
        return archive.get_dataset(), archive.load_feature_networks(recipe)
    mask_directory = recipe.data.mask_folder
    excluded = [arguments.out, *([Path(mask_directory)] if mask_directory else [])]
    dataset = ImageDataset.from_directory(arguments.photos, recipe.data.photo_side, excluded)
    return dataset, FeatureNetworks(recipe)


def _run_tasks(
    arguments: TrainArguments,
    run: RunDirectory,
    context: DistributedContext,
    config: RunConfig,
    initial_path: Path | None,
) -> bool:
    recipe = config.recipe
    torch.manual_seed(recipe.seed)
    dataset, networks = _load_inputs(arguments, recipe)
    loader = BatchLoader(dataset, recipe, context.device, context.rank)
    logger.info(
        "%d photos to train on, %d held out.", len(loader.names), len(loader.validation_names)
    )
    networks.move_to(context.device, context.dtype)
    has_limit = bool(arguments.steps or arguments.minutes)
    is_timed = bool(recipe.minutes) and not arguments.finish
    limits = Limits(
        arguments.steps, arguments.minutes, is_timed or not has_limit, arguments.save_every
    )

    if not arguments.finish:
        initial = None
        if initial_path:
            with context.broadcast_file(initial_path) as path:
                initial = load_checkpoint(path)
        acceleration = Acceleration.select(context.device, arguments.compile, arguments.cuda_graph)
        task = GeneratorTask(recipe, initial, loader, networks, context, acceleration)
        if context.is_primary:
            run.write_config(config)
        is_complete = run_training_loop(task, run, context, limits)
        if context.is_primary:
            logger.info("%s", task.describe_improvement())
        if not is_complete or has_limit or is_timed or not recipe.finish:
            return is_complete
        del task
    elif initial_path and context.is_primary:
        run.write_config(config)
        run.write_checkpoint(load_checkpoint(initial_path), "best")
        run.wait_for_writes()
    label_network = networks.load_label_network().to(context.device)
    detector_task = DetectorTask(run, recipe, loader, label_network, context)
    with run_eagerly():
        return run_training_loop(detector_task, run, context, limits)
