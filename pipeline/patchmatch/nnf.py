"""The nearest-neighbor field: for each patch over the hole, a similar patch elsewhere."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .config import CONFIG, LevelConfig
from .patches import apply_box_filter, gather_flat_patches

INVALID_COST = 1e4  # of a source that is excluded, or is mostly hole
DESCRIPTOR_SIZE = 4  # the global search pools a patch to this many pixels a side


class NearestNeighborField:
    """A grid of overlapping target patches at one level, and the source of each.

    `target` and `source` are the flat indices of the patches' top left pixels.
    """

    def __init__(self, values: Tensor, masks: Tensor, level: LevelConfig) -> None:
        """`values` is (B,H,W,C), texture energy last. `masks` holds target, hole and excluded."""
        self.values, self.device = values, values.device
        self.patch_size, self.stride = size, stride = level.patch_size, level.stride
        _, self.height, self.width, channel_count = values.shape
        self.chunk_size = 256 if self.device.type == "cpu" else 2**13  # patches; fits a CPU's cache
        is_active = apply_box_filter(F.avg_pool2d(masks[:, 0], stride), size // stride) > 0
        self.crop, self.row, self.column = is_active.nonzero().T
        indices = is_active.flatten().cumsum(0).view_as(is_active) - 1
        self.patch_index_grid = torch.where(is_active, indices, -1)
        self.first = (self.crop * (self.height * self.width))[:, None]
        self.last = self.first + (self.height - size) * self.width + self.width - size
        self.target = self.first[:, 0] + (self.row * self.width + self.column) * stride
        self.coordinates = self._unravel(self.target)
        self.source = self.target
        self.cost = torch.ones(len(self.target), device=self.device)
        self.color_offset = torch.zeros(len(self.target), channel_count, device=self.device)

        hole_area, excluded_area = (apply_box_filter(masks[:, i], size) for i in (1, 2))
        penalty = CONFIG.hole_cost * hole_area.clamp_max(1) + level.hole_pixel_penalty * hole_area
        penalty.masked_fill_((excluded_area > 0) | (hole_area > size**2 / 2), INVALID_COST)
        self.penalty = F.pad(penalty, (0, size - 1, 0, size - 1), value=INVALID_COST).flatten()
        self.source_usage = torch.zeros(len(self.penalty) // stride**2, device=self.device)
        self.mean_matrix = torch.eye(channel_count, device=self.device).repeat(size**2, 1) / size**2
        self.mean_matrix[:, -1].zero_()  # the mean texture energy is not discounted
        self.neighbors = {r: self._find_neighbors(r) for r in set(CONFIG.propagation_radii)}

    def get_offsets(self) -> Tensor:
        """Return the rows and columns (P,2) from each patch to its source."""
        return self._unravel(self.source) - self.coordinates

    def upsample_from(self, coarser: "NearestNeighborField") -> None:
        """Start from the offsets of the patches one level up."""
        center = self.coordinates + self.patch_size // 2
        row, column = ((center - coarser.patch_size + coarser.stride) // (2 * coarser.stride)).T
        rows, columns = coarser.patch_index_grid.shape[1:]
        row, column = row.clamp(0, rows - 1), column.clamp(0, columns - 1)
        parent = coarser.patch_index_grid[self.crop, row, column]
        y, x = (self.coordinates + 2 * coarser.get_offsets()[parent]).T
        y, x = y.clamp(0, self.height - self.patch_size), x.clamp(0, self.width - self.patch_size)
        self.source = self.first[:, 0] + y * self.width + x
        self.color_offset = coarser.color_offset[parent]

    def search_global(self, estimate: Tensor, rng: torch.Generator) -> Tensor:
        """Return each patch's best source (P,1) in a random sample, by matrix products."""
        crop_count, pixel_count, size = len(estimate), self.height * self.width, self.patch_size
        position_count = (self.height - size) * self.width + self.width - size + 1
        # Sources outside the hole are sampled first.
        noise = self._upload(torch.rand(position_count, generator=rng))
        order = self.penalty.view(crop_count, pixel_count)[:, :position_count] + noise
        sample_count = min(CONFIG.global_sample_count // math.isqrt(crop_count), position_count)
        sources = order.topk(sample_count, largest=False).indices
        sources += torch.arange(crop_count, device=self.device)[:, None] * pixel_count

        projection = self._make_projection()
        keys = gather_flat_patches(self.values, sources, size) @ projection
        bias = (keys.square().sum(2) + self.penalty[sources] + CONFIG.cost_floor)[:, None]
        queries = gather_flat_patches(estimate, self.target, size) @ projection
        queries = torch.cat([queries, self.coordinates], 1)
        # Crops differ in their numbers of patches, so a batch searches its whole grid.
        queries = queries[self.patch_index_grid.flatten(1)] if crop_count > 1 else queries[None]
        self._update_usage()
        usage_factor, best = self._get_usage_factor(sources)[:, None], []
        source_coordinates = self._unravel(sources).float()
        distance_weight = CONFIG.distance_weight / min(self.height, self.width)
        for chunk in queries.split(self.chunk_size, 1):
            query, coordinates = chunk[..., :-2], chunk[..., -2:]
            costs = torch.baddbmm(bias, query, keys.mT, alpha=-2)
            costs += query.square().sum(2, keepdim=True)
            distances = torch.cdist(coordinates, source_coordinates)
            costs.addcmul_(costs, distances, value=distance_weight)
            best.append(costs.mul_(usage_factor).min(2).indices)
        matches = sources.gather(1, torch.cat(best, 1))
        if crop_count > 1:
            matches = matches.view_as(self.patch_index_grid)[self.crop, self.row, self.column]
        return matches.view(-1, 1)

    def propagate_and_jitter(self, radius: int, rng: torch.Generator) -> Tensor:
        """Return candidates (P,K): the offsets of the patches `radius` away, and random steps."""
        offset, radii = self.source - self.target, torch.tensor(CONFIG.jitter_radii)
        noise = torch.rand(2, len(offset), len(radii), generator=rng)
        dy, dx = ((2 * radii + 1) * noise - radii).floor().long()
        jittered = offset[:, None] + self._upload(dy * self.width + dx)
        return self.target[:, None] + torch.cat([offset[self.neighbors[radius]], jittered], 1)

    def update_matches(self, estimate: Tensor, candidates: Tensor) -> None:
        self._update_usage()
        sources = torch.cat([self.source[:, None], candidates], 1).clamp(self.first, self.last)
        (costs, color_offsets), penalties = self._compare(estimate, sources), self.penalty[sources]
        scores = (costs + CONFIG.cost_floor) * self._get_cost_factor(sources) + penalties
        best = scores.min(1, keepdim=True).indices
        self.cost = (costs + penalties).gather(1, best)[:, 0]
        # A patch with no valid source copies itself, which keeps the generator's fill.
        is_valid = self.cost < self.patch_size**2
        self.source = torch.where(is_valid, sources.gather(1, best)[:, 0], self.target)
        color_offset = color_offsets.take_along_dim(best[..., None], 1)[:, 0]
        self.color_offset = -CONFIG.color_correction_gain * is_valid[:, None] * color_offset

    def _upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def _unravel(self, indices: Tensor) -> Tensor:
        """Return rows and columns (...,2)."""
        rows = indices // self.width
        return torch.stack([rows % self.height, indices - rows * self.width], -1)

    def _get_cell_indices(self, indices: Tensor) -> Tensor:
        """Return flat indices into the grid of strides."""
        rows = indices // self.width
        columns = (indices - rows * self.width) // self.stride
        return rows // self.stride * (self.width // self.stride) + columns

    def _update_usage(self) -> None:
        """Accumulate usage over iterations; otherwise all users of a source leave it at once."""
        counts = torch.zeros_like(self.source_usage)
        counts.scatter_add_(0, self._get_cell_indices(self.source), torch.ones_like(self.cost))
        counts = counts.view(len(self.values), 1, -1, self.width // self.stride)
        excess = (F.avg_pool2d(counts, 3, 1, 1) - 1).clamp_min(0)
        self.source_usage = CONFIG.usage_decay * self.source_usage + excess.flatten()

    def _get_usage_factor(self, sources: Tensor) -> Tensor:
        return 1 + CONFIG.usage_weight * self.source_usage[self._get_cell_indices(sources)]

    def _find_neighbors(self, radius: int) -> Tensor:
        """Return the four patches (P,4) `radius` away, or the patch itself where there is none."""
        grid = F.pad(self.patch_index_grid, (radius,) * 4, value=-1)
        dy, dx = self._upload(radius * torch.tensor([[0, 1, 2, 1], [1, 0, 1, 2]]))
        indices = grid[self.crop[:, None], self.row[:, None] + dy, self.column[:, None] + dx]
        own_indices = torch.arange(len(indices), device=self.device)[:, None]
        return torch.where(indices < 0, own_indices, indices)

    def _make_projection(self) -> Tensor:
        """Return the matrix that pools a patch and discounts its mean color."""
        size, channel_count = self.patch_size, self.values.shape[3]
        pool = F.adaptive_avg_pool1d(torch.eye(size), DESCRIPTOR_SIZE)
        pool = pool * (size / DESCRIPTOR_SIZE) ** 0.5
        pool = self._upload(torch.kron(torch.kron(pool, pool), torch.eye(channel_count)))
        discount = size**2 * (1 - (1 - CONFIG.mean_color_discount) ** 0.5)
        return pool - discount * self.mean_matrix @ (self.mean_matrix.T @ pool)

    def _compare(self, estimate: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cost (P,K) of each candidate, and its difference in mean color (P,K,C)."""
        size, norms, row_sums = self.patch_size, [], []
        chunks = (indices.split(self.chunk_size) for indices in (sources, self.target))
        for source_chunk, target_chunk in zip(*chunks, strict=True):
            differences = gather_flat_patches(self.values, source_chunk, size)
            differences -= gather_flat_patches(estimate, target_chunk[:, None], size)
            norms.append(torch.linalg.vector_norm(differences, dim=2))
            row_sums.append(differences.unflatten(2, (size, -1)).sum(2))
        offsets = torch.cat(row_sums) @ self.mean_matrix[: row_sums[0].shape[2]]
        discount = CONFIG.mean_color_discount * size**2 * offsets.square().sum(2)
        return torch.cat(norms).square() - discount, offsets

    def _get_cost_factor(self, sources: Tensor) -> Tensor:
        """Return a factor (P,K) against distant sources, seams and repetition."""
        displacement = self._unravel(sources) - self.coordinates[:, None]
        distance = torch.linalg.vector_norm(displacement.float(), dim=2)
        neighbors, target = self.neighbors[1], self.target[:, None]
        offsets = (self.source - self.target)[neighbors] * (self.target[neighbors] != target)
        coherent_count = ((sources - target)[:, :, None] == offsets[:, None]).sum(2)
        factor = 1 + CONFIG.distance_weight / min(self.height, self.width) * distance
        factor = factor * (1 - CONFIG.coherence_discount * coherent_count)
        return factor * self._get_usage_factor(sources)
