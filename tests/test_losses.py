"""Each loss against a case small enough to work out on paper."""

import math
from typing import get_args

import pytest
import torch
from pytest import approx

from progressive_inpaint.models.blocks import GeneratorOutput
from progressive_inpaint.models.checkpoint import build_model
from progressive_inpaint.models.config import DetectorConfig, GlobalLocalConfig, ProjectedConfig
from progressive_inpaint.models.pyramid import build_image_pyramid
from progressive_inpaint.training import losses
from progressive_inpaint.training.acceleration import Acceleration
from progressive_inpaint.training.distributed import DistributedContext
from progressive_inpaint.training.features import FeatureNetworks
from progressive_inpaint.training.recipe import LossName, read_recipe
from progressive_inpaint.training.tasks.objective import GeneratorBatch, Objective


def maps(*channels):
    return torch.tensor([channels], dtype=torch.float32)


ZERO = maps([[0, 0], [0, 0]])
RAMP = maps([[1, 2], [3, 4]])
CORNER = maps([[0, 0], [0, 1]])


def test_region_l1_divides_by_all_elements_and_sums_levels():
    fills, truths = [RAMP, maps([[2]])], [ZERO, maps([[0]])]
    assert losses.region_l1_loss(fills, truths, [CORNER, maps([[0.25]])]) == approx(4 / 4 + 0.5)
    assert losses.region_l1_loss([RAMP], [ZERO], [1 - CORNER]) == approx(6 / 4)
    assert losses.region_l1_loss([RAMP], [ZERO], [ZERO]) == 0


def test_edges():
    assert losses.gradient_loss(RAMP, ZERO) == approx(2 + 1)
    assert losses.gradient_loss(RAMP + 5, RAMP) == 0


def test_perceptual():
    assert losses.perceptual_loss([RAMP, CORNER], [ZERO, ZERO]) == approx(2.5 + 0.25)


def test_style_compares_gram_matrices_and_ignores_position():
    features = maps([[1, 2]], [[3, 0]])  # the Gram matrix is [[5, 3], [3, 9]] / 4
    assert losses.style_loss([features], [0 * features]) == approx(20 / 4 / 4)
    assert losses.style_loss([features], [features.flip(3)]) == approx(0)


def test_cosine_counts_only_the_hole_and_weights_layers():
    fill, target = 100 * maps([[1, 1]], [[0, 1]]), 100 * maps([[0, 1]], [[1, 0]])
    for hole, distance in ([1, 0], 1), ([0, 1], 1 - 0.5**0.5), ([0, 0], 0):
        actual = losses.cosine_feature_loss([fill, fill], [target, fill], maps([hole]), [3, 1])
        assert actual == approx(0.75 * distance * 0.5 / (0.5 + 0.1), abs=1e-4)


def test_hole_l1_normalizes_each_image_by_its_hole():
    holes = torch.cat([CORNER, 1 + ZERO])
    actual = losses.hole_l1_loss([torch.cat([RAMP, RAMP])], [ZERO], [holes])
    assert actual == approx((1 / 0.35 + 2.5 / 1.1) / 2)


def test_projected_losses_count_only_the_hole():
    logits = maps([[9, 9], [9, 0.5]])
    expected = math.log(1 + math.exp(-0.5)) / 4 / 0.35
    assert losses.non_saturating_loss([logits] * 2, CORNER) == approx(expected)
    for sign, expected in (1, 0.5), (-1, 1.5):
        loss, mean = losses.masked_hinge_loss([logits] * 2, CORNER, torch.tensor(sign))
        assert (loss, mean) == (approx(2 * expected), approx(0.5))


def test_sample_clipping_limits_only_outliers():
    gradient = torch.tensor([1.0, 1, 10]).view(3, 1, 1, 1)
    clipped = losses.clip_sample_gradients(gradient, torch.ones_like(gradient), 1.5)
    assert clipped.flatten().tolist() == approx([1, 1, 6])


def test_feature_matching_weights_a_layer_by_its_channels():
    wide = torch.ones(1, 10, 1, 1)
    assert losses.feature_matching_loss([RAMP, wide], [ZERO, 0 * wide]) == approx(1000 * 2.5 + 10)


def test_self_guided_weights_two_layers_by_the_scaled_error():
    # Squared errors 1, 4, 9, 16 scale to 0, 3/15, 8/15, 1, whose mean is 26/60.
    fills, truths = [RAMP, maps([[2]]), maps([[9]])], [ZERO, maps([[0]]), maps([[0]])]
    expected = 1000 * ((2 * 3 / 15 + 3 * 8 / 15 + 4) / 4 + 2 * 26 / 60)
    assert losses.self_guided_loss(fills, truths, RAMP, ZERO) == approx(expected)
    assert losses.self_guided_loss(fills, truths, RAMP, RAMP) == 0


