"""Video inpainting: quality against a baseline, and how time and memory grow with the clip.

    python benchmarks/video.py quality PHOTOS
    python benchmarks/video.py scaling PHOTO

`quality` renders a clip of each kind from each of the first three photos in the directory PHOTOS,
and needs a fourth. `scaling` runs `fill` on a 1080p pan over PHOTO, and needs Linux. Times are
CPU times.
"""

import argparse
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image
from video_baseline import fill_by_homography
from video_clips import SHOTS, Clip, read_photo, render_clip

import progressive_inpaint
from progressive_inpaint.pipeline.inpainter import Inpainter

CLIPS_PER_KIND = 3
SINGLE_FRAME_STRIDE = 8  # frames filled one by one are a sample of the clip


def fill_clip(inpainter: Inpainter, clip: Clip, steady: bool) -> tuple[np.ndarray, float]:
    """Return the filled frames, and the seconds per frame."""
    images = torch.from_numpy(clip.erase_holes()).permute(0, 3, 1, 2) / 255
    start = time.process_time()
    result = inpainter.inpaint(images, torch.from_numpy(clip.holes), grow=0, steady=steady).image
    seconds = (time.process_time() - start) / len(images)
    return (result.permute(0, 2, 3, 1) * 255).round().byte().numpy(), seconds


def measure_quality(photo_directory: Path) -> None:
    inpainter, rng = progressive_inpaint.load(device="cpu"), np.random.default_rng(0)
    photos = [read_photo(path) for path in sorted(photo_directory.iterdir())[: CLIPS_PER_KIND + 1]]
    print("| Kind | `steady` | Homographies | One by one (PSNR) | Time of `steady` / one by one |")
    print("|---|--:|--:|--:|--:|")
    for kind, shot in SHOTS.items():
        rows = []
        for index in range(CLIPS_PER_KIND):
            clip = render_clip(photos[index:], shot, rng)
            sample = Clip(*(each[::SINGLE_FRAME_STRIDE] for each in clip))
            singles, single_seconds = fill_clip(inpainter, sample, steady=False)
            fills, seconds = fill_clip(inpainter, clip, steady=True)
            baseline = fill_by_homography(clip.erase_holes(), clip.holes)
            scores = (*clip.score(fills), *clip.score(baseline), sample.measure_psnr(singles))
            rows.append((*scores, seconds / single_seconds))
        row = "| {} | {:.1f} / {:.1f} | {:.1f} / {:.1f} | {:.1f} | {:.2f} |"
        print(row.format(kind, *np.mean(rows, 0)), flush=True)


def write_pan(photo: Path, path: Path, frame_count: int) -> None:
    """The camera swings between the photo's sides, at up to 12 px per frame."""
    pixels = np.asarray(Image.open(photo).convert("RGB").resize((2560, 1080)))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast", "crf": "18"})
        stream.cctx.width, stream.cctx.height = 1920, 1080
        for index in range(frame_count):
            left = round(320 + 190 * math.sin(2 * math.pi * index / 100))
            view = np.ascontiguousarray(pixels[:, left : left + 1920])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(view)))
        container.mux(stream.encode())


def measure_scaling(photo: Path) -> None:
    print("| Frames | Seconds | Peak MB |\n|--:|--:|--:|")
    for frame_count in (100, 1000):
        with tempfile.TemporaryDirectory() as directory:
            clip, mask, output = (Path(directory, name) for name in ("in.mp4", "m.png", "out.mp4"))
            write_pan(photo, clip, frame_count)
            watermark = Image.new("1", (1920, 1080))
            watermark.paste(1, (1560, 930, 1860, 1020))
            watermark.save(mask)
            command = [sys.executable, "-m", "progressive_inpaint.cli", "fill", clip, mask]
            command += ["-o", output, "--device", "cpu"]
            _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
            if status:
                sys.exit("fill failed")
        seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
        print(f"| {frame_count} | {seconds:.0f} | {megabytes:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=("quality", "scaling"))
    parser.add_argument("path", type=Path)
    args = parser.parse_args()
    (measure_quality if args.benchmark == "quality" else measure_scaling)(args.path)


if __name__ == "__main__":
    main()
