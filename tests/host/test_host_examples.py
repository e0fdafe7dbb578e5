"""The templates in the real frontend, and the API script."""

import json
import shutil
import subprocess
import sys
from itertools import combinations

import av
import numpy as np
import pytest
from comfy_server import PACK_NAME, make_node
from frontend import VIEWPORT, extract_settings, find_node_id
from PIL import Image
from prepare import ROOT

EXAMPLES = ROOT / "examples"
TEMPLATES = sorted(EXAMPLES.glob("*.json"))
SIDEBAR_WIDTH, TOOLBAR_HEIGHT = 60, 90


def open_template_copy(frontend, number, tmp_path):
    """Open a template in a tab with a unique name, and return its API graph."""
    frontend.open_file(shutil.copy(TEMPLATES[number - 1], tmp_path / f"{tmp_path.name}.json"))
    return frontend.export_workflow()[1]


def read_pixels(path):
    return np.array(Image.open(path).convert("RGB"), dtype=float)


def assert_logo_removed(path):
    """The video template's result has the clip's frames and rate, and none of its red logo."""
    with av.open(path) as container:
        assert container.streams.video[0].average_rate == 16
        frames = np.stack([each.to_ndarray(format="rgb24") for each in container.decode(video=0)])
    assert len(frames) == 32
    logo = frames[:, 150:186, 196:284].astype(int)
    assert np.mean(logo[..., 0] - logo[..., 1] > 120) < 0.01


def test_templates_are_listed_and_use_only_stock_and_pack_nodes(server):
    listed = server.get("/workflow_templates").json()[PACK_NAME]
    assert sorted(listed) == [path.stem for path in TEMPLATES]
    node_info = server.get("/object_info").json()
    used = {node["type"] for path in TEMPLATES for node in json.loads(path.read_text())["nodes"]}
    for name in used - {"MarkdownNote"}:
        module = node_info[name]["python_module"]
        assert module.startswith(("nodes", "comfy_extras.", f"custom_nodes.{PACK_NAME}"))


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_template_opens_runs_and_fits_the_viewport(server, frontend, path):
    assert frontend.open_template(path.stem) == Image.open(path.with_suffix(".jpg")).width
    opened, graph = frontend.export_workflow()
    assert extract_settings(opened) == extract_settings(json.loads(path.read_text()))

    if find_node_id(graph, "KSampler"):  # test_host_stitching.py runs it without its weights
        assert_nodes_fit_the_viewport(frontend)
        return
    run = frontend.run_workflow()
    frontend.statuses.filter(has_text="Filled").first.wait_for()
    if save_id := find_node_id(graph, "SaveVideo"):
        assert_logo_removed(server.get_output_path(run, save_id))
    else:
        name = graph[find_node_id(graph, "LoadImage")]["inputs"]["image"]
        frame_count = getattr(Image.open(server.base_directory / "input" / name), "n_frames", 1)
        assert len(run.outputs[find_node_id(graph, "SaveImage")]["images"]) == frame_count

    # Nodes grow when their previews have loaded.
    frontend.page.wait_for_function(
        """app.graph.nodes.every(node => !/^(Save|Preview)/.test(node.type)
            || node.imgs || node.widgets?.some(widget => widget.name === "video-preview"))"""
    )
    assert_nodes_fit_the_viewport(frontend)


def assert_nodes_fit_the_viewport(frontend):
    boxes = np.array(list(frontend.get_node_boxes().values()))
    assert frontend.page.evaluate("app.canvas.ds.scale") >= 0.75
    assert (boxes[:, :2] >= (SIDEBAR_WIDTH, TOOLBAR_HEIGHT)).all()
    assert (boxes[:, 2:] <= (VIEWPORT["width"], VIEWPORT["height"])).all()
    for first, second in combinations(boxes, 2):
        assert (np.maximum(first[:2], second[:2]) >= np.minimum(first[2:], second[2:])).any()


def test_workflow_saved_after_a_run_reloads_unchanged(frontend, tmp_path):
    graph = open_template_copy(frontend, 2, tmp_path)
    opened, _ = frontend.export_workflow()
    frontend.run_workflow()
    frontend.statuses.filter(has_text="Filled").wait_for()
    saved = frontend.save_as("Saved")
    # A new name, so that the frontend cannot reuse the tab that is still open.
    frontend.open_file(shutil.copy(saved, tmp_path / "Reloaded.json"))
    reloaded, reloaded_graph = frontend.export_workflow()
    assert extract_settings(reloaded) == extract_settings(opened)
    assert reloaded_graph == graph


