"""The main task: training the generator, with its critic where a stage asks for one."""

import logging
import math
import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...models.blocks import ResidualBlock
from ...models.checkpoint import Checkpoint, Critic, build_model
from ...models.config import CriticConfig, ProjectedConfig, RetoucherConfig
from ...models.merge import MergeBlock
from ...models.progressive import PixelShuffleSpade
from ...models.transformer import TransformerBlock
from .. import acceleration as accelerate
from ..acceleration import Acceleration
from ..data.loader import BatchLoader
from ..data.sampling import SeededRng
from ..distributed import DistributedContext
from ..features import FeatureNetworks
from ..losses import sum_losses
from ..metric_logger import CollapseMonitor, MetricAccumulator
from ..migrations import migrate_generator_state
from ..optimization import NetworkOptimizer, create_ema, update_ema
from ..recipe import OptimizerConfig, Recipe, Stage
from ..run_directory import RunDirectory
from . import balancing, validation
from .objective import GeneratorBatch, Objective

logger = logging.getLogger(__name__)

MIN_POSITION_SCALE = 0.75  # attention positions are scaled by up to twice this
# Checkpoints get shared, so they omit the paths and directory names of the training machine.
_PRIVATE_RECIPE_KEYS: dict[str, Any] = {
    "features": {"file"},
    "token_features": {"file"},
    "data": {"mask_folder", "folders"},
}
# Attributes that are saved in the state under their own names. The validation set is among them
# so that scores stay comparable when images are added.
_STATE_ATTRIBUTES = (
    *("step", "seconds", "best", "baseline", "totals", "licence", "held_out"),
    *("gradient_norms", "is_critic_new"),
)


def get_stage_history(provenance: dict[str, Any]) -> list[Any]:
    """The stages of every run that led to a checkpoint."""
    return [*provenance.get("earlier_stages", []), *provenance.get("recipe", {}).get("stages", [])]


