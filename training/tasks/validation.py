"""Scores and previews of a generator on fixed crops."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.checkpoint import Critic
from ...models.detector import DenseDetector
from ...models.pyramid import build_image_pyramid, zero_masked_pixels
from ..features import FeatureExtractor
from ..losses import compute_cosine_distance, pool_like, weighted_mean

BATCH_SIZE = 8


@torch.no_grad()
def compute_scores(
    generator: nn.Module, features: FeatureExtractor, images: Tensor, holes: Tensor
) -> dict[str, float]:
    """`distance`, which selects the best checkpoint, and PSNR, both inside the hole."""
    distances, errors = [], []
    for image, hole in zip(images.split(BATCH_SIZE), holes.split(BATCH_SIZE), strict=True):
        fill = torch.lerp(image, generator(image, hole).image.clamp(0, 1), hole)
        for weight, *maps in zip(
            features.layer_weights, features(fill), features(image), strict=True
        ):
            if weight:
                distance = compute_cosine_distance(*maps)
                distances.append(weighted_mean(distance, pool_like(hole, distance)))
        squared_error = (fill - image).square().mean(1).sum((1, 2))
        errors.append(squared_error / hole.sum((1, 2, 3)).clamp_min(1))
    psnr = -10 * torch.cat(errors).clamp_min(1e-5).log10()
    return {"distance": torch.stack(distances).mean().item(), "psnr": psnr.mean().item()}


@torch.no_grad()
def render_preview(generator: nn.Module, critic: Critic, image: Tensor, hole: Tensor) -> Tensor:
    """Rows of: input, levels from coarse to fine, fill, a dense critic's map, ground truth."""
    output = generator(image, hole)
    fill = torch.lerp(image, output.image, hole)
    levels = [F.interpolate(level, image.shape[-2:]) for level in reversed(output.levels)]
    columns = [zero_masked_pixels(image, hole), *levels, fill]
    if isinstance(critic, DenseDetector) and image.shape[3] % critic.config.size_multiple == 0:
        logits = critic.eval()(build_image_pyramid(fill, critic.config.levels)).maps[0]
        columns.append(logits.sigmoid().expand_as(image))
        critic.train()
    return torch.stack([*columns, image], 1)
