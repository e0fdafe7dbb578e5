"""ICC profiles for color spaces that a file declares without one.

PNG declares them in cICP, gAMA and cHRM chunks, and AVIF and HEIC in an nclx box, whose code points
(ITU-T H.273) are those of cICP. JPEG, TIFF and WebP can only store a profile.
"""

import struct
from collections.abc import Callable, Mapping

import numpy as np

type TransferFunction = Callable[[np.ndarray], np.ndarray]  # from signal to linear light

COLOR_CHUNK_SIZES = {b"cICP": 4, b"sRGB": 1, b"gAMA": 4, b"cHRM": 32}
D65 = (0.3127, 0.3290)
D50_XYZ = np.array([0.9642, 1, 0.8249])
# The x and y of white, red, green and blue, as in cHRM.
SRGB_CHROMATICITIES = (*D65, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
CHROMATICITIES = {
    5: (*D65, 0.64, 0.33, 0.29, 0.60, 0.15, 0.06),  # BT.601, 625 lines
    6: (*D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),  # BT.601, 525 lines
    9: (*D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # DCI-P3
    12: (*D65, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # Display P3
}
ADOBE_RGB_CHUNKS = {
    b"gAMA": struct.pack(">I", 45471),
    b"cHRM": struct.pack(">8I", 31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000),
}
BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
CURVE_SIZE = 1024


def _linearize_srgb(signal: np.ndarray) -> np.ndarray:
    return np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _linearize_bt709(signal: np.ndarray) -> np.ndarray:
    return np.where(signal < 0.081, signal / 4.5, ((signal + 0.099) / 1.099) ** (1 / 0.45))


def _linearize_pq(signal: np.ndarray) -> np.ndarray:
    """BT.2100's PQ, with the reference white of 203 cd/m² at 1."""
    power = signal ** (1 / 78.84375)
    ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
    return ratio ** (1 / 0.1593017578125) * 10_000 / 203


def _linearize_hlg(signal: np.ndarray) -> np.ndarray:
    """BT.2100's HLG, with the reference white, a signal of 0.75, at 1."""
    highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal < 0.5, signal**2 / 3, highlights) / 0.26496


TRANSFER_FUNCTIONS: dict[int, TransferFunction] = {
    **dict.fromkeys((1, 6, 14, 15), _linearize_bt709),
    4: lambda signal: signal**2.2,
    5: lambda signal: signal**2.8,
    8: lambda signal: signal,
    16: _linearize_pq,
    18: _linearize_hlg,
}


def convert_nclx(nclx: Mapping[str, int] | None) -> dict[bytes, bytes]:
    """Return the cICP chunk for an nclx box, or no chunk for sRGB, which is the default."""
    if not nclx:
        return {}
    primaries, transfer = nclx["color_primaries"], nclx["transfer_characteristics"]
    unspecified = (0, 2)
    cicp = (
        1 if primaries in unspecified else primaries,
        13 if transfer in unspecified else transfer,
    )
    return {} if cicp == (1, 13) else {b"cICP": bytes([*cicp, 0, 1])}


def create_icc_profile(chunks: Mapping[bytes, bytes], is_grayscale: bool) -> bytes | None:
    """Return a profile equivalent to PNG color `chunks`, or None if they declare sRGB.

    An HDR curve clips at reference white. Viewers with HDR support use the profile's cicp tag.
    """
    signal = np.linspace(0, 1, CURVE_SIZE)
    chromaticities, curve = SRGB_CHROMATICITIES, _linearize_srgb(signal)
    if cicp := chunks.get(b"cICP"):
        chromaticities = CHROMATICITIES.get(cicp[0], chromaticities)
        curve = TRANSFER_FUNCTIONS.get(cicp[1], _linearize_srgb)(signal)
    elif b"sRGB" not in chunks:
        if b"cHRM" in chunks and all(values := struct.unpack(">8I", chunks[b"cHRM"])):
            chromaticities = tuple(value / 100_000 for value in values)
        if gamma := int.from_bytes(chunks.get(b"gAMA", b"")):
            curve = signal ** (100_000 / gamma)
    # Many encoders describe sRGB as gamma 2.2, whose curve differs from it by less than 0.01.
    has_srgb_curve = np.allclose(curve, _linearize_srgb(signal), atol=0.01)
    if has_srgb_curve and np.allclose(chromaticities, SRGB_CHROMATICITIES, atol=0.002):
        return None

    samples = (curve.clip(0, 1) * 65535).round().astype(">u2").tobytes()
    curve_tag = struct.pack(">4s4xI", b"curv", CURVE_SIZE) + samples
    tags = {b"desc": _encode_text("Source color space"), b"cprt": _encode_text("No copyright")}
    tags[b"wtpt"] = b"XYZ \0\0\0\0" + _encode_fixed_point(D50_XYZ)
    if is_grayscale:
        return _encode_profile(b"GRAY", tags | {b"kTRC": curve_tag})
    adaptation, colorants = _compute_colorants(chromaticities)
    tags[b"chad"] = b"sf32\0\0\0\0" + _encode_fixed_point(adaptation)
    for channel, colorant in zip((b"r", b"g", b"b"), colorants, strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + _encode_fixed_point(colorant)
        tags[channel + b"TRC"] = curve_tag
    if cicp:
        tags[b"cicp"] = b"cicp\0\0\0\0" + cicp
    return _encode_profile(b"RGB ", tags)


def _compute_colorants(chromaticities: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the Bradford adaptation to D50, and the adapted XYZ of red, green and blue as rows."""
    x, y = np.reshape(chromaticities, (4, 2)).T
    xyz = np.stack([x, y, 1 - x - y]) / y
    white, primaries = xyz[:, 0], xyz[:, 1:]
    gains = np.diag(BRADFORD @ D50_XYZ / (BRADFORD @ white))
    adaptation = np.linalg.solve(BRADFORD, gains @ BRADFORD)
    return adaptation, (adaptation @ (primaries * np.linalg.solve(primaries, white))).T


def _encode_fixed_point(values: np.ndarray) -> bytes:
    return (values * 65536).round().astype(">i4").tobytes()


def _encode_text(text: str) -> bytes:
    data = text.encode("utf-16-be")
    return struct.pack(">4s4xII4sII", b"mluc", 1, 12, b"enUS", len(data), 28) + data


def _encode_profile(color_space: bytes, tags: Mapping[bytes, bytes]) -> bytes:
    """Return an ICC 4.4 display profile: a 128-byte header, the tag table, then the tags."""
    data_offset = 128 + 4 + 12 * len(tags)
    table, data = struct.pack(">I", len(tags)), b""
    for signature, tag in tags.items():
        table += struct.pack(">4sII", signature, data_offset + len(data), len(tag))
        data += tag + bytes(-len(tag) % 4)
    header = struct.pack(
        ">I4xI4s4s4s6H4s28x12s48x",
        *(data_offset + len(data), 0x04400000, b"mntr", color_space, b"XYZ "),
        *(2000, 1, 1, 0, 0, 0),  # a fixed creation date keeps results reproducible
        *(b"acsp", _encode_fixed_point(D50_XYZ)),
    )
    return header + table + data
