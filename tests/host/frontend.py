"""Drive ComfyUI's real frontend in headless Chromium."""

import os
import re
import shutil
from contextlib import contextmanager

from comfy_server import PACK_NAME
from playwright.sync_api import expect, sync_playwright

VIEWPORT = {"width": 1366, "height": 768}
TIMEOUT_MS = 120_000
CHROMIUM_ARGUMENTS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
# The canvas is rendered in software, so its frame rate dominates the tests' CPU time.
SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "LiteGraph.Canvas.MaximumFps": 10,
    "Comfy.Minimap.Visible": False,
    "Comfy.Graph.CanvasInfo": False,
}


class Frontend:
    def __init__(self, page, server):
        self.page = page
        self.server = server
        self.statuses = page.locator(".progressive-inpaint-status:not(:empty)")

    def load_page(self):
        self.page.goto(self.server.url)
        self.page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")

    def execute_command(self, name):
        """Start a menu command, without waiting for any dialog that it opens."""
        self.page.evaluate("name => { app.extensionManager.command.execute(name) }", name)

    def open_file(self, path):
        """Open a workflow file as File > Open does."""
        self.page.set_input_files("#comfy-file-input", path)
        self.wait_for_workflow(path.stem)

    def open_template(self, name):
        """Select a workflow in the template browser, and return the width of its thumbnail."""
        self.execute_command("Comfy.BrowseTemplates")
        dialog = self.page.get_by_role("dialog")
        dialog.get_by_text(PACK_NAME, exact=True).first.click()
        dialog.get_by_role("heading", name=name).scroll_into_view_if_needed()
        thumbnail = dialog.get_by_alt_text(name, exact=True)  # Loaded once it is in view.
        width = thumbnail.evaluate("image => image.decode().then(() => image.naturalWidth)")
        thumbnail.click()
        dialog.wait_for(state="detached")
        self.wait_for_workflow(name)
        return width

    def save_as(self, name):
        """Save through the dialog, and return the file that the server wrote."""
        self.execute_command("Comfy.SaveWorkflowAs")
        dialog = self.page.get_by_role("dialog")
        dialog.get_by_role("textbox").fill(name)
        with self.page.expect_response(lambda response: "/userdata/workflows" in response.url):
            dialog.get_by_role("button", name="Confirm").click()
        self.wait_for_workflow(name)
        return self.server.base_directory / "user" / "default" / "workflows" / f"{name}.json"

    def switch_tab(self, name):
        self.page.locator(".workflow-tab").get_by_text(name, exact=True).click()
        self.wait_for_workflow(name)

    def wait_for_workflow(self, name):
        self.page.wait_for_function(
            "name => app.extensionManager.workflow.activeWorkflow?.filename === name", arg=name
        )

    def set_widget(self, node_type, name, value):
        """Set a widget of the first node of `node_type`, with the frontend's clamping."""
        self.page.evaluate(
            """([type, name, value]) => {
                const [node] = app.graph.findNodesByType(type);
                const widget = node.widgets.find((widget) => widget.name === name);
                widget.setValue(value, { node, canvas: app.canvas });
            }""",
            [node_type, name, value],
        )

    def get_node_boxes(self):
        """Return each node's [left, top, right, bottom] in page pixels, by node id."""
        return self.page.evaluate(
            """() => Object.fromEntries(app.graph.nodes.map(({ id, pos: [x, y], size }) => [id, [
                ...app.canvasPosToClientPos([x, y - LiteGraph.NODE_TITLE_HEIGHT]),
                ...app.canvasPosToClientPos([x + size[0], y + size[1]]),
            ]]))"""
        )

    def paint_mask(self, node_id):
        """Replace a node's mask in the Mask Editor with a stroke through the image's center."""
        self.page.wait_for_function("id => app.graph.getNodeById(id).imgs?.length", arg=node_id)
        left, _, right, bottom = self.get_node_boxes()[node_id]
        self.page.mouse.click((left + right) / 2, bottom - 80, button="right")
        self.page.locator(".litemenu-entry", has_text="Open in MaskEditor").click()
        editor = self.page.get_by_role("dialog")
        # The editor fits its canvas to the dialog once the image has loaded.
        expect(editor.locator("#maskEditorCanvasContainer")).to_have_attribute(
            "style", re.compile("width")
        )
        editor.get_by_role("button", name="Clear", exact=True).click()
        box = editor.locator("#maskEditorCanvasContainer").bounding_box()
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        self.page.mouse.move(x - 40, y)
        self.page.mouse.down()
        self.page.mouse.move(x + 40, y, steps=8)
        self.page.mouse.up()
        editor.get_by_role("button", name="Save").click()
        editor.wait_for(state="detached")

    def queue_workflow(self):
        """Press Run, and return the prompt id."""
        with self.page.expect_response("**/api/prompt") as response:
            self.page.evaluate("app.queuePrompt(0)")
        assert response.value.ok, response.value.text()
        return response.value.json()["prompt_id"]

    def run_workflow(self):
        return self.server.wait_for_prompt(self.queue_workflow())

    def export_workflow(self):
        """Return the workflow as the frontend saves it, and the API graph that it queues."""
        exported = self.page.evaluate(
            "async () => JSON.parse(JSON.stringify(await app.graphToPrompt()))"
        )
        return exported["workflow"], exported["output"]


def extract_settings(workflow):
    """Return each node's type and widget values by node id, and the links."""
    widgets = {n["id"]: [n["type"], *n.get("widgets_values", [])] for n in workflow["nodes"]}
    return widgets, workflow["links"]


def find_node_id(graph, class_type):
    """Return the id of the API graph's first node of `class_type`, or None."""
    return next((key for key, node in graph.items() if node["class_type"] == class_type), None)


@contextmanager
def open_frontend(server):
    """Open the frontend of `server` in the browser that CHROMIUM names, or the one on PATH."""
    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    if chromium is None:
        raise FileNotFoundError("Install chromium, or set CHROMIUM to a Chromium-based browser.")
    server.post("/settings", SETTINGS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGUMENTS)
        page = browser.new_page(viewport=VIEWPORT, locale="en-US", reduced_motion="reduce")
        page.set_default_timeout(TIMEOUT_MS)
        expect.set_options(timeout=TIMEOUT_MS)
        # Block external requests: the frontend would fetch news and fonts.
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.on("dialog", lambda dialog: dialog.accept())  # The unsaved-changes prompt on reload.
        frontend = Frontend(page, server)
        frontend.load_page()
        yield frontend
        browser.close()
