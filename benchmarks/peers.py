"""Time Progressive Inpaint beside other inpainters, in turn in one process.

    python benchmarks/peers.py SUITE [--peers big-lama telea] [--limit 8] [--save DIRECTORY]

SUITE holds images/ and masks/ (white means fill), matched by stem. Needs the bench extra.
Reading and writing files is not timed. Compare times only within one run.
"""

import argparse
import runpy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

# Makes `progressive_inpaint` mean this checkout, installed or not.
runpy.run_path(str(Path(__file__).resolve().parents[1] / "training" / "train.py"))

import progressive_inpaint  # noqa: E402
from progressive_inpaint.cli.options import at_least  # noqa: E402
from progressive_inpaint.files.find import find_images  # noqa: E402
from progressive_inpaint.files.images import read_rgb  # noqa: E402
from progressive_inpaint.files.masks import read_mask  # noqa: E402
from progressive_inpaint.models.checkpoint import build_model  # noqa: E402
from progressive_inpaint.models.external import import_extra_registry  # noqa: E402
from progressive_inpaint.pipeline.device import select_device  # noqa: E402
from progressive_inpaint.pipeline.validation import binarize_masks  # noqa: E402

PASS_SIZE = 512
GRAY = 128

Run = Callable[[], Tensor | np.ndarray]


@dataclass(frozen=True)
class Case:
    """`image` is uint8 (H, W, 3) with its hole greyed out; `hole` is boolean (H, W)."""

    image: np.ndarray
    hole: np.ndarray

    def to_tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        image = rearrange(torch.from_numpy(self.image), "h w c -> 1 c h w") / 255
        mask = rearrange(torch.from_numpy(self.hole), "h w -> 1 1 h w").float()
        return image.to(device), mask.to(device)

    def resize(self, size: int) -> "Case":
        image, hole = (Image.fromarray(x).resize((size, size)) for x in (self.image, self.hole))
        return Case(np.array(image), np.array(hole))


@dataclass(frozen=True)
class Method:
    """`prepare` converts a case to the method's own input, untimed, and returns the timed call."""

    prepare: Callable[[Case], Run]
    random_weights: bool = False


def build_untrained_generator(like: nn.Module) -> nn.Module:
    """Return the default recipe's generator with random weights, which do not change its time."""
    from progressive_inpaint.training.recipe import read_recipe

    generator = build_model(read_recipe("default").generator).eval()
    return generator.to(next(like.parameters()), memory_format=torch.channels_last)


def make_ours(args: argparse.Namespace, precision: str) -> Method:
    inpainter = progressive_inpaint.load(args.checkpoint, args.device, precision)
    if args.untrained:
        inpainter.networks.generator = build_untrained_generator(inpainter.networks.generator)

    def prepare(case: Case) -> Run:
        image, mask = case.to_tensors(args.device)
        return lambda: inpainter.inpaint(image, mask, grow=0, quality=args.quality).image

    return Method(prepare)


def make_network_pass(network: nn.Module, device: torch.device) -> Method:
    network.eval().to(device)

    def prepare(case: Case) -> Run:
        image, mask = case.resize(PASS_SIZE).to_tensors(device)
        return torch.inference_mode()(lambda: network(image, mask))

    return Method(prepare, random_weights=True)


def make_big_lama(device: torch.device) -> Method:
    from spandrel.architectures.LaMa import LaMa

    return make_network_pass(LaMa(in_nc=4, out_nc=3), device)


def make_mat(device: torch.device) -> Method:
    import_extra_registry()
    from spandrel_extra_arches.architectures.MAT import MAT

    network = MAT()
    network.z, network.label = network.z.float().to(device), network.label.to(device)
    return make_network_pass(network, device)


def make_patchmatch(_: torch.device) -> Method:
    from patchmatch import inpaint

    return Method(lambda case: lambda: inpaint(case.image, case.hole, patch_size=3))


def make_telea(_: torch.device) -> Method:
    from cv2 import INPAINT_TELEA, inpaint

    return Method(
        lambda case: lambda: inpaint(case.image, case.hole.view(np.uint8), 3, INPAINT_TELEA)
    )


PEERS = {
    "big-lama": make_big_lama,
    "mat": make_mat,
    "patchmatch": make_patchmatch,
    "telea": make_telea,
}


