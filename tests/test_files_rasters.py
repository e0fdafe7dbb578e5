"""Rasters keep their depth, alpha, color and EXIF, and lose their previews."""

import base64
import io
import struct

import numpy as np
import pillow_heif
import pytest
import pyvips
import tifftools
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps, TiffImagePlugin

from progressive_inpaint.files.decoding import read_header, read_raster
from progressive_inpaint.files.encoding import list_unsupported_features, write_raster
from progressive_inpaint.files.formats import JPEG, PNG, TIFF
from progressive_inpaint.files.png import encode_chunk, read_chunks
from progressive_inpaint.files.raster import Raster, convert_to_float, paste_pixels

SUFFIXES = [".jpg", ".png", ".tif", ".webp"]
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
CAPTURE_TIME = "2020:02:03 04:05:06"
Tag, IFD = ExifTags.Base, ExifTags.IFD


def make_noise(shape, dtype=np.uint8, seed=0):
    values = np.random.default_rng(seed).random(shape, np.float32)
    return values if dtype == np.float32 else (values * np.iinfo(dtype).max).astype(dtype)


def copy_image(source, target):
    write_raster(read_raster(source), target)
    return target


def make_camera_exif(orientation=1):
    exif = Image.Exif()
    exif[Tag.Orientation] = orientation
    exif[Tag.Make] = "Maker (test)"
    exif[Tag.Artist] = "Zoë".encode()
    exif[IFD.Exif] = {Tag.DateTimeOriginal: CAPTURE_TIME, Tag.ISOSpeedRatings: 400}
    exif[IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
    return exif.tobytes()


def make_exif_with_previews(thumbnail, maker_note):
    """An EXIF block laid out by hand: the main directory, the camera's, then the thumbnail's."""

    def directory(entries, following):
        rows = b"".join(struct.pack("<HHLL", *entry) for entry in entries)
        return struct.pack("<H", len(entries)) + rows + struct.pack("<L", following)

    main = directory([(Tag.Make, 2, 4, int.from_bytes(b"Cam", "little")), (IFD.Exif, 4, 1, 38)], 56)
    camera = directory([(Tag.MakerNote, 7, len(maker_note), 86 + len(thumbnail))], 0)
    preview = directory([(513, 4, 1, 86), (514, 4, 1, len(thumbnail))], 0)
    return b"Exif\0\0II*\0\x08\0\0\0" + main + camera + preview + thumbnail + maker_note


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("suffix", "dtype"),
    [
        (".png", np.uint8),
        (".PNG", np.uint16),
        (".tif", np.uint8),
        (".tiff", np.uint16),
        (".tif", np.float32),
    ],
)
def test_samples_survive_exactly(tmp_path, suffix, dtype, channels):
    pixels = make_noise((9, 13, channels), dtype)
    path = tmp_path / f"été [1]{suffix}"
    write_raster(Raster(pixels), path)
    again = read_raster(copy_image(path, tmp_path / f"copy{suffix}"))
    assert again.pixels.dtype == dtype
    assert np.array_equal(again.pixels, pixels)


def test_webp_is_lossless_even_under_transparency(tmp_path):
    pixels = make_noise((9, 13, 4))
    pixels[:4, :, 3] = 0
    write_raster(Raster(pixels), tmp_path / "a.webp")
    assert np.array_equal(Image.open(tmp_path / "a.webp"), pixels)


@pytest.mark.parametrize(
    ("mode", "suffix", "shown_as"),
    [
        ("1", ".png", "L"),
        ("P", ".png", "RGB"),
        ("P", ".tif", "RGB"),
        ("LA", ".png", "LA"),
        ("RGBA", ".webp", "RGBA"),
        ("L", ".jpg", "L"),
        ("P", ".bmp", "RGB"),
        ("1", ".bmp", "L"),
        ("RGB", ".JPG", "RGB"),
        ("CMYK", ".jpg", "CMYK"),
        ("CMYK", ".tif", "CMYK"),
    ],
)
def test_copy_equals_the_source_in_another_decoder(tmp_path, mode, suffix, shown_as):
    source = tmp_path / f"a{suffix}"
    image = Image.fromarray(make_noise((16, 24, 4)))
    (image if "A" in mode else image.convert("RGB")).convert(mode).save(source)
    result = Image.open(copy_image(source, tmp_path / f"b{read_header(source).lossless_suffix}"))
    assert result.mode == shown_as
    assert np.array_equal(result, Image.open(source).convert(shown_as))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photo_is_read_as_displayed_and_not_rotated_twice(tmp_path, suffix, orientation):
    source = tmp_path / f"a{suffix}"
    Image.fromarray(make_noise((16, 24, 3))).save(
        source, exif=make_camera_exif(orientation), lossless=True
    )
    with source.open("rb") as file:
        displayed = ImageOps.exif_transpose(Image.open(file))
    header = read_header(source)
    assert (header.width, header.height) == displayed.size
    result = Image.open(copy_image(source, tmp_path / f"b{header.lossless_suffix}"))
    assert result.getexif().get(Tag.Orientation, 1) == 1
    assert np.array_equal(result, displayed)


