"""What a fill asks of an accelerator: few operator calls, few waits, and batched frames."""

import pytest
import torch
from image_helpers import LEVEL, make_disk, mean_inside

from progressive_inpaint.pipeline import frame
from progressive_inpaint.pipeline.compositing import Canvas
from progressive_inpaint.pipeline.config import PipelineConfig
from progressive_inpaint.pipeline.holes import grow_holes

# Operators whose result the host must wait for.
SYNCHRONIZING = {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal"}


def test_a_fill_makes_few_operator_calls_and_synchronizations(make_transformer_inpainter, picture):
    inpainter = make_transformer_inpainter()
    image, mask = picture(512, 512), make_disk(512, 512, 90)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        inpainter.inpaint(image, mask)
    events = profile.events()
    assert 500 < sum(event.cpu_parent is None for event in events) < 1500
    assert sum(e.name in SYNCHRONIZING and is_on_image_path(e) for e in events) <= 5


def is_on_image_path(event):
    """Return False inside operators that read a Python scalar through a wrapped CPU tensor."""
    while event.cpu_parent:
        event = event.cpu_parent
    return event.name in {*SYNCHRONIZING, "aten::item", "aten::is_nonzero", "aten::index"}


@pytest.mark.parametrize("radius", [20, 130])
def test_frames_share_a_batch_and_match_frames_filled_alone(
    make_transformer_inpainter, picture, monkeypatch, radius
):
    inpainter = make_transformer_inpainter(widths=(8, 8, 8, 8), transformer_blocks=(0, 0, 0, 0))
    images = torch.cat([picture(400, 500, seed=seed) for seed in range(3)])
    mask, batch_sizes, extract_crops = make_disk(400, 500, radius), [], frame.extract_crops
    expected = inpainter.inpaint(images, mask).image

    def record_batch_size(tasks, device):
        batch_sizes.append(len(tasks))
        return extract_crops(tasks, device)

    monkeypatch.setattr(frame, "extract_crops", record_batch_size)
    holes, options = grow_holes(mask[0, 0].numpy() > 0, 4), PipelineConfig().for_accelerator()
    canvases = [Canvas(image, holes, None) for image in images]
    frame.inpaint_frames(inpainter.networks, canvases, frame.InpaintOptions(options, 0, True), id)
    assert batch_sizes == [3]
    assert mean_inside((images - expected).abs(), mask) < 0.1 * LEVEL
