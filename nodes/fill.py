"""The Multi-scale Inpaint node."""

from comfy_api.latest import io, ui  # pyright: ignore[reportMissingImports]
from torch import Tensor

from ..pipeline.validation import QUALITIES
from . import masks
from .managed import ManagedInpainter
from .progress import ProgressReporter
from .sockets import CATEGORY, InpainterSocket, from_comfy_image, to_comfy_image, to_comfy_mask

# The frontend stores numbers as doubles, and serializes 2**64 - 1, the largest seed of ComfyUI's
# own nodes, as this value. ComfyUI rejects anything above the declared maximum.
SEED_WIDGET_MAX = 18_446_744_073_709_552_000


class MultiScaleInpaint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ProgressiveInpaintFill",
            display_name="Multi-scale Inpaint",
            category=CATEGORY,
            description="Removes what is masked and fills the gap from the rest of the image, "
            "at full resolution. Needs no prompt.",
            search_aliases=[
                "remove object",
                "remove watermark",
                "remove logo",
                "remove text",
                "remove person",
                "object removal",
                "magic eraser",
                "content-aware fill",
                "outpaint",
                "heal",
                "cleanup",
            ],
            inputs=[
                InpainterSocket.Input("inpainter", tooltip="From Load Progressive Inpainter."),
                io.Image.Input("image", tooltip="An image or a batch of frames, of any size."),
                io.Mask.Input(
                    "mask",
                    tooltip="What to remove: values above 0.1 are filled. Cover the object's "
                    "shadow too. One mask can serve a whole batch.",
                ),
                masks.make_grow_input(),
                io.Combo.Input(
                    "quality",
                    options=list(QUALITIES),
                    default="fast",
                    tooltip="'fast' makes one fill. 'best' makes three and keeps the part of each "
                    "that looks most real, in three to four times as long.",
                ),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=SEED_WIDGET_MAX,
                    control_after_generate=io.ControlAfterGenerate.fixed,
                    tooltip="Another seed varies the generator's noise and the copied texture.",
                ),
                io.Boolean.Input(
                    "detail",
                    default=True,
                    tooltip="Adds the detail and grain above the fill's resolution, from the image "
                    "itself. Turn it off for a smooth fill, such as a base for a diffusion pass.",
                ),
                io.Boolean.Input(
                    "steady",
                    default=False,
                    tooltip="Treats the batch as a video: copies the background from the frames "
                    "that show it, and holds the rest steady. Leave it off for unrelated images.",
                ),
                io.Image.Input(
                    "guide",
                    optional=True,
                    tooltip="The same image already filled by another tool, at any resolution. "
                    "It is kept, without its tint, and gets the detail that it lacks.",
                ),
                io.Mask.Input(
                    "avoid",
                    optional=True,
                    tooltip="Areas that must not be copied into the fill, such as faces or "
                    "lettering. The mask never grows into them.",
                ),
                masks.make_merge_masks_input(),
            ],
            outputs=[
                io.Image.Output(
                    display_name="image",
                    tooltip="The filled image. Pixels outside the mask output are the input's.",
                ),
                io.Mask.Output(
                    display_name="mask", tooltip="The pixels that changed: the mask after growth."
                ),
                io.Image.Output(
                    display_name="levels",
                    tooltip="A small strip for each image, showing the fill from coarse to fine.",
                ),
            ],
            hidden=masks.HIDDEN_INPUTS,
            has_intermediate_output=True,  # ComfyUI resends the status when the node is cached.
        )

    @classmethod
    def execute(
        cls,
        inpainter: ManagedInpainter,
        image: Tensor,
        mask: Tensor,
        grow: int,
        quality: str,
        seed: int,
        detail: bool,
        steady: bool,
        guide: Tensor | None = None,
        avoid: Tensor | None = None,
        merge_masks: bool = False,
    ) -> io.NodeOutput:
        image = from_comfy_image(image)
        with masks.suggest_invert_node():
            result = inpainter.load_to_device(image).inpaint(
                image,
                mask,
                guide=None if guide is None else from_comfy_image(guide, "guide"),
                avoid=avoid,
                grow=grow,
                quality=quality,
                seed=seed % 2**64,
                detail=detail,
                steady=steady,
                merge_masks=merge_masks,
                observer=ProgressReporter(),
            )
        status = masks.describe_filled_pixels(result.mask.unbind())
        return io.NodeOutput(
            to_comfy_image(result.image),
            to_comfy_mask(result.mask),
            to_comfy_image(result.levels),
            ui=ui.PreviewText(status or masks.describe_empty_mask(cls.hidden)),
        )
