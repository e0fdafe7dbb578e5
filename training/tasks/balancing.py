"""Loss weights: scheduled, and for some terms set by the ratio of their gradient norms."""

import torch

from ..distributed import DistributedContext
from ..recipe import Stage
from .objective import TOKEN_ADVERSARIAL, GeneratorBatch, Objective

REFERENCE_TERM = "cosine"
MAX_WEIGHT_RATIO = 2  # of a balanced term's weight to the reference's, whatever their gradients
MEASUREMENT_INTERVAL = 200
EARLY_MEASUREMENT_STEPS = (25, 50, 100)  # a new critic's gradients change quickly


def is_measurement_step(step: int) -> bool:
    return step % MEASUREMENT_INTERVAL == 0 or step in EARLY_MEASUREMENT_STEPS


def measure_gradient_norms(
    objective: Objective, batch: GeneratorBatch, names: tuple[str, ...], context: DistributedContext
) -> dict[str, float]:
    """For each unweighted term, the median over samples of its gradient norm at the outputs."""
    batch = batch.detach()
    outputs = [x.requires_grad_() for x in (batch.output.image, *batch.output.levels)]
    terms, _ = objective.compute_generator_losses(batch, names, clip_samples=False)
    norms = []
    for term in terms.values():
        gradients = torch.autograd.grad(term, outputs, retain_graph=True, materialize_grads=True)
        norms.append(torch.cat([x.flatten(1) for x in gradients], 1).norm(dim=1).quantile(0.5))
    return dict(zip(terms, context.all_reduce_mean(torch.stack(norms)).tolist(), strict=True))


def compute_loss_weight(
    name: str, stage: Stage, fraction: float, gradient_norms: dict[str, float]
) -> float:
    """The weight of term `name`, `fraction` of the way through `stage`.

    A balanced term has a weight of 0 until its gradient norm has been measured.
    """
    key = "adversarial" if name == TOKEN_ADVERSARIAL else name
    value = stage.get_loss_weight(key, fraction)
    if key not in stage.balanced:
        return value
    if not (norm := gradient_norms.get(name)):
        return 0
    ratio = min(value * gradient_norms.get(REFERENCE_TERM, 0) / norm, MAX_WEIGHT_RATIO)
    return ratio * stage.get_loss_weight(REFERENCE_TERM, fraction)
