"""Recipes: everything that decides what a run learns, as data. Field names are TOML keys."""

import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictFloat,
    StrictInt,
    ValidationError,
    model_validator,
)

from ..models.checkpoint import count_parameters
from ..models.config import CriticConfig, DetectorConfig, GeneratorConfig, GlobalLocalConfig

BUILT_IN = {path.stem: path for path in Path(__file__).with_name("recipes").glob("*.toml")}

Weight = Annotated[StrictFloat, Field(ge=0)]
Positive = Annotated[StrictFloat, Field(gt=0)]
Fraction = Annotated[StrictFloat, Field(ge=0, le=1)]
Rate = Annotated[StrictFloat, Field(gt=0, le=1)]
Beta = Annotated[StrictFloat, Field(ge=0, lt=1)]
Count = Annotated[StrictInt, Field(ge=1, le=10**12)]
Size = Annotated[StrictInt, Field(ge=16, le=2048)]
BatchSize = Annotated[StrictInt, Field(ge=1, le=4096)]
MaskKind = Literal["strokes", "boxes", "blobs", "union", "borders", "scratches", "text"]
LossName = Literal[
    "visible", "hole", "fill", "coarse", "reconstruction", "edges",
    "perceptual", "style", "cosine", "token_cosine",
    "feature_matching", "self_guided", "alignment",
    "adversarial", "critic_matching", "consistency",
]  # fmt: skip
_PATH_KEYS = (
    ("finish", "features", "file"),
    ("features", "file"),
    ("token_features", "file"),
    ("data", "mask_folder"),
)


def _interpolate(start: float, end: float | None, fraction: float) -> float:
    return start if end is None else start + (end - start) * fraction


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Stage(Section):
    """Each `final_*` value is reached linearly over the stage."""

    steps: Count
    crop: Size
    batch: BatchSize
    micro_batch: BatchSize | None = None  # the most crops in one pass; by default, what fits
    rate: Rate
    final_rate: Rate | None = None
    critic_rate: Rate = 1e-4
    final_critic_rate: Rate | None = None
    losses: dict[LossName, Weight]
    final_losses: dict[LossName, Weight] = {}
    # For these losses the number is no weight, but the ratio of their gradient to `cosine`'s.
    balanced: tuple[LossName, ...] = ()

    @model_validator(mode="after")
    def _fill_in_losses(self) -> Self:
        """An absent loss and a weight of 0 must compare equal."""
        for name in get_args(LossName):
            self.losses.setdefault(name, 0.0)
        return self

    def get_loss_names(self) -> list[LossName]:
        """The losses that have a weight above 0 at any point."""
        return [name for name in get_args(LossName) if self.get_loss_weight(name, 0.5)]

    def get_loss_weight(self, name: Any, fraction: float) -> float:
        return _interpolate(self.losses[name], self.final_losses.get(name), fraction)

    def get_learning_rate(self, fraction: float) -> float:
        return _interpolate(self.rate, self.final_rate, fraction)

    def get_critic_learning_rate(self, fraction: float) -> float:
        return _interpolate(self.critic_rate, self.final_critic_rate, fraction)


class OptimizerConfig(Section):
    kind: Literal["adam", "muon"] = "adam"
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    momentum: Beta | None = None  # Muon's; by default the first of `betas`
    critic_betas: tuple[Beta, Beta] = (0.0, 0.99)
    weight_decay: Weight = 0
    warmup: Count = 1
    clip: Weight | None = None
    sample_clip: Weight = 0  # the most that one crop's image gradient may exceed the mean by
    average_steps: Count = 1000


class NetworkSource(Section):
    network: str
    file: str | None = None
    pretrained: bool = True


class FeatureSource(NetworkSource):
    network: str = "vgg19.tv_in1k"
    layers: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    shift: Annotated[StrictInt, Field(ge=0, le=64)] = 0  # the largest random shift, in pixels


class TokenSource(NetworkSource):
    network: str = "vit_small_patch14_dinov2.lvd142m"
    layers: Annotated[
        tuple[Annotated[StrictInt, Field(ge=0)], ...], Field(min_length=1, max_length=12)
    ] = (2, 5, 8, 11)


