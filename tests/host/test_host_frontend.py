"""What the real frontend shows on the nodes: statuses, errors, previews and widget limits."""

import json

import pytest
from comfy_server import make_node
from PIL import Image
from playwright.sync_api import expect
from prepare import ROOT

FILL, CONFIDENCE = "ProgressiveInpaintFill", "ProgressiveInpaintConfidence"
HAS_PREVIEW = "type => app.graph.findNodesByType(type)[0].imgs?.length"


@pytest.fixture(scope="module", autouse=True)
def input_images(server):
    image = Image.open(ROOT / "examples" / "photos" / "lighthouse.jpg").resize((96, 64))
    for name, box in (
        ("empty", (0, 0, 0, 0)),
        ("masked", (14, 12, 28, 44)),
        ("full", (0, 0, 96, 64)),
    ):
        alpha = Image.new("L", image.size, 255)
        alpha.paste(0, box)
        image.putalpha(alpha)
        image.save(server.base_directory / "input" / f"{name}.png")


@pytest.fixture
def open_tab(frontend, tmp_path):
    """Open template 2, with a small image, in a new tab. All such tabs share one graph id."""

    def open_workflow(name):
        workflow = json.loads((ROOT / "examples" / "2 Check and refill.json").read_text())
        nodes = {node["type"]: node for node in workflow["nodes"]}
        nodes["LoadImage"]["widgets_values"][0] = "masked.png"
        nodes[CONFIDENCE]["widgets_values"] = [1]  # Every masked pixel is doubtful.
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps(workflow))
        frontend.open_file(path)

    return open_workflow


def expect_statuses(frontend, run):
    """Wait until the active tab shows exactly the texts of `run`."""
    texts = [output["text"][0] for output in run.outputs.values() if "text" in output]
    assert texts
    for text in texts:
        expect(frontend.statuses.filter(has_text=text)).to_be_visible()
    expect(frontend.statuses).to_have_count(len(texts))


def test_statuses_survive_a_tab_switch_and_a_page_reload(frontend, open_tab):
    open_tab("First")
    run = frontend.run_workflow()
    expect_statuses(frontend, run)
    open_tab("Second")
    expect(frontend.statuses).to_have_count(0)
    frontend.switch_tab("First")
    expect_statuses(frontend, run)
    frontend.page.wait_for_timeout(1000)  # The frontend debounces saving its open tabs.
    frontend.load_page()
    frontend.wait_for_workflow("First")
    expect_statuses(frontend, run)


def test_cached_run_shows_the_statuses(frontend, open_tab):
    open_tab("Uncached")
    frontend.run_workflow()
    open_tab("Cached")
    run = frontend.run_workflow()
    assert run.cached >= run.outputs.keys()
    expect_statuses(frontend, run)


def test_statuses_go_to_the_tab_that_queued_the_run(server, frontend, open_tab, tmp_path):
    open_tab("Idle")
    open_tab("Running")
    release_file = tmp_path / "release"
    server.post("/prompt", {"prompt": {"wait": make_node("ProbeWait", path=str(release_file))}})
    try:
        prompt_id = frontend.queue_workflow()
        frontend.switch_tab("Idle")
        frontend.page.evaluate(
            "app.api.addEventListener('execution_success', () => { window.hasFinished = true })"
        )
    finally:
        release_file.touch()
    frontend.page.wait_for_function("window.hasFinished")
    assert frontend.statuses.count() == 0
    frontend.switch_tab("Running")
    expect_statuses(frontend, server.wait_for_prompt(prompt_id))
    frontend.switch_tab("Idle")
    expect(frontend.statuses).to_have_count(0)


@pytest.mark.parametrize(
    ("image_name", "message"),
    [("empty", "Confidence Map marked nothing as doubtful"), ("full", "Failed: Invert the mask")],
)
def test_message_is_shown_in_full_and_replaces_the_preview(frontend, open_tab, image_name, message):
    open_tab(f"Message {image_name}")
    frontend.set_widget(FILL, "seed", len(message))  # A cached run has no live preview.
    frontend.run_workflow()
    frontend.page.wait_for_function(HAS_PREVIEW, arg=FILL)

    frontend.set_widget("LoadImage", "image", f"{image_name}.png")
    frontend.run_workflow()
    status = frontend.statuses.filter(has_text=message)
    expect(status).to_be_visible()
    frontend.page.wait_for_function(
        "element => element.scrollHeight <= element.clientHeight", arg=status.element_handle()
    )
    assert not frontend.page.evaluate(HAS_PREVIEW, FILL)

    frontend.set_widget("LoadImage", "image", "masked.png")
    expect_statuses(frontend, frontend.run_workflow())


def test_refusal_removes_the_earlier_result_until_the_next_success(frontend, open_tab):
    open_tab("Refusal")
    frontend.run_workflow()
    frontend.page.wait_for_function(HAS_PREVIEW, arg="SaveImage")
    frontend.set_widget("LoadImage", "image", "full.png")
    frontend.run_workflow()
    frontend.statuses.filter(has_text="Failed").wait_for()
    assert not frontend.page.evaluate(HAS_PREVIEW, "SaveImage")
    frontend.page.wait_for_function(HAS_PREVIEW, arg="PreviewImage")  # Not downstream of the fill.

    frontend.set_widget("LoadImage", "image", "masked.png")
    frontend.run_workflow()
    frontend.page.wait_for_function(HAS_PREVIEW, arg="SaveImage")


def test_statuses_are_shown_inside_a_subgraph(frontend, open_tab):
    open_tab("Subgraph")
    frontend.page.evaluate(
        f"""() => {{
            const nodes = new Set(app.graph.findNodesByType('{FILL}'));
            app.graph.convertToSubgraph(nodes);
        }}"""
    )
    run = frontend.run_workflow()
    expect(frontend.statuses.filter(has_text="Score")).to_be_visible()
    frontend.page.evaluate(
        """() => {
            const node = app.graph.nodes.find((node) => node.subgraph);
            app.canvas.openSubgraph(node.subgraph, node);
        }"""
    )
    (text,) = next(output["text"] for node_id, output in run.outputs.items() if ":" in node_id)
    expect(frontend.statuses.filter(has_text=text)).to_be_visible()


def test_largest_seed_of_the_widget_is_accepted(frontend, open_tab):
    open_tab("Seed")
    frontend.set_widget(FILL, "seed", 1e30)
    seeds = [node["inputs"].get("seed", 0) for node in frontend.export_workflow()[1].values()]
    assert max(seeds) >= 2**64 - 1
    expect_statuses(frontend, frontend.run_workflow())


def test_node_search_finds_the_fill_node_by_watermark(frontend):
    frontend.execute_command("Comfy.NewBlankWorkflow")
    frontend.page.wait_for_function("app.graph.nodes.length === 0")
    frontend.page.mouse.dblclick(600, 400, delay=20)
    dialog = frontend.page.get_by_role("dialog")
    dialog.locator("input").first.fill("watermark")
    expect(
        dialog.get_by_role("option").filter(has_text="Multi-scale Inpaint").first
    ).to_be_visible()
    frontend.page.keyboard.press("Escape")
