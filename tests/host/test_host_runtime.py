"""Progress, cancel, memory, and the host's global state."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from comfy_server import make_confidence_node, make_fill_node, make_loader_node, make_node
from PIL import Image

MIB = 1 << 20
PREVIEW_FRAME = (1).to_bytes(4, "big")


@pytest.fixture
def graph(server, sample_image, hole_mask):
    return {
        "load": make_loader_node(),
        "image": server.make_source_node(sample_image),
        "mask": server.make_source_node(hole_mask),
        "tested": make_fill_node(),
        "out": make_node("ProbeSink", value=["tested", 0]),
    }


def get_progress_values(run):
    return [data["value"] / data["max"] for kind, data in run.events if kind == "progress"]


def test_progress_rises_to_the_end_and_previews_the_levels(server, graph):
    run = server.run_with_events(graph | {"levels": make_node("ProbeSink", value=["tested", 2])})
    steps = get_progress_values(run)
    assert steps == sorted(steps)
    assert steps[0] < steps[-1] == 1
    previews = [frame[8:] for frame in run.frames if frame.startswith(PREVIEW_FRAME)]
    _, height, width, _ = server.load_sink_value(run, "levels").shape
    assert Image.open(io.BytesIO(previews[-1])).size == (width, height)


@pytest.mark.parametrize("make_tested_node", [make_fill_node, make_confidence_node])
def test_cancel_stops_the_node_and_frees_its_memory(server, graph, sample_image, make_tested_node):
    before = server.get_process_state()
    long = {
        "image": server.make_source_node(sample_image.expand(2000, -1, -1, -1)),
        "tested": make_tested_node(),
    }
    cancels = []

    def cancel_once(kind, data):
        if kind == "progress" and not cancels:
            cancels.append(server.post("/interrupt", {}))

    run = server.run_with_events(graph | long, cancel_once)
    assert run.get_message("execution_interrupted")["node_id"] == "tested"
    assert max(get_progress_values(run)) < 0.5
    assert server.get_process_state()["tensor_bytes"] <= before["tensor_bytes"]
    assert "out" in server.run(graph).outputs


def test_host_can_unload_and_reload_the_model(server, graph):
    graph["models"] = make_node("ProbeModels", after=["tested", 0])
    first = server.run(graph)
    assert first.outputs["models"]["loaded"][0] > MIB

    server.post("/free", {"unload_models": True})
    # The host acts on the request between prompts, so at the latest after this one.
    server.run(graph)
    assert not server.run(graph).outputs.get("models", {}).get("loaded")

    again = server.run(graph | {"tested": make_fill_node(avoid=["mask", 0])})
    assert "load" in again.cached
    assert again.outputs["models"] == first.outputs["models"]
    assert server.load_sink_value(again, "out").isfinite().all()


def test_out_of_memory_is_retried_then_reported_and_the_next_run_works(server, graph):
    def run_with_failures(count):
        full = make_node("ProbeOutOfMemory", inpainter=["load", 0], failures=count)
        return server.run(graph | {"full": full, "tested": make_fill_node(inpainter=["full", 0])})

    before = server.get_process_state()
    assert server.load_sink_value(run_with_failures(1), "out").isfinite().all()
    assert "Allocation on device" in run_with_failures(1000).error
    assert "out" in run_with_failures(0).outputs
    assert server.get_process_state()["tensor_bytes"] <= before["tensor_bytes"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space")
def test_running_out_of_ram_is_reported_and_the_next_run_works(server, graph):
    def run_with_memory_limit(megabytes, tensor):
        limit = make_node("ProbeLimitMemory", value=["source", 0], megabytes=megabytes)
        return server.run(graph | {"source": server.make_source_node(tensor), "image": limit})

    before = server.get_process_state()
    try:
        # The input is a view of one number, but the result needs 1.8 GB.
        failed = run_with_memory_limit(600, torch.full((1,), 0.5).expand(1, 10_000, 15_000, 3))
    finally:
        recovered = run_with_memory_limit(0, torch.full((1, 64, 96, 3), 0.5))
    assert failed.get_message("execution_error")["node_id"] == "tested"
    assert re.search("memory|Unable to allocate", failed.error)  # from torch, or from NumPy
    assert "out" in recovered.outputs
    assert server.get_process_state()["tensor_bytes"] <= before["tensor_bytes"]


def test_repeated_runs_do_not_grow_memory(server, graph):
    graph |= {
        "check": make_confidence_node(image=["tested", 0]),
        "out": make_node("ProbeDiscard", value=["check", 1]),
    }

    def get_state_after(seeds):
        for seed in seeds:
            run = server.run(graph | {"tested": make_fill_node(seed=seed)})
            assert "tested" not in run.cached
            assert "check" in run.outputs
        return server.get_process_state()

    warm, late = get_state_after(range(5)), get_state_after(range(30))
    assert late["models"] == 0
    assert late["tensor_bytes"] <= warm["tensor_bytes"]
    assert late["resident_bytes"] < warm["resident_bytes"] + 20 * MIB


def test_random_state_and_torch_settings_are_as_before_the_pack_loaded(server, graph):
    graph["tested"] = make_fill_node(quality="best", seed=7)
    graph["check"] = make_confidence_node(image=["tested", 0])
    graph["out"] = make_node("ProbeDiscard", value=["check", 1])
    assert "check" in server.run(graph).outputs
    state = server.get_process_state()
    assert state["globals"] == state["globals_before_pack"]


def run_offload_cycle(checkout, device):
    script = Path(__file__).with_name("offload_cycle.py")
    output = subprocess.check_output([sys.executable, script, checkout, device], text=True)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
        ),
    ],
)
def test_model_management_loads_offloads_and_reloads(checkout, device):
    report = run_offload_cycle(checkout, device)
    for stage in ("loaded", "reloaded", "novram", "novram_after_partial_offload"):
        assert (report["devices"][stage], report["loaded_fraction"][stage]) == ([device], 1), stage
    for stage in ("offloaded", "novram_offloaded"):
        assert (report["devices"][stage], report["loaded_fraction"][stage]) == (["cpu"], 0), stage
    assert report["difference"] < 1e-3
    if device == "cuda":
        assert 0 < report["peak"] <= report["estimate"]
