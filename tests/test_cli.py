"""`progressive-inpaint fill`, run in this process on real files with the bundled weights."""

import os
import resource
import signal
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import ExifTags, Image

from progressive_inpaint.cli import fill as fill_command
from progressive_inpaint.cli import jobs, main, options
from progressive_inpaint.files import decoding
from progressive_inpaint.files.decoding import read_raster
from progressive_inpaint.files.encoding import write_raster
from progressive_inpaint.files.raster import Raster
from progressive_inpaint.models.checkpoint import BUNDLED, load_checkpoint, save_checkpoint
from progressive_inpaint.pipeline import validation
from progressive_inpaint.pipeline.device import PRECISIONS

ROOT = Path(__file__).resolve().parents[1]
HOLE = np.zeros((48, 64), bool)
HOLE[10:24, 12:28] = True


def make_scene(seed=0, channels=3, dtype=np.uint8):
    """A dull, grainy image with a bright object under HOLE."""
    values = 0.3 + 0.06 * np.random.default_rng(seed).random((*HOLE.shape, channels))
    values[HOLE] = 1
    return (values * np.iinfo(dtype).max).astype(dtype)


def save_image(name, pixels, **details):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(name, **details)


def read_pixels(name):
    return read_raster(Path(name)).pixels


def read_files(directory="."):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def assert_removed(result, before):
    assert np.array_equal(result[~HOLE], before[~HOLE])
    assert result[HOLE].mean() / np.iinfo(result.dtype).max == pytest.approx(0.33, abs=0.08)


def run_fill(line):
    return main(["fill", *line.split()])


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, inpainter):
    """A directory with photo.png and mask.png. The default model is loaded once, to save time."""
    load = fill_command.load
    default = (None, None, "auto")
    monkeypatch.setattr(fill_command, "load", lambda *a: inpainter if a == default else load(*a))
    monkeypatch.chdir(tmp_path)
    save_image("photo.png", make_scene())
    save_image("mask.png", HOLE)


@pytest.fixture
def frame_counts(monkeypatch, inpainter):
    """The number of frames in each call of the real `inpaint`."""
    counts, inpaint = [], type(inpainter).inpaint

    def count_frames(self, image, *args, **kwargs):
        counts.append(len(image))
        return inpaint(self, image, *args, **kwargs)

    monkeypatch.setattr(type(inpainter), "inpaint", count_frames)
    return counts


def convert_to_tensor(array):
    return torch.from_numpy(array).permute(2, 0, 1)[None] / 255