@pytest.mark.parametrize("source_suffix", SUFFIXES)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_profile_and_exif_survive(tmp_path, source_suffix, suffix):
    source = tmp_path / f"a{source_suffix}"
    artist = "Zoë".encode()  # Pillow's TIFF writer keeps accents only when given them this way
    image = Image.fromarray(make_noise((8, 8, 3)))
    image.save(source, exif=make_camera_exif(6), icc_profile=SRGB, artist=artist)
    result = Image.open(copy_image(source, tmp_path / f"b{suffix}"))
    exif = result.getexif()
    assert result.info["icc_profile"] == SRGB
    assert exif[Tag.Make] == "Maker (test)"
    assert exif[Tag.Artist].encode("latin-1").decode() == "Zoë"
    assert exif.get_ifd(IFD.Exif)[Tag.DateTimeOriginal] == CAPTURE_TIME
    assert exif.get_ifd(IFD.Exif)[Tag.ISOSpeedRatings] == 400
    assert exif.get_ifd(IFD.GPSInfo)[ExifTags.GPS.GPSLatitudeRef] == "N"


def test_exif_of_a_bigtiff_survives(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.tif", big_tiff=True, artist="Someone")
    result = Image.open(copy_image(tmp_path / "a.tif", tmp_path / "b.tif"))
    assert result.getexif()[Tag.Artist] == "Someone"


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_print_resolution_survives(tmp_path, suffix):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", dpi=(300, 300), exif=make_camera_exif())
    result = Image.open(copy_image(tmp_path / "a.jpg", tmp_path / f"b{suffix}"))
    assert [float(dpi) for dpi in result.info["dpi"]] == pytest.approx([300, 300], abs=0.1)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_previews_are_dropped(tmp_path, suffix):
    image, buffer = Image.fromarray(make_noise((16, 16, 3))), io.BytesIO()
    image.resize((8, 8)).save(buffer, "JPEG")
    thumbnail, source = buffer.getvalue(), tmp_path / "a.jpg"
    exif = make_exif_with_previews(thumbnail, b"preview in the maker note")
    image.save(source, exif=exif, xmp=b"<x:xmpmeta>preview in XMP</x:xmpmeta>")
    assert pyvips.Image.new_from_file(str(source)).get("jpeg-thumbnail-data") == thumbnail

    result = copy_image(source, tmp_path / f"b{suffix}")
    assert Image.open(result).getexif()[Tag.Make] == "Cam"
    assert thumbnail[-40:] not in result.read_bytes()
    assert b"preview in" not in result.read_bytes()


def test_a_second_tiff_page_is_dropped(tmp_path):
    image = Image.fromarray(make_noise((16, 16, 3)))
    image.save(tmp_path / "a.tif", save_all=True, append_images=[image.resize((4, 4))])
    result = Image.open(copy_image(tmp_path / "a.tif", tmp_path / "b.tif"))
    assert (result.n_frames, result.size) == (1, (16, 16))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("fraction", [0, 0.6])
def test_a_truncated_file_is_an_error_that_names_it(tmp_path, suffix, fraction):
    path = tmp_path / f"cut{suffix}"
    Image.fromarray(make_noise((64, 64, 3))).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(ValueError, match=rf"^Cannot read .*cut\{suffix}: [^\n]+$"):
        read_raster(path)


def test_a_rewritten_file_is_read_afresh(tmp_path):
    for level in (10, 20):
        Image.new("L", (4, 4), level).save(tmp_path / "a.png")
        assert read_raster(tmp_path / "a.png").pixels[0, 0, 0] == level


def test_an_unsupported_color_space_is_refused(tmp_path):
    lab = pyvips.Image.new_from_array(make_noise((4, 4, 3)), interpretation="srgb").colourspace(
        "labs"
    )
    lab.tiffsave(str(tmp_path / "a.tif"))
    with pytest.raises(ValueError, match="expected gray or RGB"):
        read_raster(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("raster", "file_format", "lost"),
    [
        (Raster(np.full((8, 8, 3), 0.5, np.float32)), PNG, ["32-bit depth"]),
        (Raster(np.full((8, 8, 1), 0.5, np.float32)), JPEG, ["32-bit depth"]),
        (
            Raster(np.full((8, 8, 2), (32768, 65535), np.uint16)),
            JPEG,
            ["16-bit depth", "transparency"],
        ),
    ],
)
def test_a_poorer_format_keeps_the_brightness_and_says_what_it_lost(
    tmp_path, raster, file_format, lost
):
    path = tmp_path / f"a.{file_format.name}"
    write_raster(raster, path)
    assert np.allclose(convert_to_float(read_raster(path)), 0.5, atol=0.01)
    assert list_unsupported_features(raster, file_format) == lost
    assert list_unsupported_features(raster, TIFF) == []


def test_cmyk_written_as_png_keeps_its_color(tmp_path):
    red = Raster(np.full((4, 4, 4), (0, 255, 255, 0), np.uint8), is_cmyk=True)
    write_raster(red, tmp_path / "a.png")
    result = Image.open(tmp_path / "a.png")
    assert result.mode == "RGB"
    assert result.getpixel((0, 0)) == pytest.approx((235, 25, 30), abs=30)
    assert list_unsupported_features(red, PNG) == ["CMYK"]


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    size=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    channels=st.integers(1, 4),
    dtype=st.sampled_from([np.uint8, np.uint16, np.float32]),
    seed=st.integers(0, 999),
)
def test_paste_stores_the_fill_and_touches_nothing_else(size, channels, dtype, seed):
    before, fill = (make_noise((*size, channels), dtype, seed + i) for i in range(2))
    changed = make_noise(size, seed=seed + 2) > 127
    raster = Raster(before.copy())
    paste_pixels(raster, convert_to_float(Raster(fill)), changed)
    assert np.array_equal(raster.pixels, np.where(changed[..., None], fill, before))


