"""What the host learns about the pack at start-up, and the main graph from end to end."""

import numpy as np
import pytest
from comfy_server import (
    PACK_NAME,
    make_confidence_node,
    make_fill_node,
    make_loader_node,
    make_node,
)
from PIL import Image
from prepare import ROOT

# Saved workflows depend on every name, default and position here.
CONTRACT = {
    "ProgressiveInpaintLoad": {
        "title": "Load Progressive Inpainter",
        "required": {"checkpoint": "bundled", "precision": "auto"},
        "optional": ["inpaint_model"],
        "outputs": {"inpainter": "PROGRESSIVE_INPAINTER"},
    },
    "ProgressiveInpaintFill": {
        "title": "Multi-scale Inpaint",
        "required": dict.fromkeys(["inpainter", "image", "mask"])
        | {"grow": 4, "quality": "fast", "seed": 0, "detail": True, "steady": False},
        "optional": ["guide", "avoid", "merge_masks"],
        "outputs": {"image": "IMAGE", "mask": "MASK", "levels": "IMAGE"},
    },
    "ProgressiveInpaintCrop": {
        "title": "Crop for Inpaint",
        "required": dict.fromkeys(["image", "mask"])
        | {"size": 1024, "context": 1.5, "grow": 4, "feather": 0},
        "optional": ["merge_masks", "inpainter"],
        "outputs": {"layout": "PROGRESSIVE_INPAINT_LAYOUT", "crops": "IMAGE", "masks": "MASK"},
    },
    "ProgressiveInpaintStitch": {
        "title": "Stitch Inpainted Crops",
        "required": {"layout": None, "crops": None, "detail": True},
        "optional": ["image"],
        "outputs": {"image": "IMAGE", "mask": "MASK"},
    },
    "ProgressiveInpaintConfidence": {
        "title": "Confidence Map",
        "required": {"inpainter": None, "image": None, "threshold": 0.5},
        "optional": ["mask", "mask_only", "mask_is_fill"],
        "outputs": {
            "confidence": "MASK",
            "heatmap": "IMAGE",
            "doubtful": "MASK",
            "score": "FLOAT",
            "scores": "FLOAT",
        },
    },
}


@pytest.fixture(scope="module")
def pack_node_info(server):
    listed = server.get("/object_info").json()
    return {name: info for name, info in listed.items() if PACK_NAME in info["python_module"]}


def test_exactly_the_documented_nodes_are_listed(server, pack_node_info):
    assert pack_node_info.keys() == CONTRACT.keys(), server.log.read_text(errors="replace")


@pytest.mark.parametrize("name", CONTRACT)
def test_public_names_defaults_and_order(pack_node_info, name):
    info, expected = pack_node_info[name], CONTRACT[name]
    defaults = [(key, spec[1].get("default")) for key, spec in info["input"]["required"].items()]
    assert info["display_name"] == expected["title"]
    assert defaults == list(expected["required"].items())
    assert list(info["input"].get("optional", [])) == expected["optional"]
    outputs = zip(info["output_name"], info["output"], strict=True)
    assert list(outputs) == list(expected["outputs"].items())


@pytest.mark.parametrize("name", CONTRACT)
def test_every_input_and_output_has_a_tooltip_and_a_line_of_help(server, pack_node_info, name):
    info = pack_node_info[name]
    inputs = info["input"]["required"] | info["input"].get("optional", {})
    assert info["description"]
    assert all(spec[1].get("tooltip") for spec in inputs.values())
    assert all(info["output_tooltips"])
    page = server.get(f"/extensions/{PACK_NAME}/docs/{name}.md").text
    assert [key for key in [*inputs, *info["output_name"]] if f"`{key}`" not in page] == []


def test_help_explains_exif_rotation_in_the_mask_editor(server):
    page = server.get(f"/extensions/{PACK_NAME}/docs/ProgressiveInpaintFill.md").text
    assert "The Mask Editor ignores EXIF rotation" in page


def test_load_fill_check_and_save(server):
    image_directory = ROOT / "examples" / "photos"
    before = np.array(Image.open(image_directory / "lighthouse.jpg").resize((300, 200)))
    hole_mask = np.array(Image.open(image_directory / "lighthouse-mask.png").resize((300, 200)))
    alpha = np.where(hole_mask, 0, 255).astype(np.uint8)
    Image.fromarray(np.dstack([before, alpha])).save(server.base_directory / "input" / "masked.png")

    run = server.run(
        {
            "load": make_loader_node(),
            "image": make_node("LoadImage", image="masked.png"),
            "fill": make_fill_node(mask=["image", 1]),
            "check": make_confidence_node(image=["fill", 0], mask=["fill", 1]),
            "result": make_node("SaveImage", images=["fill", 0], filename_prefix="result"),
            "heatmap": make_node("SaveImage", images=["check", 1], filename_prefix="heatmap"),
            "changed": make_node("ProbeSink", value=["fill", 1]),
            "score": make_node("ProbeSink", value=["check", 3]),
        }
    )

    after, heatmap = (
        np.array(server.load_output_images(run, name)[0]) for name in ("result", "heatmap")
    )
    changed = server.load_sink_value(run, "changed")[0].numpy() > 0
    assert after.shape == heatmap.shape == before.shape
    assert changed[hole_mask].all()
    assert np.array_equal(after[~changed], before[~changed])
    # Here the white tower stands against a dark hill.
    tower = np.s_[90:115, 72:78]
    assert after[tower].mean() < before[tower].mean() / 2
    assert 0 < server.load_sink_value(run, "score") < 1
