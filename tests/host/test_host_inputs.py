"""Typical and edge-case inputs that reach the nodes from the rest of a graph."""

import numpy as np
import pytest
import torch
from comfy_server import make_confidence_node, make_fill_node, make_loader_node, make_node
from PIL import Image


def run_node(server, make_tested_node, output_count, inputs):
    """Run one of our nodes; tensors among `inputs` arrive on links."""
    tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    graph = {name: server.make_source_node(value) for name, value in tensors.items()}
    graph["load"] = make_loader_node()
    graph["node"] = make_tested_node(**inputs | {name: [name, 0] for name in tensors})
    graph |= {f"out{i}": make_node("ProbeSink", value=["node", i]) for i in range(output_count)}
    graph["input_afterwards"] = make_node("ProbeSink", value=["image", 0], after=["node", 0])
    return server.run(graph)


@pytest.fixture
def run_fill(server):
    """Run Multi-scale Inpaint, check its invariants, and return its image and mask."""

    def run(image, mask, **inputs):
        run = run_node(server, make_fill_node, 3, {"image": image, "mask": mask, **inputs})
        out, changed, levels = (server.load_sink_value(run, f"out{i}") for i in range(3))
        assert out.dtype == changed.dtype == levels.dtype == torch.float32
        assert out.shape[1:] == image.shape[1:]
        assert changed.shape == out.shape[:3]
        assert (len(levels), levels.shape[-1]) == (len(out), 3)
        assert out.isfinite().all()
        assert torch.equal(out[changed == 0], image.float().expand_as(out)[changed == 0])
        afterwards = server.load_sink_value(run, "input_afterwards")
        torch.testing.assert_close(afterwards, image, rtol=0, atol=0, equal_nan=True)
        return out, changed

    return run


@pytest.fixture
def run_confidence(server):
    """Run Confidence Map and return its first four outputs."""

    def run(image, **inputs):
        run = run_node(server, make_confidence_node, 4, {"image": image, **inputs})
        return [server.load_sink_value(run, f"out{i}") for i in range(4)]

    return run


@pytest.fixture
def run_invalid_fill(server):
    def run(image, mask, **inputs):
        run = run_node(server, make_fill_node, 1, {"image": image, "mask": mask, **inputs})
        assert run.get_message("execution_error")["exception_type"] == "ValueError", run.error
        return run.error

    return run


def test_node_matches_the_python_call(run_fill, inpainter, sample_image, hole_mask):
    avoid = hole_mask.roll(20, -1)
    for options in ({"grow": 1, "seed": 2**63 - 1, "quality": "best"}, {"detail": False}):
        out, changed = run_fill(
            sample_image, hole_mask, avoid=avoid, guide=sample_image.flip(2), **options
        )
        image = sample_image.movedim(-1, 1)
        direct = inpainter.inpaint(image, hole_mask, avoid=avoid, guide=image.flip(3), **options)
        torch.testing.assert_close(out, direct.image.movedim(1, -1), rtol=0, atol=1 / 255)
        assert torch.equal(changed, direct.mask[:, 0])


def test_image_without_a_mask_is_returned_with_a_notice(server, sample_image):
    pixels = (sample_image[0] * 255).round().byte().numpy()
    Image.fromarray(pixels).save(server.base_directory / "input" / "plain.png")
    run = server.run(
        {
            "load": make_loader_node(),
            "image": make_node("LoadImage", image="plain.png"),
            "fill": make_fill_node(mask=["image", 1]),
            "save": make_node("SaveImage", images=["fill", 0], filename_prefix="plain"),
        }
    )
    assert np.array_equal(server.load_output_images(run, "save")[0], pixels)
    assert "Nothing was masked" in run.outputs["fill"]["text"][0]


@pytest.mark.parametrize("seed", [2**63 - 1, 9_223_372_036_854_776_000, 2**64 - 1])
def test_large_seeds_of_saved_workflows_are_accepted(run_fill, sample_image, hole_mask, seed):
    assert not torch.equal(run_fill(sample_image, hole_mask, seed=seed)[0], sample_image)


def test_inverted_mask_is_refused_with_the_remedy_first(run_invalid_fill, sample_image, hole_mask):
    message = run_invalid_fill(sample_image, 1 - hole_mask)
    assert message.startswith("Invert the mask")
    assert "Invert Mask node" in message


