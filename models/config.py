"""The sizes and switches of each network, checked on construction."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch

MAX_WIDTH = 1024
MAX_BLOCKS = 16
HEAD_DIM = 64  # channels of each attention head in a transformer block


def check_int(name: str, value: object, low: int, high: int, step: int = 1) -> None:
    if type(value) is not int or not low <= value <= high or value % step:
        steps = f" in steps of {step}" if step > 1 else ""
        raise ValueError(f"{name} must be a whole number from {low} to {high}{steps}: {value!r}")


def check_int_tuple(
    name: str, values: object, counts: range, low: int, high: int, step: int = 1
) -> None:
    if not isinstance(values, tuple) or len(values) not in counts:
        count = counts[0] if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
        raise ValueError(f"{name} must be a list of {count} numbers: {values!r}")
    for value in values:
        check_int(f"each of {name}", value, low, high, step)


def check_bools(config: object, *names: str) -> None:
    for name in names:
        if not isinstance(getattr(config, name), bool):
            raise ValueError(f"{name} must be true or false: {getattr(config, name)!r}")


class Strict:
    """Makes the recipe reader refuse unknown keys."""

    __pydantic_config__: ClassVar = {"extra": "forbid", "allow_inf_nan": False}


@dataclass(frozen=True)
class GeneratorDescriptor:
    """What a caller must know to run a generator, whatever its architecture."""

    size_multiple: int  # input height and width must be multiples of this
    min_size: int  # and at least this
    training_size: int  # the crop size at which the generator works best
    noise_channels: int  # of the `noise` argument; 0 if it is ignored
    supported_dtypes: tuple[torch.dtype, ...]  # of the weights; inputs and outputs are fp32
    activation_bytes_per_pixel: int  # upper estimate for an fp32 forward pass without gradients
    draws_texture: bool  # if not, its fill is smooth and the pipeline adds patch synthesis
    max_size: int | None = None  # of the height and width, for a generator of one fixed size


_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class ProgressiveConfig(Strict):
    """The restoring network and merge block. Lists run from the finest level to the coarsest.

    The defaults are the paper's.
    """

    kind: Literal["progressive"] = "progressive"
    levels: int = 5
    widths: tuple[int, ...] = (48, 96, 192, 384, 512, 512)
    blocks: tuple[int, ...] = (1, 1, 1, 2, 2, 2)
    side: int = 256  # the training crop size
    cell: int = 1  # pixels along the side of one feature
    merge: bool = True
    merge_widths: tuple[int, ...] = (64, 128, 192, 256, 384, 384)
    spade_kernel: int = 3
    instance_norm: bool = True
    spectral_norm: bool = True
    coordinates: bool = True
    residual: bool = False  # start from a smooth fill and predict corrections
    context_path: bool = False  # carry fine features down to the coarse levels
    fusion_levels: int = 0  # this many of the coarsest levels end in a DMFN block
    attention_levels: int = 0  # this many of the coarsest levels use self-attention
    transformer_blocks: tuple[int, ...] = (0, 0, 0, 0, 0, 0)  # before each level's `blocks`
    pixel_shuffle: bool = False  # upsample features by pixel shuffle, not bilinearly
    noise_channels: int = 0  # of the noise input to each level

    def __post_init__(self) -> None:
        check_int("levels", self.levels, 4, 6)
        enough = range(self.levels, 7)
        check_int_tuple("widths", self.widths, enough, 8, MAX_WIDTH, 8)
        check_int_tuple("merge_widths", self.merge_widths, enough, 8, MAX_WIDTH, 8)
        check_int_tuple("blocks", self.blocks, enough, 0, MAX_BLOCKS)
        check_int_tuple("transformer_blocks", self.transformer_blocks, enough, 0, MAX_BLOCKS)
        for width, count in zip(self.widths, self.transformer_blocks[: self.levels], strict=False):
            if count and width % HEAD_DIM:
                raise ValueError(
                    f"a level with transformer_blocks needs a width that is a multiple of "
                    f"{HEAD_DIM}, got {width}"
                )
        check_int("noise_channels", self.noise_channels, 0, 16)
        check_int("cell", self.cell, 1, 2)
        multiple = self.descriptor.size_multiple
        check_int("side", self.side, 2 * multiple, 1024, multiple)
        check_int("spade_kernel", self.spade_kernel, 1, 3)
        if self.spade_kernel == 2:
            raise ValueError("spade_kernel must be 1 or 3: 2")
        check_int("fusion_levels", self.fusion_levels, 0, self.levels)
        check_int("attention_levels", self.attention_levels, 0, self.levels - 2)
        check_bools(self, "merge", "instance_norm", "spectral_norm", "coordinates")
        check_bools(self, "residual", "context_path", "pixel_shuffle")

    @property
    def descriptor(self) -> GeneratorDescriptor:
        multiple = self.cell << (self.levels - 1)
        channels_per_pixel = sum(
            (self.widths[index] + self.merge * self.merge_widths[index]) / (self.cell << index) ** 2
            for index in range(self.levels)
        )
        return GeneratorDescriptor(
            size_multiple=multiple,
            # Instance norm needs more than one position at the coarsest level.
            min_size=multiple * (2 if self.instance_norm else 1),
            training_size=self.side,
            noise_channels=self.noise_channels,
            supported_dtypes=_FLOAT_DTYPES,
            activation_bytes_per_pixel=128 + round(32 * channels_per_pixel),
            draws_texture=self.noise_channels > 0,
        )


@dataclass(frozen=True)
class DmfnConfig(Strict):
    """The DMFN generator. The defaults are the paper's."""

    kind: Literal["dmfn"] = "dmfn"
    width: int = 64
    blocks: int = 8
    side: int = 256

    levels: ClassVar[int] = 1

    def __post_init__(self) -> None:
        check_int("width", self.width, 4, MAX_WIDTH // 4, 4)
        check_int("blocks", self.blocks, 1, MAX_BLOCKS)
        check_int("side", self.side, 8, 1024, 4)

    @property
    def descriptor(self) -> GeneratorDescriptor:
        return GeneratorDescriptor(
            size_multiple=4,
            min_size=8,
            training_size=self.side,
            noise_channels=0,
            supported_dtypes=_FLOAT_DTYPES,
            activation_bytes_per_pixel=128 + 32 * self.width,
            draws_texture=False,
        )


@dataclass(frozen=True)
class DetectorConfig(Strict):
    """The pixel-wise dense detector. Widths run from the finest level to the coarsest."""

    kind: Literal["dense"] = "dense"
    widths: tuple[int, ...] = (32, 64, 128, 256, 256, 256)
    levels: int = 5
    cell: int = 1
    spectral_norm: bool = True
    grain: bool = False  # also see each level's finest detail, amplified
    reviewed_levels: int = 0  # this many of the coarsest levels weigh their findings in a block
    input_stride: int = 1  # the finest level is the image averaged over this many pixels a side
    hints: bool = False  # also see the mask, if it is known, and the full-resolution detail

    def __post_init__(self) -> None:
        check_int("levels", self.levels, 4, 6)
        check_int("reviewed_levels", self.reviewed_levels, 0, self.levels)
        check_int_tuple("widths", self.widths, range(self.levels, 7), 8, MAX_WIDTH, 8)
        check_int("cell", self.cell, 1, 2)
        check_int("input_stride", self.input_stride, 1, 2)
        check_bools(self, "spectral_norm", "grain", "hints")

    @property
    def size_multiple(self) -> int:
        """Input height and width must be multiples of this."""
        return self.input_stride * self.cell << (self.levels - 1)


@dataclass(frozen=True)
class RetoucherConfig(Strict):
    """The retoucher. Widths run from its finest level, at half the size, to the coarsest."""

    kind: Literal["bands"] = "bands"
    widths: tuple[int, ...] = (24, 48, 64, 96)

    def __post_init__(self) -> None:
        check_int_tuple("widths", self.widths, range(2, 6), 8, MAX_WIDTH, 8)

    @property
    def size_multiple(self) -> int:
        """Input height and width must be multiples of this."""
        return 2 << len(self.widths)


@dataclass(frozen=True)
class GlobalLocalConfig(Strict):
    """DMFN's two-branch discriminator, for crops of one side. The defaults are the paper's."""

    kind: Literal["global-local"] = "global-local"
    width: int = 64
    side: int = 256

    def __post_init__(self) -> None:
        check_int("width", self.width, 4, MAX_WIDTH // 8, 4)
        check_int("side", self.side, 64, 512, 64)


@dataclass(frozen=True)
class ProjectedConfig(Strict):
    """The dense discriminator on frozen features. The defaults suit VGG-16 and DINOv2-small.

    The trainer sets `feature_channels` and `token_channels` from the recipe's feature networks.
    """

    kind: Literal["projected"] = "projected"
    widths: tuple[int, ...] = (96, 160, 224)  # one head for each feature map after the first
    token_width: int = 192
    feature_channels: tuple[int, ...] = (64, 128, 256, 512)
    token_channels: tuple[int, ...] = (384, 384, 384, 384)  # one head for each token map

    def __post_init__(self) -> None:
        check_int_tuple("widths", self.widths, range(1, 6), 8, MAX_WIDTH, 8)
        check_int("token_width", self.token_width, 8, MAX_WIDTH, 8)
        check_int_tuple("feature_channels", self.feature_channels, range(2, 7), 1, 4096)
        check_int_tuple("token_channels", self.token_channels, range(13), 1, 4096)


GeneratorConfig = ProgressiveConfig | DmfnConfig
CriticConfig = DetectorConfig | GlobalLocalConfig | ProjectedConfig
