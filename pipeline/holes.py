"""Mask growth, and everything else that depends on a frame's masks and not on its pixels."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .components import ConnectedComponents, label_components
from .morphology import dilate_and_feather_mask, get_bounding_box
from .tensor_ops import Box

GROW_REFERENCE_SIZE = 1024  # pixels; in a longer image, growth is proportional to the length
GROW_REFERENCE_DEPTH = 8  # pixels; but at most proportional to the hole's depth beyond this


@dataclass(frozen=True, eq=False)
class Holes:
    """Frames with the same masks share one instance."""

    weights: np.ndarray  # (H,W) uint8, from 0 outside the holes to OPAQUE
    avoid_mask: np.ndarray | None = None  # (H,W) boolean, false in the holes
    ungrown: "Holes | None" = None  # the user's mask, if these holes were grown from it

    def add_avoided(self, avoid_mask: np.ndarray) -> "Holes":
        """Return holes that also avoid `avoid_mask` (H,W), and have not grown into it."""
        avoid_mask = avoid_mask & ((self.ungrown or self).weights == 0)
        if self.avoid_mask is not None:
            avoid_mask |= self.avoid_mask
        return replace(self, weights=self.weights * ~avoid_mask, avoid_mask=avoid_mask)

    @cached_property
    def box(self) -> Box:
        """The bounding box of the holes and the pixels next to them."""
        return get_bounding_box(self.weights, 1)

    @cached_property
    def components(self) -> ConnectedComponents:
        return label_components(self.weights)

    @cached_property
    def boundary(self) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates (2,N) of usable pixels next to a hole, and that hole's sorted labels."""
        is_hole, origin = self.weights[self.box] > 0, [[span.start] for span in self.box]
        inner_parts, outer_parts = [], []
        for axis in (0, 1):
            is_edge = np.diff(is_hole, axis=axis)
            first = np.stack(np.divmod(np.flatnonzero(is_edge), is_edge.shape[1]))
            step, is_inside = np.eye(2, dtype=int)[:, axis, None], is_hole[*first]
            inner_parts.append(origin + first + step * ~is_inside)
            outer_parts.append(origin + first + step * is_inside)
        inner, outer = np.hstack(inner_parts), np.hstack(outer_parts)
        grid = self.components.rasterize(np.arange(self.components.labels.max() + 1))
        labels = grid.values[*(inner // grid.cell_size)]
        order = np.argsort(labels, kind="stable")
        if self.avoid_mask is not None:
            order = order[~self.avoid_mask[*outer[:, order]]]
        return outer[:, order], labels[order]


def grow_holes(mask: np.ndarray, grow: int, avoid_mask: np.ndarray | None = None) -> Holes:
    """Grow boolean `mask` (H,W), which is neither empty nor full, but not into `avoid_mask`.

    The growth is reduced where it would cover the whole frame.
    """
    holes = Holes(dilate_and_feather_mask(mask, 0))
    if grow:
        holes = Holes(_dilate_by_depth(mask, holes, grow), ungrown=holes)
    if avoid_mask is not None:
        holes = holes.add_avoided(avoid_mask)
    return grow_holes(mask, grow // 2, avoid_mask) if grow and holes.weights.min() else holes


def _dilate_by_depth(mask: np.ndarray, holes: Holes, grow: int) -> np.ndarray:
    """An object's outline blurs in proportion to the image. Dust and wires stay thin."""
    max_factor = max(mask.shape) / GROW_REFERENCE_SIZE
    if max_factor <= 1:
        return dilate_and_feather_mask(mask, grow)
    components = holes.components
    depth_factors = (components.measure()[:, 4] / GROW_REFERENCE_DEPTH).clip(1)
    # Rounding down to a power of two bounds the number of dilations.
    factors = np.where(
        depth_factors < max_factor, 2 ** np.log2(depth_factors).astype(int), max_factor
    )
    radii = (grow * factors).round().astype(int)
    if radii.min() == radii.max():
        return dilate_and_feather_mask(mask, int(radii[0]))
    grid, whole = components.rasterize(radii), (slice(0, mask.shape[0]), slice(0, mask.shape[1]))
    weights = np.zeros(mask.shape, np.uint8)
    for radius in np.unique(radii).tolist():
        selected = mask & grid.get_mask(radius, whole)
        np.maximum(weights, dilate_and_feather_mask(selected, radius), out=weights)
    return weights
