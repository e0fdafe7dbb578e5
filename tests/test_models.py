import copy
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from progressive_inpaint.models.blocks import FusionBlock, remove_spectral_norm
from progressive_inpaint.models.checkpoint import build_model, count_parameters
from progressive_inpaint.models.config import DetectorConfig, DmfnConfig, ProgressiveConfig
from progressive_inpaint.models.merge import StructureTransfer
from progressive_inpaint.models.pyramid import (
    build_image_pyramid,
    downsample_average,
    fill_pull_push,
)
from progressive_inpaint.training.recipe import read_recipe

SMALL = ProgressiveConfig(widths=(8,) * 6, merge_widths=(8,) * 6, blocks=(1,) * 6)
TRANSFORMER = ProgressiveConfig(
    levels=4,
    cell=2,
    widths=(48, 96, 256, 384),
    blocks=(1, 2, 1, 0),
    transformer_blocks=(0, 0, 3, 7),
    merge_widths=(16, 32, 32, 32),
    spade_kernel=1,
    instance_norm=False,
    spectral_norm=False,
    coordinates=False,
    residual=True,
    context_path=True,
    pixel_shuffle=True,
    noise_channels=2,
)
GENERATORS = {
    "paper-4": replace(SMALL, levels=4),
    "paper-5": SMALL,
    "paper-6": replace(SMALL, levels=6),
    "no-merge": replace(SMALL, merge=False),
    "attention-and-fusion": replace(SMALL, attention_levels=2, fusion_levels=1, widths=(16,) * 5),
    "transformer": replace(TRANSFORMER, widths=(8, 16, 64, 64), transformer_blocks=(0, 0, 1, 2)),
    "dmfn": DmfnConfig(width=8, blocks=2),
}


@pytest.fixture(params=GENERATORS)
def generator(request):
    torch.manual_seed(0)
    network = build_model(GENERATORS[request.param])
    # Branches that start at zero would hide what lies behind them.
    for parameter in network.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return network


@pytest.fixture
def masked_batch(picture):
    hole = torch.zeros(2, 1, 64, 96)
    hole[..., 11:40, 23:61] = 1
    return torch.cat([picture(64, 96, seed=seed) for seed in (0, 1)]), hole


def test_nothing_under_the_hole_reaches_any_level(generator, masked_batch):
    image, hole = masked_batch
    first = generator.eval()(image, hole)
    second = generator(torch.where(hole > 0, torch.nan, image), hole)
    assert first.image.shape == image.shape
    assert [level.shape[2] for level in first.levels] == [
        64 >> n for n in range(generator.config.levels)
    ]
    assert all(map(torch.equal, [first.image, *first.levels], [second.image, *second.levels]))


def test_every_generator_parameter_gets_a_gradient(generator, masked_batch):
    (generator(*masked_batch).image - masked_batch[0]).square().sum().backward()
    # Instance norm cancels the bias before it exactly, so such a gradient exists but may be zero.
    for name, parameter in generator.named_parameters():
        assert parameter.grad is not None, name
        assert parameter.grad.any() or name.endswith("bias"), name


def test_folding_keeps_the_output_and_can_be_repeated(generator, masked_batch):
    before = generator.eval()(*masked_batch).image
    remove_spectral_norm(generator)
    remove_spectral_norm(generator)
    assert not any("parametrizations" in name for name in generator.state_dict())
    torch.testing.assert_close(generator(*masked_batch).image, before)


@pytest.mark.parametrize("cell", [1, 2])
def test_the_detector_maps_every_level_and_trains_every_parameter(masked_batch, cell):
    detector = build_model(DetectorConfig(widths=(8,) * 5, cell=cell))
    levels = build_image_pyramid(masked_batch[0], 5)
    verdict = detector(levels)
    assert [m.shape for m in verdict.maps] == [level[:, :1].shape for level in levels]
    sum(m.square().sum() for m in [verdict.critic, *verdict.maps]).backward()
    assert all(parameter.grad.any() for parameter in detector.parameters())


def test_the_finest_map_draws_on_distant_pixels(masked_batch):
    image = masked_batch[0].requires_grad_()
    build_model(DetectorConfig(widths=(8,) * 5))(build_image_pyramid(image, 5)).maps[0][
        0, 0, 0, 0
    ].backward()
    assert image.grad[0, :, 40:, 40:].any()


