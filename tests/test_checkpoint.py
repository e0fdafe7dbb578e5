import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import progressive_inpaint
from progressive_inpaint.models import checkpoint
from progressive_inpaint.models.checkpoint import BUNDLED, Checkpoint, CheckpointError, build_model
from progressive_inpaint.models.config import (
    DetectorConfig,
    DmfnConfig,
    GlobalLocalConfig,
    ProgressiveConfig,
)

PAIRS = {
    "progressive": (
        ProgressiveConfig(levels=4, widths=(8,) * 4, merge_widths=(8,) * 4),
        DetectorConfig(levels=4, widths=(8,) * 4),
    ),
    "dmfn": (DmfnConfig(width=4, blocks=1), GlobalLocalConfig(width=4, side=64)),
}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "good.safetensors"
    checkpoint.save_checkpoint(Checkpoint(*map(build_model, PAIRS["progressive"])), path)
    with safe_open(path, "pt") as file:
        return path, load_file(path), file.metadata()


def refusal(path):
    with pytest.raises(CheckpointError, match=re.escape(path.name)) as caught:
        progressive_inpaint.load(path, "cpu")
    return str(caught.value)


@pytest.mark.parametrize("kind", PAIRS)
def test_a_saved_checkpoint_gives_the_same_output(tmp_path, picture, inpainter, kind):
    saved = Checkpoint(*map(build_model, PAIRS[kind]), provenance={"steps": 7})
    checkpoint.save_checkpoint(saved, tmp_path / "a.safetensors")
    saved.generator.to(memory_format=torch.channels_last)
    state = torch.get_rng_state()
    loaded = checkpoint.load_checkpoint(tmp_path / "a.safetensors")
    assert torch.equal(state, torch.get_rng_state())
    image, hole = picture(32, 48), (picture(32, 48, 1) > 0.5).float()
    assert torch.equal(
        loaded.generator(image, hole).image, saved.generator.eval()(image, hole).image
    )
    torch.testing.assert_close(
        loaded.critic.state_dict(), saved.critic.state_dict(), rtol=0, atol=0
    )
    assert loaded.provenance == {"steps": 7}
    borrower = progressive_inpaint.load(tmp_path / "a.safetensors", "cpu")
    assert torch.equal(borrower.confidence(image), inpainter.confidence(image))


def test_the_bundled_file_is_small_finished_and_licensed():
    bundled = checkpoint.load_checkpoint(BUNDLED)
    assert BUNDLED.stat().st_size <= 50 * 2**20
    assert bundled.detector is not None
    assert bundled.provenance["licence"] == "CC-BY-SA-4.0"


@pytest.mark.parametrize("length", [0, 5, 200, -10])
def test_a_cut_file_is_called_damaged(tmp_path, parts, length):
    (tmp_path / "cut.safetensors").write_bytes(parts[0].read_bytes()[:length])
    assert "damaged" in refusal(tmp_path / "cut.safetensors")


def test_a_pickle_is_never_opened(tmp_path):
    torch.save({"weight": torch.ones(3)}, tmp_path / "old.pth")
    assert "not a safetensors file" in refusal(tmp_path / "old.pth")


def test_a_missing_file_is_named(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.safetensors")


def with_generator(metadata, **changes):
    config = json.loads(metadata["config"])
    config["generator"] |= changes
    return {"config": json.dumps(config)}


NAME = "generator.levels.0.to_rgb.conv.bias"
FAULTS = {
    "not a Progressive Inpaint checkpoint": lambda t, m: m.clear(),
    "version 3 is newer": lambda t, m: m.update(format_version="3"),
    "not finite": lambda t, m: t.update({NAME: torch.full((3,), torch.nan)}),
    "has shape (4,)": lambda t, m: t.update({NAME: torch.zeros(4)}),
    "1 missing weights": lambda t, m: t.pop(NAME),
    "1 unexpected weights": lambda t, m: t.update(stray=torch.zeros(1)),
    "to 1024": lambda t, m: m.update(with_generator(m, widths=[2**30] * 4)),
    "limit": lambda t, m: m.update(with_generator(m, widths=[1024] * 4, blocks=[16] * 4)),
    "larger networks than it holds": lambda t, m: m.update(with_generator(m, widths=[512] * 4)),
    "unknown generator architecture": lambda t, m: m.update(with_generator(m, kind="dense")),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_each_fault_is_named(tmp_path, parts, cause):
    tensors, metadata = dict(parts[1]), dict(parts[2])
    FAULTS[cause](tensors, metadata)
    save_file(tensors, tmp_path / "bad.safetensors", metadata or None)
    assert cause in refusal(tmp_path / "bad.safetensors")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=8,
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data())
def test_fuzzed_metadata_loads_or_is_refused_cleanly(parts, data):
    metadata, path = dict(parts[2]), parts[0].with_name("fuzzed.safetensors")
    if data.draw(st.booleans()):
        key = data.draw(st.sampled_from(sorted(metadata)))
        metadata[key] = data.draw(st.text() | JSON.map(json.dumps))
    else:
        key = data.draw(st.sampled_from([*ProgressiveConfig.__dataclass_fields__, "other"]))
        metadata |= with_generator(metadata, **{key: data.draw(JSON)})
    save_file(parts[1], path, metadata)
    try:
        outcome = checkpoint.load_checkpoint(path).generator.config.kind
    except CheckpointError as error:
        outcome = str(error)
    assert outcome == "progressive" or outcome.startswith(str(path))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_loading_for_inference_skips_the_critic_and_folds(parts, picture, dtype):
    networks = checkpoint.load_for_inference(parts[0], dtype)
    assert list(networks) == ["generator"]
    weights = dict(networks["generator"].named_parameters())
    assert all(x.dtype == dtype and not x.requires_grad for x in weights.values())
    assert not any("parametrizations" in name for name in weights)
    inputs = picture(32, 48), (picture(32, 48, 1) > 0.5).float()
    expected = checkpoint.load_checkpoint(parts[0]).generator(*inputs).image
    torch.testing.assert_close(networks["generator"](*inputs).image, expected, atol=0.02, rtol=0)


def test_a_generator_alone_loads_and_is_independent_of_the_file(tmp_path):
    path, generator = tmp_path / "a.safetensors", build_model(PAIRS["dmfn"][0])
    checkpoint.save_checkpoint(Checkpoint(generator), path)
    loaded = checkpoint.load_checkpoint(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert loaded.critic is None
    torch.testing.assert_close(loaded.generator.state_dict(), generator.state_dict())
