"""The Crop for Inpaint and Stitch Inpainted Crops nodes."""

from itertools import islice

from comfy import model_management  # pyright: ignore[reportMissingImports]
from comfy_api.latest import io, ui  # pyright: ignore[reportMissingImports]
from torch import Tensor

from ..pipeline import stitching
from ..pipeline.config import PipelineConfig
from ..pipeline.inpainter import BYTES_PER_CHUNK_ELEMENT, BYTES_PER_CROP_PIXEL
from ..pipeline.resampling import resize
from ..pipeline.stitching import CropLayout
from ..pipeline.validation import MAX_GROW
from . import masks
from .managed import ManagedInpainter
from .progress import ProgressReporter
from .sockets import CATEGORY, InpainterSocket, from_comfy_image, to_comfy_image, to_comfy_mask

LayoutSocket = io.Custom("PROGRESSIVE_INPAINT_LAYOUT")


class CropForInpaint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ProgressiveInpaintCrop",
            display_name="Crop for Inpaint",
            category=CATEGORY,
            description="Cuts out each masked region with its surroundings, at a size that suits "
            "a diffusion model, LaMa or any other inpainter.",
            search_aliases=["inpaint crop", "crop and stitch", "only masked", "detailer"],
            inputs=[
                io.Image.Input("image", tooltip="An image or a batch, of any size."),
                io.Mask.Input("mask", tooltip="What to inpaint: values above 0.1 count."),
                io.Int.Input(
                    "size",
                    default=1024,
                    min=stitching.MIN_SIZE,
                    max=stitching.MAX_SIZE,
                    step=stitching.SIZE_MULTIPLE,
                    tooltip="The longer side of each crop: 1024 for SDXL and Flux, 512 for SD 1.5, "
                    "LaMa and MAT.",
                ),
                io.Float.Input(
                    "context",
                    default=1.5,
                    min=0.0,
                    max=stitching.MAX_CONTEXT,
                    step=0.1,
                    tooltip="The least margin around a hole, in multiples of half its thickness. "
                    "More shows the model more of the scene, at a lower resolution.",
                ),
                masks.make_grow_input(),
                io.Int.Input(
                    "feather",
                    default=0,
                    min=0,
                    max=MAX_GROW,
                    tooltip="Fades the crop's mask outward over this many image pixels, for "
                    "samplers that take soft masks. Stitch replaces that ring too.",
                ),
                masks.make_merge_masks_input(),
                InpainterSocket.Input(
                    "inpainter",
                    optional=True,
                    tooltip="Removes the object from the crops first, so that a sampler refines "
                    "the background instead of repainting the object.",
                ),
            ],
            outputs=[
                LayoutSocket.Output(
                    display_name="layout", tooltip="Connect to Stitch Inpainted Crops."
                ),
                io.Image.Output(
                    display_name="crops",
                    is_output_list=True,
                    tooltip="A list with one image for each region. The next nodes run once each.",
                ),
                io.Mask.Output(
                    display_name="masks", is_output_list=True, tooltip="The mask of each crop."
                ),
            ],
            hidden=masks.HIDDEN_INPUTS,
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        image: Tensor,
        mask: Tensor,
        size: int,
        context: float,
        grow: int,
        feather: int,
        merge_masks: bool = False,
        inpainter: ManagedInpainter | None = None,
    ) -> io.NodeOutput:
        image = from_comfy_image(image)
        with masks.suggest_invert_node():
            crops, crop_masks, layout = stitching.crop_for_inpaint(
                image,
                mask,
                size=size,
                context=context,
                grow=grow,
                feather=feather,
                merge_masks=merge_masks,
                inpainter=inpainter and inpainter.load_to_device(image),
                observer=ProgressReporter(),
            )
        if crops:
            sizes = dict.fromkeys(f"{crop.shape[3]}x{crop.shape[2]}" for crop in crops)
            status = f"{len(crops)} {'crop' if len(crops) == 1 else 'crops'} of {', '.join(sizes)}."
        else:
            # ComfyUI cannot run a node on an empty list. Stitch discards this placeholder.
            status = masks.describe_empty_mask(cls.hidden)
            crops = [resize(image[0], (size, size), image.device).clamp(0, 1)[None]]
            crop_masks = [image.new_zeros(1, 1, size, size)]
        return io.NodeOutput(
            layout,
            [to_comfy_image(crop) for crop in crops],
            [to_comfy_mask(crop_mask) for crop_mask in crop_masks],
            ui=ui.PreviewText(status),
        )


