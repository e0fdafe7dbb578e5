"""Video inpainting, on windows that move over a texture, with a stand-in for the generator."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from progressive_inpaint.pipeline.video import VideoFrame, inpaint_video
from progressive_inpaint.pipeline.video.frames import paste_patches
from progressive_inpaint.pipeline.video.window import MAX_WINDOW_FRAMES

CPU = torch.device("cpu")
HEIGHT, WIDTH = 80, 112


def make_texture(seed, channel_count=3, size=(200, 500)):
    rng = torch.Generator().manual_seed(seed)
    octaves = [
        torch.rand(1, channel_count, size[0] // scale, size[1] // scale, generator=rng)
        for scale in (3, 7, 20)
    ]
    return sum(F.interpolate(each, size, mode="bicubic")[0] for each in octaves).clamp(0, 3) / 3


def get_view(texture, x, y=0):
    return texture[:, y : y + HEIGHT, x : x + WIDTH].clone()


def make_hole(left=44, top=28, width=24, height=24, size=(HEIGHT, WIDTH)):
    hole = torch.zeros(size, dtype=torch.bool)
    hole[top : top + height, left : left + width] = True
    return hole


def run_video(images, holes, avoid=None):
    """The results, and the indices of the frames on which the generator was called."""
    key_frames = []

    def fill(frame_index, image, hole):
        assert image.isfinite().all()
        key_frames.append(frame_index)
        return make_texture(1000 + frame_index, len(image))[:, : len(hole), : hole.shape[1]]

    frames = [
        VideoFrame(image.masked_fill(hole, torch.nan), hole, avoid)
        for image, hole in zip(images, holes, strict=True)
    ]
    results = map(paste_patches, frames, inpaint_video(frames, fill, CPU))
    return torch.stack(list(results)), key_frames


def measure_errors(results, expected, holes):
    """Each frame's mean absolute error in its hole. An unrelated texture gives about 0.15."""
    errors = (results - torch.stack(expected)).abs().mean(1)
    return torch.stack([error[hole].mean() for error, hole in zip(errors, holes, strict=True)])


@pytest.mark.parametrize("channel_count", [1, 4])
def test_pan_is_filled_from_other_frames_across_chunks(channel_count):
    texture = make_texture(0, channel_count)
    images, holes = [get_view(texture, 3 * i, i) for i in range(20)], [make_hole()] * 20
    results, key_frames = run_video(images, holes)
    assert key_frames == []
    assert measure_errors(results, images, holes).max() < 0.005


def test_moving_hole_is_filled_at_each_frames_exposure():
    view = get_view(make_texture(1), 0)
    images = [view * (0.6 + 0.1 * (i % 4)) for i in range(12)]
    holes = [make_hole(left=10 + 6 * i) for i in range(12)]
    results, key_frames = run_video(images, holes)
    assert key_frames == []
    assert measure_errors(results, images, holes).max() < 0.005


def test_layers_with_parallax_follow_their_own_motion():
    far, near = make_texture(2), make_texture(3)
    images = [
        torch.cat([far[:, :80, 2 * i :][..., :WIDTH], get_view(near, 5 * i)], 1) for i in range(12)
    ]
    size = (2 * HEIGHT, WIDTH)
    holes = [make_hole(top=20, width=16, size=size) | make_hole(top=115, width=16, size=size)] * 12
    results, _ = run_video(images, holes)
    assert measure_errors(results, images, holes).max() < 0.02


def test_static_hole_is_generated_once_and_does_not_drift():
    view, rng = get_view(make_texture(4), 0), torch.Generator().manual_seed(0)
    images = [view + 0.005 * torch.randn(view.shape, generator=rng) for _ in range(70)]
    holes = [make_hole()] * 70
    results, key_frames = run_video(images, holes)
    assert len(key_frames) == 1
    assert measure_errors(results, [results[0]] * 70, holes).max() < 0.005


def test_generated_content_moves_with_the_background():
    texture = make_texture(5)
    images = [get_view(texture, 40 - i) for i in range(36)]
    holes = [make_hole(left=20 + i) for i in range(36)]  # an object that stands in the scene
    results, key_frames = run_video(images, holes)
    assert len(key_frames) == 1
    expected = [results[0].roll(i, 2) for i in range(36)]
    assert measure_errors(results, expected, holes).max() < 0.015


