import pytest
import torch

from progressive_inpaint.pipeline.assessment import compute_mean_confidence, summarize_confidence

HEIGHT, WIDTH = 20, 30


@pytest.fixture
def image():
    return torch.rand(2, 3, HEIGHT, WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def confidence():
    """Two maps at 0.7, the second with its left third at 0.1."""
    maps = torch.full((2, 1, HEIGHT, WIDTH), 0.7)
    maps[1, :, :, :10] = 0.1
    return maps


def make_column_mask(start, stop):
    mask = torch.zeros(HEIGHT, WIDTH)
    mask[:, start:stop] = 1
    return mask


def test_each_score_is_its_images_mean(image, confidence):
    assert compute_mean_confidence(confidence, None).tolist() == pytest.approx([0.7, 0.5])
    assert summarize_confidence(image, confidence).scores == pytest.approx([0.7, 0.5])


def test_mask_selects_what_is_scored_and_doubtful_but_not_the_heatmap(image, confidence):
    summary = summarize_confidence(image, confidence, make_column_mask(5, 15))
    assert summary.scores == pytest.approx([0.7, 0.4])
    assert not summary.doubtful[0].any()
    assert torch.equal(summary.doubtful[1, 0], make_column_mask(5, 10))
    assert torch.equal(summary.heatmap, summarize_confidence(image, confidence).heatmap)


@pytest.mark.parametrize(
    "empty", [torch.zeros(2, 64, 64), torch.zeros(1, 1), torch.full((HEIGHT, WIDTH), 1 / 255)]
)
def test_empty_mask_marks_nothing_doubtful_and_scores_the_whole_image(image, confidence, empty):
    summary = summarize_confidence(image, confidence, empty)
    assert summary.scores == pytest.approx([0.7, 0.5])
    assert torch.equal(summary.doubtful, torch.zeros_like(confidence))


def test_empty_mask_in_a_batch_affects_only_its_image(image, confidence):
    masks = torch.stack([make_column_mask(0, 10), make_column_mask(0, 0)])
    summary = summarize_confidence(image, confidence, masks, threshold=1)
    assert torch.equal(summary.doubtful[:, 0], masks)


def test_full_mask_equals_no_mask(image, confidence):
    summary = summarize_confidence(image, confidence, torch.ones(HEIGHT, WIDTH))
    assert torch.equal(summary.doubtful, summarize_confidence(image, confidence).doubtful)


def test_each_image_of_a_batch_has_its_own_area(confidence):
    masks = torch.stack([make_column_mask(0, 10), make_column_mask(0, 0)])
    assert compute_mean_confidence(confidence.flip(0), masks).tolist() == pytest.approx([0.1, 0.7])
    assert compute_mean_confidence(confidence, masks).tolist() == pytest.approx([0.7, 0.5])


def test_one_image_with_several_masks_gives_several_results(image, confidence):
    summary = summarize_confidence(
        image[1:], confidence[1:], torch.stack([make_column_mask(0, 4), make_column_mask(20, 30)])
    )
    assert summary.heatmap.shape == (2, 3, HEIGHT, WIDTH)
    assert summary.doubtful.sum((1, 2, 3)).tolist() == [4 * HEIGHT, 0]
    assert summary.scores == pytest.approx([0.1, 0.7])


@pytest.mark.parametrize(("threshold", "count"), [(0, 0), (0.5, 200), (1, 1200)])
def test_threshold_sets_how_much_is_doubtful(image, confidence, threshold, count):
    assert summarize_confidence(image, confidence, threshold=threshold).doubtful.sum() == count


@pytest.mark.parametrize(
    "luma_weights",
    [(0.21, 0.72, 0.07), (0.0, 0.93, 0.07), (0.45, 0.5, 0.05), (0.3, 0.7, 0.0)],
    ids=["typical", "protanopia", "deuteranomaly", "tritanopia"],
)
def test_heatmap_luminance_increases_as_confidence_falls(luma_weights):
    ramp = torch.linspace(1, 0, 32).view(1, 1, 1, 32)
    heatmap = summarize_confidence(torch.full((1, 3, 1, 32), 0.5), ramp).heatmap
    assert (torch.tensor(luma_weights) @ heatmap[0, :, 0]).diff().min() > 0


def test_doubtful_black_pixel_is_brighter_than_confident_white_pixel():
    white_then_black = torch.tensor([1.0, 0.0]).view(1, 1, 1, 2)
    confident, doubtful = (
        summarize_confidence(white_then_black, white_then_black).heatmap.mean(1).flatten()
    )
    assert doubtful > confident


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_heatmap_is_rgb_in_range_for_any_image(confidence, channels, dtype):
    image = torch.linspace(-1, 2, WIDTH, dtype=dtype).expand(2, channels, HEIGHT, WIDTH)
    heatmap = summarize_confidence(image, confidence.to(dtype)).heatmap
    assert (heatmap.shape, heatmap.dtype) == ((2, 3, HEIGHT, WIDTH), dtype)
    assert 0 <= heatmap.min() <= heatmap.max() <= 1


def test_large_half_precision_image_is_drawn_and_scored_like_a_small_one():
    def make_constant_map(size):
        return torch.full((1, 1, size, size), 0.75, dtype=torch.float16)

    small, large = (
        summarize_confidence(make_constant_map(1), make_constant_map(1)),
        summarize_confidence(make_constant_map(700), make_constant_map(700)),
    )
    assert large.scores == small.scores == [0.75]
    assert (large.heatmap == small.heatmap).all()


def test_bad_arguments_are_named(image, confidence):
    with pytest.raises(ValueError, match=r"threshold.*1\.5"):
        summarize_confidence(image, confidence, threshold=1.5)
    with pytest.raises(ValueError, match="confidence"):
        summarize_confidence(image, confidence[:1])
    with pytest.raises(ValueError, match=r"2\D.*3"):
        summarize_confidence(image, confidence, torch.ones(3, HEIGHT, WIDTH))
    with pytest.raises(ValueError, match="mask"):
        summarize_confidence(image, confidence, torch.ones(HEIGHT, HEIGHT))