def test_structure_transfer_is_equations_7_to_10():
    torch.manual_seed(0)
    module = StructureTransfer(16, 8).double()
    context, structure = torch.randn(1, 16, 2, 3).double(), torch.randn(1, 8, 4, 6).double()
    coordinates = [(y, x) for y in range(4) for x in range(6)]

    def project(layer, vector):
        return layer.weight[:, :, 0, 0] @ vector + (0 if layer.bias is None else layer.bias)

    shuffled = [context[0, 2 * (y % 2) + x % 2 :: 4, y // 2, x // 2] for y, x in coordinates]
    keys = [project(module.keys, p).exp() for p in shuffled]
    matrix = sum(
        torch.outer(key / sum(keys), project(module.values, p))
        for key, p in zip(keys, shuffled, strict=True)
    )
    output, skip = module(context, structure), module.skip(structure)
    for y, x in coordinates:
        expected = project(module.queries, structure[0, :, y, x]) @ matrix + skip[0, :, y, x]
        torch.testing.assert_close(output[0, :, y, x], expected)


def test_the_default_recipe_trains_the_reference_architecture():
    assert read_recipe("default").generator == TRANSFORMER
    assert count_parameters(TRANSFORMER) == pytest.approx(21.8e6, rel=0.003)


def test_sizes_match_the_papers():
    assert count_parameters(ProgressiveConfig(merge=False)) == pytest.approx(19e6, rel=0.15)
    assert count_parameters(ProgressiveConfig()) == pytest.approx(21e6, rel=0.15)
    assert count_parameters(DmfnConfig()) == pytest.approx(5.73e6, rel=0.002)
    assert sum(p.numel() for p in FusionBlock(256).parameters()) == 471_808


@pytest.mark.parametrize("size", [(1, 2), (7, 33), (64, 64)])
def test_pull_push_keeps_known_values_and_spreads_a_constant(size):
    known = F.pad(torch.ones(1, 1, 1, 1), (0, size[1] - 1, 0, size[0] - 1))
    torch.testing.assert_close(fill_pull_push(0.3 * known, known), torch.full_like(known, 0.3))


def test_the_transformer_generator_equals_its_reference_implementation():
    """The stored output is that of an independent implementation, given the same weights."""
    generator = build_model(TRANSFORMER).requires_grad_(False)
    for name, parameter in generator.named_parameters():
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(parameter.shape)
        std = 0.7 * (parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1)
        values = 1.5 + 0.2 * values if "temperature" in name else std * values
        parameter.copy_(torch.from_numpy(values))
    rng = np.random.RandomState(0)
    image = torch.from_numpy(rng.rand(1, 3, 48, 80)).float()
    noise = torch.from_numpy(rng.standard_normal((1, 2, 48, 80))).float()
    hole = torch.zeros(1, 1, 48, 80)
    hole[..., 9:37, 21:66] = 1
    output = generator(image, hole, noise, torch.tensor(1.25))
    actual = {"image": output.image[..., 9:37, 21:66], "coarsest": output.levels[-1]}
    expected = load_file(Path(__file__).with_name("reference_generator_output.safetensors"))
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


def test_noise_changes_the_output_only_if_the_descriptor_says_so(generator, masked_batch):
    channels = generator.eval().config.descriptor.noise_channels
    first, second = (generator(*masked_batch, torch.randn(1, channels, 64, 96)) for _ in range(2))
    assert torch.equal(first.image, second.image) == (channels == 0)


def test_every_supported_dtype_and_the_minimum_size_work(generator):
    descriptor = generator.config.descriptor
    remove_spectral_norm(generator)
    for height in descriptor.min_size, descriptor.min_size + 3 * descriptor.size_multiple:
        image = torch.rand(1, 3, height, 64)
        hole = (image[:, :1] > 0.5).float()
        expected = generator(image, hole).image
        for dtype in descriptor.supported_dtypes:
            actual = copy.deepcopy(generator).to(dtype)(image, hole).image
            assert (actual.shape, actual.dtype) == (image.shape, torch.float32)
            assert (actual - expected).abs().mean() < 0.03


@pytest.mark.parametrize("factor", [2, 3, 16])
@pytest.mark.parametrize("shape", [(2, 3, 1, 1), (1, 2, 7, 33), (3, 48, 5), (1, 1, 48, 96)])
def test_downsample_average_includes_partial_windows(shape, factor):
    maps = torch.rand(shape)
    expected = F.avg_pool2d(maps, factor, ceil_mode=True)
    torch.testing.assert_close(downsample_average(maps, factor), expected)
