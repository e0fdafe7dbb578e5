"""Which losses a generator step computes, and on what."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Block
from torch import Tensor

from ...models.blocks import GeneratorOutput
from ...models.checkpoint import Critic
from ...models.detector import DenseDetector
from ...models.dmfn import GlobalLocalDiscriminator
from ...models.projected import ProjectedDiscriminator
from ...models.pyramid import build_image_pyramid
from .. import losses
from ..acceleration import Acceleration
from ..data.sampling import make_pixel_grid
from ..distributed import DistributedContext
from ..features import FeatureExtractor, FeatureNetworks
from ..recipe import Recipe, Stage

type LossDict = dict[str, Tensor]

_FEATURE_LOSSES = {"perceptual", "style", "cosine", "feature_matching", "self_guided", "alignment"}
# The projected discriminator's token heads give a second term, which `adversarial` also weights.
TOKEN_ADVERSARIAL = "adversarial_tokens"


@dataclass(frozen=True)
class GeneratorBatch:
    """One batch, and the generator's output for it."""

    target: Tensor
    hole: Tensor
    output: GeneratorOutput
    shift: Tensor  # (B,1,1,2) in pixels, applied to the feature networks' inputs
    local_top_left: Tensor  # (2,), of the box that DMFN's local branch sees

    def detach(self) -> "GeneratorBatch":
        levels, image = self.output
        return replace(self, output=GeneratorOutput([x.detach() for x in levels], image.detach()))

    def crop_local(self, image: Tensor) -> Tensor:
        rows, columns = self.local_top_left[:, None] + torch.arange(
            image.shape[3] // 2, device=image.device
        )
        return image.index_select(2, rows).index_select(3, columns)


class FeatureMaps(NamedTuple):
    """The frozen networks' outputs for one batch of images. A list is empty if no loss reads it."""

    features: list[Tensor]
    tokens: list[Tensor]


class FeatureBatch(NamedTuple):
    fake: FeatureMaps
    real: FeatureMaps
    hole: Tensor  # shifted like the feature networks' inputs


def _resample(image: Tensor, shift: Tensor, size: int) -> Tensor:
    """Shift and resize. The shift keeps the generator from fitting a network's sampling grid."""
    x, y = make_pixel_grid(size, image.device)
    grid = 2 * (torch.stack(torch.broadcast_tensors(x, y), -1) + shift / image.shape[3])
    return F.grid_sample(image, grid, padding_mode="reflection", align_corners=False)


