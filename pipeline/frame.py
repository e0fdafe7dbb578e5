"""The order of the pipeline's stages."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from ..models.config import GeneratorDescriptor
from .coarse_fill import predict_coarse_fill
from .compositing import Canvas
from .config import PipelineConfig
from .crop_planning import CropPlan, plan_crops
from .crops import CropTask, batch_tasks, composite_crops, extract_crops, get_target_box
from .finishing import finish_fill
from .flat_fill import fill_flat_holes
from .guide import fill_from_guide, plan_guided_tasks
from .marks import find_detached_marks
from .networks import Networks
from .upsampling import upsample_fill


@dataclass(frozen=True)
class InpaintOptions:
    config: PipelineConfig
    seed: int
    detail: bool


def inpaint_frames(
    networks: Networks,
    canvases: list[Canvas],
    options: InpaintOptions,
    report_progress: Callable[[float], None],
) -> dict[Canvas, list[Tensor]]:
    """Fill `canvases` in place. Return the levels of each one's last crop, coarse to fine."""
    config, device = options.config, networks.get_device()
    model = networks.get_fill_model(config, options.detail)
    descriptor = networks.generator.config.descriptor
    guided = [
        task for x in canvases if x.guide is not None for task in plan_guided_tasks(x, config)
    ]
    unguided = [canvas for canvas in canvases if canvas.guide is None]
    batches = batch_tasks(_plan_tasks(descriptor, unguided, config), config)
    levels = {}
    for index, task in enumerate(guided):
        report_progress(index / len(guided))
        levels[task.canvas] = fill_from_guide(task, config, options.seed, options.detail, device)
    for index, tasks in enumerate(batches):
        report_progress(index / len(batches))
        crops, scale = extract_crops(tasks, device), tasks[0].crop.scale
        coarse = crops.downsample(scale)
        fill = predict_coarse_fill(model, coarse, options.seed)
        report_progress((index + 0.7) / len(batches))
        if options.detail and scale > 1:
            image = upsample_fill(fill, coarse, crops.image, config, options.seed)
        else:
            image = F.interpolate(fill.image, scale_factor=scale, mode="bicubic")
        composite_crops(tasks, finish_fill(image[..., *get_target_box(tasks)], crops, coarse.image))
        for position, task in enumerate(tasks):
            levels[task.canvas] = [level[position, None] for level in fill.levels]
    return levels


def _plan_tasks(
    descriptor: GeneratorDescriptor, canvases: list[Canvas], config: PipelineConfig
) -> Iterator[CropTask]:
    """Avoid detached marks, fill flat holes, and plan the rest. Equal frames share one plan."""
    plans: dict[tuple, CropPlan] = {}
    for canvas in canvases:
        if (marks := find_detached_marks(canvas.image, canvas.holes)) is not None:
            canvas.avoid(marks)
        is_flat = fill_flat_holes(canvas, config.flat_tolerance)
        if is_flat.all():
            continue
        key = canvas.holes, is_flat.tobytes()
        if key not in plans:
            plans[key] = plan_crops(canvas.holes.components.select(~is_flat), config, descriptor)
        yield from (CropTask(canvas, crop, plans[key].labels) for crop in plans[key].crops)
