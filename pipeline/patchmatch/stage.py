"""The stage's order: smooth fill, periodic patterns, patch synthesis, retouching."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...models.checkpoint import InpaintingGenerator
from ...models.retoucher import Retoucher
from ..coarse_fill import CoarseFill
from ..compositing import correct_seam
from ..config import PipelineConfig
from ..crops import SHALLOW_DEPTH, CropBatch
from ..grain import restore_grain
from ..morphology import get_bounding_box
from ..tensor_ops import get_size, pad_to_multiple, upload
from .config import CONFIG
from .repeats import continue_patterns
from .smooth_fill import predict_smooth_fill
from .synthesis import synthesize_texture
from .texture import restore_high_frequencies


def adapt_config(config: PipelineConfig) -> PipelineConfig:
    """Patch synthesis works at a finer scale than a generator, which it downsamples for itself."""
    return replace(
        config,
        target_depth=config.target_depth * 3,
        max_crop_pixels=config.max_crop_pixels * 5,
        downsampled_fraction=0.65,
        context=1.8,
    )


def synthesize_fill(
    generator: InpaintingGenerator,
    retoucher: Retoucher | None,
    config: PipelineConfig,
    detail: bool,
    crops: CropBatch,
    image: Tensor,
    hole: Tensor,
    rng: torch.Generator,
) -> CoarseFill:
    """Complete `image` (B,3,h,w), which has the masks of `crops` and is 0 in `hole` (B,1,h,w)."""
    max_depth = CONFIG.max_generator_depth * generator.config.descriptor.training_size
    scale = max(1, crops.depth / max_depth)
    smooth = predict_smooth_fill(generator, image, hole, scale)
    guide = correct_seam(smooth.image, image, hole == 0)
    is_shallow = crops.depth <= SHALLOW_DEPTH
    if detail and is_shallow:  # the generator's shapes are right here, and patches would break them
        guide = restore_grain(guide, replace(crops, image=image), config, rng.initial_seed())
    if is_shallow or not detail:
        return CoarseFill(guide, smooth.levels[::-1])
    is_excluded = (crops.valid_fraction == 1) & ~crops.is_source
    masks = upload(np.stack([crops.is_target, is_excluded], 1), image.device).float()
    target, excluded = masks.split(1, 1)
    guide, certainty = continue_patterns(guide, 1 - torch.maximum(hole, excluded), target * hole)
    masks = torch.cat([target, hole, excluded, certainty], 1)
    fill, source_offsets = synthesize_texture(guide, masks, scale, rng)
    fill = correct_seam(fill, image, hole == 0)

    start, stop = CONFIG.retouch_fade
    if retoucher and scale < stop:
        box = (..., *get_bounding_box(crops.is_target.any(0), CONFIG.retouch_margin))
        strength = min((stop - scale) / (stop - start), 1)
        copied = fill[box]
        retouched = copied + strength * predict_correction(retoucher, copied, guide[box], hole[box])
        if crops.scale == 1:  # otherwise the grain is still to come from the upsampler
            reference = CONFIG.min_grain_ratio * copied
            retouched = restore_high_frequencies(retouched, reference, hole[box])
        fill[box] = retouched
    return CoarseFill(fill, [*smooth.levels[::-1], guide], source_offsets)


def predict_correction(retoucher: Retoucher, fill: Tensor, guide: Tensor, hole: Tensor) -> Tensor:
    """Run `retoucher` on maps of any size."""
    height, width = get_size(hole)
    inputs = (pad_to_multiple(x, retoucher.config.size_multiple) for x in (fill, guide, hole))
    correction = retoucher(*(x.contiguous(memory_format=torch.channels_last) for x in inputs))
    return correction[..., :height, :width]