class DataConfig(Section):
    photo_side: Size = 512
    cached_photos: Count = 4000
    validation_share: Fraction = 0.04
    validation_crops: Annotated[int, Field(ge=1, le=1024)] = 64
    folders: dict[str, Weight] = {}
    zoom: Rate = 0.3
    native: Fraction = 0
    warp: Fraction = 0
    colour: Fraction = 0
    sharpness: Fraction = 0
    noise: Fraction = 0
    scenes: Fraction = 0
    graphics: Fraction = 0
    text: Fraction = 0
    masks: dict[MaskKind, Weight] = {"strokes": 1}
    mask_folder: str | None = None


class DetectorTaskConfig(Section):
    steps: Count
    crop: Size
    batch: BatchSize
    rate: Rate
    fills: Count  # samples in each of the two replay buffers
    fill_every: Count  # steps between one new fill and the next
    from_bundled: bool = True  # start from the bundled detector, if it has this shape
    features: FeatureSource | None = None  # labels the fills; by default the recipe's `features`
    detector: DetectorConfig


class Recipe(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    minutes: Positive | None = None  # if set, the stages share this time instead of counting steps
    composite: bool = True  # features and critic see the final fill pasted into the image
    generator: Annotated[GeneratorConfig, Field(discriminator="kind")]
    critic: Annotated[CriticConfig, Field(discriminator="kind")]
    optimiser: OptimizerConfig = OptimizerConfig()
    features: FeatureSource = FeatureSource()
    token_features: TokenSource | None = None
    data: DataConfig = DataConfig()
    stages: Annotated[tuple[Stage, ...], Field(min_length=1)]
    fine_tune: Stage | None = None  # replaces `stages` under --init
    finish: DetectorTaskConfig | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not any(self.data.masks.values()):
            raise ValueError("data.masks needs a kind with a weight above 0")
        if self.finish and self.finish.crop % (multiple := self.finish.detector.size_multiple):
            raise ValueError(
                f"finish.crop must be a multiple of {multiple}, got {self.finish.crop}"
            )
        if isinstance(self.critic, DetectorConfig) and self.critic.hints:
            raise ValueError("critic.hints must be false: only finish.detector is given the mask")
        stages = {f"stages[{index}]": stage for index, stage in enumerate(self.stages)}
        for key, stage in (stages | {"fine_tune": self.fine_tune}).items():
            if stage:
                self._check_stage(key, stage)
        return self

    def _check_stage(self, key: str, stage: Stage) -> None:
        critic, names = self.critic_config, set(stage.get_loss_names())
        multiple = self.generator.descriptor.size_multiple
        if isinstance(critic, GlobalLocalConfig):
            if stage.crop != critic.side:
                raise ValueError(
                    f"{key}.crop must equal critic.side, {critic.side}, got {stage.crop}"
                )
        else:
            is_dense = isinstance(critic, DetectorConfig)
            multiple = max(multiple, critic.size_multiple if is_dense else 2 << len(critic.widths))
        if stage.crop % multiple or stage.crop < 2 * multiple:
            raise ValueError(
                f"{key}.crop must be a multiple of {multiple} and at least {2 * multiple}, "
                f"got {stage.crop}"
            )
        requirements = (
            ({"consistency"}, critic.kind == "dense", "the dense critic"),
            ({"critic_matching"}, critic.kind == "global-local", "the global-local critic"),
            ({"consistency", "critic_matching"}, "adversarial" in names, "the adversarial loss"),
            ({"token_cosine"}, self.token_features, "a token_features section"),
            ({"coarse"}, self.generator.levels > 1, "the progressive generator"),
            (set(stage.balanced), "cosine" in names, "the cosine loss, because it is `balanced`"),
        )
        for dependents, is_met, requirement in requirements:
            if not is_met and (unmet := dependents & names):
                raise ValueError(f"{key}: the {min(unmet)} loss needs {requirement}")
        if {"cosine", "consistency"} & set(stage.balanced):
            raise ValueError(f"{key}.balanced cannot contain cosine or consistency")
        if not names:
            raise ValueError(f"{key} needs a loss with a weight above 0")

    def replace_sections(self, **sections: object) -> "Recipe":
        """A validated copy with these top-level keys replaced."""
        return parse_recipe(dict(self) | sections)

    @property
    def critic_config(self) -> CriticConfig:
        """The dense critic has one level for each of a progressive generator's."""
        if isinstance(self.critic, DetectorConfig) and self.generator.levels > 1:
            return replace(self.critic, levels=self.generator.levels)
        return self.critic

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    def get_progress(self, step: int, seconds: float) -> float:
        return seconds / (60 * self.minutes) if self.minutes else step / self.steps

    def get_stage(self, step: int, seconds: float) -> tuple[Stage, float]:
        """The current stage, and the fraction of it that is done. The last stage has no end.

        With `minutes`, each stage gets time in proportion to the pixels that it would train on.
        """
        lengths, position = [stage.steps for stage in self.stages], step
        if self.minutes:
            lengths = [stage.steps * stage.batch * stage.crop**2 for stage in self.stages]
            position = sum(lengths) * self.get_progress(step, seconds)
        for stage, length in zip(self.stages, lengths, strict=True):
            if position < length:
                return stage, position / length
            position -= length
        return self.stages[-1], 1

    def get_remaining_stages(self, history: list[Any]) -> tuple[Stage, ...]:
        """The stages for weights that were trained through the stages in `history`.

        They are those that this recipe adds to `history`, if any. Otherwise it is `fine_tune` or
        the last stage, since the earlier ones would undo what the weights have learned.
        """
        try:
            done = tuple(map(Stage.model_validate, history))
        except ValidationError:
            done = ()
        if done and self.stages[: len(done)] == done and len(self.stages) > len(done):
            return self.stages[len(done) :]
        return (self.fine_tune or self.stages[-1],)


def read_recipe(name: str) -> Recipe:
    """A built-in recipe, or a TOML file, which may extend a built-in one."""
    path = BUILT_IN.get(name, Path(name))
    if not path.is_file():
        raise ValueError(f"no recipe {name!r}: give {', '.join(sorted(BUILT_IN))} or a .toml file")
    try:
        recipe = parse_recipe(_read_table(path))
        count_parameters(recipe.generator)
        count_parameters(recipe.critic_config)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from error
    return recipe


def parse_recipe(table: dict[str, Any]) -> Recipe:
    """`retouch`, a section in recipes and runs of format 1, is ignored."""
    try:
        return Recipe.model_validate({key: table[key] for key in table if key != "retouch"})
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part) for part in first["loc"] if part != "[key]") or "recipe"
        raise ValueError(f"{key}: {first['msg'].removeprefix('Value error, ')}") from None


