"""One optimizer step, against PyTorch's optimizers and values worked out on paper."""

import copy
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pipeline.config.training import PretrainSettings
from pipeline.data.batch import Batch
from pipeline.devices.runtime import Runtime
from pipeline.models.base import Role
from pipeline.training.optim.lr_schedule import LrSchedule
from pipeline.training.optim.muon import Muon, orthogonalise
from pipeline.training.optim.optimizers import AdamW, Sgd
from pipeline.training.optim.param_groups import ParamGroupConfig, param_group_configs
from tests.models.families import backend_for, tiny, uneven_batch


@pytest.mark.parametrize("micro_rows", [1, 2])
def test_accumulation_equals_one_batch_when_target_counts_differ(micro_rows):
    batch, (reference, _) = uneven_batch(), tiny("qwen3")
    logits = reference.logits(torch.from_numpy(batch.inputs))
    mean = torch.nn.functional.cross_entropy(logits.transpose(1, 2), torch.from_numpy(batch.targets))
    mean.backward()
    backend = backend_for(tiny("qwen3")[0], lr=1.0, micro_tokens=16 * micro_rows)
    assert_close(backend.update(0, batch, 1.0)["loss"], mean)
    assert_close(backend.weights(), {name: weight - weight.grad for name, weight in reference.named_parameters()})


def test_clipping_caps_the_norm_of_the_step():
    backend = backend_for(tiny("qwen3")[0], lr=1.0, grad_clip=0.01)
    before = copy.deepcopy(backend.weights())
    assert backend.update(0, uneven_batch(), 1.0)["grad_norm"] > 0.1
    moved = torch.cat([(weight - before[name]).flatten() for name, weight in backend.weights().items()])
    assert float(moved.norm()) == pytest.approx(0.01, rel=1e-2)


def test_a_batch_without_targets_gives_no_nan():
    backend = backend_for(tiny("qwen3")[0], "muon", grad_clip=1.0)
    assert backend.update(0, Batch(np.zeros((4, 16), dtype=np.int64), np.full((4, 16), -100)), 1.0)["loss"] == 0
    assert all(weight.isfinite().all() for weight in backend.weights().values())


def test_bf16_follows_float32():
    losses = {}
    for precision in ("fp32", "bf16"):
        backend = backend_for(tiny("qwen3")[0], "muon", lr=0.002, runtime=Runtime(torch.device("cpu"), precision, 1))
        losses[precision] = [float(backend.update(step, uneven_batch(), 1.0)["loss"]) for step in range(4)]
    assert losses["bf16"] != losses["fp32"]
    assert losses["bf16"] == pytest.approx(losses["fp32"], rel=0.05)
    assert losses["bf16"][-1] < 0.95 * losses["bf16"][0]


def step_both(ours, theirs, shape=(6, 4)):
    """The weights after three equal gradients, under our optimiser and under torch's."""
    torch.manual_seed(0)
    weights = [torch.randn(shape)]
    weights.append(weights[0].clone().requires_grad_())
    mine, reference = ours({"w": weights[0]}), theirs([weights[1]])
    for _ in range(3):
        weights[0].grad = torch.randn(shape)
        weights[1].grad = weights[0].grad.clone()
        mine.step(0.5)
        reference.step()
    return weights


def test_adamw_and_sgd_equal_those_of_torch():
    rule = ParamGroupConfig("adamw", 0.2, 0.1, (0.8, 0.9))
    assert_close(
        *step_both(lambda w: AdamW(w, rule), lambda w: torch.optim.AdamW(w, 0.1, (0.8, 0.9), weight_decay=0.1))
    )
    assert_close(*step_both(lambda w: Sgd(w, rule), lambda w: torch.optim.SGD(w, 0.1, weight_decay=0.1)))


def test_muon_equals_that_of_torch():
    rule = ParamGroupConfig("muon", 0.2, 0.1)
    weights = step_both(lambda w: Muon(w, rule, torch.bfloat16), lambda w: torch.optim.Muon(w, 0.1, 0.1, 0.9), (48, 16))
    assert_close(*weights, atol=5e-3, rtol=0)


@pytest.mark.parametrize("shape", [(2, 32, 96), (2, 96, 32)])
def test_the_float32_path_comes_near_the_polar_factor_of_the_svd(shape):
    torch.manual_seed(0)
    matrices = 1e-4 * torch.randn(shape)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalise(matrices, torch.float32) - left @ right, 2).max() < 0.15
    rank_one = torch.randn(1, shape[1], 1) @ torch.randn(1, 1, shape[2])
    assert torch.linalg.matrix_norm(orthogonalise(rank_one, torch.float32), 2) < 1.2


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e-20, 1e-13, 1e-8, 1e8])
def test_a_gradient_of_any_size_gives_a_bounded_update(size):
    torch.manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16):
        assert torch.linalg.matrix_norm(orthogonalise(size * torch.randn(1, 16, 32), dtype).float(), 2) < 1.3


def test_norm_weights_never_decay_and_all_learning_rates_scale_with_lr():
    for optimizer in ("adamw", "muon", "sgd"):
        low, high = (
            param_group_configs(
                PretrainSettings(optimizer=optimizer, lr=lr, weight_decay=0.2), 256, 4096, 100, "random"
            )
            for lr in (0.01, 0.03)
        )
        assert (low[Role.HIDDEN].lr, low[Role.HIDDEN].weight_decay, low[Role.GAIN].weight_decay) == (0.01, 0.2, 0)
        assert [high[role].lr / low[role].lr for role in Role] == pytest.approx([3] * len(Role))


def test_the_schedules_give_the_values_worked_out_on_paper():
    wsd, cosine = LrSchedule("wsd", 100, 20, 0.25, 0.0), LrSchedule("cosine", 110, 10, 0.0, 0.1)
    assert [wsd(step) for step in (0, 19, 75, 76, 99)] == pytest.approx([0.05, 1, 1, 0.96, 0.04])
    assert [cosine(step) for step in (9, 35, 60, 110)] == pytest.approx([1, 0.55 + 0.45 / math.sqrt(2), 0.55, 0.1])
