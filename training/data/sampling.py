"""Seeded random numbers. Tensors are drawn on their device, and scalars on the host."""

import hashlib
import math
import random

import torch
from torch import Tensor

CPU = torch.device("cpu")


def compute_stable_hash(*keys: object) -> int:
    """A 63-bit hash of `keys` that is the same in every process. The validation split uses it."""
    return int.from_bytes(hashlib.blake2b(ascii(keys).encode(), digest_size=8).digest(), "big") >> 1


class SeededRng:
    """No method synchronizes with the device or copies to it.

    A CUDA graph replays the tensor methods with new values, but not the `*_scalar` ones.
    """

    def __init__(
        self, *keys: object, device: torch.device = CPU, generator: torch.Generator | None = None
    ) -> None:
        self.device = device
        self.generator = generator or torch.Generator(CPU if device.type == "meta" else device)
        self.host = random.Random()
        self.reseed(*keys)

    def reseed(self, *keys: object) -> None:
        seed = compute_stable_hash(*keys)
        self.generator.manual_seed(seed)
        self.host.seed(seed)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self.generator)

    def log_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return self.uniform(math.log(low), math.log(high), *shape).exp()

    def normal(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).normal_(generator=self.generator)

    def bernoulli(self, probability: float, *shape: int) -> Tensor:
        return self.uniform(0, 1, *shape) < probability

    def randint(self, limit: int, *shape: int) -> Tensor:
        """Integers from 0 to `limit` - 1."""
        return torch.randint(limit, shape, device=self.device, generator=self.generator)

    def multinomial(self, weights: Tensor, count: int) -> Tensor:
        """`count` indices into `weights`, with replacement. A zero weight is never drawn."""
        cumulative = weights.cumsum(0)
        thresholds = self.uniform(1e-7, 1 - 1e-6, count) * cumulative[-1]
        return torch.searchsorted(cumulative, thresholds).clamp_max(len(weights) - 1)

    def randint_scalar(self, limit: int) -> int:
        return self.host.randrange(limit)

    def log_uniform_scalar(self, low: float, high: float) -> float:
        return math.exp(self.host.uniform(math.log(low), math.log(high)))


def make_pixel_grid(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Pixel centers in -0.5..0.5: x as (size,) and y as (size,1)."""
    axis = (torch.arange(size, device=device) + 0.5) / size - 0.5
    return axis, axis[:, None]


def rotate_points(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    return x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()