def convert_to_uint8(image):
    return (image.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize(
    ("flags", "kwargs"),
    [
        ("", {}),
        ("--grow 1 --seed 7", {"grow": 1, "seed": 7}),
        ("--no-detail", {"detail": False}),
        ("--quality best", {"quality": "best"}),
        ("--guide guide.png", {"guide": torch.full((1, 3, 24, 32), 51) / 255}),
        ("--avoid avoid.png", {"avoid": torch.from_numpy(HOLE[:, ::-1].copy()).float()}),
    ],
)
def test_the_result_is_that_of_the_python_call(inpainter, flags, kwargs):
    save_image("guide.png", np.full((24, 32, 3), 51, np.uint8))
    save_image("avoid.png", HOLE[:, ::-1])
    assert run_fill(f"photo.png mask.png -o new/out.png {flags}") == 0
    expected = inpainter.inpaint(
        convert_to_tensor(make_scene()), torch.from_numpy(HOLE).float(), **kwargs
    )
    assert np.array_equal(read_pixels("new/out.png"), convert_to_uint8(expected.image)[0])


@pytest.mark.parametrize(
    ("suffix", "channels", "dtype", "cmyk"),
    [
        (".png", 1, np.uint8, False),
        (".png", 2, np.uint16, False),
        (".png", 3, np.uint16, False),
        (".webp", 4, np.uint8, False),
        (".tif", 4, np.uint16, False),
        (".tif", 4, np.uint8, True),
    ],
)
def test_every_kind_of_photo_is_filled_in_its_own_form(suffix, channels, dtype, cmyk):
    before = make_scene(0, channels, dtype)
    write_raster(Raster(before, cmyk), Path(f"in{suffix}"))
    assert run_fill(f"in{suffix} mask.png -o out{suffix} --grow 0") == 0
    result = read_raster(Path(f"out{suffix}"))
    assert (result.pixels.dtype, result.is_cmyk) == (dtype, cmyk)
    assert_removed(result.pixels, before)


def test_the_mask_matches_a_rotated_photo_as_it_is_displayed():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_image("rotated.png", np.rot90(make_scene()), exif=exif)
    assert run_fill("rotated.png mask.png -o out.png --grow 0") == 0
    assert_removed(read_pixels("out.png"), make_scene())


def test_invert_reads_the_other_polarity():
    save_image("inverse.png", ~HOLE)
    assert run_fill("photo.png inverse.png -o out.png --grow 0 --invert") == 0
    assert_removed(read_pixels("out.png"), make_scene())


def test_an_empty_mask_gives_the_photo_and_a_notice(capsys):
    save_image("empty.png", np.zeros((64, 64), bool))
    assert run_fill("photo.png empty.png -o out.png") == 0
    assert np.array_equal(read_pixels("out.png"), make_scene())
    assert "nothing was masked" in capsys.readouterr().err


def test_a_format_that_loses_depth_gets_a_notice(capsys):
    write_raster(Raster(make_scene(dtype=np.uint16)), Path("deep.png"))
    assert run_fill("deep.png mask.png -o out.jpg") == 0
    assert "JPEG does not keep 16-bit depth" in capsys.readouterr().err


def write_huge_header(name):
    """A small PNG that claims 20,000 by 20,000 pixels."""
    data = bytearray(Path("mask.png").read_bytes())
    data[16:24] = struct.pack(">LL", 20_000, 20_000)
    data[29:33] = struct.pack(">L", zlib.crc32(data[12:29]))
    Path(name).write_bytes(data)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("absent.png mask.png -o out.png", "absent.png does not exist"),
        ("junk.png mask.png -o out.png", "Cannot read junk.png"),
        ("photo.png junk.png -o out.png", "Cannot read junk.png"),
        ("photo.png full.png -o out.png", "invert"),
        ("photo.png inverse.png -o out.png", "--invert"),
        ("photo.png mask.png -o out.png --invert", "--invert"),
        ("photo.png layer.png -o out.png", "--invert"),
        ("photo.png link.png -o out.png", "separate mask"),
        ("mask.png photo.png -o out.png", "looks like a photograph"),
        ("photo.png thin.png -o out.png", "64x48"),
        ("huge.png mask.png -o out.png", "limit of 256 megapixels"),
        ("photo.png huge.png -o out.png", "limit of 256"),
        ("photo.png mask.png -o out.xyz", "must end in"),
        ("photo.png mask.png -o junk.png", "--overwrite"),
        ("photo.png mask.png -o junk.png/out.png", "Cannot write"),
        ("photo.png mask.png -o out.png --checkpoint junk.png", "junk.png"),
        ("photo.png mask.png -o out.png --device toaster", "toaster"),
        ("photo.png mask.png -o out.png --grow 9999", "grow"),
        ("photo.png mask.png -o out.png --confidence out.png", "written twice"),
        ("photo.png mask.png -o out.png --confidence map.jpg", "must end in .png"),
        ("photo.png mask.png -o ./photo.png --overwrite", "one of the inputs"),
        ("photo.png mask.png -o mask.png --overwrite", "one of the inputs"),
        ("photo.png mask.png -o link.png --overwrite", "one of the inputs"),
        ("link.png mask.png -o photo.png --overwrite", "one of the inputs"),
        ("photo.png mask.png -o . --overwrite", "one of the inputs"),
        ("photo.png mask.png -o thin.png --avoid thin.png --overwrite", "one of the inputs"),
        ("photo.png mask.png -o out.png --confidence mask.png --overwrite", "one of the inputs"),
        (". mask.png -o empty/.. --overwrite", "one of the inputs"),
        (". mask.png -o out.png", "must be a directory"),
        (". mask.png -o out --confidence out", "different directories"),
        ("empty mask.png -o out", "No images found"),
    ],
)
def test_a_refusal_is_one_line_and_changes_no_file(capsys, line, expected):
    save_image("full.png", np.ones_like(HOLE))
    save_image("inverse.png", ~HOLE)
    save_image("layer.png", np.dstack([HOLE * np.uint8(255)] * 4))
    save_image("thin.png", HOLE[:, :20])
    write_huge_header("huge.png")
    Path("junk.png").write_text("not a image")
    Path("link.png").symlink_to("photo.png")
    Path("empty").mkdir()
    before = read_files()
    assert run_fill(line) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("error: ")
    assert expected in message
    assert read_files() == before