class StitchCrops(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ProgressiveInpaintStitch",
            display_name="Stitch Inpainted Crops",
            category=CATEGORY,
            description="Puts inpainted crops back into the image, without their tint and with "
            "the image's own detail and grain.",
            search_aliases=["inpaint stitch", "crop and stitch", "uncrop", "color match", "paste"],
            inputs=[
                LayoutSocket.Input("layout", tooltip="From Crop for Inpaint."),
                io.Image.Input(
                    "crops",
                    lazy=True,
                    tooltip="The inpainted crops in their order, at any size of the same aspect.",
                ),
                io.Boolean.Input(
                    "detail",
                    default=True,
                    tooltip="Adds the detail and grain that the crops lack, from the image itself. "
                    "Off only resizes them.",
                ),
                io.Image.Input(
                    "image",
                    optional=True,
                    tooltip="Receives the crops instead of the image that was cropped. It must "
                    "have the same size.",
                ),
            ],
            outputs=[
                io.Image.Output(
                    display_name="image",
                    is_output_list=True,
                    tooltip="One image for each that was cropped. Pixels outside the mask output "
                    "are the input's.",
                ),
                io.Mask.Output(
                    display_name="mask", is_output_list=True, tooltip="The pixels that changed."
                ),
            ],
            is_input_list=True,
            has_intermediate_output=True,
        )

    @classmethod
    def check_lazy_status(cls, layout: list[CropLayout], **_: object) -> list[str]:
        """Skip the other inpainter if nothing is masked."""
        return ["crops"] if any(each.crop_count for each in layout) else []

    @classmethod
    def execute(
        cls,
        layout: list[CropLayout],
        crops: list[Tensor | None],
        detail: list[bool],
        image: list[Tensor] | None = None,
    ) -> io.NodeOutput:
        """There are several layouts if Crop for Inpaint itself ran on a list."""
        if image and len(image) not in (1, len(layout)):
            raise ValueError(f"Give one image for each layout: got {len(image)} for {len(layout)}")
        guides = [
            crop
            for batch in crops
            if batch is not None
            for crop in from_comfy_image(batch, "crops").split(1)
        ]
        counts = [max(1, each.crop_count) for each in layout]  # including placeholders
        if any(each.crop_count for each in layout):
            stitching.check_crop_count(len(guides), sum(counts))
        device, remaining = model_management.get_torch_device(), iter(guides)
        model_management.free_memory(max(map(_estimate_memory_bytes, layout)), device)
        results = [
            stitching.stitch_crops(
                each,
                list(islice(remaining, count))[: each.crop_count],
                image=from_comfy_image(image[index % len(image)]) if image else None,
                detail=detail[index % len(detail)],
                device=device,
                observer=ProgressReporter(),
            )
            for index, (each, count) in enumerate(zip(layout, counts, strict=True))
        ]
        status = masks.describe_filled_pixels([x for result in results for x in result.mask])
        return io.NodeOutput(
            [to_comfy_image(result.image) for result in results],
            [to_comfy_mask(result.mask) for result in results],
            ui=ui.PreviewText(status or masks.UNCHANGED_STATUS),
        )


def _estimate_memory_bytes(layout: CropLayout) -> int:
    """A guide with finer bands of its own needs about three times a fill's copies of a crop."""
    sizes = (region.holes.weights.size for regions in layout.regions for region in regions)
    chunk_bytes = PipelineConfig().for_accelerator().chunk_elements * BYTES_PER_CHUNK_ELEMENT
    return 3 * BYTES_PER_CROP_PIXEL * max(sizes, default=0) + chunk_bytes