def test_cmyk_pixels_copied_into_a_hole_keep_their_inks():
    inks = make_noise((32, 32, 4))
    raster = Raster(np.zeros_like(inks), is_cmyk=True)
    paste_pixels(raster, convert_to_float(Raster(inks, is_cmyk=True)), np.ones((32, 32), bool))
    assert np.array_equal(raster.pixels, inks)


def encode_preview(format_name="JPEG"):
    buffer = io.BytesIO()
    Image.fromarray(make_noise((8, 8, 3))).save(buffer, format_name)
    return buffer.getvalue()


PREVIEWS = {
    "jpeg": encode_preview(),
    "png": encode_preview("PNG"),
    "base64": base64.b64encode(encode_preview()),
    "wrapped base64": base64.encodebytes(encode_preview()),
    "utf-16 base64": base64.b64encode(encode_preview()).decode().encode("utf-16-le"),
    "after text": b"Maker\0" + encode_preview(),
}


@pytest.mark.parametrize("preview", PREVIEWS.values(), ids=PREVIEWS)
@pytest.mark.parametrize("source_suffix", [".jpg", ".tif"])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_preview_in_any_exif_tag_is_dropped(tmp_path, preview, source_suffix, suffix):
    exif, source = Image.Exif(), tmp_path / f"a{source_suffix}"
    exif.update(dict.fromkeys((0x8649, 0x83BB, 0x02BC, 0xC634, Tag.Make, Tag.XPComment), preview))
    exif[Tag.Model] = "Model 1"
    exif[IFD.Exif] = {Tag.UserComment: b"ASCII\0\0\0" + preview, Tag.ISOSpeedRatings: 400}
    exif[IFD.GPSInfo] = {ExifTags.GPS.GPSAreaInformation: preview}
    Image.new("RGB", (8, 8)).save(source, exif=exif.tobytes())
    assert preview[60:100] in source.read_bytes()

    result = copy_image(source, tmp_path / f"b{suffix}")
    assert preview[-60:-20] not in result.read_bytes()
    actual = Image.open(result).getexif()
    assert actual[Tag.Model] == "Model 1"
    assert actual.get_ifd(IFD.Exif) == {Tag.ISOSpeedRatings: 400}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_captions_and_camera_values_survive(tmp_path, suffix):
    caption = "Вид на море, 灯台 and a long line of text. " * 5
    camera = {
        Tag.UserComment: b"UNICODE\0" + caption.encode("utf-16-be"),
        Tag.ExposureTime: TiffImagePlugin.IFDRational(1, 250),
        Tag.ExposureBiasValue: TiffImagePlugin.IFDRational(-2, 3),
        Tag.ExifVersion: b"0232",
    }
    gps = {ExifTags.GPS.GPSLatitude: (51.0, 30.0, 12.5), ExifTags.GPS.GPSAltitudeRef: b"\0"}
    exif = Image.Exif()
    exif.update({Tag.ImageDescription: caption.encode(), IFD.Exif: camera, IFD.GPSInfo: gps})
    exif[Tag.XPComment] = caption.encode("utf-16-le") + b"\0\0"
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", exif=exif)
    actual = Image.open(copy_image(tmp_path / "a.jpg", tmp_path / f"b{suffix}")).getexif()
    assert actual[Tag.ImageDescription].encode("latin-1").decode() == caption
    assert actual[Tag.XPComment] == exif[Tag.XPComment]
    assert (actual.get_ifd(IFD.Exif), actual.get_ifd(IFD.GPSInfo)) == (camera, gps)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_corrupt_exif_never_prevents_a_copy(tmp_path):
    random, pixels = np.random.default_rng(0), make_noise((4, 4, 3))
    for index in range(100):
        block = np.frombuffer(make_camera_exif(), np.uint8).copy()
        block[random.integers(6, len(block), 4)] = random.choice([0, 1, 2, 5, 7, 12, 16, 255], 4)
        Image.fromarray(pixels).save(tmp_path / "a.png", exif=block.tobytes())
        result = copy_image(tmp_path / "a.png", tmp_path / f"b{SUFFIXES[index % 4]}")
        assert read_raster(result).pixels.shape == pixels.shape