def test_label_mask_is_refused_with_the_remedy_first(run_invalid_fill, sample_image, hole_mask):
    assert run_invalid_fill(sample_image, hole_mask * 2 / 255).startswith("Threshold the mask")


def test_outpainting_mask_that_covers_most_of_the_image_is_filled(server, sample_image):
    margins = {"left": 64, "top": 48, "right": 64, "bottom": 48}
    run = server.run(
        {
            "load": make_loader_node(),
            "source": server.make_source_node(sample_image),
            "image": make_node("ImagePadForOutpaint", image=["source", 0], feathering=0, **margins),
            "fill": make_fill_node(mask=["image", 1]),
            "out": make_node("ProbeDiscard", value=["fill", 0]),
        }
    )
    assert run.outputs["fill"]["text"][0].startswith("Filled")


def test_notice_counts_the_unmasked_images_of_a_batch(server, sample_image, hole_mask):
    run = run_node(
        server,
        make_fill_node,
        1,
        {"image": sample_image, "mask": torch.cat([hole_mask, hole_mask * 0, hole_mask])},
    )
    assert "Nothing was masked in 1 of 3 images" in run.outputs["node"]["text"][0]


def test_full_mask_names_the_frame_but_growth_alone_is_fine(
    run_invalid_fill, run_fill, sample_image, hole_mask
):
    message = run_invalid_fill(sample_image, torch.cat([hole_mask, torch.ones_like(hole_mask)]))
    assert "frame 2" in message
    assert "invert" in message
    _, changed = run_fill(sample_image, hole_mask, grow=256)
    assert not changed.all()


@pytest.mark.parametrize(
    "transform",
    [
        lambda mask: mask[0],
        lambda mask: mask[:, None],
        lambda mask: mask * 0.3,
        lambda mask: mask.clamp(min=1 / 255),
        lambda mask: mask.repeat_interleave(2, 1).repeat_interleave(2, 2),
    ],
    ids=["HW", "B1HW", "soft", "faint background", "twice the size"],
)
def test_every_form_of_a_mask_selects_the_same_pixels(run_fill, sample_image, hole_mask, transform):
    _, changed = run_fill(sample_image, transform(hole_mask), grow=0)
    assert torch.equal(changed, hole_mask)


def test_guide_and_avoid_are_resized(run_fill, sample_image, hole_mask):
    out, _ = run_fill(
        sample_image,
        hole_mask,
        guide=sample_image[:, ::2, ::2],
        avoid=hole_mask.roll(30, -1)[:, ::2, ::2],
    )
    assert not torch.equal(out, run_fill(sample_image, hole_mask)[0])


@pytest.mark.parametrize("name", ["mask", "guide", "avoid"])
def test_another_aspect_is_refused_with_both_sizes(run_invalid_fill, sample_image, hole_mask, name):
    square = sample_image[:, :50, :50] if name == "guide" else hole_mask[:, :50, :50]
    message = run_invalid_fill(sample_image, **{"mask": hole_mask, name: square})
    assert all(part in message for part in (name, "50x50", "96x64"))


@pytest.mark.parametrize("steady", [False, True])
def test_one_input_serves_a_whole_batch(run_fill, sample_image, hole_mask, steady):
    assert (
        len(run_fill(torch.cat([sample_image, sample_image.flip(2)]), hole_mask, steady=steady)[0])
        == 2
    )
    masks = torch.cat([hole_mask, hole_mask.flip(2), hole_mask.flip(1)])
    assert torch.equal(run_fill(sample_image, masks, grow=0, steady=steady)[1], masks)


def test_other_batch_mismatches_give_both_counts(run_invalid_fill, sample_image, hole_mask):
    message = run_invalid_fill(sample_image.repeat(2, 1, 1, 1), hole_mask.repeat(3, 1, 1))
    assert "image has 2" in message
    assert "mask has 3" in message


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: image[..., :1],
        lambda image: image[..., :2],
        lambda image: torch.cat([image, image[..., :1]], -1),
        lambda image: image.half(),
        lambda image: image[..., :1].expand(-1, -1, -1, 3),
        lambda image: image * 3 - 1,
    ],
    ids=["grey", "grey and alpha", "RGBA", "fp16", "expanded view", "beyond 0..1"],
)
def test_every_form_of_an_image_is_filled_and_checked(
    run_fill, run_confidence, sample_image, hole_mask, transform
):
    image = transform(sample_image)
    out, _ = run_fill(image, hole_mask)
    assert not torch.equal(out, image.float())
    assert run_confidence(image)[1].shape == sample_image.shape


