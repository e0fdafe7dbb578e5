"""Encoding filled frames as a video with the source's timing, rotation, color tags and audio."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.video.frame import PictureType
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc, VideoReformatter

from ..provenance import Provenance, append_video_provenance
from .frames import Clip, FilledFrame
from .video_decoding import (
    convert_rational,
    get_bit_depth,
    get_display_matrix,
    get_frame_rate,
    get_rgb_format,
    get_video_stream,
    has_alpha,
    open_container,
    rotate_upright,
)

MUXERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".webm": "webm", ".mkv": "matroska"}
OUTPUT_SUFFIXES = tuple(MUXERS)
# Near the limit of what can be seen. Short lookaheads keep the encoders' memory small.
ENCODER_OPTIONS = {
    "libx264": {"crf": "16", "preset": "veryfast"},
    "libx265": {"crf": "16", "preset": "veryfast", "x265-params": "log-level=none"},
    "libvpx-vp9": {"crf": "18", "b": "0", "cpu-used": "4", "row-mt": "1", "lag-in-frames": "8"},
    "prores_ks": {},
    "ffv1": {"level": "3"},
}
# What every player of the container decodes, and the encoder for other audio.
AUDIO_CODECS = {
    "mp4": ("aac", "mp3", "ac3", "eac3", "alac", "opus", "flac"),
    "webm": ("opus", "vorbis"),
}
AUDIO_BITS_PER_CHANNEL = 96_000
MATRIX_RGB, MATRIX_BT709 = 0, 1  # FFmpeg's AVColorSpace
ANIMATION_TIME_BASE = Fraction(1, 1000)


@dataclass(frozen=True)
class Encoding:
    codec: str
    pixel_format: av.VideoFormat


def write_video(
    clip: Clip, frames: Iterator[FilledFrame], path: Path, provenance: Provenance
) -> list[str]:
    """Returns the names of what the format could not keep."""
    first, muxer = next(frames), MUXERS[path.suffix.lower()]
    options = {"movflags": "+faststart"} if muxer in ("mp4", "mov") else {}
    with ExitStack() as stack:
        source = stack.enter_context(open_container(clip.path)) if clip.is_video else None
        output = stack.enter_context(av.open(str(path.absolute()), "w", muxer, options))
        encoder = VideoEncoder(output, muxer, source, first)
        copier = StreamCopier(source, output, muxer)
        for frame in chain([first], frames):
            copier.copy_packets(until=frame.source.time)
            encoder.encode_frame(frame)
        encoder.flush()
        copier.copy_packets(until=None)
    append_video_provenance(path, muxer in ("webm", "matroska"), provenance)
    return encoder.lost_features + copier.lost_features


def _select_encoding(
    muxer: str, source_codec: str | None, source: av.VideoFormat, size: tuple[int, int]
) -> Encoding:
    is_deep, is_transparent = get_bit_depth(source) > 8, has_alpha(source)
    is_yuv = source.name.startswith("yuv")
    if muxer == "matroska":
        name = source.name.replace("yuvj", "yuv")
        if name not in {each.name for each in av.Codec("ffv1", "w").video_formats or ()}:
            name = (("bgr0", "gbrp16le"), ("bgra", "gbrap16le"))[is_transparent][is_deep]
        return Encoding("ffv1", av.VideoFormat(name))
    if muxer == "mov" and (is_transparent or source_codec == "prores"):
        chroma = "a444" if is_transparent else "422" if "422" in source.name else "444"
        return Encoding("prores_ks", av.VideoFormat(f"yuv{chroma}p10le"))
    if muxer == "webm":
        return Encoding("libvpx-vp9", av.VideoFormat("yuva420p" if is_transparent else "yuv420p"))
    # 4:2:0 plays everywhere, but H.264 and HEVC have it only for even sizes.
    chroma = source.name.lstrip("yuvaj")[:3] if is_yuv else "420"
    chroma = "444" if size[0] % 2 or size[1] % 2 else chroma if chroma in ("422", "444") else "420"
    if is_deep:
        return Encoding("libx265", av.VideoFormat(f"yuv{chroma}p10le"))
    return Encoding("libx264", av.VideoFormat(f"yuv{chroma}p"))


class VideoEncoder:
    """The video stream of the result."""

    def __init__(
        self, output: OutputContainer, muxer: str, source: InputContainer | None, first: FilledFrame
    ) -> None:
        self._output, self._reformatter = output, VideoReformatter()
        self._durations: dict[int | None, int] = {}
        template = first.source.stored or _convert_to_frame(first)
        source_stream = source and get_video_stream(source)
        encoding = _select_encoding(
            muxer,
            source_stream and source_stream.cctx.name,
            template.format,
            (template.width, template.height),
        )
        rate = get_frame_rate(source_stream) if source_stream else 1 / first.source.duration
        self._time_base = (
            convert_rational(source_stream.time_base) if source_stream else ANIMATION_TIME_BASE
        )
        stream = output.add_stream(encoding.codec, rate, ENCODER_OPTIONS[encoding.codec])
        assert isinstance(stream, av.VideoStream)
        self._stream, context = stream, stream.cctx
        context.width, context.height = template.width, template.height
        context.pix_fmt = encoding.pixel_format.name
        context.time_base = stream.time_base = self._time_base
        if encoding.codec == "libx265":
            context.codec_tag = "hvc1"  # Apple's players refuse the default
        stream.set_display_matrix(get_display_matrix(template))
        self._set_color_tags(template, encoding.pixel_format)
        if source and source_stream:
            output.metadata.update(source.metadata)
            if source_stream.sample_aspect_ratio:
                context.sample_aspect_ratio = source_stream.sample_aspect_ratio

        bit_depth = get_bit_depth(template.format)
        features = {
            "transparency": has_alpha(template.format) and not has_alpha(encoding.pixel_format),
            f"{bit_depth}-bit depth": bit_depth > get_bit_depth(encoding.pixel_format),
        }
        self.lost_features = [name for name, is_lost in features.items() if is_lost]

    def _set_color_tags(self, template: av.VideoFrame, pixel_format: av.VideoFormat) -> None:
        context = self._stream.cctx
        context.color_primaries, context.color_trc = template.color_primaries, template.color_trc
        if pixel_format.is_rgb:
            context.colorspace, context.color_range = MATRIX_RGB, ColorRange.JPEG
        elif template.format.is_rgb or template.format.has_palette:
            context.colorspace, context.color_range = MATRIX_BT709, ColorRange.MPEG
            if template.color_primaries == ColorPrimaries.UNSPECIFIED:
                context.color_primaries = ColorPrimaries.BT709
                context.color_trc = ColorTrc.IEC61966_2_1
        else:
            context.colorspace, context.color_range = template.colorspace, template.color_range
            context.chroma_sample_location = template.chroma_location

    def encode_frame(self, filled: FilledFrame) -> None:
        context, stored = self._stream.cctx, filled.source.stored
        frame = self._reformatter.reformat(
            _convert_to_frame(filled),
            context.width,
            context.height,
            context.pix_fmt,
            dst_colorspace=context.colorspace,
            dst_color_range=context.color_range or ColorRange.MPEG,
        )
        if stored:
            _restore_unchanged_samples(frame, stored, _undo_rotation(filled.is_changed, stored))
        frame.pts, frame.time_base = round(filled.source.time / self._time_base), self._time_base
        frame.pict_type = PictureType.NONE
        self._durations[frame.pts] = round(filled.source.duration / self._time_base)
        self._mux(self._stream.encode(frame))

    def flush(self) -> None:
        self._mux(self._stream.encode(None))

    def _mux(self, packets: list[av.Packet[Any]]) -> None:
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts, packet.duration)
            self._output.mux(packet)


def _undo_rotation(upright: np.ndarray, stored: av.VideoFrame) -> np.ndarray:
    pixels = np.empty((stored.height, stored.width, *upright.shape[2:]), upright.dtype)
    rotate_upright(pixels, stored)[:] = upright
    return pixels


def _convert_to_frame(filled: FilledFrame) -> av.VideoFrame:
    pixels, stored = filled.raster.pixels, filled.source.stored
    pixels = _undo_rotation(pixels, stored) if stored else np.ascontiguousarray(pixels)
    name = get_rgb_format(filled.raster.has_alpha, pixels.dtype == np.uint16)
    return av.VideoFrame.from_ndarray(pixels, name)


def _restore_unchanged_samples(
    frame: av.VideoFrame, stored: av.VideoFrame, is_changed: np.ndarray
) -> None:
    """Copy the source's YUV samples outside the hole, which a trip through RGB would alter."""
    layouts = {
        (each.format.name.replace("yuvj", "yuv"), each.width, each.height)
        for each in (frame, stored)
    }
    if len(layouts) > 1 or not frame.format.name.startswith(("yuv", "gray", "gbr")):
        return
    dtype = np.uint16 if get_bit_depth(frame.format) > 8 else np.uint8
    for planes in zip(frame.planes, stored.planes, strict=True):
        height, width = planes[0].height, planes[0].width
        new, old = (np.frombuffer(each, dtype).reshape(height, -1)[:, :width] for each in planes)
        # A chroma sample changes only if all the pixels that share it do.
        y_step, x_step = round(frame.height / height), round(frame.width / width)
        is_kept = np.zeros((height, width), bool)
        for y, x in np.ndindex(y_step, x_step):
            part = is_changed[y::y_step, x::x_step]
            is_kept[: part.shape[0], : part.shape[1]] |= ~part
        np.copyto(new, old, where=is_kept)


