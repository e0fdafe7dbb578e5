"""Device and dtype selection, and recovery from out-of-memory errors."""

import errno
import logging
import re
from collections.abc import Callable

import torch

logger = logging.getLogger(__name__)

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = ("auto", *_DTYPES)
MEMORY_DIVISORS = (1, 4, 16)
# Only the CUDA and XPU allocators raise torch.OutOfMemoryError. These arrive as RuntimeError.
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"""
    out.?of.?(device.|host.)?memory                         # MPS, and the CUDA, HIP and XPU drivers
    | can(no|')t\ allocate\ memory | not\ enough\ memory    # CPU, on POSIX and on Windows
    | bad.alloc                                             # C++
    | alloc(ation)?_?failed                                 # cuBLAS, cuDNN, MIOpen
    | invalid\ buffer\ size                                 # one MPS buffer over the device limit
    | error_out_of_resources                                # XPU
    | could\ not\ create\ a\ primitive$                     # oneDNN
    """,
    re.IGNORECASE | re.VERBOSE,
)


def select_device(name: str | torch.device | None = None) -> torch.device:
    """Return the device `name` after checking that it works, or the fastest available one."""
    if name is None:
        backends = {"cuda": torch.cuda, "xpu": torch.xpu, "mps": torch.backends.mps}
        available = (kind for kind, backend in backends.items() if backend.is_available())
        return torch.device(next(available, "cpu"))
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device {name!r} is not available: {error}") from error


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether `device` computes in bf16 natively. Emulation is far slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "xpu":
        return torch.xpu.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def select_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype for `precision`. `auto` is the fastest one tested to match fp32."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
    if precision != "auto":
        return _DTYPES[precision]
    return torch.bfloat16 if device.type == "cpu" and has_fast_bf16(device) else torch.float32


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation, on any device."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))
    )


def retry_on_out_of_memory[T](operation: Callable[[int], T]) -> T:
    """Call `operation(memory_divisor)` with 1, 4 and 16, and return the first result.

    Only out-of-memory errors are retried. The last one is raised.
    """
    for memory_divisor in MEMORY_DIVISORS[:-1]:
        try:
            return operation(memory_divisor)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        logger.warning("Progressive Inpaint ran out of memory and is retrying at a smaller size.")
    return operation(MEMORY_DIVISORS[-1])