def test_a_directory_comes_out_as_the_same_tree_and_lossless():
    names = {
        "a.JPG": "a.png",
        "été 1/b.v2.webp": "été 1/b.v2.png",
        "été 1/x/a.TIFF": "été 1/x/a.tif",
    }
    for seed, name in enumerate(names):
        save_image(f"photos/{name}", make_scene(seed))
        save_image(Path("photos/masks", name.upper()).with_suffix(".png"), HOLE)
    Path("photos/notes.txt").write_text("not a photo")
    for _ in range(2):  # the second run must not take the first one's results for photos
        assert run_fill("photos photos/masks -o photos/out --grow 0 --overwrite") == 0
    assert read_files("photos/out").keys() == set(names.values())
    for source, result in names.items():
        assert_removed(read_pixels(f"photos/out/{result}"), read_pixels(f"photos/{source}"))


def test_one_mask_serves_a_directory_even_from_inside_it():
    save_image("second.png", make_scene(1))
    assert run_fill(". mask.png -o out --grow 0") == 0
    assert read_files("out").keys() == {"photo.png", "second.png"}
    assert_removed(read_pixels("out/second.png"), make_scene(1))


def test_one_photo_with_a_directory_of_masks_gives_a_result_for_each():
    save_image("masks/object.png", HOLE)
    save_image("masks/elsewhere.png", HOLE[:, ::-1])
    assert run_fill("photo.png masks -o out --grow 0") == 0
    assert_removed(read_pixels("out/object.png"), make_scene())
    assert read_pixels("out/elsewhere.png")[HOLE].min() == 255


def test_a_rerun_does_only_what_is_missing_unless_told_to_overwrite(frame_counts, capsys):
    for name in "abc":
        save_image(f"photos/{name}.png", make_scene())
    assert run_fill("photos mask.png -o out") == 0
    finished = read_files("out")
    Path("out/a.png").write_text("retouched by its owner")
    Path("out/b.png").unlink()
    assert run_fill("photos mask.png -o out") == 0
    assert len(frame_counts) == 4
    assert read_files("out") == finished | {"a.png": b"retouched by its owner"}
    assert "1 filled, 1 already done, 0 failed, 1 skipped" in capsys.readouterr().err
    assert run_fill("photos mask.png -o out --overwrite") == 0
    assert read_files("out") == finished


@pytest.mark.parametrize("flags", ["", "--steady"])
def test_failures_are_named_and_the_rest_is_done(capsys, flags):
    for name in ("a", "cut", "junk", "twin", "two-masks", "full", "z"):
        save_image(f"photos/{name}.png", make_scene())
        save_image(f"masks/{name}.png", np.ones_like(HOLE) if name == "full" else HOLE)
    save_image("photos/twin.jpg", make_scene())
    save_image("photos/no\x1b[2Jmask.png", make_scene())
    save_image("masks/two-masks.tif", HOLE)
    Path("photos/junk.png").write_text("not a image")
    os.truncate("photos/cut.png", 900)
    assert run_fill(f"photos masks -o out {flags}") == 1
    assert read_files("out").keys() == {"a.png", "z.png"}
    report = capsys.readouterr().err
    for name in ("cut.png", "junk.png", "twin.png", "twin.jpg", "two-masks.tif", "full.png"):
        assert name in report
    assert r"no\x1b[2Jmask.png: no mask" in report
    assert "2 filled, 0 already done, 7 failed" in report


def test_an_output_directory_around_the_inputs_overwrites_none_of_them(capsys):
    save_image("photos/a.png", make_scene(1))
    save_image("photos/photos/a.png", make_scene(2))  # its result would land on photos/a.png
    before = read_files("photos")
    assert run_fill("photos mask.png -o . --overwrite") == 1
    assert read_files("photos") == before
    assert "one of the inputs" in capsys.readouterr().err


