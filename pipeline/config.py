"""The pipeline's settings. A coarse pixel is a pixel at the generator's resolution."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PipelineConfig:
    # Crop planning. A hole's depth is the largest distance from one of its pixels to a known one.
    target_depth: float = 48  # coarse pixels; about the depth of the training masks
    min_depth: float = 8  # coarse pixels; a long hole is tiled instead of downsampled below this
    context: float = 1.5  # margin around a hole, in multiples of its depth
    min_margin: int = 32  # image pixels; enough to show the direction of an edge
    reduced_margin: int = 12  # image pixels; replaces min_margin in frames over the budget
    max_crop_pixels: int = 288**2  # coarse pixels; attention costs the square of this
    downsampled_fraction: float = 1  # of max_crop_pixels, for a crop that must also be upsampled
    tile_size: int = 192  # coarse pixels; the length of the pieces of a long hole
    max_frame_pixels: int = 9 * 256**2  # coarse pixels in all crops; bounds the time of any mask
    flat_tolerance: float = 1.1 / 255  # a boundary within one 8-bit level is one color

    is_ensemble: bool = False  # combine several fills of each crop

    # Residual transfer.
    source_count: int = 8192  # source patches searched in a crop; the time is proportional
    max_search_pairs: int = 2**29  # sources times coarse pixels; large crops get fewer sources
    mean_weight: float = 0.15  # of a patch's mean color, relative to its RMS pattern difference
    contrast_weight: float = 2.5  # keeps flat patches from being every patch's nearest neighbor
    distance_weight: float = 0.15  # of the distance in crop lengths; nearby sources share focus
    jitter_weight: float = 0.02  # random cost; otherwise one source tiles a smooth area
    max_energy_ratio: float = 2.5  # of a residual to its neighbors'; suppresses stray lines
    window_exponent: float = 4  # of the sine window; higher averages less detail away

    # Predicted edges, combined with the transferred residuals.
    edge_gain: float = 1.2  # of the prediction, which as a median of possible edges is too soft
    coherence_gain: float = 1.7  # a cell is wholly an edge from a coherence of 1 / this
    grain_radius: float = 0.13  # coarse pixels; the Gaussian sigma that splits off the grain
    grain_gain: float = 1.1  # restores what `max_energy_ratio` removes

    # Batching. These change the memory and the number of kernels, and not the result.
    batch_coarse_pixels: int = 2**17  # in one generator call
    batch_image_pixels: int = 2**24  # in one batch of crops at full resolution
    chunk_elements: int = 2**20  # in one temporary tensor of the upsampler; fits a CPU's cache

    def for_accelerator(self) -> "PipelineConfig":
        """Return the same settings with batches large enough to occupy a GPU."""
        return replace(self, batch_coarse_pixels=2**19, chunk_elements=2**25)

    def reduce_memory(self, divisor: int) -> "PipelineConfig":
        """Return settings that need about 1 / `divisor` of the memory."""
        return replace(
            self,
            max_crop_pixels=self.max_crop_pixels // divisor,
            batch_coarse_pixels=self.batch_coarse_pixels // divisor,
            batch_image_pixels=self.batch_image_pixels // divisor,
            chunk_elements=self.chunk_elements // divisor,
        )


QUALITY_CONFIGS = {
    "fast": PipelineConfig(),
    "best": PipelineConfig(is_ensemble=True),
}
