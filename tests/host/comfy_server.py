"""Start a real ComfyUI on the CPU with this pack installed, and talk to it as a client does."""

import asyncio
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import requests
import torch
from PIL import Image
from prepare import ROOT

# ComfyUI names our package after its full path, so the path has spaces, a dot and an accent. The
# last component is URL-safe, or ComfyUI could not serve the templates and help pages.
PACKS_DIRECTORY = "node packs v1.0 é"
PACK_NAME = "Any-Name_2"
# Reached only if the server hangs.
TIMEOUT_SECONDS = 600


@dataclass
class PromptResult:
    """One finished prompt: its history entry and, from `run_with_events`, its websocket traffic."""

    history: dict
    events: list = field(default_factory=list)
    frames: list = field(default_factory=list)

    def get_message(self, kind):
        return dict(self.history["status"]["messages"]).get(kind)

    @property
    def error(self):
        failure = self.get_message("execution_error")
        return failure and failure["exception_message"]

    @property
    def cached(self):
        return set(self.get_message("execution_cached")["nodes"])

    @property
    def outputs(self):
        assert self.get_message("execution_success"), self.error or self.history["status"]
        return self.history["outputs"]


class ComfyServer:
    def __init__(self, url, base_directory):
        self.url = url
        self.base_directory = base_directory
        self.log = base_directory / "server.log"
        self.http = requests.Session()
        self.http.trust_env = False

    def get(self, path):
        response = self.http.get(self.url + path, timeout=TIMEOUT_SECONDS)
        response.raise_for_status()
        return response

    def post(self, path, body):
        response = self.http.post(self.url + path, json=body, timeout=TIMEOUT_SECONDS)
        assert response.ok, response.text
        return response

    def run(self, graph):
        return self.wait_for_prompt(self.post("/prompt", {"prompt": graph}).json()["prompt_id"])

    def wait_for_prompt(self, prompt_id):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (history := self.get(f"/history/{prompt_id}").json()):
            assert time.monotonic() < deadline, self.log.read_text(errors="replace")
            time.sleep(0.02)
        return PromptResult(history[prompt_id])

    def run_with_events(self, graph, on_event=lambda kind, data: None):
        """Run `graph` while listening on the websocket, as the frontend does."""
        return asyncio.run(self._run_with_events(graph, on_event))

    async def _run_with_events(self, graph, on_event):
        client = uuid.uuid4().hex
        events, frames = [], []
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{self.url}/ws?clientId={client}") as websocket,
        ):
            queued = self.post("/prompt", {"prompt": graph, "client_id": client}).json()
            last = ("executing", {"node": None, "prompt_id": queued["prompt_id"]})
            while last not in events[-1:]:
                message = await websocket.receive(TIMEOUT_SECONDS)
                if message.type == aiohttp.WSMsgType.BINARY:
                    frames.append(message.data)
                else:
                    event = message.json()
                    events.append((event["type"], event["data"]))
                    on_event(*events[-1])
        return PromptResult(self.wait_for_prompt(queued["prompt_id"]).history, events, frames)

    def load_output_images(self, run, node_id):
        """Open the images that a Save Image or Preview Image node wrote."""
        return [
            Image.open(self.base_directory / entry["type"] / entry["subfolder"] / entry["filename"])
            for entry in run.outputs[node_id]["images"]
        ]

    def get_output_path(self, run, node_id):
        """The first file that an output node, such as Save Video, wrote."""
        entry = run.outputs[node_id]["images"][0]
        return self.base_directory / entry["type"] / entry["subfolder"] / entry["filename"]

    def make_source_node(self, tensor):
        """A node that emits `tensor` with its dtype and strides, as any custom node might."""
        name = f"{uuid.uuid4().hex}.pt"
        torch.save(tensor, self.base_directory / "input" / name)
        return make_node("ProbeSource", name=name)

    def load_sink_value(self, run, sink):
        """The value that reached the ProbeSink with this id."""
        return torch.load(self.base_directory / "output" / run.outputs[sink]["files"][0])

    def get_process_state(self):
        """What ProbeState sees inside the server. Running it also empties the node cache."""
        return self.run({"state": make_node("ProbeState")}).outputs["state"]["state"][0]


