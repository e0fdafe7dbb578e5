"""The checkpoint format: one safetensors file of networks and what they are."""

import json
import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialize
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .blocks import remove_spectral_norm
from .config import (
    DetectorConfig,
    DmfnConfig,
    GlobalLocalConfig,
    ProgressiveConfig,
    ProjectedConfig,
    RetoucherConfig,
)
from .detector import DenseDetector
from .dmfn import DmfnGenerator, GlobalLocalDiscriminator
from .progressive import ProgressiveGenerator
from .projected import ProjectedDiscriminator
from .retoucher import Retoucher

BUNDLED = Path(__file__).with_name("bundled.safetensors")
FORMAT = "progressive-inpaint"
FORMAT_VERSION = 2  # version 1 is a subset, and is read unchanged
MAX_PARAMETERS = 250_000_000

InpaintingGenerator = ProgressiveGenerator | DmfnGenerator
Critic = DenseDetector | GlobalLocalDiscriminator | ProjectedDiscriminator

_NETWORKS: dict[type, type[nn.Module]] = {
    ProgressiveConfig: ProgressiveGenerator,
    DmfnConfig: DmfnGenerator,
    DetectorConfig: DenseDetector,
    GlobalLocalConfig: GlobalLocalDiscriminator,
    ProjectedConfig: ProjectedDiscriminator,
    RetoucherConfig: Retoucher,
}
_ROLES = {
    "generator": (ProgressiveConfig, DmfnConfig),
    "critic": (DetectorConfig, GlobalLocalConfig, ProjectedConfig),
    "detector": (DetectorConfig,),
    "retoucher": (RetoucherConfig,),
}


class CheckpointError(ValueError):
    """A file that cannot be used as a checkpoint. The message names the file and the cause."""


@dataclass(frozen=True)
class Checkpoint:
    """Trainable fp32 networks. Only training uses `critic`; a run adds `detector` at its end."""

    generator: InpaintingGenerator
    critic: Critic | None = None
    detector: DenseDetector | None = None
    provenance: dict[str, Any] = field(default_factory=dict)
    retoucher: Retoucher | None = None