class Objective:
    """Computes the generator's unweighted terms and the critic's loss. It changes no weights."""

    def __init__(
        self,
        recipe: Recipe,
        networks: FeatureNetworks,
        critic: Critic,
        context: DistributedContext,
        acceleration: Acceleration,
    ) -> None:
        self.recipe, self.networks, self.critic, self.context = recipe, networks, critic, context
        acceleration.compile_blocks(networks.features, FeatureExtractor)
        if networks.tokens:
            acceleration.compile_blocks(networks.tokens, Block)
        self._compute_feature_losses = acceleration.compile_function(self._compute_feature_losses)
        self._compute_projected_hinge = acceleration.compile_function(self._compute_projected_hinge)

    def get_term_names(self, stage: Stage) -> tuple[str, ...]:
        """The generator's terms in `stage`. `consistency` is the critic's."""
        names = [name for name in stage.get_loss_names() if name != "consistency"]
        if self._is_projected(names) and self.networks.tokens:
            names.append(TOKEN_ADVERSARIAL)
        return tuple(names)

    def compute_generator_losses(
        self, batch: GeneratorBatch, names: tuple[str, ...], clip_samples: bool = True
    ) -> tuple[LossDict, FeatureBatch]:
        """The terms in `names`, and the features that `compute_critic_losses` reuses."""
        fill = self._get_fill(batch)
        terms = self._compute_pixel_losses(batch, fill, names)
        if clip_samples and (max_ratio := self.recipe.optimiser.sample_clip):
            fill = fill.view_as(fill)
            fill.register_hook(lambda x: losses.clip_sample_gradients(x, batch.hole, max_ratio))
        features = self._extract_features(batch, fill, names)
        terms |= self._compute_feature_losses(features, names)
        if "self_guided" in names:
            maps = features.fake.features, features.real.features
            terms["self_guided"] = losses.self_guided_loss(*maps, fill, batch.target)
        if "adversarial" in names and not self._is_projected(names):
            with self.context.autocast():
                terms |= self._compute_image_adversarial_losses(batch, fill, names)
        return terms, features

    def compute_critic_losses(
        self, batch: GeneratorBatch, features: FeatureBatch, consistency_weight: Tensor | None
    ) -> tuple[LossDict, Tensor]:
        """The critic's weighted terms (Eq. 19), and its margin: real logits less filled ones."""
        batch, critic = batch.detach(), self.critic
        if isinstance(critic, ProjectedDiscriminator):
            # The sign is a tensor, so that both calls share one compiled graph.
            sign = torch.ones((), device=batch.hole.device)
            fake_maps = FeatureMaps(*([x.detach() for x in maps] for maps in features.fake))
            real_loss, real = self._compute_projected_hinge(features.real, features.hole, sign)
            fake_loss, fake = self._compute_projected_hinge(fake_maps, features.hole, -sign)
            return {"critic": real_loss + fake_loss}, real - fake
        fill = self._get_fill(batch)
        with self.context.autocast():
            if isinstance(critic, GlobalLocalDiscriminator):
                real, fake = (critic(x, batch.crop_local(x))[0] for x in (batch.target, fill))
                return {"critic": losses.relativistic_loss(real, fake)}, real.mean() - fake.mean()
            fills, targets, holes = self._build_pyramids(batch, fill, critic)
            real, mixed = critic(targets), critic(losses.composite_pyramid(fills, targets, holes))
            fake = mixed if self.recipe.composite and consistency_weight is None else critic(fills)
        terms = {
            "critic": losses.global_hinge_loss(real.critic, fake.critic),
            "critic_pixels": losses.pixel_hinge_loss(mixed.maps, holes),
        }
        if consistency_weight is not None:
            loss = losses.consistency_loss(mixed.maps, fake.maps, real.maps, holes)
            terms["consistency"] = consistency_weight * loss
        return terms, losses.weighted_mean(real.maps[0] - mixed.maps[0], batch.hole)

    def _is_projected(self, names: Collection[str]) -> bool:
        return "adversarial" in names and isinstance(self.critic, ProjectedDiscriminator)

    def _get_fill(self, batch: GeneratorBatch) -> Tensor:
        image = batch.output.image
        return torch.lerp(batch.target, image, batch.hole) if self.recipe.composite else image

    def _compute_pixel_losses(
        self, batch: GeneratorBatch, fill: Tensor, names: Collection[str]
    ) -> LossDict:
        levels, target = batch.output.levels, batch.target
        targets, holes = (build_image_pyramid(x, len(levels)) for x in (target, batch.hole))
        terms = {
            "visible": lambda: losses.region_l1_loss(levels, targets, [1 - x for x in holes]),
            "hole": lambda: losses.region_l1_loss(levels, targets, holes),
            "fill": lambda: losses.hole_l1_loss([fill], [target], [batch.hole]),
            "coarse": lambda: losses.hole_l1_loss(levels[1:], targets[1:], holes[1:]),
            "reconstruction": lambda: F.l1_loss(batch.output.image, target),
            "edges": lambda: losses.gradient_loss(fill, target),
        }
        return {name: compute() for name, compute in terms.items() if name in names}

    def _extract_features(
        self, batch: GeneratorBatch, fill: Tensor, names: Collection[str]
    ) -> FeatureBatch:
        size, is_projected = fill.shape[3], self._is_projected(names)
        features, tokens = self.networks.features, self.networks.tokens

        def shift(image: Tensor) -> Tensor:
            return _resample(image, batch.shift, size) if self.recipe.features.shift else image

        def extract(image: Tensor) -> FeatureMaps:
            maps = FeatureMaps([], [])
            if is_projected or _FEATURE_LOSSES.intersection(names):
                maps.features.extend(features(shift(image)))
            if tokens and (is_projected or "token_cosine" in names):
                maps.tokens.extend(
                    tokens(_resample(image, batch.shift, tokens.get_input_size(size)))
                )
            return maps

        with torch.no_grad():
            real = extract(batch.target)
        return FeatureBatch(extract(fill), real, shift(batch.hole))

    def _compute_feature_losses(self, batch: FeatureBatch, names: tuple[str, ...]) -> LossDict:
        fake, real, hole = batch
        terms = {}
        if "perceptual" in names:
            terms["perceptual"] = losses.perceptual_loss(fake.features, real.features)
        if "style" in names:
            terms["style"] = losses.style_loss(fake.features, real.features)
        if "feature_matching" in names:
            terms["feature_matching"] = losses.feature_matching_loss(fake.features, real.features)
        if "alignment" in names:
            terms["alignment"] = losses.alignment_loss(fake.features[:4][-1], real.features[:4][-1])
        if "cosine" in names:
            weights = self.networks.features.layer_weights
            terms["cosine"] = losses.cosine_feature_loss(
                fake.features, real.features, hole, weights
            )
        if "token_cosine" in names:
            weights = [1.0] * len(fake.tokens)
            terms["token_cosine"] = losses.cosine_feature_loss(
                fake.tokens, real.tokens, hole, weights
            )
        if self._is_projected(names):
            feature_logits, token_logits = self.critic(fake.features, fake.tokens)
            terms["adversarial"] = losses.non_saturating_loss(feature_logits, hole)
            if token_logits:
                terms[TOKEN_ADVERSARIAL] = losses.non_saturating_loss(token_logits, hole)
        return terms

    def _compute_projected_hinge(
        self, maps: FeatureMaps, hole: Tensor, sign: Tensor
    ) -> tuple[Tensor, Tensor]:
        feature_logits, token_logits = self.critic(maps.features, maps.tokens)
        return losses.masked_hinge_loss(feature_logits + token_logits, hole, sign)

    def _compute_image_adversarial_losses(
        self, batch: GeneratorBatch, fill: Tensor, names: Collection[str]
    ) -> LossDict:
        critic = self.critic
        if isinstance(critic, DenseDetector):
            fills, targets, holes = self._build_pyramids(batch, fill, critic)
            mixed = critic(losses.composite_pyramid(fills, targets, holes))
            fake = mixed if self.recipe.composite else critic(fills)
            return {"adversarial": losses.dense_adversarial_loss(fake.critic, mixed.maps, holes)}
        with torch.no_grad():
            real, real_features = critic(batch.target, batch.crop_local(batch.target))
        fake, fake_features = critic(fill, batch.crop_local(fill))
        terms = {"adversarial": losses.relativistic_loss(fake, real)}
        if "critic_matching" in names:
            terms["critic_matching"] = losses.feature_matching_loss(fake_features, real_features)
        return terms

    def _build_pyramids(
        self, batch: GeneratorBatch, fill: Tensor, critic: DenseDetector
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The fills, targets and holes at each of the dense critic's levels."""
        fills, count = batch.output.levels, critic.config.levels
        if len(fills) != count:
            fills = build_image_pyramid(fill, count)
        elif self.recipe.composite:
            fills = [fill, *fills[1:]]
        return fills, *(build_image_pyramid(x, count) for x in (batch.target, batch.hole))  # pyright: ignore[reportReturnType]