def test_steady_fills_the_files_as_frames_in_numeric_order(inpainter):
    frames = {number: make_scene(number) for number in (1, 2, 10)}
    for number, frame in frames.items():
        save_image(f"clip/f{number}.png", frame)
    batch = torch.cat([convert_to_tensor(frame) for frame in frames.values()])
    expected = inpainter.inpaint(batch, torch.from_numpy(HOLE).float(), steady=True).image
    assert run_fill("clip mask.png -o out --steady") == 0
    Path("out/f10.png").unlink()
    assert run_fill("clip mask.png -o out --steady") == 0  # a resumed clip equals an unbroken one
    assert np.array_equal(
        [read_pixels(f"out/f{n}.png") for n in frames], convert_to_uint8(expected)
    )


def test_steady_keeps_to_one_directory_and_size():
    for name in ("a/1", "a/2", "a/3", "b/1"):
        save_image(f"clips/{name}.png", make_scene())
    save_image("clips/b/2.png", make_scene()[::2, ::2])
    planned = jobs.plan_jobs(jobs.JobPaths(Path("clips"), Path("mask.png"), Path("out")), None)
    assert [len(batch) for batch in jobs.group_frame_batches(planned)] == [3, 1, 1]
    assert run_fill("clips mask.png -o out --steady") == 0
    assert len(read_files("out")) == 5


def test_confidence_writes_the_result_s_map(inpainter, capsys):
    assert run_fill("photo.png mask.png -o out.png --confidence map.png") == 0
    image, mask = (
        convert_to_tensor(read_pixels("out.png")),
        torch.zeros(Image.open("out.png").size[::-1]),
    )
    mask[HOLE] = 1
    expected = inpainter.confidence(image, mask=mask, mask_only=False, mask_is_fill=True)[
        0, 0
    ].numpy()
    assert np.allclose(Image.open("map.png"), expected * 255, atol=1)
    score, name = capsys.readouterr().out.split()
    assert (float(score), name) == (pytest.approx(expected[HOLE].mean(), abs=2e-3), "out.png")


def test_confidence_lists_a_directory_worst_first_also_when_it_was_already_filled(
    frame_counts, capsys
):
    for seed in range(3):
        save_image(f"photos/sub/{seed}.png", make_scene(seed) * np.uint8(1 + 4 * seed))
    assert run_fill("photos mask.png -o out") == 0
    listings = []
    for _ in range(2):
        assert run_fill("photos mask.png -o out --confidence maps") == 0
        listings.append(capsys.readouterr().out)
    assert len(frame_counts) == 3
    assert listings[0] == listings[1]
    scores, names = zip(*map(str.split, listings[0].splitlines()), strict=True)
    assert list(scores) == sorted(scores)
    assert {f"out/{name}" for name in read_files("maps")} == set(names)
    assert len(names) == 3


def test_rank_lists_the_scores_of_confidence_and_writes_no_maps(capsys):
    for seed in range(2):
        save_image(f"photos/{seed}.png", make_scene(seed) * np.uint8(1 + 4 * seed))
    assert run_fill("photos mask.png -o out") == 0
    files = read_files()
    assert run_fill("photos mask.png -o out --rank") == 0
    listing = capsys.readouterr().out
    assert len(listing.splitlines()) == 2
    assert read_files() == files
    assert run_fill("photos mask.png -o out --confidence maps") == 0
    assert capsys.readouterr().out == listing


def test_confidence_follows_a_result_that_was_made_again():
    save_image("photos/a.png", make_scene())
    assert run_fill("photos mask.png -o out --confidence maps") == 0
    stale = read_files("maps")
    save_image("photos/a.png", make_scene(1) * np.uint8(9))
    assert run_fill("photos mask.png -o out --overwrite") == 0
    assert run_fill("photos mask.png -o out --confidence maps") == 0
    assert read_files("maps") != stale


def test_confidence_does_not_reuse_the_score_of_another_detector(capsys):
    checkpoint = load_checkpoint(BUNDLED)
    checkpoint.detector.to_confidence[0].bias.data -= 3
    save_checkpoint(checkpoint, Path("strict.safetensors"))
    scores = []
    for option in ("", "--checkpoint strict.safetensors"):
        assert run_fill(f"photo.png mask.png -o out.png --confidence map.png {option}") == 0
        scores.append(float(capsys.readouterr().out.split()[0]))
    assert scores[1] < scores[0] - 0.1


def test_confidence_leaves_another_image_in_its_directory_alone(capsys):
    save_image("photos/a.png", make_scene())
    save_image("maps/a.png", make_scene())
    before = read_files("maps")
    assert run_fill("photos mask.png -o out --confidence maps") == 1
    assert read_files("maps") == before
    assert "not a confidence map" in capsys.readouterr().err


