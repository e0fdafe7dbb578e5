import numpy as np
import torch

from progressive_inpaint.models.config import DetectorConfig
from progressive_inpaint.models.detector import DetectorOutput
from progressive_inpaint.pipeline.coarse_fill import CoarseFill
from progressive_inpaint.pipeline.crops import CropBatch
from progressive_inpaint.pipeline.ensemble import combine_candidates

SIZE = 128


def penalize_stripes(levels):
    """A detector that doubts differences between rows."""
    logits = -20 * (levels[0] - levels[0].roll(1, 2)).abs().mean(1, keepdim=True)
    return DetectorOutput(logits, [logits])


penalize_stripes.config = DetectorConfig(levels=4)


def draw_stripes_on_the_left(crops, image, hole, rng):
    fill = torch.full_like(image, 0.5)
    fill[..., ::2, : SIZE // 2] += 0.2
    fill[..., 1::2, : SIZE // 2] -= 0.2
    offsets = torch.tensor([3, 5]).view(1, 2, 1, 1).repeat(1, 1, SIZE, SIZE)
    return CoarseFill(fill, [fill], offsets)


def test_each_part_and_its_source_offset_come_from_the_candidate_without_a_flaw_there():
    is_hole = np.zeros((1, SIZE, SIZE), bool)
    is_hole[:, 8:-8, 8:-8] = True
    hole = torch.from_numpy(is_hole)[None].float()
    image = 0.5 * (1 - hole).expand(1, 3, -1, -1)
    crops = CropBatch(image, ~is_hole, ~is_hole, is_hole, 1, 56, False)
    fill = combine_candidates(
        draw_stripes_on_the_left, penalize_stripes, crops, image, hole, torch.Generator()
    )
    for column, expected_offset in ((32, [3, -5]), (96, [3, 5])):
        assert (fill.image[..., 32:96, column] - 0.5).abs().max() < 0.01
        assert fill.source_offsets[0, :, 64, column].tolist() == expected_offset
