"""The upsampler, driven through `guide` so that the coarse fill is known."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from image_helpers import LEVEL, make_disk, make_noise, mean_inside, measure_grain
from safetensors.torch import load_file

from progressive_inpaint.models.super_resolution import (
    SuperResolutionNetwork,
    load_super_resolution,
)
from progressive_inpaint.pipeline.config import QUALITY_CONFIGS, PipelineConfig
from progressive_inpaint.pipeline.tensor_ops import premultiply_alpha


@pytest.mark.parametrize("scale", [2, 3, 8])
def test_the_coarse_bands_are_kept_and_the_grain_is_restored(inpainter, picture, scale):
    image, mask = picture(384, 384) + 0.02 * make_noise(1, 1, 384, 384), make_disk(384, 384, 70)
    guide = F.avg_pool2d(image, scale)
    filled = inpainter.inpaint(image * (1 - mask), mask, guide=guide, grow=0).image
    is_inside = F.avg_pool2d(mask, scale) == 1
    assert mean_inside((F.avg_pool2d(filled, scale) - guide).abs(), is_inside) < 1.5 * LEVEL
    assert measure_grain(filled, mask) == pytest.approx(measure_grain(image, mask), rel=0.15)


def test_a_smooth_area_is_not_tiled_with_one_source(inpainter):
    image, mask = 0.5 + 0.01 * make_noise(1, 1, 512, 512), make_disk(512, 512, 120)
    filled = inpainter.inpaint(image, mask, guide=torch.full((1, 1, 128, 128), 0.5)).image
    detail = filled[0, 0, 192:320, 192:320] - 0.5
    for axis in (0, 1):  # a cell is 8 pixels
        assert (detail * detail.roll(8, axis)).mean() < 0.25 * detail.square().mean()


def test_edges_are_sharper_than_bicubic_upsampling(inpainter):
    y, x = torch.meshgrid(torch.arange(512), torch.arange(512), indexing="ij")
    image, mask = (0.2 + 0.6 * ((y + 0.37 * x) % 90 < 45))[None, None], make_disk(512, 512, 90)
    errors = [
        mean_inside((filled - image).abs(), mask)
        for detail in (True, False)
        for filled in [
            inpainter.inpaint(image, mask, guide=F.avg_pool2d(image, 4), detail=detail).image
        ]
    ]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("avoided_width", [300, 400])
def test_no_detail_comes_from_what_is_avoided(inpainter, avoided_width):
    mask, avoid = make_disk(400, 400, 60), torch.zeros(1, 1, 400, 400)
    avoid[..., -avoided_width:] = 1
    image, guide = (
        0.5 + 0.05 * make_noise(1, 3, 400, 400) * avoid,
        torch.full((1, 3, 100, 100), 0.5),
    )
    filled = inpainter.inpaint(image, mask, guide=guide, avoid=avoid).image
    assert measure_grain(filled, make_disk(400, 400, 50)) < 0.2 * LEVEL


def draw_line(slope, width, size=256):
    y, x = torch.meshgrid(torch.arange(4.0 * size), torch.arange(4.0 * size), indexing="ij")
    is_line = (y - 2 * size - slope * (x - 2 * size)).abs() < 2 * width
    return F.avg_pool2d(is_line[None, None].float(), 4)


@pytest.mark.parametrize("scale", [2, 3, 4, 6])
@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_an_edge_that_only_the_guide_shows_is_sharpened(inpainter, scale, channel_count):
    mask = make_disk(240, 240, 60)
    image = 0.2 + 0.6 * draw_line(0.3, 24, 240) * make_disk(240, 240, 50)
    image = image.repeat(1, channel_count, 1, 1)  # the fourth channel is a varying alpha
    guide = F.avg_pool2d(image, scale)
    convert = premultiply_alpha if channel_count == 4 else torch.clone
    fills = [inpainter.inpaint(image, mask, guide=guide, detail=x).image for x in (True, False)]
    sharp, soft = ((convert(fill) - convert(image)).square() for fill in fills)
    assert (sharp.sum((2, 3)) < 0.6 * soft.sum((2, 3))).all()


def test_a_straight_edge_gets_no_fragments_from_other_edges(inpainter):
    mask, line = make_disk(256, 256, 60), draw_line(0.1, 30)
    blobs = F.interpolate(make_noise(1, 1, 32, 32), scale_factor=8, mode="bicubic") > 0
    image = 0.2 + 0.6 * torch.where(make_disk(256, 256, 72) > 0, line, blobs)
    filled = inpainter.inpaint(image, mask, guide=F.avg_pool2d(image, 4), grow=0).image
    assert ((filled - image).abs() * mask).max() < 0.35  # of a step of 0.6


@pytest.mark.parametrize("scale", [3, 8])
def test_the_chunk_size_does_not_change_the_result(inpainter, picture, monkeypatch, scale):
    image, mask = picture(768, 768) + 0.02 * make_noise(1, 3, 768, 768), make_disk(768, 768, 340)
    run = partial(inpainter.inpaint, image, mask, guide=F.avg_pool2d(image, scale))
    expected = run().image
    monkeypatch.setitem(QUALITY_CONFIGS, "fast", PipelineConfig(chunk_elements=2**16))
    assert (run().image - expected).abs().max() < 0.01 * LEVEL


def test_the_network_commutes_with_gain_and_offset():
    network, image = load_super_resolution(torch.device("cpu")), make_noise(1, 3, 24, 32)
    assert torch.allclose(network(0.1 * image + 0.5), 0.1 * network(image), atol=1e-4)


def test_the_training_script_writes_weights_that_load(tmp_path):
    script = Path(__file__).parents[1] / "scripts" / "train_super_resolution.py"
    photos, output = script.parents[1] / "examples" / "photos", tmp_path / "weights.safetensors"
    subprocess.run([sys.executable, script, photos, "--out", output, "--steps", "8"], check=True)
    network = SuperResolutionNetwork()
    network.load_state_dict(load_file(output))
    assert network(make_noise(1, 3, 8, 8)).isfinite().all()
