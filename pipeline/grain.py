"""Add the finest frequency bands to a fill that lacks them, and keep all that the fill has."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.pyramid import apply_low_pass, build_laplacian_pyramid, resize_like
from .config import PipelineConfig
from .crops import CropBatch
from .tensor_ops import upload
from .upsampling import transfer_residuals

ENERGY_WINDOW = 8  # pixels


def restore_grain(fill: Tensor, crops: CropBatch, config: PipelineConfig, seed: int) -> Tensor:
    """Raise the finest band of `fill`, which completes `crops`, to that of similar patches."""
    half = F.avg_pool2d(fill, 2)
    own = fill - F.interpolate(half, scale_factor=2, mode="bicubic")
    transferred = transfer_residuals(half, crops.downsample(2), crops.image, config, seed)
    is_target = upload(crops.is_target[:, None], fill.device)
    return add_missing_detail(fill, own, transferred, is_target, 1)


def add_missing_detail(
    fill: Tensor, own: Tensor, transferred: Tensor, is_target: Tensor, band_count: int
) -> Tensor:
    """Raise each of `band_count` octaves of the residual `own` to the energy of `transferred`."""
    own_bands, added_bands = (
        build_laplacian_pyramid(torch.where(is_target, residual, 0), band_count)
        for residual in (own, transferred)
    )
    missing = None
    for own_band, added_band in zip(reversed(own_bands), reversed(added_bands), strict=True):
        actual, expected = (
            apply_low_pass(band.square().mean(1, keepdim=True), ENERGY_WINDOW)
            for band in (own_band, added_band)
        )
        # Independent signals add in energy.
        band = added_band * (1 - actual / (expected + 1e-12)).clamp_min(0).sqrt()
        missing = band if missing is None else band + resize_like(missing, band)
    assert missing is not None
    return fill + missing
