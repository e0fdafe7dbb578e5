"""The strip that shows a fill from coarse to fine."""

import torch.nn.functional as F
from torch import Tensor

from .tensor_ops import get_size, to_rgb

TILE_SIZE = 96
TILE_COUNT = 6
PREVIEW_SIZE = (TILE_SIZE, TILE_COUNT * TILE_SIZE)  # fixed, so that previews form a batch


def render_pyramid_preview(levels: list[Tensor]) -> Tensor:
    """Return (3,h,w) with `levels`, each (1,C,H,W), side by side."""
    levels = levels[:1] + levels[1:][-(TILE_COUNT - 1) :]
    strip, stride = levels[0].new_zeros(3, *PREVIEW_SIZE), PREVIEW_SIZE[1] // len(levels)
    height, width = get_size(levels[-1])
    zoom = min(TILE_SIZE / height, (stride - 2) / width)
    rows, columns = max(1, int(height * zoom)), max(1, int(width * zoom))
    for index, level in enumerate(levels):
        top, left = (TILE_SIZE - rows) // 2, index * stride + (stride - columns) // 2
        mode = "nearest-exact" if level.shape[-1] <= columns else "bilinear"
        tile = F.interpolate(to_rgb(level), (rows, columns), mode=mode)
        strip[:, top : top + rows, left : left + columns] = tile[0]
    return strip.clamp(0, 1)