@pytest.mark.parametrize(("moved", "expected"), [([3], 2), ([2], 2), ([2, 3], 4)])
def test_alignment_measures_both_axes(moved, expected):
    assert losses.alignment_loss(CORNER, CORNER.flip(moved)) == approx(expected, abs=1e-4)


def test_relativistic():
    real, fake = torch.tensor([2.0, 4.0]), torch.tensor([1.0, -1.0])

    def log_sigmoid(x):
        return math.log(1 / (1 + math.exp(-x)))

    expected = -(log_sigmoid(2) + log_sigmoid(4) + log_sigmoid(3 - 1) + log_sigmoid(3 + 1)) / 4
    assert losses.relativistic_loss(real, fake) == approx(expected)
    assert losses.relativistic_loss(ZERO, ZERO) == approx(math.log(2))


def test_hinges():
    scores = maps([[2, 0.5], [-1, 0.5]])
    assert losses.global_hinge_loss(scores, scores) == approx(3 / 4 + 6 / 4)
    assert losses.global_hinge_loss(ZERO + 1, ZERO - 1) == 0
    assert losses.pixel_hinge_loss([scores], [CORNER]) == approx(2.5 / 3 + 1.5)
    assert losses.pixel_hinge_loss([1 - 2 * CORNER], [CORNER]) == 0
    assert losses.pixel_hinge_loss([scores], [ZERO]) == approx(3 / 4)


def test_dense_adversarial():
    assert losses.dense_adversarial_loss(RAMP, [RAMP], [CORNER]) == approx(-2.5 - 4)
    assert losses.dense_adversarial_loss(RAMP, [RAMP], [ZERO]) == approx(-2.5)


def test_the_mixed_sample_is_generated_only_in_the_hole():
    assert losses.composite_pyramid([RAMP], [ZERO], [CORNER])[0].flatten().tolist() == [0, 0, 0, 4]


def test_consistency():
    assert losses.consistency_loss([ZERO + 1], [RAMP], [ZERO], [CORNER]) == approx((3 + 9) / 4)
    assert losses.consistency_loss([4 * CORNER], [RAMP], [ZERO], [CORNER]) == 0
    assert losses.consistency_loss([RAMP], [ZERO], [RAMP], [ZERO]) == 0


ALL_TERMS = tuple(name for name in get_args(LossName) if name != "consistency")
CRITICS = [
    DetectorConfig(levels=4, widths=(8,) * 4),
    GlobalLocalConfig(width=4, side=64),
    ProjectedConfig(widths=(8, 8), feature_channels=(64, 64, 128), token_channels=(64, 64)),
]


@pytest.fixture(scope="module")
def create_objective(reduced_recipe):
    recipe = read_recipe(reduced_recipe)
    networks, context = FeatureNetworks(recipe), DistributedContext(torch.device("cpu"))
    return lambda critic: Objective(recipe, networks, build_model(critic), context, Acceleration())


def make_batch(target, fill, hole):
    output = GeneratorOutput(build_image_pyramid(fill, 4), fill)
    shift = torch.tensor([3, -2]).expand(len(fill), 1, 1, 2)
    return GeneratorBatch(target, hole, output, shift, torch.tensor([3, 5]))


def test_every_reconstruction_term_is_zero_only_for_a_perfect_fill(picture, create_objective):
    target, names = picture(64, 64), tuple(set(ALL_TERMS) - {"adversarial", "critic_matching"})
    hole = (target[:, :1] > 0.5).float()
    for fill in target.clone(), picture(64, 64, seed=1):
        batch = make_batch(target, fill.requires_grad_(), hole)
        terms, _ = create_objective(CRITICS[0]).compute_generator_losses(batch, names)
        nonzero = {name for name, term in terms.items() if term > 1e-6}
        assert nonzero == (set() if fill.equal(target) else set(names))


@pytest.mark.parametrize("critic", CRITICS, ids=lambda config: config.kind)
def test_an_empty_mask_gives_finite_gradients(picture, create_objective, critic):
    target, fill = (torch.cat([picture(64, 64, seed=s + i) for i in (0, 1)]) for s in (0, 2))
    batch = make_batch(target, fill.requires_grad_(), torch.zeros(2, 1, 64, 64))
    objective = create_objective(critic)
    terms, features = objective.compute_generator_losses(batch, ALL_TERMS)
    nonzero = {name for name, term in terms.items() if term > 1e-6} - {"adversarial"}
    assert nonzero == {"visible", "reconstruction"}
    terms |= objective.compute_critic_losses(batch, features, torch.ones(()))[0]
    losses.sum_losses(terms.values()).backward()
    assert fill.grad.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in objective.critic.parameters())
