"""A checkpoint's networks, and the fill model and settings that suit them."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn

from ..models.checkpoint import InpaintingGenerator
from ..models.detector import DenseDetector
from ..models.external import ExternalGenerator
from ..models.retoucher import Retoucher
from .coarse_fill import FillModel, run_generator
from .config import QUALITY_CONFIGS, PipelineConfig
from .ensemble import combine_candidates
from .patchmatch import stage as patchmatch

REFERENCE_CROP_SIZE = 256  # coarse pixels; the crops for which PipelineConfig is tuned


class Networks(nn.Module):
    """All the weights, in one module that ComfyUI can move between devices."""

    def __init__(
        self,
        generator: InpaintingGenerator | ExternalGenerator,
        detector: DenseDetector,
        retoucher: Retoucher | None = None,
    ) -> None:
        super().__init__()
        self.generator, self.detector, self.retoucher = generator, detector, retoucher

    def get_device(self) -> torch.device:
        return next(self.parameters()).device

    def get_config(self, quality: str) -> PipelineConfig:
        config = QUALITY_CONFIGS[quality]
        if not self.generator.config.descriptor.draws_texture:
            config = patchmatch.adapt_config(config)
        if size := self.generator.config.descriptor.max_size:
            config = _scale_config(config, size / REFERENCE_CROP_SIZE)
        return config if self.get_device().type == "cpu" else config.for_accelerator()

    def get_fill_model(self, config: PipelineConfig, detail: bool) -> FillModel:
        if (
            isinstance(self.generator, ExternalGenerator)
            or self.generator.config.descriptor.draws_texture
        ):
            model = partial(run_generator, self.generator)
        else:
            model = partial(
                patchmatch.synthesize_fill, self.generator, self.retoucher, config, detail
            )
        return partial(combine_candidates, model, self.detector) if config.is_ensemble else model


def _scale_config(config: PipelineConfig, factor: float) -> PipelineConfig:
    """Return the settings for crops that are `factor` times as long."""
    return replace(
        config,
        target_depth=config.target_depth * factor,
        tile_size=round(config.tile_size * factor),
        max_crop_pixels=round(config.max_crop_pixels * factor**2),
        max_frame_pixels=round(config.max_frame_pixels * factor**2),
    )
