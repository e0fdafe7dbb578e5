"""The settings of patch synthesis. A cost is a patch's sum of squared differences."""

from dataclasses import dataclass
from typing import NamedTuple


class LevelConfig(NamedTuple):
    patch_size: int  # pixels
    stride: int  # pixels
    iteration_count: int
    guide_weight: float  # how far the generator's fill overrides the patches, where it is reliable
    has_global_search: bool
    hole_pixel_penalty: float  # cost of each hole pixel in a source; too low copies the blur


@dataclass(frozen=True)
class PatchMatchConfig:
    max_generator_depth: float = 0.19  # of a hole, as a fraction of the generator's training size

    # The pyramid, from the finest level up. The last entry serves all coarser levels.
    levels: tuple[LevelConfig, ...] = (
        LevelConfig(12, 4, 2, 0.3, False, 0.1),
        LevelConfig(12, 4, 3, 0.6, True, 0.008),
        LevelConfig(8, 2, 4, 0.6, True, 0.002),
    )
    # A deep hole needs coarse levels to carry patterns across. A shallow one loses shapes in them.
    min_level_count: float = 2.3
    levels_per_octave: float = 1.7  # of the generator's downscale
    max_level_count: int = 5
    min_level_size: int = 24  # pixels

    # The search.
    global_sample_count: int = 1024  # sources compared with every patch
    propagation_radii: tuple[int, ...] = (1, 2, 1, 4)  # patches, counted from the last iteration
    jitter_radii: tuple[int, ...] = (1, 1, 3)  # pixels
    hole_cost: float = 0.1  # of a source that touches the hole
    cost_floor: float = 0.003  # lets the factors below decide among perfect matches
    distance_weight: float = 14  # a source one crop length away costs this many times more
    coherence_discount: float = 0.08  # for each neighbor whose offset a source shares
    usage_weight: float = 1.1  # cost factor for each further copy of a source
    usage_decay: float = 0.7  # the fraction of the usage that lasts into the next iteration
    mean_color_discount: float = 0.7  # the fraction of a difference in mean color that is free
    color_correction_gain: float = 0.8  # the fraction of it that is corrected in copying
    texture_weight: float = 0.5  # of the texture energy channel, relative to a color channel
    texture_patch_weight: float = 0.2  # how far copied energy replaces the expected energy

    # Aggregation.
    weight_cost_floor: float = 0.05  # matches that cost less have about equal weights
    shape_weight: float = 0.8  # of the generator's shapes in the result, where they are reliable
    tone_weight: float = 0.6  # of its lowest frequencies, everywhere

    # Retouching.
    retouch_margin: int = 24  # pixels of context
    min_grain_ratio: float = 0.9  # of the copied grain; smoothing it scores well and looks wrong
    # Retouching fades out between these generator downscales: a vast hole's fill is blotchy.
    retouch_fade: tuple[float, float] = (3.1, 4.5)


CONFIG = PatchMatchConfig()