def test_template_2_restores_texture_in_the_smear(server, frontend, tmp_path):
    graph = open_template_copy(frontend, 2, tmp_path)
    (result,) = server.load_output_images(frontend.run_workflow(), find_node_id(graph, "SaveImage"))
    smeared = read_pixels(EXAMPLES / "input" / "progressive-inpaint-field-smeared.webp")

    def compute_smear_gradient(pixels):
        return np.abs(np.diff(pixels[355:397, 300:420], axis=1)).mean()

    assert compute_smear_gradient(np.array(result, float)) > 3 * compute_smear_gradient(smeared)


def test_template_2_changes_nothing_without_a_mask(server, frontend, tmp_path):
    graph = open_template_copy(frontend, 2, tmp_path)
    unmasked = server.base_directory / "input" / "unmasked.png"
    Image.open(EXAMPLES / "photos" / "lighthouse.jpg").resize((192, 128)).save(unmasked)
    frontend.set_widget("LoadImage", "image", unmasked.name)
    # At this threshold, any detector doubts every pixel that the mask selects.
    frontend.set_widget("ProgressiveInpaintConfidence", "threshold", 1)
    (result,) = server.load_output_images(frontend.run_workflow(), find_node_id(graph, "SaveImage"))
    assert np.array_equal(result, read_pixels(unmasked))
    frontend.statuses.filter(has_text="Paint a mask, or disconnect it").wait_for()


def test_template_4_applies_a_painted_mask_to_every_frame(server, frontend, tmp_path):
    graph = open_template_copy(frontend, 4, tmp_path)
    frontend.set_widget("LoadImageMask", "image", "progressive-inpaint-frames.webp")
    frontend.paint_mask(find_node_id(graph, "LoadImageMask"))
    results = server.load_output_images(frontend.run_workflow(), find_node_id(graph, "SaveImage"))

    # ComfyUI's WebP decoder differs from Pillow's, so it also decodes the reference.
    reference_graph = {
        "clip": graph[find_node_id(graph, "LoadImage")],
        "preview": make_node("PreviewImage", images=["clip", 0]),
    }
    frames = server.load_output_images(server.run(reference_graph), "preview")
    assert len(frames) == 6
    for result, frame in zip(results, frames, strict=True):
        is_changed = (np.array(result) != np.array(frame)).any(-1)
        assert is_changed[130:140, 230:250].mean() > 0.9
        assert is_changed[100:170, 190:290].sum() == is_changed.sum()


@pytest.fixture
def run_api_script(server, tmp_path):
    def run(image_path, mask_path):
        script = [sys.executable, EXAMPLES / "api" / "queue_prompt.py", "--server", server.url]
        arguments = [image_path, mask_path, tmp_path / "out.png"]
        return subprocess.run([*script, *arguments], capture_output=True, text=True)

    return run


def test_api_script_removes_the_object(run_api_script, tmp_path):
    image_path = EXAMPLES / "photos" / "lighthouse.jpg"
    mask_path = image_path.with_name("lighthouse-mask.png")
    status = run_api_script(image_path, mask_path).stdout
    assert status.startswith("Filled")
    assert run_api_script(image_path, mask_path).stdout == status  # A cached run.

    difference = np.abs(read_pixels(tmp_path / "out.png") - read_pixels(image_path)).mean(-1)
    is_hole = np.array(Image.open(mask_path))
    # Outside the hole, only ComfyUI's JPEG decoder and the grown ring differ from the file.
    assert difference[is_hole].mean() > 10 * difference[~is_hole].mean()


def test_api_script_reads_the_alpha_channel_of_a_masked_photo(run_api_script, tmp_path):
    image = Image.open(EXAMPLES / "photos" / "lighthouse.jpg").resize((96, 64))
    image.save(tmp_path / "image.png")
    mask = Image.new("L", image.size)
    mask.paste(255, (14, 12, 28, 44))
    mask.save(tmp_path / "white-on-black.png")
    image.putalpha(mask.point(lambda value: 255 - value))
    image.save(tmp_path / "erased.png")
    expected = run_api_script(tmp_path / "image.png", tmp_path / "white-on-black.png").stdout
    assert expected.startswith("Filled")
    assert run_api_script(tmp_path / "image.png", tmp_path / "erased.png").stdout == expected


def test_api_script_reports_a_refusal(run_api_script, tmp_path):
    Image.new("RGB", (108, 72), "white").save(tmp_path / "white.png")
    result = run_api_script(EXAMPLES / "photos" / "lighthouse.jpg", tmp_path / "white.png")
    assert result.returncode == 1
    assert result.stderr.startswith("Invert the mask")
    assert not (tmp_path / "out.png").exists()