def test_nan_is_ignored_under_the_mask_and_refused_elsewhere(
    run_fill, run_invalid_fill, sample_image, hole_mask
):
    image_with_nan = sample_image.masked_fill(hole_mask[..., None] > 0, torch.nan)
    assert torch.equal(run_fill(image_with_nan, hole_mask)[0], run_fill(sample_image, hole_mask)[0])
    assert "NaN" in run_invalid_fill(image_with_nan, hole_mask.flip(2))


@pytest.mark.parametrize(("height", "width"), [(1, 2), (3, 96), (63, 1), (37, 41)])
def test_tiny_and_thin_images_with_a_hole_on_the_border(
    run_fill, run_confidence, sample_image, height, width
):
    image, mask = sample_image[:, :height, :width], torch.zeros(1, height, width)
    mask[:, : (height + 2) // 3, : (width + 2) // 3] = 1
    assert run_fill(image, mask)[1][mask > 0].all()
    assert run_confidence(image)[0].shape == mask.shape


def test_image_in_another_layout_is_refused(run_invalid_fill, sample_image, hole_mask):
    assert "[1, 3, 64, 96]" in run_invalid_fill(sample_image.movedim(-1, 1), hole_mask)


def test_image_over_the_limit_is_refused(run_invalid_fill, hole_mask):
    assert "limit" in run_invalid_fill(torch.zeros(1).expand(1, 40_000, 60_000, 3), hole_mask)


def test_confidence_comes_from_the_pixels_and_the_mask_selects(
    run_confidence, sample_image, hole_mask
):
    whole, heatmap, _, score = run_confidence(sample_image)
    assert 0 <= whole.min() <= whole.max() <= 1
    assert score == pytest.approx(whole.mean().item())
    _, _, doubtful, empty_score = run_confidence(
        sample_image, mask=torch.zeros(1, 64, 64), threshold=1
    )
    assert not doubtful.any()
    assert empty_score == score

    masks = torch.cat([hole_mask, hole_mask.flip(2)])
    threshold = whole.median().item()
    maps, heatmaps, doubtful, score = run_confidence(sample_image, mask=masks, threshold=threshold)
    assert torch.equal(maps, whole.repeat(2, 1, 1))
    assert torch.equal(heatmaps, heatmap.repeat(2, 1, 1, 1))
    assert torch.equal(doubtful, (whole < threshold) * masks)
    assert score == pytest.approx(min(whole[0][mask > 0].mean().item() for mask in masks))

    maps, _, _, masked_score = run_confidence(sample_image, mask=masks, mask_only=True)
    assert (maps[:, masks.amax(0) == 0] == 1).all()
    assert masked_score == pytest.approx(score, abs=0.01)

    maps, _, _, _ = run_confidence(sample_image, mask=hole_mask, mask_is_fill=True)
    assert torch.equal(maps[hole_mask == 0], whole[hole_mask == 0])
    assert (maps - whole)[hole_mask > 0].abs().mean() > 0.01


def test_unconnected_confidence_map_runs_and_names_the_worst_image(server, sample_image, hole_mask):
    masks = torch.cat([hole_mask, hole_mask.flip(2), hole_mask.roll(30, -1)])
    graph = {
        "load": make_loader_node(),
        "image": server.make_source_node(sample_image),
        "mask": server.make_source_node(masks),
        "check": make_confidence_node(mask=["mask", 0]),
    }
    (status,) = server.run(graph).outputs["check"]["text"]

    graph["map"] = make_node("ProbeSink", value=["check", 0])
    graph["scores"] = make_node("PreviewAny", source=["check", 4])
    run = server.run(graph)
    maps = server.load_sink_value(run, "map")
    expected = ((maps * masks).sum((1, 2)) / masks.sum((1, 2))).tolist()
    assert [float(text) for text in run.outputs["scores"]["text"]] == pytest.approx(expected)
    assert f"Image {np.argmin(expected) + 1} of 3 is the worst" in status
