"""The native optimisers against those in PyTorch."""

import copy
from dataclasses import replace

import pytest
import torch

from pipeline.models.native.trial import allocate_gradients
from pipeline.training.optim.native import GradientClipper, OptimizerKernels
from pipeline.training.optim.optimizers import build_optimizer, clip_gradients
from pipeline.training.optim.param_groups import ParamGroupConfig
from tests.models.families import CPU
from tests.native.cpus import CPUS, library_for


@pytest.mark.parametrize("cpu", CPUS)
def test_sinkhorn_and_clipping_with_a_sparse_gradient_are_those_of_pytorch(cpu):
    torch.manual_seed(0)
    updates = OptimizerKernels(library_for(cpu), threads=2)
    for rows, columns in ((3, 1), (500, 16), (90, 37)):
        theirs = torch.randn(rows, columns)
        ours = theirs.clone()
        config = ParamGroupConfig("sinkhorn", 0.1, betas=(0.7, 0))
        optimizers = updates.optimizer({"w": ours}, config, CPU, {}), build_optimizer({"w": theirs}, config, CPU, {})
        for count in (0, 40, 3, 0, 200, 5):
            values = torch.randn(count, columns) * torch.rand(count, 1) ** 3
            theirs.grad = torch.sparse_coo_tensor(
                torch.randint(rows, (1, count)), values, ours.shape, check_invariants=True
            )
            ours.grad = theirs.grad.coalesce().clone()
            norm = GradientClipper(updates, torch.zeros(1), 2.0)(ours.grad.values())
            assert norm == pytest.approx(float(clip_gradients([theirs], 2.0)), rel=1e-5)
            for optimizer in optimizers:
                optimizer.step(0.5)
            torch.testing.assert_close(ours, theirs)
        assert type(optimizers[0]).__name__ == "NativeSinkhorn"
        torch.testing.assert_close(optimizers[0].state, optimizers[1].state)


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(("kind", "dtype", "error"), [("adamw", 32, 1e-4), ("muon", 32, 2e-3), ("muon", 16, 0.1)])
def test_updates_and_clipping_are_those_of_pytorch(cpu, kind, dtype, error):
    torch.manual_seed(0)
    shapes = [(1, 1), (1, 40), (7, 3), (64, 64), (64, 64), (33, 130), (300, 129)]
    theirs = torch.nn.ParameterDict({f"w{i}": torch.randn(shape) for i, shape in enumerate(shapes)})
    ours = copy.deepcopy(theirs)
    start = copy.deepcopy(theirs)
    ours.trained_parameters = lambda: dict(ours.items())
    config = ParamGroupConfig(kind, 0.1, weight_decay=0.05, betas=(0.8, 0.9))
    updates = OptimizerKernels(library_for(cpu), threads=2)
    clip = GradientClipper(updates, allocate_gradients(ours), 100.0)
    runtime = replace(CPU, precision="fp32" if dtype == 32 else "bf16")
    optimizers = updates.optimizer(ours, config, runtime, {}), build_optimizer(theirs, config, CPU, {})
    for size, scale in ((1.0, 1.0), (0.1, 0.5), (3.0, 0.7)):
        for name, weight in theirs.items():
            weight.grad = size * torch.randn_like(weight)
            ours[name].grad.copy_(weight.grad)
        assert clip() == pytest.approx(float(clip_gradients(list(theirs.values()), 100.0)), rel=1e-5)
        with torch.no_grad():
            for optimizer in optimizers:
                optimizer.step(scale)
    assert type(optimizers[0]).__name__.startswith("Native")
    torch.testing.assert_close(optimizers[0].state, optimizers[1].state)
    for name, weight in theirs.items():
        assert (ours[name] - weight).norm() <= error * (weight - start[name]).norm(), name
