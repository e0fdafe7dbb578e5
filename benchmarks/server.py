"""What ComfyUI adds: a fill through the node against the same Python call, start-up, and cancel.

`python benchmarks/server.py` starts the same CPU server as the host tests. Node and Python calls
alternate, on the same tensors and threads. The node's time is the server's own, from the start of
the prompt to its end, with the model and inputs cached and a client receiving progress.
"""

import argparse
import re
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

ROOT = Path(__file__).resolve().parents[1]
runpy.run_path(str(ROOT / "training" / "train.py"))
sys.path.append(str(ROOT / "tests" / "host"))

import comfy_server  # noqa: E402  # pyright: ignore[reportMissingImports]
from prepare import prepare_checkout  # noqa: E402  # pyright: ignore[reportMissingImports]

import progressive_inpaint  # noqa: E402  # pyright: ignore[reportMissingImports]

SIZES = ((512, 512), (4000, 3000))
Graph = dict[str, Any]


def example(size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The lighthouse and its mask at `size`, in ComfyUI's layouts."""
    photo, mask = (
        torch.from_numpy(np.array(Image.open(ROOT / "examples" / "photos" / name).resize(size)))
        for name in ("lighthouse.jpg", "lighthouse-mask.png")
    )
    return photo[None] / 255, mask[None].float()


def inputs(server: Any, image: Tensor, mask: Tensor) -> Graph:
    """A graph that lacks only its node called fill."""
    return {
        "load": comfy_server.make_loader_node(),
        "image": server.make_source_node(image),
        "mask": server.make_source_node(mask),
        "out": comfy_server.make_node("ProbeDiscard", value=["fill", 0]),
    }


def node_seconds(server: Any, graph: Graph, seed: int) -> float:
    graph = graph | {"fill": comfy_server.make_fill_node(seed=seed)}
    run = server.run_with_events(graph)
    if run.error:
        raise RuntimeError(run.error)
    # The server may collect garbage after a prompt. A cached repeat waits for that to end.
    server.run(graph)
    start, end = (
        run.get_message(f"execution_{name}")["timestamp"] for name in ("start", "success")
    )
    return (end - start) / 1000


def python_seconds(inpainter: Any, image: Tensor, mask: Tensor, seed: int) -> float:
    start = time.perf_counter()
    inpainter.inpaint(image.movedim(-1, 1), mask, seed=seed)
    return time.perf_counter() - start


def cancel_seconds(server: Any, graph: Graph, delay: float) -> float | None:
    """How long a cancel sent `delay` into a fill takes, or None if the fill ended first."""
    sent: list[float] = []

    def cancel(kind: str, data: dict[str, Any]) -> None:
        if kind == "executing" and data["node"] == "fill":
            time.sleep(delay)
            sent.append(time.time())
            server.post("/interrupt", {})

    run = server.run_with_events(
        graph | {"fill": comfy_server.make_fill_node(seed=time.time_ns())}, cancel
    )
    stopped = run.get_message("execution_interrupted")
    return stopped and stopped["timestamp"] / 1000 - sent[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the fill node against the Python call.")
    parser.add_argument("--repeats", type=int, default=9, help="timed calls of each kind (9)")
    repeats = parser.parse_args().repeats
    inpainter = progressive_inpaint.load(device="cpu")

    with (
        tempfile.TemporaryDirectory() as state,
        comfy_server.start_server(prepare_checkout(), Path(state)) as server,
    ):
        print(f"CPU, {torch.get_num_threads()} threads, medians of {repeats}\n")
        print("| Input | Python | Node | Node / Python | Slowest cancel |\n|---|---|---|---|---|")
        for size in SIZES:
            image, mask = example(size)
            graph = inputs(server, image, mask)
            _warm_up, *pairs = [
                (python_seconds(inpainter, image, mask, seed), node_seconds(server, graph, seed))
                for seed in range(repeats + 1)
            ]
            python, node = (statistics.median(times) for times in zip(*pairs, strict=True))
            cancels = [cancel_seconds(server, graph, node * tenth / 10) for tenth in range(1, 9)]
            slowest = max((x for x in cancels if x is not None), default=float("nan"))
            print(
                f"| {size[0]}x{size[1]} | {python:.3f} s | {node:.3f} s | {node / python:.2f} "
                f"| {slowest:.2f} s |"
            )
        log = server.log.read_text(encoding="utf-8", errors="replace")
        (start,) = re.findall(rf"([\d.]+) seconds: .*{comfy_server.PACK_NAME}", log)
        print(f"\nAdded to the server's start, no bytecode cached, logged to 0.1 s: {start} s")


if __name__ == "__main__":
    main()
