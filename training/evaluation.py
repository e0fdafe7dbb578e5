"""The progressive paper's Table II for a checkpoint: L1, PSNR, SSIM and FID by hole fraction."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import timm
import torch
from einops import rearrange
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor, nn
from torchmetrics.functional import mean_absolute_error
from torchmetrics.functional.image import (
    peak_signal_noise_ratio,
    structural_similarity_index_measure,
)
from torchmetrics.image.fid import FrechetInceptionDistance

from ..files.images import read_rgb
from ..pipeline.inpainter import Inpainter
from .data.masks import draw_masks_with_fraction
from .data.sampling import SeededRng

HOLE_FRACTIONS = {"10-20 %": (0.1, 0.2), "30-40 %": (0.3, 0.4), "50-60 %": (0.5, 0.6)}
METHODS = {"network": False, "pipeline": True}  # the value of `detail`
FID_NETWORK = "inception_v3.tv_in1k"
FID_NOTE = f"FID uses timm's {FID_NETWORK}, so it is not comparable with published values."
PERFECT_PSNR = 100.0  # stands for infinity, so that one flat photo cannot swamp the mean
SHEET_PHOTOS = 6
SHEET_TILE = 192
GRAY = 0.5

type FeatureFunction = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Score:
    """Means over whole crops, as in the paper. `fid` needs a feature network and two photos."""

    holes: str
    method: str
    l1: float
    psnr: float
    ssim: float
    fid: float | None


@dataclass(frozen=True)
class Evaluation:
    photos: int
    scores: list[Score]
    sheet: Image.Image


def sample_crops(
    paths: Sequence[Path], size: int, count: int, skip: Callable[[str], None]
) -> Iterator[Tensor]:
    """Up to `count` center crops (1, 3, size, size), the same ones every time.

    `skip` is told of each file that cannot be read, and another file takes its place.
    """

    def read_crops() -> Iterator[Tensor]:
        for path in random.Random(0).sample(paths, len(paths)):
            try:
                photo = Image.fromarray(read_rgb(path, size))
            except ValueError as error:
                skip(str(error))
                continue
            square = np.array(ImageOps.fit(photo, (size, size), Image.Resampling.LANCZOS))
            yield rearrange(torch.from_numpy(square), "h w c -> 1 c h w") / 255

    return islice(read_crops(), count)


def load_inception_features(device: torch.device) -> FeatureFunction:
    """Maps images (B, 3, H, W) in 0..1 to Inception-v3's pooled features, on the CPU."""
    try:
        network = timm.create_model(FID_NETWORK, pretrained=True, num_classes=0)
    except Exception as error:  # the hub's client raises many unrelated kinds
        raise ValueError(
            f"could not download {FID_NETWORK} for FID. Check the connection, or add --no-fid"
        ) from error
    network.eval().to(device)

    def features(image: Tensor) -> Tensor:
        resized = nn.functional.interpolate(image, 299, mode="bilinear", antialias=True)
        return network(resized.to(device) * 2 - 1).cpu()

    return features


@torch.inference_mode()
def evaluate(
    inpainter: Inpainter, crops: Iterable[Tensor], features: FeatureFunction | None, seed: int = 0
) -> Evaluation:
    """Fill each crop (1, 3, S, S) under one mask of each fraction, with and without `detail`."""
    rng = SeededRng(seed)
    accumulators = {
        (holes, method): _MetricAccumulator() for holes in HOLE_FRACTIONS for method in METHODS
    }
    real, rows, count = [], [], 0
    for target in crops:
        count += 1
        real += [features(target)] if features else []
        row = {"original": target}
        for holes, (low, high) in HOLE_FRACTIONS.items():
            mask = draw_masks_with_fraction(1, target.shape[-1], low, high, rng)
            row[holes] = masked = target.masked_fill(mask > 0, GRAY)
            for method, detail in METHODS.items():
                fill = inpainter.inpaint(masked, mask, grow=0, seed=seed, detail=detail).image
                accumulators[holes, method].add(fill, target, features)
                row[f"{holes} {method}"] = fill
        rows += [row] if len(rows) < SHEET_PHOTOS else []
    if not count:
        raise ValueError("none of the photos could be read")
    scores = [accumulator.compute_score(*key, real) for key, accumulator in accumulators.items()]
    return Evaluation(count, scores, _render_contact_sheet(rows))


def format_table(scores: Iterable[Score]) -> str:
    lines = [f"{'holes':9}{'method':10}{'L1':>8}{'PSNR':>8}{'SSIM':>8}{'FID':>9}"]
    for score in scores:
        fid = "-" if score.fid is None else f"{score.fid:.2f}"
        values = f"{score.l1:8.4f}{score.psnr:8.2f}{score.ssim:8.3f}{fid:>9}"
        lines.append(f"{score.holes:9}{score.method:10}{values}")
    return "\n".join(lines)


class _MetricAccumulator:
    """The measurements of one row of the table."""

    def __init__(self) -> None:
        self._metrics: list[list[float]] = []
        self._features: list[Tensor] = []

    def add(self, fill: Tensor, target: Tensor, features: FeatureFunction | None) -> None:
        fill, target = fill.contiguous(), target.contiguous()
        psnr = peak_signal_noise_ratio(fill, target, data_range=1.0).clamp_max(PERFECT_PSNR)
        ssim = structural_similarity_index_measure(fill, target, data_range=1.0)
        assert isinstance(ssim, Tensor)
        self._metrics.append([mean_absolute_error(fill, target).item(), psnr.item(), ssim.item()])
        self._features += [features(fill)] if features else []

    def compute_score(self, holes: str, method: str, real: list[Tensor]) -> Score:
        l1, psnr, ssim = np.mean(self._metrics, 0).tolist()
        fid = _compute_fid(torch.cat(real), torch.cat(self._features)) if len(real) > 1 else None
        return Score(holes, method, l1, psnr, ssim, fid)


class _Precomputed(nn.Identity):
    """Lets the rows fraction the real photos' features instead of each working them out."""

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features


def _compute_fid(real: Tensor, fake: Tensor) -> float:
    metric = FrechetInceptionDistance(_Precomputed(real.shape[1]))
    metric.update(real, real=True)
    metric.update(fake, real=False)
    return max(0.0, metric.compute().item())


def _render_contact_sheet(rows: list[dict[str, Tensor]]) -> Image.Image:
    step, heading = SHEET_TILE + 2, 22
    sheet = Image.new("RGB", (step * len(rows[0]), heading + step * len(rows)), "white")
    draw = ImageDraw.Draw(sheet)
    for x, title in enumerate(rows[0]):
        draw.text((x * step + 4, 3), title, "black", font_size=14)
        for y, row in enumerate(rows):
            levels = (rearrange(row[title], "1 c h w -> h w c").clamp(0, 1) * 255).round().byte()
            tile = Image.fromarray(levels.numpy()).resize((SHEET_TILE, SHEET_TILE))
            sheet.paste(tile, (x * step, heading + y * step))
    return sheet
