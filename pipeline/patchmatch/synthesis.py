"""Rebuild a smooth fill from the image's own patches, from coarse to fine."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.pyramid import apply_low_pass, build_image_pyramid
from ..tensor_ops import get_size, pad_to_multiple
from .aggregation import PatchAggregator
from .config import CONFIG, LevelConfig
from .nnf import NearestNeighborField
from .patches import to_channels_last
from .texture import estimate_texture_energy, match_texture_energy


def _count_levels(image: Tensor, generator_scale: float) -> int:
    available = 1 + int(math.log2(max(1, min(get_size(image)) / CONFIG.min_level_size)))
    needed = round(CONFIG.min_level_count + CONFIG.levels_per_octave * math.log2(generator_scale))
    return min(needed, available, CONFIG.max_level_count)


def synthesize_texture(
    guide: Tensor, masks: Tensor, generator_scale: float, rng: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return `guide` (B,3,H,W) with its targets rebuilt from patches, and their offsets (B,2,H,W).

    `masks` (B,4,H,W) holds target, hole, excluded, and the certainty of a periodic pattern.
    `generator_scale` is the downscale at which the generator drew `guide`.
    """
    (height, width), level_count = get_size(guide), _count_levels(guide, generator_scale)
    guide, masks = (pad_to_multiple(x, max(16, 2 << level_count)) for x in (guide, masks))
    target, hole, excluded, certainty = masks.split(1, 1)
    padding = (0, guide.shape[3] - width, 0, guide.shape[2] - height)
    excluded = F.pad(excluded[..., :height, :width], padding, value=1)
    energy = estimate_texture_energy(guide, torch.maximum(hole, excluded))
    octave = round(math.log2(generator_scale))
    radius = 8 << octave
    is_near_boundary = (2 * apply_low_pass(apply_low_pass(1 - hole, radius), radius)).clamp_max(1)
    reliability = torch.maximum(is_near_boundary, certainty / CONFIG.shape_weight)
    values = torch.cat([guide, CONFIG.texture_weight * (energy + 1e-4).sqrt()], 1)
    masks = torch.cat([target, hole, excluded, reliability], 1)
    pyramid = zip(*(build_image_pyramid(x, level_count) for x in (values, masks)), strict=True)

    aggregator = None
    for index, (values, masks) in reversed(list(enumerate(pyramid))):
        level = CONFIG.levels[min(index, len(CONFIG.levels) - 1)]
        aggregator = _search_level(values, masks, level, aggregator and aggregator.field, rng)
    assert aggregator is not None

    fill = aggregator.scatter_cells(aggregator.field.values.clone(), aggregator.average_patches(2))
    fill = fill[..., :-1].contiguous().permute(0, 3, 1, 2)
    shapes = apply_low_pass(guide - fill, 2 << octave)
    fill = torch.addcmul(fill, reliability, shapes, value=CONFIG.shape_weight)
    tones = apply_low_pass(apply_low_pass(guide - fill, radius), radius * 3 // 4)
    fill += CONFIG.tone_weight * tones
    fill, offsets = match_texture_energy(fill, energy, hole), aggregator.get_dominant_offsets(2)
    return fill[..., :height, :width], offsets[..., :height, :width]


def _search_level(
    values: Tensor,
    masks: Tensor,
    level: LevelConfig,
    coarser: NearestNeighborField | None,
    rng: torch.Generator,
) -> PatchAggregator:
    """Alternate matching and averaging. `masks` holds target, hole, excluded and reliability."""
    values = to_channels_last(values)
    field = NearestNeighborField(values, masks, level)
    aggregator, estimate = PatchAggregator(field), values.clone()
    _, hole, _, reliability = aggregator.gather_cells(to_channels_last(masks)).split(1, 2)
    guide_cells = aggregator.gather_cells(values)
    patch_weight = (hole * (1 - level.guide_weight * reliability)).repeat(1, 1, values.shape[3])
    patch_weight[..., -1:] = CONFIG.texture_patch_weight * hole

    # The coarsest level first converges on the guide itself, and only then on its own average.
    warmup_count, iteration_count = (0, level.iteration_count)
    if coarser:
        field.upsample_from(coarser)
    else:
        warmup_count, iteration_count = 2, iteration_count + 1
        field.source = field.search_global(estimate, rng)[:, 0]
    radii = CONFIG.propagation_radii
    for index in range(iteration_count):
        if index >= warmup_count:
            cells = torch.lerp(guide_cells, aggregator.average_patches(1), patch_weight)
            aggregator.scatter_cells(estimate, cells)
        radius = radii[(iteration_count - 1 - index) % len(radii)]
        candidates = field.propagate_and_jitter(radius, rng)
        if level.has_global_search and index == warmup_count:
            candidates = torch.cat([candidates, field.search_global(estimate, rng)], 1)
        field.update_matches(estimate, candidates)
    return aggregator
