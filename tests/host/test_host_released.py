"""Workflows saved with earlier releases. The files in tests/released are never regenerated."""

import json
import shutil

import pytest
from frontend import extract_settings, find_node_id
from prepare import ROOT

RELEASED = ROOT / "tests" / "released"


def get_test_id(path):
    return str(path.relative_to(RELEASED))


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*/workflows/*.json")), ids=get_test_id)
def test_released_workflow_keeps_its_widget_values_and_runs(frontend, tmp_path, path):
    # A unique name, so that the frontend cannot reuse the tab of the current template.
    frontend.open_file(shutil.copy(path, tmp_path / f"Release {path.parts[-3]} {path.name}"))
    workflow, graph = frontend.export_workflow()
    expected_widgets, expected_links = extract_settings(json.loads(path.read_text()))
    widgets, links = extract_settings(workflow)
    assert links == expected_links
    for node_id, expected in expected_widgets.items():
        # A later release may append widgets.
        assert widgets[node_id][: len(expected)] == expected

    outputs = frontend.run_workflow().outputs
    assert outputs[find_node_id(graph, "ProgressiveInpaintFill")]["text"][0].startswith("Filled")
    assert outputs[find_node_id(graph, "SaveImage")]["images"]


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*/workflows/api/*.json")), ids=get_test_id)
def test_released_api_graph_keeps_its_widget_values_and_runs(server, frontend, path):
    shutil.copytree(
        ROOT / "examples" / "photos", server.base_directory / "input", dirs_exist_ok=True
    )
    graph = json.loads(path.read_text())
    outputs = server.run(graph).outputs
    assert outputs["fill"]["text"][0].startswith("Filled")
    assert outputs["save"]["images"]

    frontend.open_file(path)
    _, exported = frontend.export_workflow()
    for node_id, node in graph.items():
        assert node["inputs"].items() <= exported[node_id]["inputs"].items()
