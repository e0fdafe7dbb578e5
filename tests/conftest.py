import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
runpy.run_path(str(ROOT / "training" / "train.py"))


class RootIsNotAPackage:
    """Otherwise pytest imports the root's __init__.py a second time, under the folder's name."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_collect_directory(self, path, parent):
        return pytest.Dir.from_parent(parent, path=path) if path == ROOT else None


def pytest_configure(config):
    config.pluginmanager.register(RootIsNotAPackage())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each file's fixtures in one worker, and start only one ComfyUI."""
    for item in items:
        is_host_test = item.path.parent.name == "host"
        item.add_marker(pytest.mark.xdist_group("host" if is_host_test else item.path.stem))


@pytest.fixture(scope="session")
def inpainter():
    import progressive_inpaint

    return progressive_inpaint.load(device="cpu")


@pytest.fixture(scope="session")
def picture():
    """Makes a seeded (1,C,H,W) picture with shapes at several scales and fine grain."""

    def make(height, width, channels=3, seed=0):
        random = torch.Generator().manual_seed(seed)
        image = torch.full((1, channels, height, width), 0.5)
        for cell, amount in ((48, 0.13), (9, 0.05), (1, 0.02)):
            noise = torch.randn(
                1, channels, height // cell + 2, width // cell + 2, generator=random
            )
            image += amount * torch.nn.functional.interpolate(
                noise, (height, width), mode="bilinear"
            )
        return image.clamp(0, 1)

    return make


@pytest.fixture(scope="session")
def reduced_recipe():
    """The path of the default recipe at a size for tests, with all its losses and no download."""
    return str(ROOT / "tests" / "reduced_recipe.toml")


@pytest.fixture(scope="session")
def photos(tmp_path_factory, picture):
    """A directory of ten small training images in several formats."""
    directory = tmp_path_factory.mktemp("fotos é")
    (directory / "nested").mkdir()
    for seed, name in enumerate(["a.JPG", "b.png", "c.webp", "nested/d.tif", "nested/e.jpeg"] * 2):
        pixels = (picture(20 + 15 * seed, 90, seed=seed)[0].permute(1, 2, 0) * 255).byte().numpy()
        Image.fromarray(pixels).save(directory / name.replace(".", f"{seed}."))
    return directory


@pytest.fixture(scope="session")
def make_transformer_inpainter(inpainter):
    """Wraps a generator of the default recipe's shape, with random weights and given changes."""
    from progressive_inpaint.models.checkpoint import build_model
    from progressive_inpaint.pipeline.inpainter import Inpainter
    from progressive_inpaint.pipeline.networks import Networks
    from progressive_inpaint.training.recipe import read_recipe

    def make(**changes):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            generator = build_model(replace(read_recipe("default").generator, **changes))
            for weight in generator.requires_grad_(False).parameters():
                weight += 0.01 * torch.randn_like(weight)
        return Inpainter(Networks(generator.eval(), inpainter.networks.detector))

    return make


@pytest.fixture(scope="session", params=["bundled", "transformer"])
def any_inpainter(request, inpainter, make_transformer_inpainter):
    """One inpainter for each fill model: with patch synthesis, and the generator alone."""
    if request.param == "bundled":
        return inpainter
    return make_transformer_inpainter(widths=(8, 8, 64, 64), transformer_blocks=(0, 0, 0, 1))