@pytest.mark.parametrize("source_suffix", [*SUFFIXES, ".avif", ".gif"])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_no_resolution_is_invented(tmp_path, source_suffix, suffix):
    source = tmp_path / f"a{source_suffix}"
    Image.new("RGB", (8, 8)).save(source, exif=make_camera_exif())
    result = Image.open(copy_image(source, tmp_path / f"b{suffix}"))
    assert Tag.XResolution not in result.getexif()
    assert not result.info.get("jfif_unit")
    assert suffix != ".png" or "dpi" not in result.info


@pytest.mark.parametrize("source_suffix", [*SUFFIXES, ".avif"])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_resolution_in_exif_survives(tmp_path, source_suffix, suffix):
    exif, source = Image.Exif(), tmp_path / f"a{source_suffix}"
    exif.update({Tag.XResolution: 100.0, Tag.YResolution: 50.0, Tag.ResolutionUnit: 3})
    Image.new("RGB", (8, 8)).save(source, exif=exif)
    result = Image.open(copy_image(source, tmp_path / f"b{suffix}"))
    dpi = result.info.get("dpi") or [
        result.getexif()[t] for t in (Tag.XResolution, Tag.YResolution)
    ]
    assert [float(value) for value in dpi] == pytest.approx([254, 127], abs=0.1)


def test_resolution_is_rotated_with_the_image(tmp_path):
    Image.new("RGB", (8, 4)).save(tmp_path / "a.png", dpi=(200, 100), exif=make_camera_exif(6))
    assert read_raster(tmp_path / "a.png").metadata.dpi == pytest.approx((100, 200), abs=0.1)


def save_png_with_chunk(path, color, chunk_type, data):
    Image.new("RGB" if isinstance(color, tuple) else "L", (16, 16), color).save(path)
    plain = path.read_bytes()
    path.write_bytes(plain[:33] + encode_chunk(chunk_type, data) + plain[33:])
    return path


def read_displayed_color(path):
    """Return the first pixel in sRGB, as LittleCMS converts it through the embedded profile."""
    image = Image.open(path)
    if profile := image.info.get("icc_profile"):
        profiles = io.BytesIO(profile), io.BytesIO(SRGB)
        image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB")
    return image.convert("RGB").getpixel((0, 0))


P3_CHROMATICITIES = struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)
P3_RED = (234, 51, 35)  # sRGB's red, in Display P3


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("chunk_type", "data", "stored", "displayed"),
    [
        (b"gAMA", struct.pack(">I", 100_000), (55, 55, 55), (128, 128, 128)),
        (b"gAMA", struct.pack(">I", 100_000), 55, (128, 128, 128)),
        (b"cHRM", P3_CHROMATICITIES, P3_RED, (255, 0, 0)),
        (b"cICP", bytes([12, 13, 0, 1]), P3_RED, (255, 0, 0)),
        (b"cICP", bytes([9, 16, 0, 1]), (148, 148, 148), (255, 255, 255)),  # PQ's reference white
        (b"cICP", bytes([9, 18, 0, 1]), (191, 191, 191), (255, 255, 255)),  # HLG's
    ],
)
def test_png_color_chunk_is_kept_or_converted(
    tmp_path, suffix, chunk_type, data, stored, displayed
):
    source = save_png_with_chunk(tmp_path / "a.png", stored, chunk_type, data)
    result = copy_image(source, tmp_path / f"b{suffix}")
    assert read_displayed_color(result) == pytest.approx(displayed, abs=5)
    if suffix == ".png":
        assert read_chunks(io.BytesIO(result.read_bytes()), {chunk_type}) == {chunk_type: data}