class StreamCopier:
    """Carries audio and subtitles over, and encodes audio that the container cannot hold.

    Cover pictures and data tracks are left out: they can still show the removed object.
    """

    def __init__(self, source: InputContainer | None, output: OutputContainer, muxer: str) -> None:
        self._output, self.lost_features = output, []
        self._streams: dict[int, Any] = {}
        self._encoded: set[int] = set()
        self._packets: Iterator[av.Packet[Any]] = iter(())
        if not source:
            return
        for stream in (*source.streams.audio, *source.streams.subtitles):
            name = stream.cctx.codec.canonical_name if stream.cctx else "unknown"
            is_audio = stream.type == "audio" and name != "unknown"
            codecs = AUDIO_CODECS.get(muxer) if is_audio else None
            if name in (codecs or _list_codecs(output, muxer)):
                copy = output.add_stream_from_template(stream)
            elif isinstance(stream, av.AudioStream) and is_audio:
                copy = _add_audio_encoder(stream, output, muxer)
                self._encoded.add(stream.index)
            else:
                self.lost_features.append(f"its {name} {stream.type} track")
                continue
            copy.metadata.update(stream.metadata)
            copy.disposition = stream.disposition
            self._streams[stream.index] = copy
        if self._streams:
            self._packets = source.demux([source.streams[index] for index in self._streams])

    def copy_packets(self, until: Fraction | None) -> None:
        """Copy up to the first packet after `until` seconds, or else to the end."""
        for packet in self._packets:
            assert packet.stream is not None
            index = packet.stream.index
            time = (packet.pts or 0) * convert_rational(packet.stream.time_base)
            stream = self._streams[index]
            if index in self._encoded:
                for frame in packet.decode():
                    self._output.mux(stream.encode(frame))
                if not packet.size:
                    self._output.mux(stream.encode(None))
            elif packet.size:
                packet.stream = stream
                self._output.mux(packet)
            if until is not None and time > until:
                return


def _list_codecs(output: OutputContainer, muxer: str) -> set[str]:
    # FFmpeg lists these for MOV, and then refuses to write them.
    return output.supported_codecs - ({"opus", "flac", "vorbis"} if muxer == "mov" else set())


def _add_audio_encoder(
    stream: av.AudioStream, output: OutputContainer, muxer: str
) -> av.AudioStream:
    channel_count = stream.cctx.layout.nb_channels
    encoder = output.add_stream("libopus" if muxer == "webm" else "aac", 48_000)
    assert isinstance(encoder, av.AudioStream)
    encoder.cctx.layout = {6: "5.1", 8: "7.1"}.get(channel_count, f"{channel_count}c")
    encoder.cctx.bit_rate = AUDIO_BITS_PER_CHANNEL * channel_count
    return encoder