class _SkipInitialization(TorchFunctionMode):
    """Skips `torch.nn.init` calls. On the meta device they only import torch's compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def _build_on_meta_device(config: Any) -> nn.Module:
    """The network without storage or spectral normalization. Refuses one that is too large."""
    plain = replace(config, spectral_norm=False) if hasattr(config, "spectral_norm") else config
    with torch.device("meta"), _SkipInitialization():
        network = build_model(plain)
    if (count := sum(weight.numel() for weight in network.parameters())) > MAX_PARAMETERS:
        raise ValueError(f"a network of {count:,} parameters is over the {MAX_PARAMETERS:,} limit")
    return network


def count_parameters(config: Any) -> int:
    """Count without allocating. Raises `ValueError` above `MAX_PARAMETERS`."""
    return sum(weight.numel() for weight in _build_on_meta_device(config).parameters())


def build_model(config: object) -> Any:
    """A freshly initialised network for `config`."""
    return _NETWORKS[type(config)](config)


def save_checkpoint(checkpoint: Checkpoint, path: Path, half: bool = False) -> None:
    """Write the file; `half` stores fp16, for release."""
    path.write_bytes(serialize_checkpoint(checkpoint, half))


def serialize_checkpoint(checkpoint: Checkpoint, half: bool = False) -> bytes:
    networks = {role: net for role in _ROLES if (net := getattr(checkpoint, role)) is not None}
    dtype = torch.float16 if half else torch.float32
    tensors = {
        name: value.to("cpu", dtype if value.is_floating_point() else value.dtype).contiguous()
        for name, value in nn.ModuleDict(networks).state_dict().items()
    }
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "architecture": checkpoint.generator.config.kind,
        "config": json.dumps({role: asdict(net.config) for role, net in networks.items()}),
        "provenance": json.dumps(checkpoint.provenance),
    }
    return serialize(tensors, metadata)


def load_checkpoint(path: str | PathLike[str]) -> Checkpoint:
    """Read every network strictly, onto the CPU, without changing any random state."""
    networks, provenance = _read_networks(path, _ROLES, torch.float32)
    return Checkpoint(**networks, provenance=provenance)


def load_for_inference(
    path: str | PathLike[str],
    dtype: torch.dtype = torch.float32,
    roles: Collection[str] = ("generator", "detector"),
) -> dict[str, Any]:
    """Read only the networks in `roles` that the file has, by role, onto the CPU.

    They are frozen, channels-last and in `dtype`, with spectral normalization folded in.
    """
    networks, _ = _read_networks(path, roles, dtype)
    for network in networks.values():
        remove_spectral_norm(network)
        network.requires_grad_(False).to(dtype=dtype, memory_format=torch.channels_last)
    return networks


def _read_networks(
    path: str | PathLike[str], roles: Collection[str], dtype: torch.dtype
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The networks in `roles`, and the provenance. Each weight is copied once, into `dtype`."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            configs = _parse_configs(metadata)
            provenance = _parse_json_object(metadata, "provenance")
            prefixes = tuple(f"{role}." for role in configs if role not in roles)
            configs = {role: config for role, config in configs.items() if role in roles}
            networks = nn.ModuleDict({r: _build_on_meta_device(c) for r, c in configs.items()})
            if sum(weight.numel() for weight in networks.parameters()) > Path(path).stat().st_size:
                raise ValueError("its metadata describes larger networks than it holds")
            for role, config in configs.items():
                if getattr(config, "spectral_norm", False):
                    # Its power iteration needs real storage, and is folded in fp32.
                    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                        networks[role] = build_model(config)
            expected = networks.state_dict()
            _check_names(
                {n for n in list(file.keys()) if not n.startswith(prefixes)}, set(expected)
            )
            tensors = {n: _read_weight(file, n, like, dtype) for n, like in expected.items()}
    except SafetensorError as error:
        raise CheckpointError(f"{path}: damaged, or not a safetensors file ({error})") from error
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path}: {error}") from error
    networks.load_state_dict(tensors, assign=True)
    return dict(networks.eval().items()), provenance


def _parse_json_object(metadata: dict[str, str], key: str) -> dict[str, Any]:
    try:
        table = json.loads(metadata.get(key, ""))
    except (ValueError, RecursionError):
        table = None
    if not isinstance(table, dict):
        raise ValueError(f"the {key} in its metadata is missing or is not a JSON object")
    return table


def _parse_configs(metadata: dict[str, str]) -> dict[str, object]:
    if metadata.get("format") != FORMAT:
        raise ValueError("not a Progressive Inpaint checkpoint; it may belong to another model")
    version = metadata.get("format_version", "")
    if version.isdecimal() and int(version) > FORMAT_VERSION:
        raise ValueError(f"format version {version} is newer than this release; update the pack")
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(f"unknown format version {version!r}")
    configs = _parse_json_object(metadata, "config")
    if not {"generator"} <= configs.keys() <= _ROLES.keys():
        raise ValueError(f"expected a generator and only {list(_ROLES)}, got {list(configs)}")
    return {role: _parse_config(role, table) for role, table in configs.items()}


def _parse_config(role: str, table: object) -> object:
    for kind in _ROLES[role]:
        if isinstance(table, dict) and table.get("kind") == kind.kind:
            values: dict[str, Any] = {
                key: tuple(value) if isinstance(value, list) else value
                for key, value in table.items()
            }
            try:
                return kind(**values)
            except (TypeError, ValueError) as error:
                raise ValueError(f"bad {role} configuration: {error}") from error
    raise ValueError(f"unknown {role} architecture")


def _check_names(actual: set[str], expected: set[str]) -> None:
    for cause, names in (("missing", expected - actual), ("unexpected", actual - expected)):
        if names:
            raise ValueError(f"{len(names)} {cause} weights, such as {min(names)!r}")


def _read_weight(file: Any, name: str, like: Tensor, dtype: torch.dtype) -> Tensor:
    shape = tuple(file.get_slice(name).get_shape())
    if shape != like.shape:
        raise ValueError(f"weight {name} has shape {shape}, expected {tuple(like.shape)}")
    dtype = dtype if like.is_meta and like.is_floating_point() else like.dtype
    layout = torch.channels_last if like.ndim == 4 else torch.contiguous_format
    # The copy releases the memory map, so that the file can be replaced while the network lives.
    weight = file.get_tensor(name).to(dtype, memory_format=layout, copy=True)
    in_storage_order = weight.permute(0, 2, 3, 1) if weight.ndim == 4 else weight
    if not all(map(math.isfinite, in_storage_order.aminmax())):
        raise ValueError(f"weight {name} is not finite (NaN or infinity) in {dtype}")
    return weight
