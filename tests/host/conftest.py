import numpy as np
import pytest
import torch
from PIL import Image
from prepare import ROOT, prepare_checkout

# Not left to a fixture: the test modules import client libraries that come with ComfyUI.
CHECKOUT = prepare_checkout()


@pytest.fixture(scope="session")
def checkout():
    return CHECKOUT


@pytest.fixture(scope="session")
def server(checkout, tmp_path_factory):
    from comfy_server import start_server

    with start_server(checkout, tmp_path_factory.mktemp("comfyui")) as instance:
        yield instance


# Not session-scoped: while Playwright's event loop runs, asyncio.run fails.
@pytest.fixture(scope="module")
def frontend(server):
    from frontend import open_frontend

    with open_frontend(server) as instance:
        yield instance


@pytest.fixture
def sample_image():
    """A small real IMAGE, (1, 64, 96, 3)."""
    image = Image.open(ROOT / "examples" / "photos" / "lighthouse.jpg").resize((96, 64))
    return torch.from_numpy(np.array(image))[None] / 255


@pytest.fixture
def hole_mask():
    """A MASK for `sample_image`."""
    mask = torch.zeros(1, 64, 96)
    mask[:, 12:44, 14:28] = 1
    return mask
