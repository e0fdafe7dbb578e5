"""`progressive-inpaint fill` on videos and animated images, read back with PyAV and Pillow."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageSequence

from progressive_inpaint.cli import fill as fill_command
from progressive_inpaint.cli import main

HEIGHT, WIDTH, FRAME_COUNT = 48, 64, 6
TIMES_MS = [0, 40, 80, 200, 240, 500]


def make_background():
    coarse = np.random.default_rng(0).integers(40, 160, (HEIGHT // 8, WIDTH // 8, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC))


BACKGROUND = make_background()
HOLES = np.zeros((FRAME_COUNT, HEIGHT, WIDTH), bool)
for frame_index, frame_hole in enumerate(HOLES):
    frame_hole[12:28, 4 + 8 * frame_index : 16 + 8 * frame_index] = True
FRAMES = np.where(HOLES[..., None], np.uint8(255), BACKGROUND)  # a white object crosses the scene
MASK_FRAMES = np.repeat(HOLES[..., None], 3, 3) * np.uint8(255)


@pytest.fixture(autouse=True)
def work_in_temporary_directory(tmp_path, monkeypatch, inpainter):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fill_command, "load", lambda *arguments: inpainter)
    save_masks("masks", HOLES)


def save_masks(directory, holes):
    Path(directory).mkdir()
    for index, hole in enumerate(holes, 8):  # 8, 9, 10: not in alphabetical order
        Image.fromarray(hole).save(f"{directory}/{index}.png")


def save_video(name, frames=FRAMES, codec="libx264", pixel_format="yuv420p", **details):
    """`details` are `audio` (a codec), `rotation`, `hflip`, and attributes of the encoder."""
    audio_codec, rotation = details.pop("audio", None), details.pop("rotation", 0)
    options = {"movflags": "+faststart"} if name.endswith(".mp4") else {}
    with av.open(str(Path(name).absolute()), "w", options=options) as container:
        stream = container.add_stream(codec, 25, {} if codec == "ffv1" else {"crf": "8"})
        stream.set_display_rotation(rotation, hflip=details.pop("hflip", False))
        context = stream.cctx
        context.height, context.width = frames.shape[1:3]
        context.pix_fmt, context.time_base = pixel_format, Fraction(1, 1000)
        for key, value in details.items():
            setattr(context, key, value)
        audio = audio_codec and container.add_stream(audio_codec, 44100, layout="mono")
        for pixels, time in zip(frames, TIMES_MS, strict=False):
            frame = av.VideoFrame.from_ndarray(pixels, "rgba" if pixels.shape[2] == 4 else "rgb24")
            frame = frame.reformat(
                format=pixel_format,
                dst_colorspace=details.get("colorspace"),
                dst_color_range=details.get("color_range"),
            )
            frame.pts, frame.time_base = time, context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            tone = 0.5 * np.sin(np.arange(22050, dtype=np.float32)[None] / 10)
            frame = av.AudioFrame.from_ndarray(tone, "flt", "mono")
            frame.sample_rate, frame.pts = 44100, 0
            container.mux([*audio.encode(frame), *audio.encode()])


def save_animation(name, frames=FRAMES, **details):
    first, *others = map(Image.fromarray, frames)
    first.save(name, save_all=True, append_images=others, lossless=True, exact=True, **details)


def decode(name, **streams):
    with av.open(str(Path(name).absolute())) as container:
        return list(container.decode(**streams or {"video": 0}))


def read_video(name, pixel_format="rgb24"):
    return np.stack([frame.to_ndarray(format=pixel_format) for frame in decode(name)])


def read_animation(name, mode="RGB"):
    with Image.open(name) as image:
        frames = [
            (np.array(frame.convert(mode)), frame.info["duration"])
            for frame in ImageSequence.Iterator(image)
        ]
        return np.stack([pixels for pixels, _ in frames]), [each for _, each in frames], image.info


def run_fill(line):
    return main(["fill", *line.split()])


def assert_background(frames, expected=BACKGROUND, tolerance=4):
    assert len(frames) == FRAME_COUNT
    errors = np.abs(frames.astype(int) - expected)
    assert errors.mean() < tolerance
    assert errors.max() < 70  # the object is at least 95 levels from the background


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".webm", ".mkv"])
def test_video_keeps_timing_color_tags_and_audio(suffix):
    tags = {"colorspace": 1, "color_primaries": 1, "color_trc": 1, "color_range": 2}
    save_video("in.mp4", audio="aac", **tags)
    assert run_fill(f"in.mp4 masks -o out{suffix}") == 0
    frames = decode(f"out{suffix}")
    assert_background(read_video(f"out{suffix}"))
    assert [round(1000 * (frame.time - frames[0].time)) for frame in frames] == TIMES_MS
    assert {name: getattr(frames[0], name) for name in tags} == tags
    audio = decode(f"out{suffix}", audio=0)
    assert sum(each.samples / each.sample_rate for each in audio) == pytest.approx(0.5, abs=0.05)
    assert np.abs(audio[len(audio) // 2].to_ndarray()).max() == pytest.approx(0.5, abs=0.1)


def test_audio_that_the_container_holds_is_copied_and_other_audio_is_encoded():
    save_video("in.mkv", audio="pcm_s16le")
    assert run_fill("in.mkv masks -o out.mov") == run_fill("in.mkv masks -o out.mp4") == 0
    original, copied = (
        np.hstack([each.to_ndarray() for each in decode(name, audio=0)])
        for name in ("in.mkv", "out.mov")
    )
    assert np.array_equal(original, copied)
    assert decode("out.mp4", audio=0)[0].format.name == "fltp"


@pytest.mark.parametrize(
    ("codec", "pixel_format"), [("libx264", "yuv420p"), ("ffv1", "bgr0"), ("ffv1", "yuv444p10le")]
)
def test_mkv_keeps_every_pixel_outside_the_masks(codec, pixel_format):
    save_video("in.mkv", codec=codec, pixel_format=pixel_format)
    assert run_fill("in.mkv masks -o out.mkv --grow 0") == 0
    assert decode("out.mkv")[0].format.name == pixel_format
    assert np.array_equal(read_video("out.mkv")[~HOLES], read_video("in.mkv")[~HOLES])
    assert_background(read_video("out.mkv"))


@pytest.mark.parametrize(("rotation", "hflip"), [(90, 0), (180, 0), (-90, 0), (0, 1), (90, 1)])
def test_masks_match_the_displayed_orientation(rotation, hflip):
    save_video("in.mp4", rotation=rotation, hflip=bool(hflip))
    save_masks("upright", np.rot90(HOLES, rotation // 90, (1, 2))[..., :: -1 if hflip else 1])
    assert run_fill("in.mp4 upright -o out.mp4") == 0
    assert_background(read_video("out.mp4"))
    before, after = (decode(name)[0].side_data["DISPLAYMATRIX"] for name in ("in.mp4", "out.mp4"))
    assert bytes(before) == bytes(after)


def test_hdr_video_keeps_its_depth_and_tags():
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 18}
    save_video("in.mov", codec="libx265", pixel_format="yuv420p10le", **tags)
    assert run_fill("in.mov masks -o out.mov") == 0
    frame = decode("out.mov")[0]
    assert frame.format.name == "yuv420p10le"
    assert {name: getattr(frame, name) for name in tags} == tags
    assert_background(read_video("out.mov"))


def test_transparency_survives_webm_and_prores_and_its_loss_is_reported(capsys):
    alpha = np.full((*HOLES.shape, 1), 255, np.uint8)
    alpha[:, 40:] = 0
    save_animation("in.png", np.concatenate([FRAMES, alpha], 3))
    assert run_fill("in.png masks -o a.webm") == run_fill("a.webm masks -o b.mov") == 0
    assert np.abs(read_video("b.mov", "rgba")[..., 3:].astype(int) - alpha).mean() < 2
    assert "does not keep" not in capsys.readouterr().err
    assert run_fill("b.mov masks -o c.mp4") == 0
    assert "does not keep transparency" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".mp4", ".webm", ".mkv"])
def test_odd_size_is_kept(suffix):
    save_animation("in.webp", FRAMES[:, :-1, :-1])
    save_masks("odd", HOLES[:, :-1, :-1])
    assert run_fill(f"in.webp odd -o out{suffix}") == 0
    assert_background(read_video(f"out{suffix}"), BACKGROUND[:-1, :-1])


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize("suffix", [".webp", ".gif", ".png"])
def test_animation_keeps_frames_durations_and_unmasked_pixels(suffix, mode):
    frames, durations = FRAMES, [40, 40, 120, 40, 260, 70]
    if mode == "RGBA":
        frames = np.concatenate([FRAMES, np.full((*HOLES.shape, 1), 255, np.uint8)], 3)
        frames[:, 40:] = 0
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    save_animation(f"in{suffix}", frames, duration=durations, loop=3, icc_profile=profile)
    assert run_fill(f"in{suffix} masks -o out{suffix} --grow 0") == 0
    (before, _, info), (after, actual_durations, actual_info) = (
        read_animation(name + suffix, mode) for name in ("in", "out")
    )
    assert actual_durations == durations  # although the results' frames are nearly all equal
    assert actual_info.get("icc_profile") == info.get("icc_profile")
    assert actual_info["loop"] == 3
    is_visible = ~HOLES & (before[..., -1] > 0)
    assert np.array_equal(after[is_visible], before[is_visible])
    assert np.array_equal(after[..., 3:], before[..., 3:])
    assert_background(after[:, :40, :, :3], BACKGROUND[:40], tolerance=6)


def test_video_becomes_a_gif_with_a_notice(capsys):
    save_video("in.mp4", audio="aac")
    assert run_fill("in.mp4 masks -o out.gif") == 0
    frames, durations, _ = read_animation("out.gif")
    assert_background(frames, tolerance=6)
    assert durations[:-1] == np.diff(TIMES_MS).tolist()
    assert "does not keep audio" in capsys.readouterr().err


@pytest.mark.parametrize("mask", ["mask.mp4", "mask.gif", "inverted.mp4 --invert", "union.png"])
def test_mask_may_be_a_clip_or_one_image(mask):
    save_video("in.mp4")
    save_video("mask.mp4", MASK_FRAMES)
    save_video("inverted.mp4", 255 - MASK_FRAMES)
    save_animation("mask.gif", MASK_FRAMES)
    Image.fromarray(HOLES.any(0)).save("union.png")
    assert run_fill(f"in.mp4 {mask} -o out.mkv") == 0
    result = read_video("out.mkv")
    assert result.max() < 220
    if mask != "union.png":
        assert_background(result)


@pytest.mark.parametrize("mask", ["short", "short.mp4"])
def test_unequal_frame_counts_are_refused(mask, capsys):
    save_video("in.mp4")
    save_video("short.mp4", MASK_FRAMES[:4])
    save_masks("short", HOLES[:4])
    assert run_fill(f"in.mp4 {mask} -o results/out.mp4") == 1
    assert "it has 4, and in.mp4 has 6" in capsys.readouterr().err
    assert not Path("results").exists()


@pytest.mark.parametrize("fraction", [0.02, 0.6, 0.97])
@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".webp", ".gif", ".png"])
def test_truncated_clip_is_refused_and_leaves_no_file(suffix, fraction, capsys):
    path = Path("in" + suffix)
    (save_video if suffix.startswith(".m") else save_animation)(path.name)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    Image.fromarray(HOLES[0]).save("mask.png")
    assert run_fill(f"{path} mask.png -o results/out.webp") == 1
    assert f"Cannot read {path}" in capsys.readouterr().err
    assert not list(Path("results").glob("*"))


def test_invalid_mask_in_a_late_frame_is_named_and_leaves_no_file(capsys):
    save_video("in.mp4")
    Image.fromarray(~HOLES[5]).save("masks/13.png")
    assert run_fill("in.mp4 masks -o results/out.mp4") == 1
    assert "frame 6" in capsys.readouterr().err
    assert not list(Path("results").glob("*"))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".gif"])
def test_rerun_refills_only_after_a_change_and_protects_other_files(suffix, capsys):
    save_video("in.mp4")
    command = f"in.mp4 masks -o out{suffix}"
    assert run_fill(command) == run_fill(command) == 0
    assert "already done" in capsys.readouterr().err
    Image.fromarray(HOLES[0] | HOLES[1]).save("masks/8.png")
    assert run_fill(command) == 0
    assert "already done" not in capsys.readouterr().err
    Path(f"out{suffix}").write_bytes(b"someone's file")
    assert run_fill(command) == 1


def test_directory_holds_clips_images_and_live_photos():
    for directory in ("in", "by-stem"):
        Path(directory).mkdir()
    save_video("in/concat:a.mp4")
    save_video("by-stem/concat:a.mkv", MASK_FRAMES)
    save_video("in/live.mov")
    Image.fromarray(FRAMES[0]).save("in/live.jpg")
    Image.fromarray(HOLES[0]).save("by-stem/live.png")
    assert run_fill("in by-stem -o out") == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["concat:a.mp4", "live.png"]
    assert_background(read_video("out/concat:a.mp4"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.mp4 masks -o out.jpg", "a clip's name must end in"),
        ("in.mp4 masks -o in.mp4 --overwrite", "one of the inputs"),
        ("in.mp4 masks -o out.mp4 --confidence map.png", "Leave out --confidence"),
        ("in.mp4 in.mp4 -o out.mp4", "Pass a separate mask"),
        ("playlist.mp4 masks -o out.mp4", "is not a video"),
    ],
)
def test_wrong_request_is_refused(arguments, message, capsys):
    save_video("in.mp4")
    Path("playlist.mp4").write_text("ffconcat version 1.0\nfile in.mp4\n")
    assert run_fill(arguments) == 1
    assert message in capsys.readouterr().err
    assert not list(Path().glob("out*"))
