"""Regenerate the templates' thumbnails: `python tests/host/thumbnails.py [WORKFLOW.json ...]`.

Run it after the bundled weights or a workflow change. Without arguments it regenerates them all.
Each thumbnail shows the workflow's input above its saved output.
"""

import sys
import tempfile
from pathlib import Path

import av
from comfy_server import replace_diffusion_model, start_server
from frontend import find_node_id, open_frontend
from PIL import Image, ImageOps
from prepare import ROOT, prepare_checkout

THUMBNAIL_SIZE = 512  # The template browser shows squares.
ROW_HEIGHT = THUMBNAIL_SIZE // 2


def read_middle_frame(path):
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    return frames[len(frames) // 2].to_image()


def load_rows(server, graph, run):
    """Return the upper and lower image. The upper is the heat map or guide, if there is one."""
    if video_id := find_node_id(graph, "LoadVideo"):
        before = server.base_directory / "input" / graph[video_id]["inputs"]["file"]
        after = server.get_output_path(run, find_node_id(graph, "SaveVideo"))
        return tuple(read_middle_frame(path) for path in (before, after))
    after = server.load_output_images(run, find_node_id(graph, "SaveImage"))[0]
    if find_node_id(graph, "ProgressiveInpaintConfidence"):
        return server.load_output_images(run, find_node_id(graph, "PreviewImage"))[0], after
    fill_id = find_node_id(graph, "ProgressiveInpaintFill")
    fill_inputs = graph[fill_id]["inputs"] if fill_id else {}
    source_id, _ = fill_inputs.get("guide", (find_node_id(graph, "LoadImage"), 0))
    before = Image.open(server.base_directory / "input" / graph[source_id]["inputs"]["image"])
    return ImageOps.pad(before.convert("RGB"), after.size, color="gray"), after


def main():
    workflows = [Path(name) for name in sys.argv[1:]] or sorted((ROOT / "examples").glob("*.json"))
    with (
        tempfile.TemporaryDirectory() as base_directory,
        start_server(prepare_checkout(), Path(base_directory)) as server,
        open_frontend(server) as frontend,
    ):
        for workflow in workflows:
            frontend.open_file(workflow)
            _, graph = frontend.export_workflow()
            thumbnail = Image.new("RGB", (THUMBNAIL_SIZE, THUMBNAIL_SIZE))
            run = server.run(replace_diffusion_model(graph))
            for row, image in enumerate(load_rows(server, graph, run)):
                fitted = ImageOps.fit(image, (THUMBNAIL_SIZE, ROW_HEIGHT))
                thumbnail.paste(fitted, (0, row * ROW_HEIGHT))
            thumbnail.save(workflow.with_suffix(".jpg"), quality=88, optimize=True)
            print(workflow.with_suffix(".jpg"))


if __name__ == "__main__":
    main()
