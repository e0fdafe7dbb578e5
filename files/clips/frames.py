"""What the readers and writers of clips exchange."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from ..raster import Raster


@dataclass(frozen=True)
class ClipFrame:
    """All that a result inherits from a frame besides its upright pixels."""

    time: Fraction  # in seconds
    duration: Fraction
    stored: av.VideoFrame | None = None  # a video's frame in its own pixel format, not rotated


class FilledFrame(NamedTuple):
    source: ClipFrame
    raster: Raster  # RGB or RGBA, in uint8 or uint16
    is_changed: np.ndarray  # (H,W) bool


@dataclass(frozen=True)
class Clip:
    path: Path
    frame_count: int
    read_frames: Callable[[], Iterator[tuple[ClipFrame, Raster]]]
    is_video: bool
    play_count: int = 0  # of an animation; 0 means forever
    has_audio: bool = False
