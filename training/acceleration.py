"""What keeps a device busy: compiled blocks, CUDA graphs, and a micro-batch that fits."""

import shutil
from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch._dynamo.config
import torch._functorch.config
from torch import nn
from torch.utils._triton import has_triton

from ..models.config import GeneratorConfig

SHARED_MEMORY_BYTES = 12 * 2**30  # assumed of a device that uses the host's memory
ACTIVATION_MEMORY_FRACTION = 0.35
LOSS_BYTES_PER_PIXEL = 6000  # feature networks and discriminator, in fp32
TRAINING_TO_INFERENCE_MEMORY_RATIO = 5
GRAPH_WARMUP_CALLS = 2


@dataclass(frozen=True)
class Acceleration:
    compile: bool = False
    cuda_graph: bool = False

    @classmethod
    def select(cls, device: torch.device, compile: bool | None, cuda_graph: bool) -> "Acceleration":
        """`compile=None` compiles on CUDA, if Triton and the C compiler that it needs are there."""
        is_cuda = device.type == "cuda"
        if compile is None:
            compile = is_cuda and has_triton() and any(map(shutil.which, ("gcc", "clang")))
        if is_cuda:
            torch.backends.cudnn.benchmark = True
        if compile:
            torch._dynamo.config.recompile_limit = 64  # each block has a shape per level and stage
            torch._functorch.config.donated_buffer = False  # it forbids `retain_graph`
        return cls(compile, cuda_graph and is_cuda)

    def compile_function[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        return torch.compile(function, dynamic=False) if self.compile else function

    def compile_blocks(self, network: nn.Module, *block_types: type[nn.Module]) -> None:
        """Compile these submodules one by one. Blocks of equal shape share their kernels."""
        for block in network.modules() if self.compile else ():
            if isinstance(block, block_types):
                block.forward = self.compile_function(block.forward)

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        return CudaGraphFunction(function) if self.cuda_graph else function


@contextmanager
def run_eagerly() -> Generator[None]:
    """For work at other shapes, which is too rare to repay compiling or tuning."""
    with (
        torch.compiler.set_stance("force_eager"),
        torch.backends.cudnn.flags(enabled=True, benchmark=False),
    ):
        yield


class CudaGraphFunction:
    """Runs `function` eagerly at first, to compile and tune it, and then replays it as a graph.

    Every call has the effect of one call to `function`, which must only use tensors that keep
    their addresses, and random numbers from the default CUDA generator.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function
        self.stream = torch.cuda.Stream()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.call_count = 0

    def __call__(self) -> None:
        self.call_count += 1
        if self.call_count <= GRAPH_WARMUP_CALLS:
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                self.function()
            torch.cuda.synchronize()
            return
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(
                self.graph, stream=self.stream, capture_error_mode="thread_local"
            ):
                self.function()
        self.graph.replay()


def get_memory_bytes(device: torch.device) -> int:
    """Total memory, not free memory, so that a resumed run makes the same choices."""
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).get_device_properties(device).total_memory
    return SHARED_MEMORY_BYTES


def estimate_sample_bytes(generator: GeneratorConfig, crop_size: int, dtype: torch.dtype) -> int:
    """The peak activation memory of a training step, for each crop in the micro-batch."""
    inference_bytes = generator.descriptor.activation_bytes_per_pixel
    pixel_bytes = LOSS_BYTES_PER_PIXEL + TRAINING_TO_INFERENCE_MEMORY_RATIO * inference_bytes
    return crop_size**2 * pixel_bytes * dtype.itemsize // 4


def select_micro_batch_size(batch_size: int, max_size: float) -> int:
    """The largest divisor of `batch_size` that is at most `max_size`, or 1."""
    divisors = (size for size in range(batch_size, 0, -1) if batch_size % size == 0)
    return next((size for size in divisors if size <= max_size), 1)
