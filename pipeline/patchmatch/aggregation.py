"""Average overlapping patches into one image without losing their contrast."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .config import CONFIG
from .nnf import NearestNeighborField
from .patches import apply_box_filter, gather_flat_patches


class PatchAggregator:
    """The cells of the patch grid that a field covers, and the patches over each."""

    def __init__(self, field: NearestNeighborField) -> None:
        self.field = field
        stride, span = field.stride, field.patch_size // field.stride
        grid = F.pad(field.patch_index_grid, (span - 1,) * 4, value=-1)
        self.crop, self.row, self.column = apply_box_filter((grid >= 0).float(), span).nonzero().T
        self.indices = (self.crop * field.height + self.row * stride) * field.width
        self.indices += self.column * stride
        patches = grid.unfold(1, span, 1).unfold(2, span, 1)[self.crop, self.row, self.column]
        patches = patches.flip(1, 2).flatten(1)
        self.is_present = patches >= 0
        self.patches = torch.where(self.is_present, patches, patches.amax(1, keepdim=True))
        self.cell_offsets = self.indices[:, None] - field.target[self.patches]
        taper = torch.hann_window(field.patch_size + 2, periodic=False, device=field.device)[1:-1]
        self.window = rearrange(
            taper[:, None] * taper, "(u i) (v j) -> (u v) (i j)", u=span, v=span
        )

    def gather_cells(self, maps: Tensor) -> Tensor:
        """Return the cells (Q,pixels,C) of `maps` (B,H,W,C)."""
        cells = gather_flat_patches(maps, self.indices, self.field.stride)
        return cells.unflatten(1, (-1, maps.shape[3]))

    def scatter_cells(self, maps: Tensor, cells: Tensor) -> Tensor:
        """Write `cells` (Q,pixels,C) into `maps` (B,H,W,C), and return `maps`."""
        stride = self.field.stride
        grid = rearrange(maps, "b (y i) (x j) c -> b y x i j c", i=stride, j=stride)
        grid[self.crop, self.row, self.column] = cells.unflatten(1, (stride, stride))
        return maps

    def average_patches(self, window_exponent: float) -> Tensor:
        """Return each cell's pixels (Q,pixels,C). Patch centers and good matches weigh most."""
        field, channel_count = self.field, self.field.values.shape[3]
        weights = self._compute_weights(window_exponent)
        # Products with these small matrices are far faster than broadcasting over few channels.
        channels, pixels = (
            torch.eye(n, device=field.device) for n in (channel_count, field.stride**2)
        )
        to_pixels = channels.repeat(1, field.stride**2)
        to_means = to_pixels.T @ to_pixels / field.stride**2
        to_channels = torch.kron(pixels, torch.ones_like(channels[:1]))
        color_offsets, cells = field.color_offset @ to_pixels, []
        chunks = (x.split(4 * field.chunk_size) for x in (self.patches, self.cell_offsets, weights))
        for patches, cell_offsets, weight in zip(*chunks, strict=True):
            sources, weight = field.source[patches] + cell_offsets, weight @ to_channels
            copies = gather_flat_patches(field.values, sources, field.stride)
            average = F.embedding(patches, color_offsets).add_(copies).mul_(weight).sum(1)
            # Averaging unlike textures lowers their contrast, so it is raised to the copies' own.
            expected_energy = copies.sub_(copies @ to_means).square_().mul_(weight).sum((1, 2))
            mean = average @ to_means
            gain = (expected_energy + 1e-6) / ((average - mean).square().sum(1) + 1e-6)
            cells.append(torch.lerp(mean, average, gain.clamp(1, 4).sqrt()[:, None]))
        return torch.cat(cells).unflatten(1, (-1, channel_count))

    def get_dominant_offsets(self, window_exponent: float) -> Tensor:
        """Return the rows and columns (B,2,H,W) from each pixel to its heaviest patch's source."""
        patches = self.patches.gather(1, self._compute_weights(window_exponent).max(1).indices)
        offsets = self.field.get_offsets()[patches]
        maps = offsets.new_zeros(*self.field.values.shape[:3], 2)
        return self.scatter_cells(maps, offsets).permute(0, 3, 1, 2)

    def _compute_weights(self, window_exponent: float) -> Tensor:
        """Return (Q,patches,pixels), summing to 1 over the patches."""
        quality = (self.field.cost.clamp_min(0) + CONFIG.weight_cost_floor).rsqrt()
        weights = (
            self.window**window_exponent * (quality[self.patches] * self.is_present)[..., None]
        )
        return weights / weights.sum(1, keepdim=True)
