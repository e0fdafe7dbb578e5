"""The ComfyUI nodes. No other part of the project imports ComfyUI."""

from comfy_api.latest import ComfyExtension, io  # pyright: ignore[reportMissingImports]

from .confidence import ConfidenceMap
from .fill import MultiScaleInpaint
from .load import LoadInpainter
from .paths import copy_example_inputs, register_checkpoint_directory
from .stitch import CropForInpaint, StitchCrops


class Extension(ComfyExtension):
    """The return value of `comfy_entrypoint`."""

    async def on_load(self) -> None:
        register_checkpoint_directory()
        copy_example_inputs()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [LoadInpainter, MultiScaleInpaint, ConfidenceMap, CropForInpaint, StitchCrops]
