"""Measure the confidence map, and what `best` gains.

    python benchmarks/confidence.py SUITE [--untouched DIRECTORY ...] [--no-best] [--no-peers]

SUITE holds images/ and masks/. Needs the bench and train extras. `distance` is one minus the
cosine between Inception-v3 features of fill and photo over the hole; nothing is trained on it.
"""

import argparse
import io
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from peers import find_cases, make_patchmatch, make_telea, read_case, time_call
from PIL import Image
from torch import Tensor, nn
from torchmetrics.functional.classification import binary_auroc
from torchmetrics.functional.regression import spearman_corrcoef
from torchvision.transforms.functional import to_pil_image, to_tensor
from tqdm import tqdm

import progressive_inpaint
from progressive_inpaint.files.find import find_images
from progressive_inpaint.files.images import read_rgb
from progressive_inpaint.pipeline.assessment import compute_mean_confidence

CPU = torch.device("cpu")
SIZE_RANGE_COUNT = 3  # equal groups of cases, by the area of the hole


def quantize(image: Tensor) -> Tensor:
    return (image.clamp(0, 1) * 255).round() / 255


def perturb_invisibly(image: Tensor) -> list[Tensor]:
    """Return `image` as JPEG 95, and with one level of noise."""
    buffer = io.BytesIO()
    to_pil_image(image[0]).save(buffer, "JPEG", quality=95)
    noise = torch.randn(image.shape, generator=torch.Generator().manual_seed(0)) / 255
    return [to_tensor(Image.open(buffer))[None], quantize(image + noise)]


def compute_distance(network: nn.Module, fill: Tensor, target: list[Tensor], hole: Tensor) -> float:
    distances = []
    for actual, expected in zip(network(2 * fill - 1), target, strict=True):
        weight = F.adaptive_avg_pool2d(hole, actual.shape[2:])
        distances.append(1 - (F.cosine_similarity(actual, expected) * weight).sum() / weight.sum())
    return torch.stack(distances).mean().item()


def compute_auroc(maps: list[Tensor], holes: list[Tensor]) -> float:
    """Filled against real, over every second row and column of all the images together."""
    scores, labels = (torch.cat([x[..., ::2, ::2].flatten() for x in xs]) for xs in (maps, holes))
    return binary_auroc(1 - scores, labels.long()).item()


@torch.inference_mode()
def measure_suite(
    suite: Path, untouched: list[Path], with_best: bool, with_peers: bool
) -> dict[str, float]:
    inpainter = progressive_inpaint.load(device=CPU)
    network = timm.create_model(
        "inception_v3.tv_in1k", pretrained=True, features_only=True, out_indices=(1, 2, 3, 4)
    ).eval()
    peers = {"Telea": make_telea(CPU), "PatchMatch": make_patchmatch(CPU)} if with_peers else {}
    holes, maps, values = [], defaultdict(list), defaultdict(list)
    for paths in tqdm(find_cases(suite).values(), unit="case"):
        case = read_case(*paths)
        image, hole = case.to_tensors(CPU)
        holes.append(hole)
        target = network(2 * to_tensor(read_rgb(paths[0]))[None] - 1)
        for name, peer in peers.items():
            maps[name].append(inpainter.confidence(to_tensor(peer.prepare(case)())[None]))
        for quality in ("best", "fast") if with_best else ("fast",):
            run = partial(inpainter.inpaint, image, hole, grow=0, quality=quality)
            seconds, result = time_call(run, CPU)
            fill = quantize(result.image)
            values[f"{quality} time"].append(seconds)
            values[quality].append(compute_distance(network, fill, target, hole))
        seconds, _ = time_call(
            partial(inpainter.confidence, fill, mask=hole, mask_is_fill=True), CPU
        )
        values["map time"].append(seconds)
        versions = torch.cat([fill, *perturb_invisibly(fill)])
        for mode, mask in (("with", hole), ("without", None)):
            confidence = inpainter.confidence(versions, mask=mask, mask_is_fill=True)
            scores = compute_mean_confidence(confidence, hole)
            values[f"score {mode}"].append(scores[0].item())
            values[f"spread {mode}"].append((scores.max() - scores.min()).item())

    metrics = {f"AUROC on {name}'s fills": compute_auroc(maps[name], holes) for name in peers}
    areas = torch.stack([hole.mean() for hole in holes])
    for mode in ("with", "without"):
        name = f"Score spread over PNG, JPEG 95 and noise, 90th percentile, {mode} the mask"
        metrics[name] = np.percentile(values[f"spread {mode}"], 90)
        scores, distances = torch.tensor(values[f"score {mode}"]), torch.tensor(values["fast"])
        for cases in areas.argsort().chunk(SIZE_RANGE_COUNT):
            sizes = f"{100 * areas[cases[0]]:.0f}-{100 * areas[cases[-1]]:.0f} %"
            name = f"Rank correlation of low score and distance, holes of {sizes}, {mode} the mask"
            metrics[name] = spearman_corrcoef(-scores[cases], distances[cases]).item()
    for directory in [suite / "images", *untouched]:
        images = (to_tensor(read_rgb(path))[None] for path in find_images(directory))
        fractions = [(inpainter.confidence(image) < 0.5).float().mean().item() for image in images]
        metrics[f"Fraction of untouched pixels below 0.5, {directory}"] = np.mean(fractions)
    fast_seconds = np.median(values["fast time"])
    if with_best:
        metrics["Distance, best / fast"] = np.mean(values["best"]) / np.mean(values["fast"])
        metrics["Median time, best / fast"] = np.median(values["best time"]) / fast_seconds
    return metrics | {"Median time, map / fast": np.median(values["map time"]) / fast_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("suite", type=Path, metavar="SUITE")
    add("--untouched", type=Path, nargs="*", default=[], metavar="DIRECTORY", help="real images")
    add("--no-best", dest="with_best", action="store_false", help="skip the `best` quality")
    add("--no-peers", dest="with_peers", action="store_false", help="skip Telea and PatchMatch")
    args = parser.parse_args()
    metrics = measure_suite(args.suite, args.untouched, args.with_best, args.with_peers)
    print("| Measure | Value |\n|---|--:|")
    for name, value in metrics.items():
        print(f"| {name} | {value:.3f} |")


if __name__ == "__main__":
    main()