def _read_table(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("not UTF-8 text; save it as UTF-8") from None
    for *sections, key in _PATH_KEYS:
        values: Any = table
        for section in sections:
            values = values.get(section) if isinstance(values, dict) else None
        if isinstance(values, dict) and isinstance(values.get(key), str):
            values[key] = str((path.parent / values[key]).resolve())
    if (base := table.pop("extends", None)) is not None:
        if not isinstance(base, str) or base not in BUILT_IN:
            raise ValueError(f"extends must be one of {', '.join(sorted(BUILT_IN))}: {base!r}")
        table = _extend_table(_read_table(BUILT_IN[base]), table)
    # TOML has no null, so `false` removes an optional section.
    optional = ("token_features", "fine_tune", "finish")
    return {key: value for key, value in table.items() if not (key in optional and value is False)}


def _extend_table(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    for section in "generator", "critic":  # another architecture has other keys
        kind = base[section]["kind"]
        if isinstance(values := changes.get(section), dict) and values.get("kind", kind) != kind:
            del base[section]
    stage_changes = changes.get("stages", {})
    if isinstance(stage_changes, dict):  # [stages] changes every inherited stage
        changes["stages"] = [_merge_stage(stage, stage_changes) for stage in base["stages"]]
        if "fine_tune" in base:
            stage = _merge_stage(base.pop("fine_tune"), stage_changes)
            changes["fine_tune"] = _merge_stage(stage, changes.get("fine_tune", {}))
    elif "fine_tune" not in changes:  # [[stages]] replaces the whole schedule
        base.pop("fine_tune", None)
    return _merge_tables(base, changes)


def _merge_stage(base: dict[str, Any], changes: Any) -> Any:
    """A changed loss drops its inherited final weight, so that 0 switches it off."""
    if isinstance(changes, dict) and isinstance(losses := changes.get("losses"), dict):
        final = base.get("final_losses", {})
        if isinstance(final, dict):
            base = base | {"final_losses": {k: v for k, v in final.items() if k not in losses}}
    return _merge_tables(base, changes)


def _merge_tables(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merge_tables(base.get(key), value) for key, value in changes.items()}
