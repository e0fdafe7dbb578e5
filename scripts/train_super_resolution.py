"""Train the upsampler's network: python scripts/train_super_resolution.py PHOTOS... --out FILE

The defaults made models/super_resolution.safetensors. They take under an hour on one core.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from safetensors.torch import save_file
from torch import Tensor

from progressive_inpaint.files.find import find_images
from progressive_inpaint.files.images import read_rgb
from progressive_inpaint.models.super_resolution import FACTOR, SuperResolutionNetwork
from progressive_inpaint.pipeline.resampling import resize
from progressive_inpaint.training.data.lines import draw_lines

CPU = torch.device("cpu")
PATCH_SIZE, CROP_SIZE, MARGIN = 192, 144, 8  # pixels: stored, trained on, and left out of the loss
PHOTO_COUNT, DRAWING_COUNT = 5, 3  # in a batch
LEARNING_RATE, MATRIX_LEARNING_RATE = 3e-3, 8e-3


def read_patch(path: Path, rng: Generator) -> np.ndarray:
    """Return the one of two random patches that has more edges."""
    photo = read_rgb(path)
    photo = np.pad(photo, [(0, max(0, PATCH_SIZE - n)) for n in photo.shape[:2]] + [(0, 0)], "edge")
    corners = rng.integers(np.array(photo.shape[:2]) - PATCH_SIZE + 1, size=(2, 2))
    patches = [photo[y : y + PATCH_SIZE, x : x + PATCH_SIZE].copy() for y, x in corners]
    return max(patches, key=lambda patch: np.diff(patch[::4, ::4].mean(2)).std())


def sample_batch(photos: list[np.ndarray], drawings: list[np.ndarray], rng: Generator) -> Tensor:
    top, left = rng.integers(PATCH_SIZE - CROP_SIZE + 1, size=2)
    crops = [
        patches[index][top : top + CROP_SIZE, left : left + CROP_SIZE]
        for patches, count in ((photos, PHOTO_COUNT), (drawings, DRAWING_COUNT))
        for index in rng.integers(len(patches), size=count)
    ]
    batch = np.rot90(np.stack(crops), int(rng.integers(4)), (1, 2))[:, :: rng.choice([-1, 1])]
    return torch.from_numpy(batch.transpose(0, 3, 1, 2).copy()) / 255


def reduce_batch(batch: Tensor, rng: Generator) -> Tensor:
    """Reduce `batch` as a generator's crop, Crop's Lanczos filter or a user's guide would be."""
    size, kind = CROP_SIZE // FACTOR, rng.random()
    if kind < 0.45:
        return F.avg_pool2d(batch, FACTOR)
    if kind > 0.7:  # a guide whose grid does not coincide with the image's
        mode, guide_size = str(rng.choice(["area", "bicubic"])), size + rng.choice([-1, 1], 2)
        batch = F.interpolate(batch, guide_size.tolist(), mode=mode, antialias=mode != "area")
    channels = batch.flatten(0, 1).permute(1, 2, 0).contiguous().permute(2, 0, 1)
    return resize(channels, (size, size), CPU).unflatten(0, (-1, 3)).contiguous()


def compute_loss(network: SuperResolutionNetwork, coarse: Tensor, target: Tensor) -> Tensor:
    """Return the L1 error, weighted so that crops of low contrast count too."""
    error = network(coarse) + F.interpolate(coarse, scale_factor=FACTOR, mode="bicubic") - target
    weight = (coarse.diff().abs().mean((1, 2, 3)) + 0.02) ** -0.7
    return (error[..., MARGIN:-MARGIN, MARGIN:-MARGIN].abs().mean((1, 2, 3)) * weight).mean()


def orthogonalize_update(update: Tensor) -> Tensor:
    """Muon's step. `torch.optim.Muon` takes no convolutions, and its bf16 is slow on a CPU."""
    matrix = F.normalize(update.flatten(), dim=0).view(len(update), -1)
    values, vectors = torch.linalg.eigh(matrix @ matrix.T)
    return (vectors * (values + 1e-5).rsqrt() @ vectors.T @ matrix).view(update.shape)


def train_network(paths: list[Path], step_count: int, patch_count: int) -> SuperResolutionNetwork:
    rng = np.random.default_rng(torch.manual_seed(0).initial_seed())
    photos = [read_patch(paths[index], rng) for index in rng.permutation(len(paths))[:patch_count]]
    drawings = [draw_lines(photo, rng) for photo in photos[::3]]
    network = SuperResolutionNetwork().to(memory_format=torch.channels_last)
    network.head.weight.data *= 0.1
    stem, *matrices, head = network.parameters()
    optimizer = torch.optim.Adam([stem, head], betas=(0.9, 0.99))
    momenta, losses = [torch.zeros_like(matrix) for matrix in matrices], []
    for step in range(1, step_count + 1):
        schedule = min(1, step / 50, 1.2 * (1 - step / step_count))
        target = sample_batch(photos, drawings, rng)
        loss = compute_loss(network, reduce_batch(target, rng), target)
        stem.grad, *gradients, head.grad = torch.autograd.grad(loss, [stem, *matrices, head])
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * schedule
        optimizer.step()
        for matrix, momentum, gradient in zip(matrices, momenta, gradients, strict=True):
            update = orthogonalize_update(gradient.lerp(momentum.lerp_(gradient, 0.1), 0.9))
            matrix.data -= MATRIX_LEARNING_RATE * schedule * (update + 0.02 * matrix.data)
        losses.append(loss.item())
        if step % 2000 == 0:
            print(f"step {step}: loss {np.mean(losses[-2000:]):.4f}", flush=True)
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, nargs="+", help="directories of sharp photos")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=44_000)
    parser.add_argument("--patches", type=int, default=12_000, help="one from each photo")
    args = parser.parse_args()
    paths = [path for directory in args.photos for path in find_images(directory)]
    weights = train_network(paths, args.steps, args.patches).state_dict()
    save_file({name: weight.half().contiguous() for name, weight in weights.items()}, args.out)


if __name__ == "__main__":
    main()
