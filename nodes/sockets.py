"""The inpainter's socket type, and conversions to and from ComfyUI's tensor layouts."""

from comfy import model_management  # pyright: ignore[reportMissingImports]
from comfy_api.latest import io  # pyright: ignore[reportMissingImports]
from torch import Tensor

CATEGORY = "image/progressive inpaint"
InpainterSocket = io.Custom("PROGRESSIVE_INPAINTER")


def from_comfy_image(image: Tensor, name: str = "image") -> Tensor:
    """View an IMAGE (B, H, W, C) as (B, C, H, W)."""
    if image.ndim != 4 or not 1 <= image.shape[-1] <= 4:
        raise ValueError(
            f"{name} must be [batch, height, width, 1 to 4 channels], got {list(image.shape)}"
        )
    return image.movedim(-1, 1)


def to_comfy_image(image: Tensor) -> Tensor:
    """Make an IMAGE (B, H, W, C) from (B, C, H, W)."""
    return _to_intermediate(image.movedim(1, -1))


def to_comfy_mask(mask: Tensor) -> Tensor:
    """Make a MASK (B, H, W) from (B, 1, H, W)."""
    return _to_intermediate(mask[:, 0])


def _to_intermediate(tensor: Tensor) -> Tensor:
    device, dtype = model_management.intermediate_device(), model_management.intermediate_dtype()
    return tensor.to(device, dtype).contiguous()
