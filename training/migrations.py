"""Converts the state files of run format 1 to the current layout."""

from typing import Any

import torch
from torch import nn

STATE_VERSION = 2
# The ratio of a noisy gradient's second moment to the square of its momentum, for a beta of 0.9.
_VARIANCE_TO_MOMENTUM_RATIO = 19


def migrate_generator_state(
    state: dict[str, Any], generator: nn.Module, critic: nn.Module
) -> dict[str, Any]:
    if "version" in state:
        return state
    return state | {
        "generator": _migrate_optimizer_state(state["generator"], generator),
        "critic": _migrate_optimizer_state(state["critic"], critic),
        "seconds": 0.0,
        "baseline": (state["step"], state["best"]),
        "gradient_norms": {},
        "is_critic_new": False,
    }


def migrate_detector_state(state: dict[str, Any], detector: nn.Module) -> dict[str, Any]:
    if "version" in state:
        return state
    return state | {
        "detector": _migrate_optimizer_state(state["learner"], detector),
        "average": state.get("average", state["learner"]["network"]),
    }


def _migrate_optimizer_state(state: dict[str, Any], network: nn.Module) -> dict[str, Any]:
    """Format 1 holds the `state_dict` of torch's AdamW or of timm's Muon, keyed by position."""
    momentum, variance, update_count = {}, {}, 0
    for index, (name, parameter) in enumerate(network.named_parameters()):
        saved = state["optimiser"]["state"].get(index, {})
        zeros = torch.zeros(parameter.shape)
        momentum[name] = saved.get("exp_avg", saved.get("momentum_buffer", zeros))
        # A parameter that moves from Muon to Adam has no second moment, so it is estimated.
        estimate = zeros + _VARIANCE_TO_MOMENTUM_RATIO * momentum[name].square().mean()
        variance[name] = saved.get("exp_avg_sq", estimate)
        update_count = max(update_count, int(saved.get("step", 0)))
    return {
        "network": state["network"],
        "momentum": momentum,
        "variance": variance,
        "update_count": update_count,
        "skipped_count": state["skipped"],
    }
