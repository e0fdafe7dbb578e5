"""Have ComfyUI load, offload and reload the model, and print what happened as JSON.

`python offload_cycle.py CHECKOUT cpu|cuda` needs no server. It has a process to itself because
ComfyUI picks its device once, on import.
"""

import importlib
import json
import runpy
import sys
import types

import torch
from prepare import ROOT


def main(checkout, device):
    runpy.run_path(str(ROOT / "training" / "train.py"))
    sys.path.insert(0, checkout)
    importlib.import_module("comfy.cli_args").args.cpu = device == "cpu"
    model_management = importlib.import_module("comfy.model_management")
    # Skip nodes/__init__.py, whose node API would bring in the whole server's requirements.
    nodes = sys.modules["progressive_inpaint.nodes"] = types.ModuleType("progressive_inpaint.nodes")
    nodes.__path__ = [str(ROOT / "nodes")]
    from progressive_inpaint.models.checkpoint import BUNDLED
    from progressive_inpaint.nodes.managed import ManagedInpainter

    managed = ManagedInpainter(BUNDLED, "auto")
    image = torch.rand(1, 3, 256, 256, generator=torch.Generator().manual_seed(0))
    mask = torch.zeros(256, 256)
    mask[75:175, 75:175] = 1
    report = {"devices": {}, "loaded_fraction": {}}

    def record_stage(stage):
        weights = managed.patcher.model.state_dict().values()
        report["devices"][stage] = sorted({weight.device.type for weight in weights})
        report["loaded_fraction"][stage] = round(
            managed.patcher.loaded_size() / managed.patcher.model_size(), 2
        )

    first = managed.load_to_device(image).inpaint(image, mask, detail=False).image
    record_stage("loaded")
    model_management.unload_all_models()
    record_stage("offloaded")
    inpainter = managed.load_to_device(image)
    record_stage("reloaded")
    again = inpainter.inpaint(image, mask, detail=False).image
    report["difference"] = (again - first).abs().max().item()

    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        baseline_bytes = torch.cuda.memory_allocated()
        inpainter.confidence(inpainter.inpaint(image, mask).image)
        report["peak"] = torch.cuda.max_memory_allocated() - baseline_bytes
        report["estimate"] = inpainter.estimate_memory_bytes(256, 256)

    # The state that --novram sets. ComfyUI ignores it for CPU models, so on a machine without an
    # accelerator the CPU has to be reported as one.
    model_management.vram_state = model_management.VRAMState.NO_VRAM
    if device == "cpu":
        model_management.is_device_cpu = lambda device: False
    model_management.unload_all_models()
    managed.load_to_device(image)
    record_stage("novram")
    managed.patcher.partially_unload(managed.patcher.offload_device, 1)
    managed.load_to_device(image)
    record_stage("novram_after_partial_offload")
    model_management.unload_all_models()
    record_stage("novram_offloaded")
    print(json.dumps(report))


if __name__ == "__main__":
    with torch.inference_mode():
        main(*sys.argv[1:])
