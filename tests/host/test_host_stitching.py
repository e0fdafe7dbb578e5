"""Crop and Stitch with ComfyUI's lists, the diffusion template, and LaMa on the loader's socket."""

import pytest
import torch
from comfy_server import make_fill_node, make_loader_node, make_node, replace_diffusion_model
from frontend import find_node_id
from prepare import ROOT

from progressive_inpaint import crop_for_inpaint, stitch_crops


@pytest.fixture
def masks():
    """One mask for each of two objects in `sample_image`, too far apart for one crop of 64."""
    masks = torch.zeros(2, 64, 96)
    masks[0, 20:30, 4:12] = masks[1, 40:50, 82:92] = 1
    return masks


@pytest.fixture
def run_graph(server, sample_image):
    """Run Crop, `process` on its crops, and Stitch."""

    def run(mask, process, nodes=None, **inputs):
        widgets = {"size": 64, "context": 1.5, "grow": 0, "feather": 0} | inputs
        graph = {
            "image": server.make_source_node(sample_image),
            "mask": server.make_source_node(mask),
            "crop": make_node(
                "ProgressiveInpaintCrop", image=["image", 0], mask=["mask", 0], **widgets
            ),
            "process": process,
            "stitch": make_stitch_node(),
            "result": make_node("ProbeSink", value=["stitch", 0]),
        }
        return server.run(graph | (nodes or {}))

    return run


def make_stitch_node(**inputs):
    links = {"layout": ["crop", 0], "crops": ["process", 0]}
    return make_node("ProgressiveInpaintStitch", detail=True, **links | inputs)


def make_resize_node(width, height, source=("crop", 1)):
    widgets = {"upscale_method": "area", "crop": "disabled", "width": width, "height": height}
    return make_node("ImageScale", image=source, **widgets)


@pytest.mark.parametrize(("merge_masks", "image_count"), [(True, 1), (False, 2)])
def test_a_list_of_crops_becomes_one_batch(
    server, run_graph, sample_image, masks, merge_masks, image_count
):
    run = run_graph(masks, make_resize_node(32, 32), merge_masks=merge_masks)
    assert run.outputs["crop"]["text"] == ["2 crops of 64x64."]
    assert len(run.outputs["result"]["files"]) == 1
    options = {"size": 64, "grow": 0, "merge_masks": merge_masks}
    crops, _, layout = crop_for_inpaint(sample_image.movedim(3, 1), masks, **options)
    expected = stitch_crops(layout, [torch.nn.functional.avg_pool2d(x, 2) for x in crops]).image
    assert len(expected) == image_count
    torch.testing.assert_close(server.load_sink_value(run, "result"), expected.movedim(1, 3))


def test_a_list_of_images_gives_a_list_of_results(server, run_graph, sample_image, masks):
    nodes = {
        "batch": server.make_source_node(sample_image.repeat(2, 1, 1, 1)),
        "image": make_node("RebatchImages", images=["batch", 0], batch_size=1),
    }
    run = run_graph(masks, make_resize_node(64, 64), nodes, merge_masks=True)
    assert len(run.outputs["result"]["files"]) == 2
    torch.testing.assert_close(server.load_sink_value(run, "result"), sample_image)


def test_an_empty_mask_skips_the_other_inpainter(server, run_graph, sample_image):
    failing_node = make_node("ProbeSource", name="missing.pt")
    preview = {"preview": make_node("PreviewImage", images=["crop", 1])}
    run = run_graph(torch.zeros(1, 64, 64), failing_node, preview)
    assert run.outputs["crop"]["text"][0].startswith("Paint a mask")
    assert torch.equal(server.load_sink_value(run, "result"), sample_image)


@pytest.mark.parametrize(
    ("process", "nodes", "message"),
    [
        (make_resize_node(64, 32), {}, "crop 1 is 64x32, but it was cut at 64x64"),
        (make_node("RepeatImageBatch", image=["crop", 1], amount=2), {}, "layout has 2, got 4"),
        (
            make_resize_node(64, 64),
            {
                "small": make_resize_node(48, 32, ["image", 0]),
                "stitch": make_stitch_node(image=["small", 0]),
            },
            "from a 96x64 image, but the image is 48x32",
        ),
    ],
)
def test_errors_name_both_values(run_graph, masks, process, nodes, message):
    assert message in run_graph(masks, process, nodes).error


def test_the_diffusion_template_validates_and_runs_without_its_model(server, frontend):
    path = ROOT / "examples" / "8 Remove then refine with diffusion.json"
    frontend.open_file(path)
    _, graph = frontend.export_workflow()
    # With an empty file the whole graph passes validation, and only its loader fails.
    loader_id = find_node_id(graph, "CheckpointLoaderSimple")
    checkpoint = (
        server.base_directory / "models/checkpoints" / graph[loader_id]["inputs"]["ckpt_name"]
    )
    checkpoint.parent.mkdir(exist_ok=True)
    checkpoint.touch()
    assert server.run(graph).get_message("execution_error")["node_id"] == loader_id

    run = server.run(replace_diffusion_model(graph))
    (result,) = server.load_output_images(run, find_node_id(graph, "SaveImage"))
    tower = result.convert("L").crop((260, 325, 280, 410)).resize((1, 1)).getpixel((0, 0))
    assert tower < 90  # the white tower stood against a dark hill


def test_lama_on_the_socket_is_managed_by_comfyui(server, sample_image, masks):
    loader = make_loader_node()
    loader["inputs"]["inpaint_model"] = ["lama", 0]
    run = server.run(
        {
            "lama": make_node("ProbeLama"),
            "load": loader,
            "image": server.make_source_node(sample_image),
            "mask": server.make_source_node(masks),
            "fill": make_fill_node(grow=0, merge_masks=True),
            "result": make_node("ProbeSink", value=["fill", 0]),
            "models": make_node("ProbeModels", after=["fill", 0]),
        }
    )
    is_changed = (server.load_sink_value(run, "result") != sample_image).any(3)
    assert torch.equal(is_changed, masks.any(0, keepdim=True))
    assert max(run.outputs["models"]["loaded"]) > 4 * 50e6  # LaMa's fp32 weights
    assert server.get_process_state()["models"] == 0
