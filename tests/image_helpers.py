import torch
import torch.nn.functional as F

LEVEL = 1 / 255


def make_disk(height, width, radius, x=0.5, y=0.5):
    rows, columns = torch.arange(height)[:, None] - y * height, torch.arange(width) - x * width
    return (torch.hypot(rows, columns) < radius).float()[None, None]


def make_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def mean_inside(values, mask):
    return values[mask.expand_as(values) > 0].mean().item()


def measure_grain(image, mask):
    return mean_inside((image - F.avg_pool2d(image, 3, 1, 1, count_include_pad=False)).abs(), mask)
