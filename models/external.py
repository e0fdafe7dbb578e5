"""LaMa, MAT or another spandrel inpainting model in the generator's position."""

import copy
import math
from collections.abc import Generator
from contextlib import contextmanager, suppress
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from .blocks import GeneratorOutput
from .checkpoint import FORMAT, CheckpointError
from .config import GeneratorDescriptor

LAMA_TRAINING_SIZE = 256
MAT_SIZE = 512
MIN_CROP_SIZE = 128  # a network trained on larger crops needs this much context
ACTIVATION_BYTES_PER_PIXEL = 2500
MAT_ACTIVATION_BYTES_PER_PIXEL = 6000


class ExternalConfig(NamedTuple):
    descriptor: GeneratorDescriptor


class ExternalGenerator(nn.Module):
    """Runs in fp32, since LaMa's Fourier transforms support no other dtype on most devices."""

    def __init__(self, model: Any) -> None:
        """Own `model`: a spandrel descriptor, or the bare MAT module of comfyui-inpaint-nodes."""
        super().__init__()
        self.config = ExternalConfig(_describe_model(model))
        is_bare = isinstance(model, nn.Module)
        self.network: Any = (model if is_bare else model.model).eval().requires_grad_(False)
        self.network.to("cpu", torch.float32)
        self._spandrel_descriptor = None if is_bare else model

    @classmethod
    def from_shared_model(cls, model: Any) -> "ExternalGenerator":
        """Copy `model`, which other ComfyUI nodes move between devices without notice."""
        _describe_model(model)  # raises before an unrelated object is copied
        return cls(copy.deepcopy(model))

    def forward(self, image: Tensor, hole: Tensor, noise: Tensor) -> GeneratorOutput:
        """Fill `image` (B,3,H,W), in 0..1, where `hole` (B,1,H,W) is 1. `noise` sets the seed."""
        seed, run = int(noise[0, 0, 0, 0].view(torch.int32)), self._spandrel_descriptor
        fills = []
        for pair in zip(image.split(1), hole.split(1), strict=True):  # spandrel takes no batches
            with _seed_global_rng(seed, image.device):
                if hasattr(self.network, "z"):  # MAT draws this latent once, when it is built
                    self.network.z = torch.randn(self.network.z.shape, device=image.device)
                fills.append((run or self.network)(*(x.contiguous() for x in pair)))
        return GeneratorOutput([], torch.cat(fills))


def is_external_checkpoint(path: str | PathLike[str]) -> bool:
    """Return whether `path` is a readable safetensors file that another project wrote."""
    with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
        return (file.metadata() or {}).get("format") != FORMAT
    return False


def load_external_generator(path: str | PathLike[str]) -> ExternalGenerator:
    """Read a safetensors file onto the CPU, without changing any random state."""
    prefix = f"{path}: not a Progressive Inpaint checkpoint"
    try:
        import spandrel
    except ImportError as error:
        message = f"{prefix}. LaMa needs the package spandrel, and MAT spandrel-extra-arches"
        raise CheckpointError(message) from error
    registry, hint = spandrel.MAIN_REGISTRY.copy(), ""
    try:
        registry.add(*import_extra_registry(), ignore_duplicates=True)
    except ImportError:
        hint = ". MAT needs the package spandrel-extra-arches"
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            generator = ExternalGenerator(registry.load(load_file(path)))
    except spandrel.UnsupportedModelError as error:
        raise CheckpointError(f"{prefix}, nor a LaMa or MAT model{hint}") from error
    except (KeyError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"{prefix}, nor a usable model: {str(error)[:300]}") from error
    finally:
        np.random.set_state(numpy_state)
    for name, weight in generator.network.state_dict().items():
        if not weight.sum().isfinite():
            raise CheckpointError(f"{path}: weight {name} is not finite (NaN or infinity)")
    return generator


def import_extra_registry() -> Any:
    """Import the architectures of spandrel-extra-arches, which include MAT.

    Version 0.2.0 decorates an unrelated function with `torch.jit.script`, which torch 2.16 lacks.
    """
    jit: Any = torch.jit
    needs_stub = not hasattr(jit, "script")
    if needs_stub:
        jit.script = lambda function: function
    try:
        from spandrel_extra_arches import EXTRA_REGISTRY
    finally:
        if needs_stub:
            del jit.script
    return EXTRA_REGISTRY


def _describe_model(model: Any) -> GeneratorDescriptor:
    if type(model).__name__ == "MAT":
        multiple, minimum, is_square = MAT_SIZE, MAT_SIZE, True
    elif getattr(model, "purpose", None) == "Inpainting" and model.input_channels == 3:
        rules = model.size_requirements
        multiple, minimum, is_square = rules.multiple_of, rules.minimum, rules.square
    else:
        name = getattr(getattr(model, "architecture", None), "name", type(model).__name__)
        raise ValueError(f"expected an RGB inpainting model such as LaMa or MAT, got {name}")
    multiple = math.lcm(multiple, 2)  # the upsampler's cells
    min_size = -(-max(minimum, MIN_CROP_SIZE) // multiple) * multiple
    return GeneratorDescriptor(
        size_multiple=multiple,
        min_size=min_size,
        training_size=min_size if is_square else LAMA_TRAINING_SIZE,
        noise_channels=1,
        supported_dtypes=(torch.float32,),
        activation_bytes_per_pixel=(
            MAT_ACTIVATION_BYTES_PER_PIXEL if is_square else ACTIVATION_BYTES_PER_PIXEL
        ),
        draws_texture=True,
        max_size=min_size if is_square else None,
    )


@contextmanager
def _seed_global_rng(seed: int, device: torch.device) -> Generator[None]:
    """MAT applies dropout at inference. Seed the generator that it uses, and restore it after."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type):
        state = torch.Generator(device).manual_seed(seed).get_state()
        if devices:
            torch.get_device_module(device).set_rng_state(state, device)
        else:
            torch.set_rng_state(state)
        yield
