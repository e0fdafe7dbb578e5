"""Measure `guide`, and Crop with Stitch.

    python benchmarks/guides.py errors SUITE            own guide, unprocessed and tinted crops
    python benchmarks/guides.py fills SUITE OUT --shrink 8 [--guides peer] [--enlarge]
    python benchmarks/guides.py speed IMAGE             one region at 24 MP, against a default fill

SUITE holds images/ and masks/, matched by stem. Errors are in 8-bit levels, inside the holes.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

import progressive_inpaint

TINT_GAINS, TINT_OFFSETS = torch.tensor([[1.05, 0.95, 1.05], [-0.02, 0.02, 0.01]])[..., None, None]
FLAT_GRADIENT = 1.5 / 255  # the mean gradient over 9x9 pixels below which an area is flat


def convert_to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).movedim(2, 0)[None] / 255


def read_cases(suite: Path, source: str = "images") -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
    """Yield each case's stem, image, mask, and picture from the directory `source`."""
    for path in sorted((suite / "images").iterdir()):
        image, mask, other = (
            convert_to_tensor(Image.open(min((suite / name).glob(f"{path.stem}.*"))).convert(mode))
            for name, mode in (("images", "RGB"), ("masks", "L"), (source, "RGB"))
        )
        yield path.stem, image, mask.round(), other


def measure_errors(args: argparse.Namespace) -> None:
    inpainter, errors = progressive_inpaint.load(), defaultdict(list)
    for _, image, mask, _ in read_cases(args.suite):
        gray = F.pad(image.mean(1, keepdim=True), (1, 0, 1, 0), mode="replicate")
        gradient = gray.diff(dim=2)[..., 1:].abs() + gray.diff(dim=3)[..., 1:, :].abs()
        is_flat = (F.avg_pool2d(gradient / 2, 9, 1, 4) < FLAT_GRADIENT) & (mask > 0)
        own = inpainter.inpaint(image * (1 - mask), mask, guide=image, grow=0).image
        results = {"own guide": (own, mask > 0)}
        native_size = -(-max(image.shape[2:]) // 16) * 16
        for name, size in (("native size", native_size), ("size 1024", 1024)):
            crops, _, layout = progressive_inpaint.crop_for_inpaint(image, mask, size=size, grow=0)
            tinted = [(crop * TINT_GAINS + TINT_OFFSETS).clamp(0, 1) for crop in crops]
            for label, area, inputs in (("crops", mask > 0, crops), ("tinted", is_flat, tinted)):
                stitched = progressive_inpaint.stitch_crops(layout, inputs).image
                results[f"{label}, {name}"] = stitched, area
        for name, (result, area) in results.items():
            if area.sum() >= 100:
                errors[name].append(255 * float((result - image).abs().mean(1, True)[area].mean()))
    for name, values in errors.items():
        print(f"{name}: mean {np.mean(values):.2f}, worst {max(values):.2f}, {len(values)} cases")


def write_fills(args: argparse.Namespace) -> None:
    inpainter = progressive_inpaint.load()
    args.out.mkdir(parents=True, exist_ok=True)
    for stem, image, mask, guide in read_cases(args.suite, args.guides):
        size = [round(length / args.shrink) for length in image.shape[2:]]
        guide = F.interpolate(guide, size, mode="area")
        if args.enlarge:
            guide = torch.lerp(image, F.interpolate(guide, image.shape[2:], mode="bicubic"), mask)
        guide = (guide.clamp(0, 1) * 255).round() / 255
        result = inpainter.inpaint(image * (1 - mask), mask, guide=guide, grow=args.grow).image
        pixels = (result[0].movedim(0, 2) * 255).round().byte().numpy()
        Image.fromarray(pixels).save(args.out / f"{stem}.png", compress_level=1)


def crop_and_stitch(image: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    crops, _, layout = progressive_inpaint.crop_for_inpaint(image, mask)
    return progressive_inpaint.stitch_crops(layout, crops)


def measure_speed(args: argparse.Namespace) -> None:
    inpainter = progressive_inpaint.load()
    image = convert_to_tensor(Image.open(args.image).convert("RGB"))
    image = image.tile(4000 // image.shape[2] + 1, 6000 // image.shape[3] + 1)[..., :4000, :6000]
    image = image.contiguous(memory_format=torch.channels_last)
    distance = torch.hypot(torch.arange(4000.0)[:, None] - 2000, torch.arange(6000.0) - 3000)

    for diameter in (200, 500, 800, 1200, 2000):
        mask, seconds = (distance < diameter / 2).float(), ([], [])
        for _ in range(3):
            for operation, times in zip((inpainter.inpaint, crop_and_stitch), seconds, strict=True):
                start = time.process_time()
                operation(image, mask)
                times.append(time.process_time() - start)
        fill, both = map(statistics.median, seconds)
        print(f"{diameter} px: fill {fill:.2f} s, crop and stitch {both:.2f} s, {both / fill:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    errors, fills, speed = (commands.add_parser(name) for name in ("errors", "fills", "speed"))
    for command, run in ((errors, measure_errors), (fills, write_fills), (speed, measure_speed)):
        command.add_argument("image" if command is speed else "suite", type=Path)
        command.set_defaults(run=run)
    fills.add_argument("out", type=Path)
    fills.add_argument("--shrink", type=float, default=8)
    fills.add_argument("--grow", type=int, default=0)
    fills.add_argument("--guides", default="images", help="the directory of SUITE to shrink")
    fills.add_argument("--enlarge", action="store_true", help="paste it back at full size first")
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