def test_a_full_disk_leaves_the_old_result_and_no_part_of_the_new(capsys):
    Path("out.png").write_text("the old result")
    before, limits = read_files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        status = run_fill("photo.png mask.png -o out.png --overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert "Cannot write out.png" in capsys.readouterr().err
    assert read_files() == before


def test_ctrl_c_leaves_whole_results_only_and_a_rerun_finishes(inpainter, monkeypatch):
    for name in "abcd":
        save_image(f"photos/{name}.png", make_scene())
    remaining, inpaint = [1, 2], type(inpainter).inpaint

    def interrupt_third_call(*args, **kwargs):
        if not remaining:
            signal.raise_signal(signal.SIGINT)
        remaining.pop()
        return inpaint(*args, **kwargs)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(type(inpainter), "inpaint", interrupt_third_call)
        status = run_fill("photos mask.png -o out --grow 0")
    signal.signal(signal.SIGINT, handler)
    assert status == 130
    assert read_files("out").keys() == {"a.png", "b.png"}
    assert_removed(read_pixels("out/b.png"), make_scene())
    assert run_fill("photos mask.png -o out --grow 0") == 0
    assert len(read_files("out")) == 4


@pytest.mark.parametrize("line", ["fill --help", "train --help", "fill photo.png mask.png -o x.y"])
def test_help_and_early_refusals_do_not_wait_for_torch(line):
    program = (
        "import atexit, runpy, sys; runpy.run_path(sys.argv[1]);"
        "atexit.register(lambda: print('torch' in sys.modules));"
        "from progressive_inpaint.cli import main; main(sys.argv[2:])"
    )
    command = [sys.executable, "-c", program, ROOT / "training/train.py", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "False"


def test_repeated_constants_equal_those_of_the_pipeline():
    assert decoding.MAX_PIXELS == validation.MAX_PIXELS
    assert options.PRECISIONS == PRECISIONS


def test_directory_as_its_own_masks_fills_only_erased_images(capsys):
    save_image("photos/dark.png", make_scene() // 8)
    save_image("photos/erased.png", np.dstack([make_scene(), ~HOLE * np.uint8(255)]))
    assert run_fill("photos photos -o out --grow 0") == 1
    assert "Pass a separate mask: photos/dark.png" in capsys.readouterr().err
    assert read_files("out").keys() == {"erased.png"}
    assert_removed(read_pixels("out/erased.png")[..., :3], make_scene())


@pytest.mark.parametrize(
    "change", ["image", "mask", "guide", "avoid", "--grow 1", "--seed 1", "--quality best"]
)
def test_rerun_refills_after_an_input_or_option_changed(frame_counts, change):
    inputs = {"image": make_scene(), "mask": HOLE, "guide": make_scene(1), "avoid": HOLE[:, ::-1]}
    for role, pixels in inputs.items():
        save_image(f"{role}/a.png", pixels)
    line = "image mask --guide guide --avoid avoid"
    assert run_fill(f"{line} -o out") == 0
    if change in inputs:
        status = os.stat(f"{change}/a.png")
        save_image(f"{change}/a.png", np.roll(inputs[change], 2, 0))
        os.utime(f"{change}/a.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    else:
        line += f" {change}"
    for output in ("out", "out", "expected"):
        assert run_fill(f"{line} -o {output}") == 0
    assert len(frame_counts) == 3
    assert read_files("out") == read_files("expected")


@pytest.mark.parametrize("output", ["out.png", "out.tif", "out.webp", "out.jpg"])
def test_only_an_unedited_result_of_the_same_image_is_replaced(frame_counts, capsys, output):
    save_image("other.png", make_scene(1))
    for flags in ("", "", "--seed 1"):
        assert run_fill(f"photo.png mask.png -o {output} {flags}") == 0
    assert len(frame_counts) == 2
    assert np.allclose(Image.open(output), read_pixels(output), atol=1)
    assert run_fill(f"other.png mask.png -o {output}") == 1

    edited = bytearray(Path(output).read_bytes())
    edited[len(edited) // 2] ^= 1
    Path(output).write_bytes(edited)
    assert run_fill(f"photo.png mask.png -o {output}") == 1
    assert Path(output).read_bytes() == edited
    assert capsys.readouterr().err.count("--overwrite to replace") == 2


def test_moved_or_touched_inputs_are_not_filled_again(frame_counts):
    save_image("photos/a.png", make_scene())
    assert run_fill("photos mask.png -o out") == 0
    Path("photos").rename("moved")
    Path("mask.png").touch()
    assert run_fill("moved mask.png -o out") == 0
    assert len(frame_counts) == 1


def test_steady_refills_the_frames_that_depend_on_a_changed_one(capsys):
    for index in range(2):
        save_image(f"clip/{index}.png", make_scene(index))
    assert run_fill("clip mask.png -o out --steady") == 0
    save_image("clip/0.png", make_scene(5))
    assert run_fill("clip mask.png -o out --steady") == 0
    assert capsys.readouterr().err.count("2 filled") == 2


def test_heic_and_bmp_are_filled_and_unsupported_files_are_counted(capsys):
    save_image("photos/a.bmp", make_scene())
    pillow_heif.from_pillow(Image.fromarray(make_scene())).save("photos/b.HEIC")
    for name in ("b.CR3", "c.jxl", "notes.txt"):
        Path("photos", name).touch()
    assert run_fill("photos mask.png -o out --grow 0") == 0
    assert_removed(read_pixels("out/a.png"), make_scene())
    assert_removed(read_pixels("out/b.png"), read_pixels("photos/b.HEIC"))
    report = capsys.readouterr().err
    assert all(f"skipped: photos/{name}" in report for name in ("b.CR3", "c.jxl"))
    assert "2 filled, 0 already done, 0 failed, 2 skipped" in report


@pytest.mark.parametrize("suffix", [".tif", ".avif"])
def test_unread_frames_are_named_and_counted(capsys, suffix):
    others = [Image.fromarray(make_scene(seed)) for seed in (1, 2)]
    save_image(f"photos/a{suffix}", make_scene(), save_all=True, append_images=others)
    assert run_fill("photos mask.png -o out") == 0
    report = capsys.readouterr().err
    assert f"a{suffix}: 2 of its 3 frames" in report
    assert "1 filled, 0 already done, 0 failed, 2 skipped" in report


@pytest.mark.parametrize("method", ["inpaint", "confidence"])
def test_out_of_memory_fails_one_image_and_the_rest_are_filled(
    inpainter, monkeypatch, capsys, method
):
    save_image("photos/large.png", make_scene().repeat(2, 0).repeat(2, 1))
    save_image("photos/small.png", make_scene())
    original = getattr(type(inpainter), method)

    def allocate_too_much(self, image, *args, **kwargs):
        if image.shape[2:] != HOLE.shape:
            torch.empty(2**60, dtype=torch.uint8)
        return original(self, image, *args, **kwargs)

    monkeypatch.setattr(type(inpainter), method, allocate_too_much)
    assert run_fill("photos mask.png -o out --confidence maps") == 1
    assert ": out of memory" in capsys.readouterr().err
    assert read_files("maps").keys() == {"small.png"}


def test_rerun_with_nothing_to_fill_removes_partial_files():
    save_image("photos/sub/a.png", make_scene())
    assert run_fill("photos mask.png -o out") == 0
    Path("out/sub/.partial-0123456789ab.png").touch()
    assert run_fill("photos mask.png -o out") == 0
    assert read_files("out").keys() == {"sub/a.png"}


def test_out_of_memory_while_loading_is_one_line(monkeypatch, capsys):
    monkeypatch.setattr(fill_command, "load", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert run_fill("photo.png mask.png -o out.png") == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("error: out of memory")


@pytest.mark.parametrize(
    ("arguments", "output"),
    [("photo.png masks/photo -o out.png", "out.png"), ("images masks -o out", "out/photo.png")],
)
def test_merge_masks_gives_one_result_for_a_directory_of_masks(arguments, output):
    save_image("images/photo.png", make_scene())
    is_left = np.arange(64) < 20
    save_image("masks/photo/left.png", HOLE & is_left)
    assert run_fill(f"{arguments} --merge-masks --grow 0") == 0
    save_image("masks/photo/right.png", HOLE & ~is_left)  # which outdates the result
    assert run_fill(f"{arguments} --merge-masks --grow 0") == 0
    assert_removed(read_pixels(output), make_scene())
