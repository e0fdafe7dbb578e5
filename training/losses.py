"""The losses, as plain functions. Every sum over pixels is taken as a mean.

Images are (B,3,H,W); holes are (B,1,H,W), and 1 means fill.
"""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

type Maps = Sequence[Tensor]

HOLE_FRACTION_FLOOR = 0.1  # keeps a tiny hole from dominating its batch


def sum_losses(terms: Iterable[Tensor]) -> Tensor:
    return torch.stack([term.float() for term in terms]).sum()


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """The mean over a region, which is 0 where the region is empty."""
    return (values * weights).sum() / weights.sum().clamp_min(1e-6)


def hole_mean(values: Tensor, hole: Tensor) -> Tensor:
    """The mean of `values` over each image's hole, averaged over the batch."""
    return ((values * hole).mean((1, 2, 3)) / (hole.mean((1, 2, 3)) + HOLE_FRACTION_FLOOR)).mean()


def pool_like(maps: Tensor, like: Tensor) -> Tensor:
    """Average `maps` down to the height and width of `like`."""
    return F.adaptive_avg_pool2d(maps, (like.shape[2], like.shape[3]))


def region_l1_loss(fills: Maps, targets: Maps, regions: Maps) -> Tensor:
    """The visible and hole losses: error within a region, over all of each level's elements."""
    levels = zip(fills, targets, regions, strict=True)
    return sum_losses(((fill - target).abs() * region).mean() for fill, target, region in levels)


def hole_l1_loss(fills: Maps, targets: Maps, holes: Maps) -> Tensor:
    """The `hole_mean` of the absolute error, summed over levels."""
    levels = zip(fills, targets, holes, strict=True)
    return sum_losses(hole_mean((fill - target).abs(), hole) for fill, target, hole in levels)


def gradient_loss(fill: Tensor, target: Tensor) -> Tensor:
    """L1 between horizontal and between vertical differences."""
    error = fill - target
    return error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()


def perceptual_loss(fills: Maps, targets: Maps) -> Tensor:
    """Eq. 20."""
    return sum_losses(
        F.l1_loss(fill.float(), target.float()) for fill, target in zip(fills, targets, strict=True)
    )


def _compute_gram_matrix(features: Tensor) -> Tensor:
    flat = features.flatten(2) / features[0].numel() ** 0.5
    return flat @ flat.mT


def style_loss(fills: Maps, targets: Maps) -> Tensor:
    """Eq. 21, with each Gram matrix divided by the number of features."""
    return perceptual_loss(
        [_compute_gram_matrix(fill) for fill in fills],
        [_compute_gram_matrix(target) for target in targets],
    )


def compute_cosine_distance(fill: Tensor, target: Tensor, epsilon: float = 1e-3) -> Tensor:
    """One minus the cosine between two (B,C,h,w) feature maps, as (B,1,h,w) in fp32."""
    fill, target = fill.float(), target.float()
    pairs = ((fill, target), (fill, fill), (target, target))
    dot, first, second = ((a * b).sum(1, keepdim=True) + epsilon for a, b in pairs)
    return 1 - dot * (first * second).rsqrt()


def _get_feature_hole(hole: Tensor, maps: Tensor) -> Tensor:
    """The hole on the grid of `maps`. A cell that is half hole counts fully."""
    return (2 * pool_like(hole, maps)).clamp_max(1)


def cosine_feature_loss(
    fills: Maps, targets: Maps, hole: Tensor, weights: Sequence[float]
) -> Tensor:
    """The cosine distance over the hole, averaged over layers. Unlike L1, it penalizes blur."""
    terms = [
        weight
        * hole_mean(compute_cosine_distance(fill, target, 1e-2), _get_feature_hole(hole, fill))
        for weight, fill, target in zip(weights, fills, targets, strict=True)
        if weight
    ]
    return sum_losses(terms) / sum(weights)


def non_saturating_loss(logits: Maps, hole: Tensor) -> Tensor:
    """The generator's loss against dense logit maps, over the hole, averaged over the maps."""
    terms = [hole_mean(F.softplus(-x), _get_feature_hole(hole, x)) for x in logits]
    return sum_losses(terms) / len(terms)


