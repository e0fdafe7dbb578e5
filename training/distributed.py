"""This process's device and precision, and its communication with those that torchrun started."""

import os
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from torch import Tensor

from ..pipeline.device import has_fast_bf16, select_device


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    dtype: torch.dtype = torch.float32  # of activations
    rank: int = 0
    world_size: int = 1

    @property
    def is_primary(self) -> bool:
        """Only the primary process reads and writes the run directory."""
        return self.rank == 0

    def autocast(self, enabled: bool = True) -> torch.autocast:
        enabled = enabled and self.dtype != torch.float32
        # The cache of cast weights would outlive a CUDA graph's capture.
        device_type = self.device.type if enabled else "cpu"
        return torch.autocast(device_type, torch.bfloat16, enabled, cache_enabled=False)

    def all_reduce_mean(self, tensor: Tensor) -> Tensor:
        """Average `tensor` over the processes, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
            tensor.div_(self.world_size)
        return tensor

    def all_reduce_max(self, *values: float) -> list[float]:
        """The maximum of each value over the processes. It does not wait for the device."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def broadcast_object[T](self, value: T) -> T:
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values)
        return values[0]

    @contextmanager
    def broadcast_file(self, path: Path) -> Generator[Path]:
        """Yield a local copy of the primary's file, so that machines need no shared directory."""
        is_sender = self.is_primary and self.world_size > 1
        content = self.broadcast_object(path.read_bytes() if is_sender else b"")
        if self.is_primary:
            yield path
            return
        with TemporaryDirectory() as directory:
            Path(directory, path.name).write_bytes(content)
            yield Path(directory, path.name)


def select_backend(device: torch.device) -> str:
    """NCCL for CUDA tensors where it exists, which excludes Windows. Otherwise gloo."""
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


@contextmanager
def init_distributed(device_name: str | None) -> Generator[DistributedContext]:
    device, world_size = select_device(device_name), int(os.environ.get("WORLD_SIZE", "1"))
    if device.type == "cuda":
        index = int(os.environ["LOCAL_RANK"]) if world_size > 1 else device.index or 0
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    dtype = torch.bfloat16 if has_fast_bf16(device) else torch.float32
    if world_size == 1:
        yield DistributedContext(device, dtype)
        return
    dist.init_process_group(select_backend(device))
    try:
        yield DistributedContext(device, dtype, dist.get_rank(), world_size)
    finally:
        dist.destroy_process_group()
