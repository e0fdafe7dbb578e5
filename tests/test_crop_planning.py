import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from progressive_inpaint.models.config import GeneratorDescriptor
from progressive_inpaint.pipeline.components import label_components
from progressive_inpaint.pipeline.config import PipelineConfig
from progressive_inpaint.pipeline.crop_planning import plan_crops
from progressive_inpaint.pipeline.holes import grow_holes
from progressive_inpaint.pipeline.morphology import OPAQUE, dilate_and_feather_mask, sum_blocks

CONFIG = PipelineConfig()
DESCRIPTOR = GeneratorDescriptor(16, 16, 256, 0, (), 0, True)


def plan_mask(mask, fixed_scale=None):
    return plan_crops(label_components(mask), CONFIG, DESCRIPTOR, fixed_scale)


def count_coarse_pixels(plan):
    return sum(math.prod(crop.coarse_size) for crop in plan.crops)


def make_squares(height, width, count, max_size, seed=0):
    mask, rng = np.zeros((height, width), bool), np.random.default_rng(seed)
    for y, x, size in rng.integers(0, (height, width, max_size), (count, 3)):
        mask[y : y + size + 1, x : x + size + 1] = True
    return mask


def make_lattice(height, width, spacing):
    mask = np.zeros((height, width), bool)
    mask[::spacing] = mask[:, ::spacing] = True
    return mask


def test_small_holes_in_opposite_corners_get_two_small_crops():
    mask = np.zeros((4000, 6000), bool)
    mask[5:15, 5:15] = mask[-15:-5, -15:-5] = True
    plan = plan_mask(mask)
    assert [crop.scale for crop in plan.crops] == [1, 1]
    assert count_coarse_pixels(plan) < 2 * 128**2


def test_adjacent_holes_share_a_crop():
    mask = np.zeros((1000, 1000), bool)
    mask[400:460, 400:460] = mask[400:460, 480:540] = True
    assert len(plan_mask(mask).crops) == 1


def test_a_wire_is_tiled_at_full_resolution():
    plan = plan_mask(abs(np.arange(2000)[:, None] - 0.3 * np.arange(3000)) < 4)
    assert {(crop.scale, crop.is_tile) for crop in plan.crops} == {(1, True)}


def test_sparse_dust_is_filled_at_full_resolution():
    assert {crop.scale for crop in plan_mask(make_squares(4000, 6000, 200, 8)).crops} == {1}


@pytest.mark.parametrize(
    "make_mask",
    [
        lambda: make_lattice(2000, 3000, 100),
        lambda: make_lattice(2000, 3000, 9),
        lambda: make_squares(2000, 3000, 10_000, 5),
        lambda: make_squares(4000, 6000, 2000, 12),
        lambda: make_squares(4000, 6000, 60, 300),
    ],
)
def test_no_mask_costs_much_more_than_the_frame_budget(make_mask):
    assert count_coarse_pixels(plan_mask(make_mask())) < 1.5 * CONFIG.max_frame_pixels


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.integers(9, 1500),
    st.integers(9, 1500),
    st.integers(1, 150),
    st.integers(1, 300),
    st.sampled_from([None, None, 1, 3]),
)
def test_every_hole_pixel_has_one_crop_with_context(height, width, count, max_size, fixed_scale):
    mask = make_squares(height, width, count, max_size)
    mask[0, 0], mask[-1, -1] = False, True
    plan, coverage = plan_mask(mask, fixed_scale), np.zeros(mask.shape, int)
    for crop in plan.crops:
        coverage[crop.target_box] += plan.labels.get_mask(crop.label, crop.target_box)
        for outer, inner in zip(crop.box, crop.target_box, strict=True):
            assert 0 <= outer.start <= inner.start < inner.stop <= outer.stop
        assert not mask[crop.box].all()
        assert fixed_scale in (None, crop.scale)
    assert (coverage[mask] == 1).all()


@pytest.mark.parametrize("dust_count", [60, 2000])
def test_dust_does_not_change_the_scale_of_an_object(dust_count):
    alone = np.zeros((2000, 3000), bool)
    alone[800:1200, 1300:1700] = True
    plans = plan_mask(alone), plan_mask(alone | make_squares(2000, 3000, dust_count, 10))
    expected, actual = (
        plan.crops[plan.labels.values[1000 // 8, 1500 // 8]].scale for plan in plans
    )
    assert expected <= actual <= expected + 1


@pytest.mark.parametrize("seed", range(5))
def test_components_match_scipy(seed):
    mask = make_squares(201, 243, 250, 9, seed)
    components = label_components(mask)
    labels, count = ndimage.label(sum_blocks(mask, components.cell_size), np.ones((3, 3)))
    pairs = set(zip(labels[components.rows, components.columns], components.labels, strict=True))
    assert len(pairs) == count == components.labels.max() + 1


@pytest.mark.parametrize("radius", [0, 1, 2, 4, 9, 30])
def test_dilation_is_round_and_feathers_only_its_outer_part(radius):
    mask = np.zeros((81, 81), bool)
    mask[40, 40] = True
    distance, weights = ndimage.distance_transform_edt(~mask), dilate_and_feather_mask(mask, radius)
    assert weights[distance <= 0.9 * radius - 0.5].all()
    assert not weights[distance > 1.1 * radius + 0.7].any()
    assert (weights[distance <= 0.4 * radius] == OPAQUE).all()


@pytest.mark.parametrize(("width", "object_growth"), [(1024, 4), (3072, 12)])
def test_growth_scales_with_the_image_for_objects_but_not_for_dust(width, object_growth):
    mask = np.zeros((400, width), bool)
    mask[100:300, 100:300] = mask[199:202, 700:703] = True
    row = grow_holes(mask, 4).weights[200] > 0
    assert (row[:500].sum(), row[500:].sum()) == (200 + 2 * object_growth, 3 + 2 * 4)


@pytest.mark.parametrize("seed", range(3))
def test_the_boundary_is_every_usable_pixel_next_to_a_hole(seed):
    mask, avoid_mask = (make_squares(90, 130, 12, 20, 2 * seed + offset) for offset in (0, 1))
    coordinates, _ = grow_holes(mask, 0, avoid_mask).boundary
    actual = np.zeros_like(mask)
    actual[*coordinates] = True
    assert (actual == ndimage.binary_dilation(mask) & ~mask & ~avoid_mask).all()
