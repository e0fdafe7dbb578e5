"""The Load Progressive Inpainter node."""

from comfy_api.latest import io  # pyright: ignore[reportMissingImports]

from ..pipeline.device import PRECISIONS
from .managed import ManagedInpainter
from .paths import BUNDLED_NAME, get_checkpoint_path, list_checkpoint_names
from .sockets import CATEGORY, InpainterSocket


class LoadInpainter(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ProgressiveInpaintLoad",
            display_name="Load Progressive Inpainter",
            category=CATEGORY,
            description="Loads the model for Multi-scale Inpaint and Confidence Map.",
            search_aliases=["object remover model", "inpaint model loader", "watermark remover"],
            inputs=[
                io.Combo.Input(
                    "checkpoint",
                    options=list_checkpoint_names(),
                    default=BUNDLED_NAME,
                    tooltip="'bundled' comes with the pack. Your own checkpoints, and LaMa or MAT "
                    "as .safetensors, go in models/progressive_inpaint.",
                ),
                io.Combo.Input(
                    "precision",
                    options=list(PRECISIONS),
                    default="auto",
                    tooltip="The number format that the model computes in. 'auto' picks the "
                    "fastest one known to match fp32 on this kind of device.",
                ),
                io.Custom("INPAINT_MODEL").Input(
                    "inpaint_model",
                    optional=True,
                    tooltip="LaMa or MAT from Load Inpaint Model (comfyui-inpaint-nodes). It draws "
                    "the fill in place of the checkpoint's generator.",
                ),
            ],
            outputs=[
                InpainterSocket.Output(
                    display_name="inpainter",
                    tooltip="Connect to Multi-scale Inpaint, Confidence Map or Crop for Inpaint.",
                )
            ],
        )

    @classmethod
    def fingerprint_inputs(
        cls, checkpoint: str | None = None, precision: str | None = None, **_: object
    ) -> str | float:
        """Change whenever the file does, so that a checkpoint trained further is read again."""
        if checkpoint is None:
            # ComfyUI does not pass linked inputs here. NaN always counts as changed.
            return float("nan")
        file_stat = get_checkpoint_path(checkpoint).stat()
        return f"{file_stat.st_size} {file_stat.st_mtime_ns}"

    @classmethod
    def execute(
        cls, checkpoint: str, precision: str, inpaint_model: object = None
    ) -> io.NodeOutput:
        path = get_checkpoint_path(checkpoint)
        return io.NodeOutput(ManagedInpainter(path, precision, inpaint_model))
