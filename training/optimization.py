"""AdamW and Muon with gradient accumulation, clipping and mixed precision, all on the device.

The optimizers of torch and timm orthogonalize one matrix at a time, and cannot skip a non-finite
step without reading it on the host. Here the state is flat, so an update is a few large kernels.
"""

# pyright: reportPrivateImportUsage=false

import copy
from itertools import groupby
from typing import Any

import torch
from timm.utils.model_ema import ModelEmaV3
from torch import Tensor, nn

from .distributed import DistributedContext
from .recipe import OptimizerConfig

ADAM_EPSILON = 1e-8
# Muon suits hidden matrices. Layers that read or write pixels, and per-channel ones, use Adam.
_ADAM_NAMES = ("_rgb", "depthwise", "temperature", "merge", "to_confidence")


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Muon's quintic Newton-Schulz iteration on (N,rows,columns), computed in `dtype`."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    x = x.mT if is_tall else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x.mT if is_tall else x


class NetworkOptimizer:
    """Trains the fp32 `network`. Gradients are taken through `compute_network`.

    With `cast_weights` that is a copy in the context's dtype, which is faster than autocast.
    """

    def __init__(
        self,
        network: nn.Module,
        config: OptimizerConfig,
        context: DistributedContext,
        cast_weights: bool = False,
    ) -> None:
        self.config, self.context = config, context
        # Processors of different kinds may initialize differently from one seed.
        if context.world_size > 1:
            network.load_state_dict(context.broadcast_object(network.state_dict()))
        self.network = network.to(context.device, memory_format=torch.channels_last).train()  # pyright: ignore[reportCallIssue]
        self.compute_network = self.network
        if cast_weights and context.dtype != torch.float32:
            self.compute_network = copy.deepcopy(self.network).to(context.dtype)

        # Sorted by matrix shape, each Muon group is contiguous. Adam's parameters, (), come first.
        parameters = dict(self.network.named_parameters())
        shapes = {name: self._get_matrix_shape(name, value) for name, value in parameters.items()}
        self.names = sorted(parameters, key=shapes.__getitem__)
        self.parameters = [parameters[name] for name in self.names]
        self.compute_parameters = [self.compute_network.get_parameter(n) for n in self.names]
        self.muon_groups: list[tuple[slice, tuple[int, ...]]] = []
        self.adam_span, self.decayed_parameters, offset = slice(0), [], 0
        for shape, names in groupby(self.names, shapes.__getitem__):
            members = [parameters[name] for name in names]
            span = slice(offset, offset := offset + sum(member.numel() for member in members))
            if shape:
                self.muon_groups.append((span, shape))
            else:
                self.adam_span = span
            if shape or config.kind == "adam":
                self.decayed_parameters += members

        def create_zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, device=context.device)

        self.gradient, self.momentum = create_zeros(offset), create_zeros(offset)
        self.variance = create_zeros(self.adam_span.stop)
        self.gradient_views = list(self._unflatten(self.gradient).values())
        self.learning_rate, self.gradient_norm = create_zeros(), create_zeros()
        self.update_count, self.skipped_count = create_zeros(), create_zeros()

    def _get_matrix_shape(self, name: str, parameter: Tensor) -> tuple[int, ...]:
        if self.config.kind != "muon" or parameter.ndim < 2 or any(n in name for n in _ADAM_NAMES):
            return ()
        return len(parameter), parameter[0].numel()

    def _unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of `flat` with the shapes and strides of as many parameters as it holds."""
        views, offset = {}, 0
        for name, parameter in zip(self.names, self.parameters, strict=True):
            if offset < len(flat):
                views[name] = flat.as_strided(parameter.shape, parameter.stride(), offset)
            offset += parameter.numel()
        return views

    def set_learning_rate(self, learning_rate: float, step: int) -> None:
        self.learning_rate.fill_(learning_rate * min(1, (step + 1) / self.config.warmup))

    def accumulate_gradients(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self.compute_parameters, materialize_grads=True)
        torch._foreach_add_(self.gradient_views, gradients)

    def synchronize_gradients(self) -> None:
        self.context.all_reduce_mean(self.gradient)

    @torch.no_grad()
    def apply_gradients(self) -> None:
        """Update the weights and clear the gradient. If it is not finite, nothing else changes."""
        config, gradient = self.config, self.gradient
        self.gradient_norm.copy_(gradient.norm())
        is_finite = self.gradient_norm.isfinite().float()
        self.update_count.add_(is_finite)
        self.skipped_count.add_(1 - is_finite)
        if config.clip:
            gradient.mul_((config.clip / (self.gradient_norm + 1e-12)).clamp_max(1))
        gradient.mul_(is_finite).nan_to_num_(0, 0, 0)

        # The update overwrites the gradient, span by span.
        (beta1, beta2), span = config.betas, self.adam_span
        count = self.update_count.clamp_min(1)
        self.momentum[span].lerp_(gradient[span], is_finite * (1 - beta1))
        self.variance.lerp_(gradient[span].square(), is_finite * (1 - beta2))
        denominator = (self.variance / (1 - torch.pow(beta2, count))).sqrt_().add_(ADAM_EPSILON)
        gradient[span].copy_(self.momentum[span] / (1 - torch.pow(beta1, count)) / denominator)
        beta = beta1 if config.momentum is None else config.momentum
        for span, shape in self.muon_groups:
            momentum = self.momentum[span].lerp_(gradient[span], is_finite * (1 - beta))
            nesterov = gradient[span].lerp_(momentum, beta).view(-1, *shape)
            # This scale gives the update the RMS of a typical Adam update.
            nesterov.copy_(orthogonalize(nesterov, self.context.dtype)).mul_(
                0.2 * max(shape) ** 0.5
            )

        learning_rate = self.learning_rate * is_finite
        if config.weight_decay and self.decayed_parameters:
            torch._foreach_mul_(self.decayed_parameters, 1 - config.weight_decay * learning_rate)
        gradient.mul_(learning_rate)
        torch._foreach_sub_(self.parameters, self.gradient_views)  # pyright: ignore[reportCallIssue, reportArgumentType]
        gradient.zero_()
        self._update_compute_network()

    @torch.no_grad()
    def _update_compute_network(self) -> None:
        if self.compute_network is not self.network:
            torch._foreach_copy_(self.compute_parameters, self.parameters)  # pyright: ignore[reportArgumentType]

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "momentum": self._unflatten(self.momentum),
            "variance": self._unflatten(self.variance),
            "update_count": int(self.update_count),
            "skipped_count": int(self.skipped_count),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self._update_compute_network()
        for key in "momentum", "variance":
            for name, view in self._unflatten(getattr(self, key)).items():
                view.copy_(state[key][name])
        self.update_count.fill_(state["update_count"])
        self.skipped_count.fill_(state["skipped_count"])


def create_ema(network: nn.Module) -> ModelEmaV3:
    return ModelEmaV3(network, exclude_buffers=True).requires_grad_(False)


def update_ema(ema: ModelEmaV3, network: nn.Module, step: int, max_window: int) -> None:
    """The window grows with the run, so that a short run is not dominated by its start."""
    ema.decay = 1 - 1 / min(1 + step / 8, max_window)
    ema.update(network)