def test_gamma_that_means_srgb_gets_no_profile(tmp_path):
    source = save_png_with_chunk(tmp_path / "a.png", P3_RED, b"gAMA", struct.pack(">I", 45455))
    assert read_raster(source).metadata.icc_profile is None


@pytest.mark.parametrize("name", ["still.avif", "animated.avif", "still.heic"])
def test_nclx_is_converted(tmp_path, name):
    image, source = Image.new("RGB", (16, 16), P3_RED), tmp_path / name
    if name.endswith(".heic"):
        pillow_heif.from_pillow(image).save(source, color_primaries=12, transfer_characteristics=13)
    else:
        image.save(source, save_all=True, append_images=[image] * name.startswith("animated"))
        assert read_raster(source).metadata.icc_profile is None
        source.write_bytes(source.read_bytes().replace(b"nclx\0\1", b"nclx\0\x0c"))
    result = copy_image(source, tmp_path / "b.png")
    assert b"cICP\x0c\x0d\0\1" in result.read_bytes()
    assert read_displayed_color(result) == pytest.approx((255, 0, 0), abs=16)


def test_adobe_rgb_declared_in_exif_gets_a_profile(tmp_path):
    exif = Image.Exif()
    exif[IFD.Exif] = {Tag.ColorSpace: 0xFFFF, IFD.Interop: {1: "R03"}}
    Image.new("RGB", (8, 8), (144, 255, 60)).save(tmp_path / "a.png", exif=exif)
    result = copy_image(tmp_path / "a.png", tmp_path / "b.png")
    assert read_displayed_color(result) == pytest.approx((0, 255, 0), abs=8)


@pytest.mark.parametrize(
    ("color_space", "color_count", "extra_samples", "kept_channels"),
    [
        ("srgb", 3, [0], [0, 1, 2]),
        ("srgb", 3, [2], [0, 1, 2, 3]),
        ("srgb", 3, [0, 2, 0], [0, 1, 2, 4]),
        ("b-w", 1, [0], [0]),
        ("cmyk", 4, [0], [0, 1, 2, 3]),
    ],
)
def test_only_a_tiff_channel_marked_as_alpha_is_alpha(
    tmp_path, color_space, color_count, extra_samples, kept_channels
):
    pixels = make_noise((8, 8, color_count + len(extra_samples)))
    data = pyvips.Image.new_from_array(pixels, interpretation=color_space).tiffsave_buffer()
    tiff = tifftools.read_tiff(io.BytesIO(data))
    tiff["ifds"][0]["tags"][Tag.ExtraSamples] = {"datatype": 3, "data": extra_samples}
    tifftools.write_tiff(tiff, tmp_path / "a.tif")
    assert np.array_equal(read_raster(tmp_path / "a.tif").pixels, pixels[..., kept_channels])
    assert read_header(tmp_path / "a.tif").spare_channel_count == extra_samples.count(0)


def test_heic_is_read_upright_with_its_metadata(tmp_path):
    stored = np.zeros((64, 96, 3), np.uint8)
    stored[:, :48] = 255
    heif = pillow_heif.from_pillow(Image.fromarray(stored))
    heif.save(tmp_path / "a.jpg", exif=make_camera_exif(6), icc_profile=SRGB)  # a misleading suffix
    header = read_header(tmp_path / "a.jpg")
    result = Image.open(copy_image(tmp_path / "a.jpg", tmp_path / "b.png"))
    assert result.size == (header.width, header.height) == (64, 96)
    assert np.allclose(result, np.rot90(stored, -1), atol=20)
    assert result.info["icc_profile"] == SRGB
    assert result.getexif()[Tag.Make] == "Maker (test)"
    assert Tag.Orientation not in result.getexif()


def test_10_bit_heic_is_read_as_16_bit(tmp_path):
    pixels = np.full((64, 64, 3), 30_000, np.uint16)
    pillow_heif.from_bytes("RGB;16", (64, 64), pixels.tobytes()).save(tmp_path / "a.heic")
    actual = read_raster(tmp_path / "a.heic").pixels
    assert actual.dtype == np.uint16
    assert np.allclose(actual, pixels, atol=200)


def test_raw_file_is_not_mistaken_for_its_thumbnail(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.NEF", "TIFF")
    with pytest.raises(ValueError, match="camera raw"):
        read_raster(tmp_path / "a.NEF")