def find_cases(suite: Path) -> dict[Path, tuple[Path, Path]]:
    """Each case's image and mask file, by its path in the suite without a suffix."""
    images, masks = (
        {path.relative_to(directory).with_suffix(""): path for path in find_images(directory)}
        for directory in (suite / "images", suite / "masks")
    )
    if not images:
        raise ValueError(f"no images in {suite / 'images'}")
    if missing := images.keys() - masks.keys():
        raise ValueError(f"no mask for {images[min(missing)]}")
    return {name: (path, masks[name]) for name, path in images.items()}


def read_case(image_path: Path, mask_path: Path) -> Case:
    image = read_rgb(image_path)
    hole = binarize_masks(torch.from_numpy(read_mask(mask_path)), image.shape[:2])[0, 0].numpy()
    image[hole] = GRAY
    return Case(image, hole)


def time_call(run: Run, device: torch.device) -> tuple[float, Tensor | np.ndarray]:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    fill = run()
    synchronize()
    return time.perf_counter() - start, fill


def save_fill(fill: Tensor | np.ndarray, path: Path) -> None:
    if isinstance(fill, Tensor):
        levels = (rearrange(fill, "1 c h w -> h w c").clamp(0, 1) * 255).round()
        fill = levels.byte().cpu().numpy()
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(fill).save(path, compress_level=1)


def measure_methods(methods: dict[str, Method], args: argparse.Namespace) -> dict[str, list[float]]:
    cases = list(find_cases(args.suite).items())[: args.limit]
    warm_up = read_case(*cases[0][1]).resize(PASS_SIZE)
    for method in methods.values():
        method.prepare(warm_up)()
    # A fixed-size pass costs the same on every case, so a few, spread over the run, are enough.
    passes = set(np.linspace(0, len(cases) - 1, args.passes).round().astype(int).tolist())
    seconds: dict[str, list[float]] = {name: [] for name in methods}
    for index, (stem, paths) in enumerate(tqdm(cases, unit="case")):
        case = read_case(*paths)
        for name, method in methods.items():
            if method.random_weights and index not in passes:
                continue
            elapsed, fill = time_call(method.prepare(case), args.device)
            seconds[name].append(elapsed)
            if args.save and not method.random_weights:
                save_fill(fill, args.save / name / f"{stem}.png")
    return seconds


def print_report(methods: dict[str, Method], seconds: dict[str, list[float]]) -> None:
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    print("| Method | Runs | Median seconds | Time / ours-auto | Time / ours-fp32 |")
    print("|---|--:|--:|--:|--:|")
    for name, median in medians.items():
        ratios = " | ".join(f"{median / medians[base]:.2f}" for base in ("ours-auto", "ours-fp32"))
        print(f"| {name} | {len(seconds[name])} | {median:.4f} | {ratios} |")
    if untrained := [name for name, method in methods.items() if method.random_weights]:
        print(
            f"\n{' and '.join(untrained)}: one fp32 pass at {PASS_SIZE} px, whatever the case's "
            "size, with random weights. This measures time only."
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("suite", type=Path, metavar="SUITE")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all")
    add("--limit", type=at_least(1), metavar="N", help="use the first N cases")
    add("--passes", type=at_least(1), default=6, metavar="N", help="of each peer network (6)")
    add(
        "--save",
        type=Path,
        metavar="DIRECTORY",
        help="write the fills to DIRECTORY/METHOD/STEM.png",
    )
    add("--quality", choices=("fast", "best"), default="fast")
    add("--checkpoint", type=Path, metavar="FILE")
    add("--untrained", action="store_true", help="time the default recipe's generator instead")
    add("--device", help="for the networks; PatchMatch and Telea always use the CPU")
    args = parser.parse_args()
    try:
        args.device = select_device(args.device)
        methods = {
            f"ours-{precision}": make_ours(args, precision) for precision in ("auto", "fp32")
        }
        methods |= {name: PEERS[name](args.device) for name in args.peers}
        seconds = measure_methods(methods, args)
    except ModuleNotFoundError as error:
        parser.exit(1, f'{error}. Run: pip install ".[bench]"\n')
    except (ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
    threads = torch.get_num_threads()
    print(
        f"torch {torch.__version__} on {args.device}, {threads} threads, {args.quality} quality\n"
    )
    print_report(methods, seconds)


if __name__ == "__main__":
    main()
