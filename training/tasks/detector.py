"""The last task: training the confidence detector on the pipeline's fills, and calibrating it."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ... import load
from ...models.checkpoint import BUNDLED, build_model, load_checkpoint, load_for_inference
from ...models.detector import DenseDetector, build_detector_inputs, build_detector_pyramid
from ...models.pyramid import resize_like
from ..data.cache import ImageCache
from ..data.degradation import apply_invisible_perturbation
from ..data.loader import BatchLoader
from ..data.sampling import SeededRng
from ..distributed import DistributedContext
from ..features import FeatureExtractor
from ..losses import sum_losses, weighted_mean
from ..metric_logger import MetricAccumulator
from ..migrations import migrate_detector_state
from ..optimization import NetworkOptimizer, create_ema, update_ema
from ..recipe import Recipe
from ..run_directory import RunDirectory
from .detector_data import VIEW_CHANNELS, DetectorSampler, ReplayBuffer, select_view

MAX_FALSE_POSITIVE_RATE = 0.005  # of the validation images; photos from elsewhere have more
MASKED_MARGIN = 0.5  # logits; a fill with a label of one half still looks right
PAIR_FRACTION = 0.25  # of a batch: invisibly perturbed copies of other samples in it
# Of the other samples: the pipeline's fills, synthetic artifacts and untouched images.
SOURCE_FRACTIONS = (0.44, 0.36, 0.2)
MASK_PROBABILITIES = (0.25, 0.1, 0.35)  # that a sample of each source comes with its mask
# Noise may change the map of a smear whose mask is unknown: missing grain is what shows it.
MASKED_CONSISTENCY_WEIGHT, UNMASKED_CONSISTENCY_WEIGHT = 14.0, 1.0
MASKED_WEIGHT = 3.0  # of a pixel in a known hole, whose loss is only the error of a regression
REDUCED_FRACTION, REDUCED_SCALE = 0.25, 2 / 3  # of the steps, which run on smaller images


def predict_mosaic(detector: Any, views: Tensor, rng: SeededRng) -> list[Tensor]:
    """Return the logits at each level for `views` (B,5,S,S).

    In a lone crop every pixel is near a border, so the crops form one mosaic. The detector can
    tell where its borders are, so they are shuffled.
    """
    count, order = len(views), rng.uniform(0, 1, len(views)).argsort()
    row_count = max(n for n in range(1, math.isqrt(count) + 1) if count % n == 0)
    grid = {"y": row_count, "x": count // row_count}
    images, holes, _ = views[order].split(VIEW_CHANNELS, 1)
    levels = build_detector_inputs(images, holes, detector.config)
    maps = detector([rearrange(x, "(y x) c h w -> 1 c (y h) (x w)", **grid) for x in levels]).maps
    return [rearrange(x, "1 c (y h) (x w) -> (y x) c h w", **grid)[order.argsort()] for x in maps]


def compute_detector_losses(
    detector: Any, views: Tensor, pair_count: int, rng: SeededRng
) -> dict[str, Tensor]:
    """Return the losses on `views` (B,5,S,S), and on perturbed copies of the first `pair_count`."""
    copies = views[:pair_count].clone()
    for image in copies[:, :3].split(1):
        image.copy_(apply_invisible_perturbation(image, rng))
    views = torch.cat([views, copies])
    maps = predict_mosaic(detector, views, rng)
    holes, labels = zip(
        *(x.split(1, 1) for x in build_detector_pyramid(views[:, 3:], detector.config)), strict=True
    )
    finest, *coarser = (
        F.binary_cross_entropy_with_logits(logits, 1 - label, 1 + (MASKED_WEIGHT - 1) * hole)
        for logits, hole, label in zip(maps, holes, labels, strict=True)
    )
    difference = (maps[0][:pair_count].sigmoid() - maps[0][-pair_count:].sigmoid()).abs()
    weights = UNMASKED_CONSISTENCY_WEIGHT + MASKED_CONSISTENCY_WEIGHT * holes[0][:pair_count]
    return {
        "pixels": finest,
        "levels": 0.1 * sum_losses(coarser),
        "consistency": PAIR_FRACTION * (weights * difference).mean(),
    }


def fit_platt_scaling(
    detector: DenseDetector, scores: Tensor, targets: Tensor, real: Tensor
) -> None:
    """Fold into the finest map the slope and offset that make `scores` the logits of `targets`.

    Outside a mask, the offset is then raised until few of the `real` scores are below zero.
    Inside one, it is raised by `MASKED_MARGIN`.
    """
    line = torch.tensor([1.0, 0.0], requires_grad=True)
    solver = torch.optim.LBFGS([line], max_iter=30, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        solver.zero_grad()
        value = F.binary_cross_entropy_with_logits(line[0] * scores + line[1], targets)
        value.backward()
        return value

    solver.step(loss)
    slope, offset = line.tolist()
    slope = max(slope, 0.1)
    margin = max(0, -slope * float(real.quantile(MAX_FALSE_POSITIVE_RATE)) - offset)
    head = detector.to_confidence[0]
    assert isinstance(head, nn.Conv2d) and head.bias is not None
    with torch.no_grad():
        head.weight.mul_(slope)
        head.bias.mul_(slope).add_(offset + margin)
        if detector.config.hints:
            detector.masked_offset.mul_(slope).add_(MASKED_MARGIN - margin)


def copy_bundled_weights(detector: DenseDetector) -> None:
    """Start `detector` from the bundled one, unless it has another shape."""
    bundled, config = load_for_inference(BUNDLED, roles=["detector"])["detector"], detector.config
    # `input_stride` changes no weight's shape, and the hints are the last input channels.
    hints = config.hints and bundled.config.hints
    if replace(bundled.config, input_stride=config.input_stride, hints=hints) == config:
        source = bundled.state_dict()
        for name, weight in detector.state_dict().items():
            weight.copy_(source[name][*map(slice, weight.shape)])


class DetectorTask:
    """Trains a detector on fills by the run's best generator, and adds it to that checkpoint."""

    name = "finish"

    def __init__(
        self,
        run: RunDirectory,
        recipe: Recipe,
        loader: BatchLoader,
        features: FeatureExtractor,
        context: DistributedContext,
    ) -> None:
        if recipe.finish is None:
            raise ValueError("this run's recipe has no [finish] section")
        self.recipe, self.config, self.loader, self.context = recipe, recipe.finish, loader, context
        with context.broadcast_file(run.get_checkpoint_path("best")) as path:
            self.best, inpainter = load_checkpoint(path), load(path, context.device)
        detector = build_model(replace(self.config.detector, spectral_norm=False))
        if self.config.from_bundled:
            copy_bundled_weights(detector)
        self.optimizer = NetworkOptimizer(detector, recipe.optimiser, context)
        self.ema = create_ema(detector)
        self.sampler = DetectorSampler(inpainter, features, loader, self.config.crop)
        self.fills = self._create_replay_buffer(self.sampler.sample_fill, self.config.fill_every)
        self.artifacts = self._create_replay_buffer(self.sampler.sample_artifact, 1)
        self.metrics = MetricAccumulator()
        self.step, self.seconds = 0, 0.0

    def get_progress(self) -> float:
        return self.step / self.config.steps

    def train_step(self) -> None:
        config, sampler, cache = self.config, self.sampler, self.loader.cache
        self.loader.update(self.step)
        rng = self._create_rng(self.context.rank, self.step)
        pair_count = max(1, round(PAIR_FRACTION * config.batch))
        sources = (
            partial(rng.host.choice, self.fills.update(self.step)),
            partial(rng.host.choice, self.artifacts.update(self.step)),
            partial(sampler.sample_untouched, cache, rng),
        )
        # The first view has a perturbed copy. It is a masked fill, whose score must be stable.
        views = [select_view(sources[0](), config.detector.hints, rng)]
        for index in rng.host.choices(range(3), SOURCE_FRACTIONS, k=config.batch - pair_count - 1):
            views.append(select_view(sources[index](), self._get_mask_probability(index), rng))
        batch = torch.cat(views)
        multiple = config.detector.size_multiple
        if rng.host.random() < REDUCED_FRACTION:  # as in the overview of a large image
            size = math.ceil(REDUCED_SCALE * config.crop / multiple) * multiple
            batch = F.interpolate(batch, size, mode="bilinear", antialias=True)
        with self.context.autocast():
            terms = compute_detector_losses(self.optimizer.network, batch, pair_count, rng)
        self.optimizer.set_learning_rate(
            config.rate * max(0.03, 1 - self.get_progress()), self.step
        )
        self.optimizer.accumulate_gradients(sum_losses(terms.values()))
        self.optimizer.synchronize_gradients()
        self.optimizer.apply_gradients()
        self.step += 1
        update_ema(self.ema, self.optimizer.network, self.step, self.recipe.optimiser.average_steps)
        self.metrics.add(terms)

    def collect_metrics(self) -> dict[str, float]:
        return self.metrics.collect_means()

    def validate_and_save(self, run: RunDirectory) -> tuple[dict[str, float], Tensor]:
        views, real = self._validation_set
        images, _, labels = views.split(VIEW_CHANNELS, 1)
        detector: Any = copy.deepcopy(self.ema.module)
        targets = 1 - labels
        outputs = (self._predict(detector, views), targets, self._predict(detector, real))
        fit_platt_scaling(detector, *(maps[..., ::4, ::4].flatten().cpu() for maps in outputs))
        scores = self._predict(detector, views)
        metrics = {
            "loss": F.binary_cross_entropy_with_logits(scores, targets).item(),
            "caught": weighted_mean((scores < 0).float(), labels).item(),
        }
        if self.step:
            provenance = self.best.provenance | {self.name: metrics | {"steps": self.step}}
            run.write_checkpoint(
                replace(self.best, detector=detector, provenance=provenance), "best"
            )
        maps = (x.expand_as(images) for x in (scores.sigmoid(), targets))
        rows = torch.stack([images, *maps], 1)
        return metrics, rows[:: max(1, len(rows) // 8)]

    def state_dict(self) -> dict[str, Any]:
        return {
            "detector": self.optimizer.state_dict(),
            "average": self.ema.module.state_dict(),
            "step": self.step,
            "against": self.best.provenance.get("steps"),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """If the best generator has changed, the weights are kept and the schedule restarts."""
        state = migrate_detector_state(state, self.optimizer.network)
        self.optimizer.load_state_dict(state["detector"])
        self.ema.module.load_state_dict(state["average"])
        self.step = state["step"] if state["against"] == self.best.provenance.get("steps") else 0

    def _create_rng(self, *keys: object) -> SeededRng:
        return SeededRng(self.recipe.seed, self.name, *keys, device=self.context.device)

    def _create_replay_buffer(
        self, sample: Callable[[ImageCache, SeededRng], Tensor], interval: int
    ) -> ReplayBuffer:
        def create_sample(index: int) -> Tensor:
            rng = self._create_rng(self.context.rank, sample.__name__, index)
            return sample(self.loader.cache, rng)

        return ReplayBuffer(create_sample, self.config.fills, interval)

    def _get_mask_probability(self, source_index: int) -> float:
        return MASK_PROBABILITIES[source_index] * self.config.detector.hints

    @torch.no_grad()
    def _predict(self, detector: Any, views: Tensor) -> Tensor:
        """Return the logits (B,1,S,S) for `views` (B,5,S,S)."""
        inputs = (
            build_detector_inputs(x[:, :3], x[:, 3:4], detector.config) for x in views.split(8)
        )
        with self.context.autocast():
            return resize_like(torch.cat([detector(x).maps[0] for x in inputs]), views)

    @cached_property
    def _validation_set(self) -> tuple[Tensor, Tensor]:
        """Views of fills and artifacts in the validation images, and views of the real images."""
        count, rng = self.recipe.data.validation_crops, self._create_rng("validation")
        sampler, cache = self.sampler, self.loader.load_validation_cache(self.context.device)
        self.loader.update(self.step)  # fills the cache of graphics
        views = [
            select_view(sample(cache, rng), self._get_mask_probability(index), rng)
            for index, sample in enumerate((sampler.sample_fill, sampler.sample_artifact))
            for _ in range(count // (index + 1) + 1)
        ]
        real = [select_view(sampler.sample_untouched(cache, rng), 0, rng) for _ in range(2 * count)]
        return torch.cat(views), torch.cat(real)
