"""LaMa and MAT as the generator. Their weights are random, so only the interface is tested."""

import sys

import numpy as np
import pytest
import spandrel
import torch
from image_helpers import make_disk
from safetensors.torch import save_file
from spandrel.architectures.Compact import Compact
from spandrel.architectures.LaMa import LaMa

import progressive_inpaint
from progressive_inpaint.models.checkpoint import BUNDLED, CheckpointError
from progressive_inpaint.models.external import ExternalGenerator, import_extra_registry
from progressive_inpaint.pipeline.inpainter import Inpainter


def load_from_state(state, directory):
    save_file({k: v.contiguous() for k, v in state.items()}, directory / "model.safetensors")
    return progressive_inpaint.load(directory / "model.safetensors", "cpu")


def get_random_state():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()


def test_lama_gets_the_crops_range_and_mask_polarity_that_spandrel_documents(picture, tmp_path):
    # The original checkpoint's key names.
    state = {k.replace("model", "generator", 1): v for k, v in LaMa(in_nc=4).state_dict().items()}
    random_state, inpainter = get_random_state(), load_from_state(state, tmp_path)
    calls = []
    inpainter.networks.generator.network.register_forward_pre_hook(lambda _, x: calls.append(x))
    image, mask = picture(301, 403), make_disk(301, 403, 20)
    result = inpainter.inpaint(image, mask, grow=0).image
    ((crop, hole),) = calls
    assert crop.shape == (1, 3, 128, 128)
    assert crop.dtype == hole.dtype == torch.float32
    assert (hole.unique().tolist(), hole.sum()) == ([0, 1], mask.sum())
    assert 0 <= crop.min() < crop.max() <= 1
    assert torch.equal((result != image).any(1, keepdim=True), mask > 0)
    assert inpainter.confidence(result).shape == mask.shape
    assert get_random_state() == random_state


def test_mat_runs_at_512_and_leaves_the_random_state_alone(picture, tmp_path):
    import_extra_registry()
    from spandrel_extra_arches.architectures.MAT import MAT

    state = MAT().model.state_dict()
    random_state, inpainter = get_random_state(), load_from_state(state, tmp_path)
    image, mask = picture(300, 1100), torch.zeros(1, 1, 300, 1100)
    mask[..., 100:200, 200:900] = 1

    def synthesize(crop, is_known, *_, **__):  # the real network takes over ten seconds
        assert crop.shape == (1, 3, 512, 512)
        assert -1 <= crop.min() < crop.max() <= 1
        assert (crop * (1 - is_known) == is_known - 1).all()  # the hole is 0, and black
        return torch.nn.functional.dropout(crop, training=True)

    inpainter.networks.generator.network.model.forward = synthesize
    result = inpainter.inpaint(image, mask, grow=0).image
    assert result.isfinite().all()
    assert torch.equal(result * (1 - mask), image * (1 - mask))
    assert get_random_state() == random_state


def test_a_bare_mat_module_is_copied_and_follows_the_seed(picture):
    class MAT(torch.nn.Conv2d):
        """Random in the same two ways as the real one, which takes seconds for each call."""

        z = torch.zeros(1, 512)

        def forward(self, image, mask):
            assert image.shape == (1, 3, 512, 512)
            return torch.nn.functional.dropout(image + 0.2, training=True) + 0.1 * self.z[0, 0]

    shared = MAT(3, 3, 1)
    generator = ExternalGenerator.from_shared_model(shared)
    inpainter = Inpainter.from_file(BUNDLED, torch.device("cpu"), generator=generator)
    shared.to("meta")
    image, mask = picture(100, 100), make_disk(100, 100, 20)
    first, again, other = (inpainter.inpaint(image, mask, seed=x).image for x in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weight": torch.ones(2)}, "nor a LaMa or MAT model"),
        ({"model.model.1.bn_l.running_mean": torch.ones(2)}, "nor a usable model"),
        (Compact(num_conv=1).state_dict(), "expected an RGB inpainting model .* got .*Compact"),
    ],
    ids=["unknown", "incomplete", "upscaler"],
)
def test_other_files_are_rejected(tmp_path, state, message):
    with pytest.raises(CheckpointError, match=f"model.safetensors: .*{message}"):
        load_from_state(state, tmp_path)


def test_a_pickle_is_not_opened(tmp_path):
    torch.save({"model.model.1.bn_l.running_mean": torch.ones(2)}, tmp_path / "big-lama.pt")
    with pytest.raises(CheckpointError, match="not a safetensors file"):
        progressive_inpaint.load(tmp_path / "big-lama.pt")


def test_spandrel_is_needed_only_for_its_models(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, spandrel.__name__, None)
    progressive_inpaint.load(device="cpu")
    with pytest.raises(CheckpointError, match="needs the package spandrel"):
        load_from_state({"weight": torch.ones(2)}, tmp_path)
