"""The Confidence Map node."""

from comfy_api.latest import io, ui  # pyright: ignore[reportMissingImports]
from torch import Tensor

from ..pipeline.assessment import ConfidenceSummary, summarize_confidence
from ..pipeline.validation import MASK_THRESHOLD
from .managed import ManagedInpainter
from .progress import ProgressReporter
from .sockets import CATEGORY, InpainterSocket, from_comfy_image, to_comfy_image, to_comfy_mask


class ConfidenceMap(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ProgressiveInpaintConfidence",
            display_name="Confidence Map",
            category=CATEGORY,
            description="Shows where an image looks badly filled, whichever tool filled it. A "
            "guide to artefacts, not a forgery detector.",
            search_aliases=[
                "check inpaint",
                "find artefacts",
                "find artifacts",
                "heat map",
                "heatmap",
                "inpaint quality score",
            ],
            inputs=[
                InpainterSocket.Input("inpainter", tooltip="From Load Progressive Inpainter."),
                io.Image.Input("image", tooltip="The image or batch to check."),
                io.Float.Input(
                    "threshold",
                    default=0.5,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    tooltip="Pixels with less confidence than this are doubtful. Raise it to "
                    "mark more.",
                ),
                io.Mask.Input(
                    "mask",
                    optional=True,
                    tooltip="Limits 'doubtful' and the scores to this area, usually the mask "
                    "output of Multi-scale Inpaint. If it is empty, nothing is doubtful.",
                ),
                io.Boolean.Input(
                    "mask_only",
                    default=False,
                    optional=True,
                    tooltip="Check only the masked area, which is much faster on a large image. "
                    "The map is 1 elsewhere.",
                ),
                io.Boolean.Input(
                    "mask_is_fill",
                    default=False,
                    optional=True,
                    tooltip="Turn on if the mask is exactly what was filled, as the mask output "
                    "of Multi-scale Inpaint is. The scores are then far more reliable.",
                ),
            ],
            outputs=[
                io.Mask.Output(
                    display_name="confidence",
                    tooltip="1 (white) where the image looks real, 0 where it looks wrong.",
                ),
                io.Image.Output(
                    display_name="heatmap",
                    tooltip="The map over the image: blue looks real, orange is borderline, "
                    "yellow looks wrong.",
                ),
                io.Mask.Output(
                    display_name="doubtful",
                    tooltip="The pixels below the threshold, ready to be a second fill's mask.",
                ),
                io.Float.Output(
                    display_name="score",
                    tooltip="Mean confidence of the scored area; for a batch, its worst image's.",
                ),
                io.Float.Output(
                    display_name="scores",
                    is_output_list=True,
                    tooltip="A list with the score of each image, in batch order.",
                ),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls,
        inpainter: ManagedInpainter,
        image: Tensor,
        threshold: float,
        mask: Tensor | None = None,
        mask_only: bool = False,
        mask_is_fill: bool = False,
    ) -> io.NodeOutput:
        image = from_comfy_image(image)
        confidence = inpainter.load_to_device(image).confidence(
            image, ProgressReporter(), mask=mask, mask_only=mask_only, mask_is_fill=mask_is_fill
        )
        summary = summarize_confidence(image, confidence, mask, threshold)
        return io.NodeOutput(
            to_comfy_mask(confidence.expand_as(summary.doubtful)),
            to_comfy_image(summary.heatmap),
            to_comfy_mask(summary.doubtful),
            min(summary.scores),
            summary.scores,
            ui=ui.PreviewText(_format_status(summary, mask)),
        )


def _format_status(summary: ConfidenceSummary, mask: Tensor | None) -> str:
    score, image_count = min(summary.scores), len(summary.scores)
    status = f"Score {score:.2f}, {int(summary.doubtful.count_nonzero()):,} doubtful pixels."
    if image_count > 1:
        index = summary.scores.index(score)
        status += f" Image {index + 1} of {image_count} is the worst (batch index {index})."
    if mask is not None and mask.max() <= MASK_THRESHOLD:
        return f"Paint a mask, or disconnect it to check the whole image. {status}"
    return status