def make_node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def make_loader_node(checkpoint="bundled", precision="auto"):
    return make_node("ProgressiveInpaintLoad", checkpoint=checkpoint, precision=precision)


def make_fill_node(**inputs):
    """Multi-scale Inpaint at its defaults, linked to the nodes load, image and mask."""
    links = {"inpainter": ["load", 0], "image": ["image", 0], "mask": ["mask", 0]}
    widgets = {"grow": 4, "quality": "fast", "seed": 0, "detail": True, "steady": False}
    return make_node("ProgressiveInpaintFill", **(links | widgets | inputs))


def make_confidence_node(**inputs):
    """Confidence Map at its defaults, linked to the nodes load and image."""
    defaults = {"inpainter": ["load", 0], "image": ["image", 0], "threshold": 0.5}
    return make_node("ProgressiveInpaintConfidence", **(defaults | inputs))


def replace_diffusion_model(graph):
    """Return an API graph with ComfyUI's weightless pixel-space VAE, and without its sampler."""
    ids = {node["class_type"]: node_id for node_id, node in graph.items()}
    if "KSampler" not in ids:
        return graph
    graph = deepcopy(graph) | {"vae": make_node("VAELoader", vae_name="pixel_space")}
    graph[ids["VAEEncode"]]["inputs"]["vae"] = ["vae", 0]
    latent = graph[ids["KSampler"]]["inputs"]["latent_image"]
    graph[ids["VAEDecode"]]["inputs"] = {"samples": latent, "vae": ["vae", 0]}
    return graph


@contextmanager
def start_server(checkout, base_directory):
    """Serve `checkout` on a free loopback port, keeping all of its files under `base_directory`."""
    _install_pack(base_directory)
    with socket.socket() as placeholder:
        placeholder.bind(("127.0.0.1", 0))
        port = placeholder.getsockname()[1]
    server = ComfyServer(f"http://127.0.0.1:{port}", base_directory)
    command = [
        *(sys.executable, checkout / "main.py", "--cpu", "--listen", "127.0.0.1"),
        *("--port", str(port), "--disable-api-nodes", "--disable-auto-launch"),
        *("--base-directory", base_directory, "--database-url", "sqlite:///:memory:"),
        *("--extra-model-paths-config", base_directory / "paths.yaml"),
        # The default cache keeps every old result until RAM runs short, which would hide a leak.
        "--cache-classic",
    ]
    with server.log.open("wb") as log:
        process = subprocess.Popen(
            command, cwd=base_directory, stdout=log, stderr=subprocess.STDOUT
        )
    try:
        _wait_until_ready(server, process)
        yield server
    finally:
        process.kill()
        process.wait()


def _install_pack(base_directory):
    for directory in ("custom_nodes", "input", "output", "user", "models", "extra-models"):
        (base_directory / directory).mkdir(parents=True)
    # The base directory's nodes load first, so the probes see the host as it was before the pack.
    shutil.copy(Path(__file__).with_name("probe_nodes.py"), base_directory / "custom_nodes")
    (base_directory / "paths.yaml").write_text(
        f"tests:\n  custom_nodes: {PACKS_DIRECTORY}\n  progressive_inpaint: extra-models\n",
        encoding="utf-8",
    )
    # What a clone would hold once the working tree is committed.
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, encoding="utf-8").split("\0"):
        if (ROOT / name).is_file():
            copy = base_directory / PACKS_DIRECTORY / PACK_NAME / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy)


def _wait_until_ready(server, process):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            server.get("/system_stats")
        except requests.ConnectionError:
            time.sleep(0.25)
        else:
            return
    raise RuntimeError(f"ComfyUI did not start:\n{server.log.read_text(errors='replace')}")
