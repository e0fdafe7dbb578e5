"""Nodes installed beside the pack, so that tests can pass it any tensor and look into the host."""

import gc
import hashlib
import time
import uuid
from pathlib import Path

import folder_paths
import numpy as np
import psutil
import torch
from comfy import model_management


def _compute_digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()


def _get_global_state():
    numpy_state = np.random.get_state()
    return {
        "torch_rng": _compute_digest(torch.get_rng_state().numpy()),
        "numpy_rng": [_compute_digest(numpy_state[1]), numpy_state[2]],
        "threads": torch.get_num_threads(),
        "dtype": str(torch.get_default_dtype()),
        "autocast": torch.is_autocast_enabled("cpu"),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "matmul": torch.get_float32_matmul_precision(),
        "mkldnn": torch.backends.mkldnn.enabled,
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
        "cudnn_deterministic": torch.backends.cudnn.deterministic,
        "keeps_denormals": (torch.tensor(1e-39) * 1.5).item() > 0,
    }


GLOBALS_BEFORE_PACK = _get_global_state()


def _make_input_types(**types):
    return classmethod(lambda cls: {"required": {k: (v, {}) for k, v in types.items()}})


class Probe:
    FUNCTION = "run"
    CATEGORY = "tests"
    RETURN_TYPES = ()


class ProbeSource(Probe):
    INPUT_TYPES = _make_input_types(name="STRING")
    RETURN_TYPES = ("*",)

    def run(self, name):
        return (torch.load(Path(folder_paths.get_input_directory(), name)),)


class ProbeSink(Probe):
    """Saves `value`. The optional `after` only delays that until another node has run."""

    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*", {})}, "optional": {"after": ("*", {})}}

    def run(self, value, after=None):
        name = f"{uuid.uuid4().hex}.pt"
        torch.save(value, Path(folder_paths.get_output_directory(), name))
        return {"ui": {"files": [name]}}


class ProbeDiscard(Probe):
    INPUT_TYPES = _make_input_types(value="*")
    OUTPUT_NODE = True

    def run(self, value):
        return ()


class ProbeWait(Probe):
    """Blocks the queue until the file at `path` exists."""

    INPUT_TYPES = _make_input_types(path="STRING")
    OUTPUT_NODE = True

    def run(self, path):
        while not Path(path).exists():
            time.sleep(0.02)
        return ()


class ProbeModels(Probe):
    """Reports the models that the host has loaded, once `after` is ready."""

    INPUT_TYPES = _make_input_types(after="*")
    OUTPUT_NODE = True

    @classmethod
    def IS_CHANGED(cls, after):
        return float("nan")

    def run(self, after):
        return {"ui": {"loaded": [m.loaded_size() for m in model_management.loaded_models()]}}


class ProbeState(Probe):
    INPUT_TYPES = _make_input_types()
    OUTPUT_NODE = True

    @classmethod
    def IS_CHANGED(cls):
        return float("nan")

    def run(self):
        gc.collect()
        tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
        state = {
            "globals_before_pack": GLOBALS_BEFORE_PACK,
            "globals": _get_global_state(),
            "tensor_bytes": sum(tensor.nbytes for tensor in tensors),
            "resident_bytes": psutil.Process().memory_info().rss,
            "models": len(model_management.loaded_models()),
        }
        return {"ui": {"state": [state]}}


class ProbeLimitMemory(Probe):
    """Lets the server map only `megabytes` more than it has now; 0 lifts the limit."""

    INPUT_TYPES = _make_input_types(value="*", megabytes="INT")
    RETURN_TYPES = ("*",)

    def run(self, value, megabytes):
        process = psutil.Process()
        _, hard = process.rlimit(psutil.RLIMIT_AS)
        soft = process.memory_info().vms + (megabytes << 20) if megabytes else hard
        process.rlimit(psutil.RLIMIT_AS, (soft, hard))
        return (value,)


class ProbeOutOfMemory(Probe):
    """Makes the inpainter's next `failures` convolutions fail as they would on a full GPU."""

    INPUT_TYPES = _make_input_types(inpainter="*", failures="INT")
    RETURN_TYPES = ("*",)

    def run(self, inpainter, failures):
        def fail(module, inputs):
            ProbeOutOfMemory.failures -= 1
            if ProbeOutOfMemory.failures >= 0:
                # The message of the cudaMallocAsync backend, which ComfyUI enables by default.
                raise torch.OutOfMemoryError("Allocation on device")

        ProbeOutOfMemory.failures = failures
        model = inpainter.patcher.model
        if not hasattr(model, "probe_hooks"):
            layers = [m for m in model.modules() if isinstance(m, torch.nn.Conv2d)]
            model.probe_hooks = [layer.register_forward_pre_hook(fail) for layer in layers]
        return (inpainter,)


class ProbeLama(Probe):
    """What Load Inpaint Model of comfyui-inpaint-nodes returns for LaMa, with random weights."""

    INPUT_TYPES = _make_input_types()
    RETURN_TYPES = ("INPAINT_MODEL",)

    def run(self):
        from spandrel import ModelLoader
        from spandrel.architectures.LaMa import LaMa

        with torch.random.fork_rng(devices=[]):
            return (ModelLoader().load_from_state_dict(LaMa(in_nc=4).state_dict()).eval(),)


NODE_CLASS_MAPPINGS = {probe.__name__: probe for probe in Probe.__subclasses__()}