def test_background_is_remembered_after_its_frame_leaves_the_window():
    images = [get_view(make_texture(6), 0)] * 40
    holes = [make_hole(width=0)] + [make_hole()] * 39
    results, key_frames = run_video(images, holes)
    assert key_frames == []
    assert measure_errors(results[1:], images[1:], holes[1:]).max() < 0.002


def test_nothing_is_copied_across_a_cut():
    images = [get_view(make_texture(7 + i // 4), 0) for i in range(8)]
    holes = [make_hole(width=0)] * 4 + [make_hole()] * 4
    results, key_frames = run_video(images, holes)
    assert len(key_frames) == 1
    assert measure_errors(results[4:], [results[4]] * 4, holes[4:]).max() < 0.002


def test_foreground_in_the_nearest_frame_is_not_copied():
    images = [get_view(make_texture(9), 0) for _ in range(6)]
    images[1][:, 15:65, 35:60] = 1
    holes = [make_hole()] + [make_hole(width=0)] * 5
    results, _ = run_video(images, holes)
    assert measure_errors(results[:1], images[:1], holes[:1]).max() < 0.01


def test_key_frame_is_one_whose_boundary_no_foreground_touches():
    images = [get_view(make_texture(15), 0) for _ in range(7)]
    for index in (0, 1):
        images[index][:, 10:30, 46 + 8 * index : 56 + 8 * index] = 1
    _, key_frames = run_video(images, [make_hole()] * 7)
    assert key_frames[0] > 1


def test_avoided_pixels_are_not_copied():
    view, avoid = get_view(make_texture(10), 0), make_hole(left=50, top=34, width=12, height=12)
    view[0, avoid] = 1
    results, key_frames = run_video([view] * 3, [make_hole(), *[make_hole(width=0)] * 2], avoid)
    assert key_frames == [0]
    assert results[0, 0, avoid].max() < 0.95
    assert (results[0] - view)[:, ~avoid].abs().max() < 0.01


def test_distant_holes_share_one_call_of_the_generator():
    view = make_texture(11)[:, :60, :400]
    hole = make_hole(left=10, size=(60, 400)) | make_hole(left=360, size=(60, 400))
    results, key_frames = run_video([view] * 3, [hole] * 3)
    assert len(key_frames) == 1
    assert (results - results[0]).abs().max() < 0.002


def test_camera_shake_at_the_frames_edge_needs_few_key_frames():
    texture = make_texture(12)
    images = [get_view(texture, 5 + i % 2, 5 + i % 3 // 2) for i in range(16)]
    _, key_frames = run_video(images, [make_hole(left=0, top=0, width=50, height=44)] * 16)
    assert len(key_frames) == 1


@pytest.mark.parametrize("seed", range(12))
def test_random_clips_keep_known_pixels_and_never_read_masked_ones(seed):
    rng = torch.Generator().manual_seed(seed)

    def draw(limit):
        return int(torch.randint(limit, (), generator=rng))

    size = (1 + draw(70), 2 + draw(90))
    texture = make_texture(seed, 1 + seed % 4) * (seed % 5 > 0)
    images, holes = [], []
    for _ in range(1 + draw(19)):
        images.append(texture[:, draw(9) :, draw(9) :][:, : size[0], : size[1]])
        holes.append(make_hole(draw(size[1]), draw(size[0]), draw(size[1]), draw(40), size))
    results, _ = run_video(images, holes)  # masked pixels are NaN
    assert results.min() >= 0
    assert results.max() <= 1
    for result, image, hole in zip(results, images, holes, strict=True):
        assert torch.equal(result[:, ~hole], image[:, ~hole])


def test_endless_clip_is_read_only_a_window_ahead():
    frame = VideoFrame(get_view(make_texture(13), 0), make_hole(width=0))
    counter = itertools.count()
    results = inpaint_video((frame for _ in counter), None, CPU)
    assert len(list(itertools.islice(results, 100))) == 100
    assert next(counter) <= 100 + MAX_WINDOW_FRAMES


def test_change_of_size_starts_a_new_clip_and_keeps_frame_indices():
    texture, calls = make_texture(14).half(), []
    frames = [
        VideoFrame(texture[:, :side, :side], make_hole(10, 10, size=(side, side)))
        for side in (50, 50, 60, 60)
    ]
    results = list(inpaint_video(frames, lambda i, image, hole: calls.append(i) or image, CPU))
    assert calls == [0, 2]
    assert [patch.image.shape for (patch,) in results] == [(3, 24, 24)] * 4
