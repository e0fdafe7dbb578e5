"""One training step: what it asks of the device, and its arithmetic."""

import copy
from pathlib import Path

import pytest
import torch
from timm.optim.muon import Muon
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training_helpers import write_recipe

from progressive_inpaint.training import acceleration, distributed
from progressive_inpaint.training.acceleration import Acceleration
from progressive_inpaint.training.data.dataset import ImageDataset
from progressive_inpaint.training.data.loader import BatchLoader
from progressive_inpaint.training.distributed import DistributedContext
from progressive_inpaint.training.features import FeatureNetworks
from progressive_inpaint.training.optimization import NetworkOptimizer
from progressive_inpaint.training.recipe import OptimizerConfig, read_recipe
from progressive_inpaint.training.tasks import balancing
from progressive_inpaint.training.tasks.generator import GeneratorTask

CPU = DistributedContext(torch.device("cpu"))
SMALL_PAPER_RECIPES = {
    "paper": """extends = "paper"
        generator = { levels = 4, side = 64, widths = [8, 8, 8, 8], merge_widths = [8, 8, 8, 8] }
        critic = { levels = 4, widths = [8, 8, 8, 8] }""",
    "dmfn": """extends = "dmfn"
        generator = { width = 4, blocks = 1, side = 64 }
        critic = { width = 4, side = 64 }""",
}


def create_task(recipe, photos, context=CPU):
    torch.manual_seed(0)
    networks = FeatureNetworks(recipe)
    networks.move_to(context.device, context.dtype)
    loader = BatchLoader(ImageDataset.from_directory(photos, 64), recipe, context.device)
    return GeneratorTask(recipe, None, loader, networks, context, Acceleration())


class OperatorTrace(TorchDispatchMode):
    """Records what a CUDA graph would: operators, scalar arguments and preexisting inputs."""

    def __init__(self):
        super().__init__()
        self.calls, self.outputs = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        arguments = []
        for argument in tree_leaves((args, kwargs)):
            if isinstance(argument, torch.Tensor):
                assert argument.is_meta, f"{func} reads a host tensor"
                address = argument.untyped_storage()._cdata
                argument = (argument.shape, None if address in self.outputs else address)
            arguments.append(None if isinstance(argument, torch.Generator) else argument)
        self.calls.append((func, arguments))
        result = func(*args, **(kwargs or {}))
        if all(value.alias_info is None for value in func._schema.returns):
            for output in tree_leaves(result):
                if isinstance(output, torch.Tensor):
                    self.outputs[output.untyped_storage()._cdata] = output
        return result