class GeneratorTask:
    name = "train"

    def __init__(
        self,
        recipe: Recipe,
        initial: Checkpoint | None,
        loader: BatchLoader,
        networks: FeatureNetworks,
        context: DistributedContext,
        acceleration: Acceleration,
    ) -> None:
        self.recipe, self.loader, self.networks = recipe, loader, networks
        self.context, self.acceleration = context, acceleration
        generator = initial.generator if initial else build_model(recipe.generator)
        critic_config = _fit_critic_config(recipe, networks, context.device)
        critic = initial.critic if initial else None
        if critic is None or critic.config != critic_config:
            critic = build_model(critic_config)
        self.critic_network: Critic = critic
        self.is_critic_new = initial is not None and critic is not initial.critic

        # A copy in bf16 would not keep buffers, such as spectral norm's vectors, in fp32.
        self.uses_autocast = any(True for _ in generator.buffers())
        config = recipe.optimiser
        self.generator = NetworkOptimizer(generator, config, context, not self.uses_autocast)
        critic_optimizer = OptimizerConfig(betas=config.critic_betas, warmup=config.warmup)
        self.critic = NetworkOptimizer(self.critic_network, critic_optimizer, context)
        self.critic_network.requires_grad_(False)
        self.ema = create_ema(generator)
        blocks = (ResidualBlock, TransformerBlock, PixelShuffleSpade, MergeBlock)
        acceleration.compile_blocks(self.generator.compute_network, *blocks)
        self.objective = Objective(recipe, networks, self.critic_network, context, acceleration)
        # A CUDA graph reads the default generator's seed again at each replay.
        is_cuda = context.device.type == "cuda"
        default = torch.cuda.default_generators[context.device.index] if is_cuda else None
        self.rng = SeededRng(device=context.device, generator=default)

        provenance = initial.provenance if initial else {}
        self.step, self.seconds = 0, 0.0
        self.best = math.inf  # validation distance
        self.baseline: tuple[int, float] | None = None  # the first validation's step and distance
        self.licence = provenance.get("licence")
        self.retoucher = initial.retoucher if initial else None  # not trained, only passed on
        # Steps and images count through every --init; seconds are those before this run.
        self.totals = {key: provenance.get(key, 0) for key in ("steps", "images", "seconds")}
        self.totals["earlier_stages"] = get_stage_history(provenance)
        self.held_out = loader.sample_validation_set(recipe.generator.side)
        self.gradient_norms: dict[str, float] = {}

        self.stage: Stage | None = None
        self.collapse_monitor = CollapseMonitor()
        self.gradient_metrics: dict[str, float] = {}
        self.last_collection = (0, 0, 0.0)  # step, images and time

    def get_progress(self) -> float:
        return self.recipe.get_progress(self.step, self.seconds)

    def train_step(self) -> None:
        stage, fraction = self.recipe.get_stage(self.step, self.seconds)
        self.loader.update(self.totals["steps"])
        if stage is not self.stage:
            self._start_stage(stage)
        self._set_schedule(stage, fraction)
        for index in range(self.accumulation_count):
            self.rng.reseed(*self.loader.seed_keys, self.totals["steps"], index)
            self.run_micro_batch()
        for optimizer in self.optimizers:
            optimizer.synchronize_gradients()
        self.run_update()
        if balancing.is_measurement_step(self.step):
            self._measure_gradients(stage, fraction)
        self.step += 1
        self.totals["steps"] += 1
        self.totals["images"] += stage.batch * self.context.world_size
        update_ema(self.ema, self.generator.network, self.step, self.recipe.optimiser.average_steps)

    def _start_stage(self, stage: Stage) -> None:
        """Shapes and terms are fixed within a stage, so that its step can be captured."""
        context = self.context
        sample_bytes = accelerate.estimate_sample_bytes(
            self.recipe.generator, stage.crop, context.dtype
        )
        memory = accelerate.ACTIVATION_MEMORY_FRACTION * accelerate.get_memory_bytes(context.device)
        max_size = stage.micro_batch or memory / sample_bytes
        self.micro_batch_size = accelerate.select_micro_batch_size(stage.batch, max_size)
        self.accumulation_count = stage.batch // self.micro_batch_size
        logger.info(
            "Training at %d px, on batches of %d x %d.",
            *(stage.crop, self.accumulation_count, self.micro_batch_size),
        )
        self.stage, self.term_names = stage, self.objective.get_term_names(stage)
        names = dict.fromkeys([*self.term_names, *stage.get_loss_names()])
        self.loss_weights = {name: torch.zeros((), device=context.device) for name in names}
        self.optimizers = [self.generator, *([self.critic] if "adversarial" in names else [])]
        self.metrics = MetricAccumulator()
        self.last_batch: GeneratorBatch | None = None
        self.run_micro_batch = self.acceleration.capture(lambda: self._accumulate_gradients(stage))
        self.run_update = self.acceleration.capture(self._apply_gradients)
        self.last_collection = (self.step, self.totals["images"], time.monotonic())

    def _set_schedule(self, stage: Stage, fraction: float) -> None:
        self.generator.set_learning_rate(stage.get_learning_rate(fraction), self.step)
        self.critic.set_learning_rate(stage.get_critic_learning_rate(fraction), self.step)
        for name, weight in self.loss_weights.items():
            value = balancing.compute_loss_weight(name, stage, fraction, self.gradient_norms)
            if self.is_critic_new and name.startswith("adversarial"):
                # A trained generator should not follow a critic that has not been trained yet.
                value *= min(1, max(0, self.step / self.recipe.optimiser.warmup - 1))
            weight.fill_(value)

    def _accumulate_gradients(self, stage: Stage) -> None:
        """One micro-batch, entirely on the device."""
        count, size, rng = self.micro_batch_size, stage.crop, self.rng
        target, hole = self.loader.sample_batch(count, size, rng)
        noise = rng.normal(count, self.recipe.generator.descriptor.noise_channels, size, size)
        position_scale = rng.log_uniform(MIN_POSITION_SCALE, 2 * MIN_POSITION_SCALE)
        with self.context.autocast(self.uses_autocast):
            output = self.generator.compute_network(target, hole, noise, position_scale)
        max_shift = self.recipe.features.shift
        shift = rng.randint(2 * max_shift + 1, count, 1, 1, 2) - max_shift
        batch = GeneratorBatch(target, hole, output, shift, rng.randint(size // 2 + 1, 2))

        terms, features = self.objective.compute_generator_losses(batch, self.term_names)
        terms = {name: self.loss_weights[name] * term for name, term in terms.items()}
        self.generator.accumulate_gradients(sum_losses(terms.values()) / self.accumulation_count)
        if "adversarial" in terms:
            self.critic_network.requires_grad_(True)
            weight = self.loss_weights.get("consistency")
            critic_terms, margin = self.objective.compute_critic_losses(batch, features, weight)
            self.critic.accumulate_gradients(
                sum_losses(critic_terms.values()) / self.accumulation_count
            )
            self.critic_network.requires_grad_(False)
            terms |= critic_terms | {"margin": margin}
        self.metrics.add(terms)
        self.last_batch = batch.detach()

    def _apply_gradients(self) -> None:
        for optimizer in self.optimizers:
            optimizer.apply_gradients()

    def _measure_gradients(self, stage: Stage, fraction: float) -> None:
        assert self.last_batch is not None
        norms = balancing.measure_gradient_norms(
            self.objective, self.last_batch, self.term_names, self.context
        )
        for name, norm in norms.items():
            # Every term is a mean over samples, so this makes it independent of their count.
            norm *= self.micro_batch_size
            if math.isfinite(norm):
                self.gradient_norms[name] = (self.gradient_norms.get(name, norm) + norm) / 2
            weight = balancing.compute_loss_weight(name, stage, fraction, self.gradient_norms)
            self.gradient_metrics[f"gradient/{name}"] = weight * norm

    def collect_metrics(self) -> dict[str, float]:
        metrics, self.gradient_metrics = self.metrics.collect_means() | self.gradient_metrics, {}
        step, image_count, start_time = self.last_collection
        self.last_collection = (self.step, self.totals["images"], now := time.monotonic())
        if "margin" in metrics:
            loss = metrics["critic"] + metrics.get("critic_pixels", 0)
            self.collapse_monitor.update(loss, metrics["margin"], self.step - step)
        return metrics | {
            "gradient_norm": self.generator.gradient_norm.item(),
            "crops_per_second": (self.totals["images"] - image_count) / max(now - start_time, 1e-9),
            "seconds": self.seconds,
        }

    def validate_and_save(self, run: RunDirectory) -> tuple[dict[str, float], Tensor]:
        generator: Any = self.ema.module
        images, holes = (tensor.to(self.context.device) for tensor in self.held_out)
        with accelerate.run_eagerly():
            scores = validation.compute_scores(generator, self.networks.features, images, holes)
            preview = validation.render_preview(
                generator, self.critic_network, images[:6], holes[:6]
            )
        provenance = self.totals | {
            "seconds": self.totals["seconds"] + self.seconds,
            "recipe": self.recipe.model_dump(mode="json", exclude=_PRIVATE_RECIPE_KEYS),
            "validation": scores,
            "torch": torch.__version__,
            "licence": self.licence,
        }
        self.baseline = self.baseline or (self.step, scores["distance"])
        names = ["latest"]
        if scores["distance"] < self.best or not run.get_checkpoint_path("best").exists():
            self.best, names = scores["distance"], ["best", "latest"]
        run.write_checkpoint(
            Checkpoint(generator, self.critic_network, None, provenance, self.retoucher), *names
        )
        if skipped := int(self.generator.skipped_count + self.critic.skipped_count):
            logger.warning("%d updates so far were not finite and were skipped.", skipped)
        return scores | {"best": self.best, "skipped": skipped}, preview

    def describe_improvement(self) -> str:
        assert self.baseline is not None
        step, distance = self.baseline
        if self.best < distance:
            return (
                f"Improved on step {step}: the validation distance fell from {distance:.4f} to "
                f"{self.best:.4f} ({1 - self.best / distance:.1%})."
            )
        return (
            f"No improvement on step {step}: the best validation distance is still {distance:.4f}. "
            "Train for longer, on more photos, or at a lower rate."
        )

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STATE_ATTRIBUTES} | {
            "generator": self.generator.state_dict(),
            "critic": self.critic.state_dict(),
            "average": self.ema.module.state_dict(),
            "retoucher": self.retoucher
            and (self.retoucher.config.widths, self.retoucher.state_dict()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = migrate_generator_state(state, self.generator.network, self.critic.network)
        self.generator.load_state_dict(state["generator"])
        self.critic.load_state_dict(state["critic"])
        self.ema.module.load_state_dict(state["average"])
        if state.get("retoucher"):
            widths, weights = state["retoucher"]
            self.retoucher = retoucher = build_model(RetoucherConfig(widths=widths))
            retoucher.load_state_dict(weights)
        for name in _STATE_ATTRIBUTES:
            setattr(self, name, state[name])


@torch.no_grad()
def _fit_critic_config(
    recipe: Recipe, networks: FeatureNetworks, device: torch.device
) -> CriticConfig:
    """The recipe's critic. A projected one takes its input channels from the feature networks."""
    config = recipe.critic_config
    if not isinstance(config, ProjectedConfig):
        return config
    with accelerate.run_eagerly():
        maps = networks.features(torch.zeros(1, 3, 128, 128, device=device))[
            : len(config.widths) + 1
        ]
    if [x.shape[3] << index for index, x in enumerate(maps)] != [maps[0].shape[3]] * (
        len(config.widths) + 1
    ):
        raise ValueError(
            f"the projected critic needs {len(config.widths) + 1} features.layers, each half the "
            f"size of the one before; at 128 px their sizes are {[x.shape[3] for x in maps]}"
        )
    tokens = networks.tokens
    token_channels = (tokens.network.embed_dim,) * len(tokens.layers) if tokens else ()
    feature_channels = tuple(x.shape[1] for x in maps)
    return replace(config, feature_channels=feature_channels, token_channels=token_channels)
