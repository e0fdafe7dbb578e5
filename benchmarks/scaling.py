"""How time and memory grow with pixels, frames and the number of holes.

    python benchmarks/scaling.py PHOTO

Every case is PHOTO resized, and runs in a process of its own. Memory is the rise in resident
size during a call, less the result itself; it is read from /proc, so this needs Linux.
"""

import argparse
import math
import re
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from guides import crop_and_stitch
from peers import time_call
from torch import Tensor

import progressive_inpaint
from progressive_inpaint.files.images import read_rgb

CPU = torch.device("cpu")


def make_blob(height: int, width: int, fraction: float = 0.05) -> Tensor:
    """A disk over `fraction` of the frame."""
    distance = torch.hypot(
        torch.arange(height)[:, None] - height / 2, torch.arange(width) - width / 2
    )
    return distance < math.sqrt(fraction * height * width / math.pi)


def make_dust(height: int, width: int, count: int = 2000, max_size: int = 12) -> Tensor:
    mask, rng = torch.zeros(height, width, dtype=torch.bool), torch.Generator().manual_seed(0)
    for y, x, fraction in torch.rand(count, 3, generator=rng).tolist():
        top, left, size = int(y * height), int(x * width), 3 + int((max_size - 2) * fraction)
        mask[top : top + size, left : left + size] = True
    return mask


def make_wire(height: int, width: int) -> Tensor:
    return (torch.arange(height)[:, None] - 0.6 * torch.arange(width)).abs() < 5


def make_lattice(height: int, width: int) -> Tensor:
    """Lines of one pixel over 2 % of the frame."""
    return (torch.arange(height)[:, None] % 100 == 0) | (torch.arange(width) % 100 == 0)


class Case(NamedTuple):
    height: int
    width: int
    mask: Callable[[int, int], Tensor] = make_blob
    frames: int = 1
    grow: int = 0
    confidence: bool = False
    mask_only: bool = False  # the confidence is computed only inside the mask
    stitch: bool = False  # Crop and Stitch replace the fill


CAMERA = "7 MP, 5 % hole"
BLOB = "6 MP, 2 % hole, grow 4"
CASES = {
    CAMERA: (Case(2133, 3200), CAMERA),
    "0.24 MP": (Case(400, 600), CAMERA),
    "2.4 MP": (Case(1265, 1897), "0.24 MP"),
    "24 MP": (Case(4000, 6000), "2.4 MP"),
    "24 MP, grow 4": (Case(4000, 6000, grow=4), "24 MP"),
    "24 MP, Crop and Stitch": (Case(4000, 6000, stitch=True), "24 MP, grow 4"),
    "24 MP, Crop and Stitch, 0.2 % hole": (
        Case(4000, 6000, partial(make_blob, fraction=0.002), stitch=True),
        "24 MP, Crop and Stitch",
    ),
    "24 MP, confidence map": (Case(4000, 6000, confidence=True), "24 MP"),
    "24 MP, confidence in the mask": (Case(4000, 6000, confidence=True, mask_only=True), "24 MP"),
    "24 MP, two specks": (Case(4000, 6000, partial(make_dust, count=2)), CAMERA),
    "7 MP, a wire": (Case(2133, 3200, make_wire), CAMERA),
    BLOB: (Case(2000, 3000, partial(make_blob, fraction=0.02), grow=4), CAMERA),
    "6 MP, 2 % lattice, grow 4": (Case(2000, 3000, make_lattice, grow=4), BLOB),
    "6 MP, 10,000 specks, grow 4": (
        Case(2000, 3000, partial(make_dust, count=10_000, max_size=4), grow=4),
        BLOB,
    ),
    "24 MP, 2000 specks, grow 4": (Case(4000, 6000, make_dust, grow=4), CAMERA),
    "3 frames": (Case(400, 600, frames=3), "0.24 MP"),
    "30 frames": (Case(400, 600, frames=30), "3 frames"),
}


def read_memory_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure_case(photo: Path, case: Case) -> tuple[float, float]:
    """Median seconds, and peak working bytes."""
    inpainter = progressive_inpaint.load(device=CPU)
    source = torch.from_numpy(read_rgb(photo)).permute(2, 0, 1)[None] / 255
    inpainter.inpaint(source[..., :64, :64], make_blob(64, 64))
    image = F.interpolate(source, case[:2], mode="bilinear").expand(case.frames, -1, -1, -1)
    run = partial(inpainter.inpaint, image, case.mask(*case[:2]), grow=case.grow)
    if case.confidence:
        mask = case.mask(*case[:2]) if case.mask_only else None
        run = partial(inpainter.confidence, image, mask=mask, mask_is_fill=True)
    if case.stitch:
        run = partial(crop_and_stitch, image, case.mask(*case[:2]))
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    before, result = read_memory_bytes("VmRSS"), run()
    outputs = [result] if case.confidence else result if case.stitch else vars(result).values()
    working = read_memory_bytes("VmHWM") - before - sum(output.nbytes for output in outputs)
    return statistics.median(
        time_call(run, CPU)[0] for _ in range(1 if case.confidence else 3)
    ), working


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photo", type=Path, metavar="PHOTO")
    photo, seconds = parser.parse_args().photo, {}
    print("| Case | Seconds | Times | That of | Working MB |\n|---|--:|--:|---|--:|")
    for name, (case, base) in CASES.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            seconds[name], working = process.submit(measure_case, photo, case).result()
        ratio = seconds[name] / seconds[base]
        print(
            f"| {name} | {seconds[name]:.2f} | {ratio:.1f} | {base} | {working / 1e6:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
