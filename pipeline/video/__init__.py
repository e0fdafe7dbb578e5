"""Video inpainting: copy the background from the frames that show it, and generate the rest."""

from .frames import Patch, VideoFrame, copy_as_float
from .window import inpaint_video

__all__ = ["Patch", "VideoFrame", "copy_as_float", "inpaint_video"]