def masked_hinge_loss(logits: Maps, hole: Tensor, sign: Tensor) -> tuple[Tensor, Tensor]:
    """The hinge loss over the hole, summed over the maps, and the mean logit there.

    `sign` is 1 for real images and -1 for filled ones.
    """
    pairs = [(x, _get_feature_hole(hole, x)) for x in logits]
    loss = sum_losses([weighted_mean(F.relu(1 - sign * x), weights) for x, weights in pairs])
    return loss, sum_losses([weighted_mean(x.detach(), weights) for x, weights in pairs]) / len(
        pairs
    )


def clip_sample_gradients(gradient: Tensor, hole: Tensor, max_ratio: float) -> Tensor:
    """Limit each image's gradient norm in the hole to `max_ratio` times the batch's mean."""
    norms = (gradient * hole).square().sum((1, 2, 3), keepdim=True).sqrt()
    return gradient * ((max_ratio * norms.mean() + 1e-12) / (norms + 1e-12)).clamp_max(1)


def _get_layer_weight(features: Tensor) -> float:
    return 1000 / features.shape[1] ** 2


def feature_matching_loss(fills: Maps, targets: Maps) -> Tensor:
    """DMFN's VGG and discriminator matching."""
    pairs = zip(fills, targets, strict=True)
    return sum_losses(
        _get_layer_weight(fill) * F.l1_loss(fill.float(), target.float()) for fill, target in pairs
    )


def self_guided_loss(fills: Maps, targets: Maps, fill: Tensor, target: Tensor) -> Tensor:
    """DMFN: the first two layers' errors, weighted by the pixel error."""
    error = (fill.detach() - target).square().mean(1, keepdim=True)
    error = error - error.amin((2, 3), keepdim=True)
    guidance = error / error.amax((2, 3), keepdim=True).clamp_min(1e-12)
    return sum_losses(
        _get_layer_weight(a) * (pool_like(guidance, a) * (a.float() - b.float())).abs().mean()
        for a, b in zip(fills[:2], targets[:2], strict=True)
    )


def _compute_centers_of_mass(features: Tensor) -> Tensor:
    mass = features.float() + 1e-7
    mass = mass / mass.sum((2, 3), keepdim=True)
    profiles = (mass.sum(3), mass.sum(2))
    return torch.stack(
        [(p * torch.linspace(-1, 1, p.shape[2], device=p.device)).sum(2) for p in profiles]
    )


def alignment_loss(fill: Tensor, target: Tensor) -> Tensor:
    """DMFN's geometrical alignment: how far each channel's center of mass has moved."""
    return F.mse_loss(_compute_centers_of_mass(fill), _compute_centers_of_mass(target))


def relativistic_loss(favored: Tensor, other: Tensor) -> Tensor:
    """RaGAN, on logits. The critic favors the real ones; the generator, its fills."""
    above, below = favored - other.mean(), other - favored.mean()
    return (F.softplus(-above).mean() + F.softplus(below).mean()) / 2


def global_hinge_loss(real: Tensor, fake: Tensor) -> Tensor:
    """Eq. 14."""
    return F.relu(1 - real).mean() + F.relu(1 + fake).mean()


def pixel_hinge_loss(maps: Maps, holes: Maps) -> Tensor:
    """Eq. 16, on the mixed sample's maps: real outside the hole and false inside."""
    return sum_losses(
        weighted_mean(F.relu(1 - logits), 1 - hole) + weighted_mean(F.relu(1 + logits), hole)
        for logits, hole in zip(maps, holes, strict=True)
    )


def dense_adversarial_loss(critic: Tensor, maps: Maps, holes: Maps) -> Tensor:
    """Eq. 17."""
    inside = sum_losses(
        weighted_mean(logits, hole) for logits, hole in zip(maps, holes, strict=True)
    )
    return -critic.mean() - inside


def composite_pyramid(fills: Maps, targets: Maps, holes: Maps) -> list[Tensor]:
    """Eq. 15: generated inside the hole, real outside."""
    levels = zip(fills, targets, holes, strict=True)
    return [torch.lerp(target, fill, hole) for fill, target, hole in levels]


def consistency_loss(of_mixed: Maps, of_fake: Maps, of_real: Maps, holes: Maps) -> Tensor:
    """Eq. 18: the map of a mixture should be the mixture of the maps."""
    pairs = zip(of_mixed, composite_pyramid(of_fake, of_real, holes), strict=True)
    return sum_losses(F.mse_loss(a, b) for a, b in pairs)
