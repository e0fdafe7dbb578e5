"""Derive a heat map, a refill mask and scores from a confidence map."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .confidence import find_bounding_box
from .tensor_ops import to_rgb
from .validation import binarize_masks, broadcast_frame_counts

# From confidence 1 to 0. Luminance increases monotonically and the hue runs from blue to yellow,
# so the order is preserved under color vision deficiency and in grayscale.
_COLORMAP_STOPS = (
    (0.04, 0.08, 0.24),
    (0.16, 0.22, 0.58),
    (0.80, 0.36, 0.20),
    (1.00, 0.70, 0.06),
    (1.00, 1.00, 0.45),
)
_COLORMAP_SIZE = 256
_IMAGE_WEIGHT = 0.3
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_CHUNK_PIXELS = 1 << 18


@dataclass(frozen=True)
class ConfidenceSummary:
    """The outputs derived from a batch of confidence maps.

    Attributes:
        heatmap: (B, 3, H, W) in 0..1. The image in dark blue at confidence 1, orange at 0.5 and
            bright yellow at 0.
        doubtful: (B, 1, H, W), 1 where a pixel inside the mask is below the threshold, else 0.
        scores: Each image's `compute_mean_confidence`.
    """

    heatmap: Tensor
    doubtful: Tensor
    scores: list[float]


def summarize_confidence(
    image: Tensor, confidence: Tensor, mask: Tensor | None = None, threshold: float = 0.5
) -> ConfidenceSummary:
    """Render, threshold and score `confidence` (B, 1, H, W) for `image` (B, 1..4, H, W).

    `mask` (HW, BHW or B1HW) limits `doubtful` and the scores; None selects every pixel. An image
    whose mask is empty has no doubtful pixels. One image with N masks gives N results. The heat
    map always covers the whole image.
    """
    if not 0 <= threshold <= 1:
        raise ValueError(f"threshold must be between 0 and 1, got {threshold}")
    if image.ndim != 4 or confidence.shape != (len(image), 1, *image.shape[2:]):
        raise ValueError(
            "expected an image (B, C, H, W) and its confidence (B, 1, H, W), got "
            f"{tuple(image.shape)} and {tuple(confidence.shape)}"
        )
    confidence_maps, masks = _broadcast_with_mask(confidence, mask)
    doubtful = (confidence_maps < threshold).logical_and_(masks).to(confidence.dtype)
    heatmap = _render_heatmap(image, confidence).expand(len(masks), -1, -1, -1)
    return ConfidenceSummary(heatmap, doubtful, _average_frames(confidence_maps, masks).tolist())


def compute_mean_confidence(confidence: Tensor, mask: Tensor | None) -> Tensor:
    """Return each image's mean of `confidence` (B, 1, H, W) inside `mask`, as float32 (B,).

    An image whose mask is None or empty is averaged over all pixels.
    """
    return _average_frames(*_broadcast_with_mask(confidence, mask))


def _broadcast_with_mask(confidence: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return views of `confidence` and of the boolean mask, both (N, 1, H, W)."""
    if mask is None:
        return confidence, confidence.new_ones((), dtype=torch.bool).expand_as(confidence)
    height, width = confidence.shape[2:]
    masks = binarize_masks(mask, (height, width)).to(confidence.device)
    shape = (broadcast_frame_counts(image=len(confidence), mask=len(masks)), 1, height, width)
    return confidence.expand(shape), masks.expand(shape)


def _average_frames(confidence: Tensor, masks: Tensor) -> Tensor:
    """Average one frame at a time, so that only one is ever converted to float32."""
    return torch.stack([_average_frame(*pair) for pair in zip(confidence, masks, strict=True)])


def _average_frame(confidence: Tensor, mask: Tensor) -> Tensor:
    box = find_bounding_box(mask[0])
    if box is None:
        return confidence.float().mean()
    confidence, mask = confidence[0, *box], mask[0, *box]
    return confidence.float().where(mask, 0).sum() / mask.count_nonzero()


def _render_heatmap(image: Tensor, confidence: Tensor) -> Tensor:
    """Blend the colormap with the luma of `image`, in chunks of rows to bound memory."""
    image_count, _, height, width = image.shape
    stops = torch.tensor(_COLORMAP_STOPS).T[None]
    colormap = F.interpolate(stops, _COLORMAP_SIZE, mode="linear", align_corners=True)[0].T
    colormap = ((1 - _IMAGE_WEIGHT) * colormap).contiguous().to(image.device)
    luma_weights = _IMAGE_WEIGHT * torch.tensor(_LUMA_WEIGHTS, device=image.device)

    heatmap = image.new_empty(image_count, height, width, 3)
    row_count = max(1, _CHUNK_PIXELS // width)
    for index in range(image_count):
        for top in range(0, height, row_count):
            rows = slice(top, top + row_count)
            rgb = to_rgb(image[index, None, :, rows])[0].float().clamp(0, 1)
            chunk = confidence[index, 0, rows].to(image.device, torch.float32).clamp(0, 1)
            color_index = ((1 - chunk) * (_COLORMAP_SIZE - 1)).round().long()
            luma = torch.einsum("chw,c->hw", rgb, luma_weights)
            heatmap[index, rows] = F.embedding(color_index, colormap) + luma[..., None]
    return heatmap.movedim(-1, 1)