class ForbidHostData(TorchFunctionMode):
    """These copies from the host do not reach the dispatcher when their target is meta."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            assert not any(isinstance(index, list) for index in indices)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["default", "paper", "dmfn"])
def test_a_step_needs_no_host_data_and_can_be_replayed(
    name, photos, reduced_recipe, tmp_path, monkeypatch
):
    """Meta tensors have no values, so any synchronization raises."""
    monkeypatch.setattr(balancing, "is_measurement_step", lambda step: False)
    path, dtype = reduced_recipe, torch.bfloat16
    if name != "default":
        text = f"""{SMALL_PAPER_RECIPES[name]}
            features = {{ network = "resnet10t", pretrained = false }}
            data = {{ photo_side = 64, validation_crops = 1 }}
            stages = {{ crop = 64, batch = 2 }}"""
        path, dtype = write_recipe(tmp_path, text), torch.float32
    task = create_task(read_recipe(path), photos, DistributedContext(torch.device("meta"), dtype))
    task.train_step()
    traces, functions = [], (task.run_micro_batch, task.run_update)

    def trace_captured(function):
        with OperatorTrace() as trace:
            function()
        traces.append(trace.calls)

    task.run_micro_batch, task.run_update = (lambda f=f: trace_captured(f) for f in functions)
    with ForbidHostData(), OperatorTrace():
        task.train_step()
    task.train_step()
    assert len(traces[0]) > 500
    assert traces[:2] == traces[2:]


@pytest.mark.parametrize("kind", ["adam", "muon"])
def test_the_optimizer_matches_the_library_implementation(kind):
    torch.manual_seed(0)
    shapes = (4, 8, 3), (8, 8, 1), (8, 8, 1), (8, 24, 1)
    network = nn.Sequential(*(nn.Conv2d(*shape, bias=kind == "adam") for shape in shapes))
    reference, initial = copy.deepcopy(network), nn.utils.parameters_to_vector(network.parameters())
    optimizer = NetworkOptimizer(
        network, OptimizerConfig(kind=kind, weight_decay=0.1, clip=0.01), CPU
    )
    options = {"lr": 0.01, "betas": (0.9, 0.99), "weight_decay": 0.1}
    if kind == "adam":
        expected_optimizer = torch.optim.AdamW(reference.parameters(), **options)
    else:
        options |= {"momentum": 0.9, "nesterov": True, "ns_coefficients": "original"}
        expected_optimizer = Muon(reference.parameters(), **options)
    for step in range(4):
        inputs = torch.randn(6, 4, 5, 5)
        optimizer.set_learning_rate(0.01, step)
        for half in inputs.chunk(2):
            optimizer.accumulate_gradients(network(half).square().mean() / 2)
        optimizer.apply_gradients()
        expected_optimizer.zero_grad()
        reference(inputs).square().mean().backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
        expected_optimizer.step()
    actual, expected = (
        torch.cat([x.flatten() for x in n.parameters()]) - initial for n in (network, reference)
    )
    # timm orthogonalizes in bf16.
    assert (actual - expected).norm() / expected.norm() < (1e-4 if kind == "adam" else 0.1)


@pytest.mark.parametrize("kind", ["adam", "muon"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_gradient_changes_nothing_and_is_counted(kind, value):
    network = nn.Linear(8, 8)
    optimizer = NetworkOptimizer(network, OptimizerConfig(kind=kind, weight_decay=0.1), CPU)
    optimizer.set_learning_rate(0.1, 0)
    states = []
    for factor in 1, value:
        optimizer.accumulate_gradients(factor * network.weight[0].sum() + network.bias.sum())
        optimizer.apply_gradients()
        states.append(copy.deepcopy(optimizer.state_dict()))
    torch.testing.assert_close(states[1], states[0] | {"skipped_count": 1}, rtol=0, atol=0)


def test_bf16_gradients_agree_with_fp32(photos, reduced_recipe):
    """bf16 is forced, so that it is emulated on a CPU that lacks it."""
    recipe, gradients = read_recipe(reduced_recipe), []
    for dtype in torch.float32, torch.bfloat16:
        task = create_task(recipe, photos, DistributedContext(CPU.device, dtype))
        task.train_step()
        weights = task.generator.compute_parameters
        torch.testing.assert_close(
            weights, [x.to(dtype) for x in task.generator.parameters], rtol=0, atol=0
        )
        gradients.append(task.generator.momentum)
    assert 0.9 < torch.cosine_similarity(*gradients, dim=0) < 1 - 1e-6


def test_balanced_terms_get_their_gradient_ratios(photos, reduced_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(balancing, "MAX_WEIGHT_RATIO", 1e9)
    text = (
        Path(reduced_recipe).read_text().replace("batch = 4", "batch = 4, losses.adversarial = 0.2")
    )
    task = create_task(read_recipe(write_recipe(tmp_path, text)), photos)
    task.train_step()
    task.train_step()
    norms = {
        name: task.loss_weights[name].item() * norm for name, norm in task.gradient_norms.items()
    }
    ratios = [
        norms[name] / norms["cosine"]
        for name in ("token_cosine", "adversarial", "adversarial_tokens")
    ]
    assert ratios == pytest.approx([1, 0.2, 0.2], rel=1e-4)


def test_accumulation_averages_micro_batches(photos):
    recipe, momenta = read_recipe("smoke"), []
    for batch in 2, 6:
        stage = recipe.stages[0].model_copy(update={"batch": batch, "micro_batch": 2})
        task = create_task(recipe.replace_sections(stages=[stage]), photos)
        task.rng.reseed = lambda *keys, rng=task.rng: rng.generator.manual_seed(0)
        task.train_step()
        assert (task.accumulation_count, task.totals["images"]) == (batch // 2, batch)
        momenta.append(task.generator.momentum)
    torch.testing.assert_close(*momenta, rtol=0.01, atol=1e-6)


@pytest.mark.parametrize(("gigabytes", "low", "high"), [(80, 32, 32), (8, 4, 8)])
def test_the_micro_batch_fits_the_device(gigabytes, low, high):
    sample_bytes = acceleration.estimate_sample_bytes(
        read_recipe("default").generator, 256, torch.bfloat16
    )
    max_size = acceleration.ACTIVATION_MEMORY_FRACTION * gigabytes * 10**9 / sample_bytes
    assert low <= acceleration.select_micro_batch_size(32, max_size) <= high
    assert acceleration.select_micro_batch_size(7, 0.5) == 1


@pytest.mark.parametrize("has_nccl", [False, True])
def test_cuda_uses_gloo_where_there_is_no_nccl(monkeypatch, has_nccl):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    assert ("nccl" in distributed.select_backend(torch.device("cuda"))) == has_nccl
