"""The frozen networks whose features the losses and the validation distance compare."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from einops import rearrange
from timm.data.config import resolve_model_data_config
from timm.models import create_feature_extractor
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

from .recipe import FeatureSource, NetworkSource, Recipe, TokenSource

TOKEN_STRIDE = 16  # pixels of the crop for each token, whatever the network's patch size
_TOKEN_PREFIX = "tokens."  # of the token network's weights in a pack
_LABEL_PREFIX = "labels."  # and of the label network's, followed by its name
# Layers and their weights in the cosine loss.
_FAMILY_LAYERS = {
    # pool1, which only the discriminator reads, then pool2 to pool4 and relu5_3
    "vgg16": {
        "features.4": 0,
        "features.9": 0.5,
        "features.16": 1,
        "features.23": 1,
        "features.29": 1,
    },
    # relu1_1 to relu5_1, as in both papers
    "vgg19": {f"features.{index}": 1 for index in (1, 6, 11, 20, 29)},
    "resnet": dict.fromkeys(("act1", "layer1", "layer2", "layer3", "layer4"), 1),
}


def get_layer_weights(source: FeatureSource) -> dict[str, float]:
    if source.layers:
        return dict.fromkeys(source.layers, 1)
    family = "resnet" if source.network.startswith("resnet") else source.network.split(".")[0]
    if family not in _FAMILY_LAYERS:
        raise ValueError(f"name the layers of {source.network} in the recipe's features.layers")
    return dict(_FAMILY_LAYERS[family])


def describe_feature_networks(recipe: Recipe) -> str:
    """Identifies the networks in a pack, so its format is fixed."""
    description = f"{recipe.features.network} ({', '.join(get_layer_weights(recipe.features))})"
    if tokens := recipe.token_features:
        description += f" and {tokens.network} ({', '.join(map(str, tokens.layers))})"
    return description


class _Extractor(nn.Module):
    mean: Tensor
    spread: Tensor  # the standard deviation; packs store it under this name
    network: Any

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        data_config = resolve_model_data_config(network)
        self.register_buffer("mean", torch.tensor(data_config["mean"]).view(3, 1, 1))
        self.register_buffer("spread", torch.tensor(data_config["std"]).view(3, 1, 1))
        self.dtype = torch.float32

    def _normalize(self, image: Tensor) -> Tensor:
        return ((image - self.mean) / self.spread).to(self.dtype)


class FeatureExtractor(_Extractor):
    """A convolutional network, cut after its last requested layer, with batch norm folded in."""

    def __init__(self, source: FeatureSource, load_weights: bool = True) -> None:
        layer_weights = get_layer_weights(source)
        network = _create_network(source, "features", load_weights)
        super().__init__(network)
        self.layer_weights = tuple(layer_weights.values())
        try:
            truncated = create_feature_extractor(network, list(layer_weights)).eval()
        except ValueError as error:
            raise ValueError(f"features.layers does not suit {source.network}: {error}") from error
        self.network = fuse(truncated, inplace=True, no_trace=True)
        self.eval().requires_grad_(False)

    def forward(self, image: Tensor) -> list[Tensor]:
        """Feature maps of `image` (B,3,H,W) in 0..1, shallow to deep."""
        normalized = self._normalize(image).contiguous(memory_format=torch.channels_last)
        return list(self.network(normalized).values())


class TokenExtractor(_Extractor):
    """A vision transformer, cut after its last requested block."""

    def __init__(self, source: TokenSource, load_weights: bool = True) -> None:
        network = _create_network(source, "token_features", load_weights, dynamic_img_size=True)
        if not isinstance(network, VisionTransformer) or max(source.layers) >= len(network.blocks):
            raise ValueError(
                f"token_features needs a vision transformer with a block {max(source.layers)}, "
                f"got {source.network}"
            )
        super().__init__(network)
        network.reset_classifier(0)
        network.blocks = network.blocks[: max(source.layers) + 1]
        self.network, self.layers = network, sorted(set(source.layers))
        self.patch_size: int = self.network.patch_embed.patch_size[0]
        self.eval().requires_grad_(False)

    def get_input_size(self, crop_size: int) -> int:
        return self.patch_size * max(1, crop_size // TOKEN_STRIDE)

    def forward(self, image: Tensor) -> list[Tensor]:
        """Layer-normalized patch tokens (B,C,h,w) of `image` (B,3,H,W) in 0..1, shallow to deep."""
        size, projection = self.patch_size, self.network.patch_embed.proj
        patches = rearrange(
            self._normalize(image), "b c (h i) (w j) -> b h w (c i j)", i=size, j=size
        )
        # The same as the patch convolution, whose gradient for a 3-channel input is slow.
        tokens = F.linear(patches, projection.weight.flatten(1), projection.bias)
        tokens, maps = self.network.norm_pre(self.network._pos_embed(tokens)), []
        for index, block in enumerate(self.network.blocks):
            tokens = block(tokens)
            if index in self.layers:
                normalized = F.layer_norm(
                    tokens[:, self.network.num_prefix_tokens :], tokens.shape[2:]
                )
                maps.append(rearrange(normalized, "b (h w) c -> b c h w", h=patches.shape[1]))
        return maps


class FeatureNetworks:
    """A recipe's convolutional network, and its vision transformer if it has one."""

    def __init__(self, recipe: Recipe, weights: dict[str, Tensor] | None = None) -> None:
        """`weights` come from `export_weights`, and replace the downloads."""
        self._label_source = recipe.finish.features if recipe.finish else None
        self._label_weights = {
            n: x for n, x in (weights or {}).items() if n.startswith(_LABEL_PREFIX)
        }
        self.features = FeatureExtractor(recipe.features, weights is None)
        source = recipe.token_features
        self.tokens = TokenExtractor(source, weights is None) if source else None
        if weights is not None:
            for prefix, extractor in self._get_extractors().items():
                extractor.load_state_dict({n: weights[prefix + n] for n in extractor.state_dict()})

    def _get_extractors(self) -> Mapping[str, _Extractor]:
        return {"": self.features} | ({_TOKEN_PREFIX: self.tokens} if self.tokens else {})

    def load_label_network(self) -> FeatureExtractor:
        """Return the network that labels the detector's fills. It is downloaded unless packed."""
        if (source := self._label_source) is None:
            return self.features
        prefix = _get_label_prefix(source)
        extractor = FeatureExtractor(source, load_weights=False)
        weights = {n: self._label_weights.get(prefix + n) for n in extractor.state_dict()}
        if any(weight is None for weight in weights.values()):
            return FeatureExtractor(source)
        extractor.load_state_dict(weights)
        return extractor

    def export_weights(self) -> dict[str, Tensor]:
        extractors = dict(self._get_extractors())
        if self._label_source:
            extractors[_get_label_prefix(self._label_source)] = self.load_label_network()
        return {
            name: weight.half().contiguous()
            for prefix, extractor in extractors.items()
            for name, weight in extractor.state_dict(prefix=prefix).items()
        }

    def move_to(self, device: torch.device, dtype: torch.dtype) -> None:
        for extractor in self._get_extractors().values():
            extractor.to(device).network.to(dtype=dtype)
            extractor.dtype = dtype
        self.features.network.to(memory_format=torch.channels_last)


def _get_label_prefix(source: FeatureSource) -> str:
    return f"{_LABEL_PREFIX}{source.network}."


def _create_network(
    source: NetworkSource, section: str, load_weights: bool, **options: Any
) -> nn.Module:
    pretrained = source.pretrained and load_weights
    path = source.file if pretrained else None
    if path and not Path(path).is_file():
        raise ValueError(f"{section}.file not found: {path}")
    try:
        overlay = {"file": path} if path else None
        network = timm.create_model(
            source.network, pretrained, pretrained_cfg_overlay=overlay, **options
        )
    except Exception as error:  # the hub's client raises many unrelated types
        raise ValueError(
            f"could not load the feature network {source.network}: {error} "
            "Check the name and the connection, or download its weights elsewhere and set "
            f"{section}.file in a recipe, or set {section}.network to another timm model."
        ) from error
    return network.eval()
