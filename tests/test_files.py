"""Finding files, reading images and masks, and writing atomically."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import pyvips
from PIL import ExifTags, Image, ImageFilter

from progressive_inpaint.files import atomic
from progressive_inpaint.files.atomic import write_atomically
from progressive_inpaint.files.find import find_images
from progressive_inpaint.files.images import read_rgb
from progressive_inpaint.files.masks import read_mask

HOLE = np.zeros((16, 24), bool)
HOLE[:8, 8:16] = True
WHITE = HOLE.astype(np.uint8) * 255
PHOTO = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)


def make_rotation_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif.tobytes()


def test_find_images_lists_photos_only(tmp_path):
    expected = ["a/b/c.TIFF", "a/é t.JpG", "folder.png/d.webp", "z.png"]
    junk = ["._z.png", ".cache/a.png", "__MACOSX/a.jpg", "Thumbs.db", "notes.txt", "a/run/x.png"]
    for name in junk + expected[::-1]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    actual = find_images(tmp_path, exclude=[tmp_path / "a" / "b" / ".." / "run"])
    assert actual == [tmp_path / name for name in expected]


def test_find_images_follows_links_without_looping(tmp_path):
    for name in ("photos", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere/a.png").touch()
    (tmp_path / "photos/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "photos")
    assert find_images(tmp_path / "photos") == [tmp_path / "photos/linked/a.png"]


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *(("RGB", suffix) for suffix in (".jpg", ".png", ".webp", ".tif", ".bmp", ".gif")),
        *((mode, ".png") for mode in ("L", "LA", "P", "RGBA")),
        ("CMYK", ".jpg"),
    ],
)
def test_read_rgb_reads_every_mode(tmp_path, mode, suffix):
    Image.new("RGB", (6, 4), (102, 102, 102)).convert(mode).save(tmp_path / f"a{suffix}")
    pixels = read_rgb(tmp_path / f"a{suffix}")
    assert (pixels.shape, pixels.dtype) == ((4, 6, 3), np.uint8)
    assert np.allclose(pixels, 102, atol=2)


@pytest.mark.parametrize(
    ("value", "channels", "space", "suffix"),
    [
        (np.uint16(102 * 257), 1, "grey16", ".png"),
        (np.uint16(102 * 257), 3, "rgb16", ".png"),
        (np.uint16(102 * 257), 3, "rgb16", ".tif"),
        (np.float32(0.4), 1, "b-w", ".tif"),
    ],
)
def test_read_rgb_scales_deep_samples(tmp_path, value, channels, space, suffix):
    deep = pyvips.Image.new_from_array(np.full((4, 6, channels), value), interpretation=space)
    deep.write_to_file(str(tmp_path / f"a{suffix}"))
    assert np.array_equal(read_rgb(tmp_path / f"a{suffix}"), np.full((4, 6, 3), 102))


def test_read_rgb_shows_cmyk_through_its_profile(tmp_path):
    color = pyvips.Image.new_from_array(np.full((8, 8, 3), (90, 140, 110), np.uint8))
    color.copy(interpretation="srgb").icc_transform("cmyk").tiffsave(str(tmp_path / "a.tif"))
    assert np.allclose(read_rgb(tmp_path / "a.tif"), (90, 140, 110), atol=12)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize(
    ("short_side", "shape"), [(None, (96, 64)), (16, (24, 16)), (99, (96, 64))]
)
def test_read_rgb_turns_and_shrinks_but_never_enlarges(tmp_path, suffix, short_side, shape):
    stored = np.zeros((64, 96, 3), np.uint8)
    stored[:, :48] = 255
    Image.fromarray(stored).save(tmp_path / f"a{suffix}", exif=make_rotation_exif())
    pixels = read_rgb(tmp_path / f"a{suffix}", short_side)
    assert pixels.shape[:2] == shape
    assert pixels[0].min() > 250
    assert pixels[-1].max() < 5


@pytest.mark.parametrize("read", [read_rgb, read_mask])
@pytest.mark.parametrize("kept_bytes", [None, 0, 500])
def test_an_unreadable_file_is_named(tmp_path, read, kept_bytes):
    path = tmp_path / "broken.png"
    if kept_bytes is not None:
        Image.fromarray(PHOTO).save(path)
        path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(ValueError, match=r"broken\.png"):
        read(path)


def make_palette_mask(**info):
    image = Image.fromarray((~HOLE).astype(np.uint8))
    image.putpalette([255, 255, 255, 0, 0, 0])
    image.info.update(info)
    return image


def make_alpha(value, rows=slice(None), columns=slice(None)):
    alpha = np.full_like(WHITE, 255)
    alpha[rows, columns] = value
    return alpha


def make_labels(*labels, dtype=np.uint8):
    """Return HOLE with its rows divided among `labels`."""
    return Image.fromarray((HOLE * np.resize(np.repeat(labels, 4), 16)[:, None]).astype(dtype))


MASKS = {
    "soft-column.png": Image.fromarray(np.dstack([WHITE] * 3 + [make_alpha(128, columns=-1)])),
    "clear-row.png": Image.fromarray(np.dstack([WHITE, make_alpha(0, rows=-1)])),
    "soft-speck.png": Image.fromarray(np.dstack([WHITE, make_alpha(150, 12, 4)])),
    "translucent-layer.png": Image.fromarray(np.dstack([WHITE, make_alpha(128)])),
    "white-and-erased.png": Image.fromarray(np.dstack([WHITE, 255 - WHITE])),
    "labels-soft-edge.png": Image.fromarray(np.dstack([make_labels(1, 2), make_alpha(9, rows=-1)])),
    "labels-1-2.png": make_labels(1, 2),
    "labels-3-80.png": make_labels(3, 80),
    "labels-1-255.png": make_labels(1, 255),
    "labels-2-1000.png": make_labels(2, 1000, dtype=np.uint16),
    "labels-1-2.tif": make_labels(1, 2, dtype=np.float32),
    "12-bit.png": make_labels(4095, dtype=np.uint16),
    "overshoot.tif": Image.fromarray(np.float32(HOLE * 1.2 - 0.1)),
    "overshoot-255.tif": Image.fromarray(np.float32(HOLE * 290 - 20)),
    "grey.png": Image.fromarray(WHITE),
    "lossy.jpg": Image.fromarray(WHITE),
    "rgb.bmp": Image.fromarray(WHITE).convert("RGB"),
    "blue.png": Image.fromarray(np.dstack([0 * WHITE, 0 * WHITE, WHITE])),
    "one-bit.png": Image.fromarray(HOLE),
    "labels.png": Image.fromarray(HOLE.astype(np.uint8)),
    "deep.png": Image.fromarray(HOLE.astype(np.uint16) * 65535),
    "deep-labels.png": Image.fromarray(HOLE.astype(np.uint16)),
    "int.tif": Image.fromarray(WHITE.astype(np.int32)),
    "float.tif": Image.fromarray(HOLE.astype(np.float32)),
    "palette.png": make_palette_mask(),
    "palette-transparent.png": make_palette_mask(transparency=0),
    "opaque-alpha.png": Image.fromarray(WHITE).convert("RGBA"),
    "faint-alpha.png": Image.fromarray(np.dstack([WHITE, np.full_like(WHITE, 254)])),
    "erased-white.png": Image.fromarray(np.dstack([np.full_like(WHITE, 255), 255 - WHITE])),
    "erased-photo.webp": Image.fromarray(np.dstack([PHOTO, 255 - WHITE])),
}


@pytest.mark.parametrize("name", MASKS)
def test_every_kind_of_mask_file_reads_the_same(tmp_path, name):
    MASKS[name].save(tmp_path / name)
    mask = read_mask(tmp_path / name)
    assert mask.dtype == np.float32
    assert np.allclose(mask, HOLE, atol=0.01)


def test_a_mask_keeps_its_soft_values_and_is_rotated(tmp_path):
    Image.fromarray(np.array([[0, 51, 255]], np.uint8)).save(
        tmp_path / "a.png", exif=make_rotation_exif()
    )
    assert np.allclose(read_mask(tmp_path / "a.png"), [[0], [0.2], [1]])


def test_atomic_write_swaps_the_file_in_only_at_the_end(tmp_path):
    path = tmp_path / "a.png"
    path.write_text("old")
    with write_atomically(path) as temporary:
        temporary.write_text("new")
        assert path.read_text() == "old"
        assert find_images(tmp_path) == [path]
    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_atomic_write_leaves_no_trace_of_a_failure(tmp_path, failure):
    path = tmp_path / "a.png"
    path.write_text("old")
    with pytest.raises(failure), write_atomically(path) as temporary:
        temporary.write_text("half")
        raise failure
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_read_rgb_reads_heic(tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (64, 32), (102,) * 3)).save(tmp_path / "a.HEIC")
    assert np.allclose(read_rgb(*find_images(tmp_path)), np.full((32, 64, 3), 102), atol=2)


@pytest.mark.parametrize(
    ("suffix", "blur_radius"), [(".jpg", 0), (".webp", 0), (".png", 3), (".png", 25)]
)
def test_compression_noise_and_soft_edges_are_not_labels(tmp_path, suffix, blur_radius):
    image = Image.new("L", (400, 400))
    image.paste(255, (123, 125, 277, 275))
    path = tmp_path / f"a{suffix}"
    image.filter(ImageFilter.GaussianBlur(blur_radius)).save(path)
    assert np.allclose(read_mask(path), np.asarray(Image.open(path).convert("L")) / 255, atol=0.01)


def test_erased_document_is_read_by_its_transparency(tmp_path):
    page = np.full_like(WHITE, 255)
    page[::4] = 0
    Image.fromarray(np.dstack([page, 255 - WHITE])).save(tmp_path / "a.png")
    assert np.array_equal(read_mask(tmp_path / "a.png"), HOLE)


def test_mask_with_white_and_transparent_regions_is_ambiguous(tmp_path):
    alpha = make_alpha(0, slice(10, 14), slice(3, 7))
    Image.fromarray(np.dstack([WHITE, alpha])).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="both white on black and transparent"):
        read_mask(tmp_path / "a.png")


@pytest.mark.parametrize(
    "pixels", [PHOTO, PHOTO // 8, PHOTO[..., 0]], ids=["color", "dark", "gray"]
)
def test_photograph_is_not_a_mask(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="looks like a photograph"):
        read_mask(tmp_path / "a.png")


@pytest.mark.parametrize(("failure_count", "expected"), [(2, "new"), (3, "old")])
def test_atomic_write_retries_a_locked_file(tmp_path, monkeypatch, failure_count, expected):
    path, failures, replace = tmp_path / "a", [PermissionError] * failure_count, Path.replace
    path.write_text("old")

    def replace_unless_locked(source, target):
        if failures:
            raise failures.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    monkeypatch.setattr(atomic, "RETRY_DELAYS_SECONDS", (0, 0))
    outcome = pytest.raises(PermissionError) if expected == "old" else nullcontext()
    with outcome, write_atomically(path) as temporary:
        temporary.write_text("new")
    assert path.read_text() == expected
    assert list(tmp_path.iterdir()) == [path]


def test_atomic_write_removes_only_the_partial_files_of_dead_processes(tmp_path):
    command = [sys.executable, "-c", "import os; print(os.getpid())"]
    dead_pid = int(subprocess.check_output(command))
    kept = {f".partial-{os.getppid()}-0123456789ab.png", ".partial-notes.txt"}
    for name in (*kept, f".partial-{dead_pid}-0123456789ab.png", ".partial-0123456789ab.state"):
        (tmp_path / name).touch()
    with write_atomically(tmp_path / "a") as temporary:
        temporary.touch()
        atomic.remove_partial_files(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {*kept, "a"}
