"""An inpainter whose weights ComfyUI moves on and off the compute device."""

from pathlib import Path

from comfy import model_management, model_patcher  # pyright: ignore[reportMissingImports]
from torch import Tensor

from ..models.external import ExternalGenerator
from ..pipeline.inpainter import Inpainter


class ManagedInpainter:
    """The value of a PROGRESSIVE_INPAINTER link. ComfyUI finds it by its `patcher` attribute."""

    def __init__(self, path: Path, precision: str, inpaint_model: object = None) -> None:
        device = model_management.get_torch_device()
        generator = None
        if inpaint_model is not None:
            generator = ExternalGenerator.from_shared_model(inpaint_model)
        self._inpainter = Inpainter.from_file(path, device, precision, generator)
        # Looked up on each use: ComfyUI rebinds this name when dynamic VRAM is on.
        self.patcher = model_patcher.CoreModelPatcher(
            self._inpainter.networks,
            load_device=device,
            offload_device=model_management.unet_offload_device(),
        )

    def load_to_device(self, image: Tensor) -> Inpainter:
        """Have ComfyUI load the weights and reserve memory for `image` (B, C, H, W)."""
        memory_required = self._inpainter.estimate_memory_bytes(*image.shape[-2:])
        if image.device == self.patcher.load_device:
            # Under --gpu-only the results stay there too: an image and up to two masks a frame.
            memory_required += image.nbytes + 2 * image[:, :1].nbytes
        # Plain torch layers cannot run while partly offloaded, hence the full load.
        model_management.load_models_gpu(
            [self.patcher], memory_required=memory_required, force_full_load=True
        )
        if model_management.vram_state == model_management.VRAMState.NO_VRAM:
            # --novram overrides force_full_load and leaves the weights on the offload device.
            # The patcher still accounts for them, so ComfyUI can offload them again.
            self.patcher.patch_model(self.patcher.load_device)
        return self._inpainter
