"""The native step and optimisers against PyTorch's autograd and the optimisers in PyTorch."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from pipeline.config.families import model_settings
from pipeline.errors import UserError
from pipeline.models.dense.native import DenseStep
from pipeline.models.dense.network import Dense
from pipeline.models.native import BackwardOptions
from pipeline.training.backends.native import allocate_gradients
from pipeline.training.optim.native import GradientClipper, OptimizerKernels
from pipeline.training.optim.optimizers import build_optimizer, clip_gradients
from pipeline.training.optim.param_groups import ParamGroupConfig
from tests.models.families import CPU
from tests.native.cpus import CPUS, library_for


def random_model(rng, **keys):
    groups = int(rng.integers(1, 4))
    heads = groups * int(rng.integers(1, 3))
    shape = {
        "arch": str(rng.choice(["qwen3", "llama"])),
        "layers": int(rng.integers(1, 4)),
        "width": heads * int(rng.integers(3, 24)),
        "heads": heads,
        "kv_heads": groups,
        "head_dim": int(rng.choice([4, 6, 16, 32, 34, 64])),  # A norm of 2 numbers magnifies any rounding.
        "intermediate_size": int(rng.choice([1, 17, 64, 150, 290])),
        "tie_embeddings": bool(rng.integers(2)),
        "rope_base": float(rng.choice([300, 10_000])),
    }
    torch.manual_seed(int(rng.integers(2**31)))
    model = Dense(model_settings(shape | keys), int(rng.choice([3, 64, 259, 1100])))
    for weight in model.parameters():
        weight.data.normal_(weight.ndim == 1, 0.2 if weight.ndim == 1 else weight.shape[1] ** -0.5)
    return model


def random_batch(rng, model):
    shape = (int(rng.integers(1, 5)), int(rng.choice([1, 2, 31, 32, 33, 100, 256, 300])))
    tokens, targets = rng.integers(len(model.head_VD), size=(2, *shape))
    targets[rng.random(shape) < rng.choice([0, 0.3, 0.95])] = -100
    targets[0, 0] = 1
    documents = (rng.random(shape) < rng.choice([0.01, 0.05, 0.5])).cumsum(1) if rng.integers(2) else None
    return tokens, documents, targets


def native(model, cpu="own", workers=1, threads=1, bf16=False):
    allocate_gradients(model)
    return DenseStep(model, library_for(cpu), workers=workers, threads=threads, bf16=bf16)


def gradients(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters()}


def autograd(model, batch, weight):
    """In float64, through the plain loss."""
    twin = copy.deepcopy(model).double()
    twin.zero_grad()
    losses = twin(*(None if array is None else torch.from_numpy(array) for array in batch))
    (losses.total * weight).backward()
    return losses.nll_BT.detach().numpy(), gradients(twin)


def worst_error(found, expected):
    """The largest error of any weight's gradient, relative to that gradient's largest entry.

    A gradient that is 0 but for rounding is measured against the other weights' gradients instead.
    """
    floor = 0.01 * max(one.abs().max() for one in expected.values())
    return max(float((found[name] - one).abs().max() / max(one.abs().max(), floor)) for name, one in expected.items())


def joint_error(found, expected):
    return math.hypot(*((found[name] - one).norm() for name, one in expected.items())) / math.hypot(
        *(one.norm() for one in expected.values())
    )


@pytest.mark.parametrize("cpu", CPUS)
def test_losses_and_gradients_are_those_of_autograd_for_any_shape_mask_and_option(cpu):
    for seed in range(24 if cpu == "own" else 8):
        rng = np.random.default_rng(seed)
        model = random_model(rng)
        threads = {"workers": int(rng.integers(1, 4)), "threads": int(rng.integers(1, 4))}
        step = native(model, cpu, **threads)
        for _ in range(2):  # The second finds what the first left in the buffers.
            batch = random_batch(rng, model)
            losses, expected = autograd(model, batch, 0.01)
            np.testing.assert_allclose(step.run(*batch), losses, atol=1e-4)
            np.testing.assert_allclose(step.run(*batch, BackwardOptions(0.01)), losses, atol=1e-4)
            assert worst_error(gradients(model), expected) < 1e-4, seed
        rounded = native(model, cpu, bf16=True, **threads).run(*batch, BackwardOptions(0.01))
        assert 0 < np.abs(rounded - losses).max() < 0.3
        assert joint_error(gradients(model), expected) < 0.05, seed


def test_the_bits_depend_on_the_workers_and_not_on_the_threads_that_run_them():
    rng = np.random.default_rng(0)
    model = random_model(rng, dropout=0.1)
    tokens, targets = rng.integers(3, size=(2, 9, 100))
    results = []
    for threads in (1, 3, 3, 5):
        native(model, workers=3, threads=threads).run(tokens, None, targets, BackwardOptions(1, seed=5))
        results.append(gradients(model))
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def murmur(x):
    x = np.array(x, np.uint32)
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


class CountedDropout(torch.nn.Module):
    """Dropout with the counter-based mask that layers.h describes."""

    def __init__(self, rate, seed, first_site):
        super().__init__()
        self.rate = rate
        self.seed = seed
        self.site = first_site

    def forward(self, x):
        rows, length, width = x.shape
        keys = murmur(murmur(np.arange(rows * length)) ^ np.uint32(self.seed))
        counters = (np.arange(width, dtype=np.uint32) | np.uint32(self.site << 16)) * np.uint32(0x9E3779B9)
        kept = murmur(keys[:, None] + counters) >= self.rate * 2**32
        assert abs(kept.mean() - (1 - self.rate)) < 0.02
        self.site += 1
        return x * torch.from_numpy(kept).view(x.shape) / (1 - self.rate)


def test_dropout_drops_its_share_in_training_alone_and_the_gradient_follows_it():
    rng = np.random.default_rng(1)
    model = random_model(rng, layers=2)
    model.set_dropout(0.25)
    batch = (rng.integers(3, size=(5, 90)), None, rng.integers(3, size=(5, 90)))
    step = native(model, workers=2)
    np.testing.assert_allclose(step.run(*batch), autograd(model.eval(), batch, 1)[0], atol=1e-4)
    found = step.run(*batch, BackwardOptions(1, seed=77))
    for layer, block in enumerate(model.blocks):
        block.dropout = CountedDropout(0.25, 77, 2 * layer)
    model.input_dropout = CountedDropout(0.25, 77, 4)
    losses, expected = autograd(model, batch, 1)
    np.testing.assert_allclose(found, losses, atol=1e-4)
    assert worst_error(gradients(model), expected) < 1e-4


@pytest.mark.parametrize("tied", [False, True])
def test_a_sampled_softmax_is_exact_when_all_ids_are_drawn_and_else_right_on_average(tied):
    rng = np.random.default_rng(2)
    model = random_model(rng, tie_embeddings=tied, layers=1)
    while len(model.head_VD) < 1000:
        model = random_model(rng, tie_embeddings=tied, layers=1)
    batch = (rng.integers(50, size=(2, 40)), None, rng.integers(50, size=(2, 40)))
    losses, expected = autograd(model, batch, 1)
    step = native(model)
    step.run(*batch, BackwardOptions(1, 0, torch.ones(1100)))
    assert worst_error(gradients(model), expected) < 1e-4

    rates = torch.linspace(0.6, 0.1, 1100)
    totals = []
    head = 0
    for seed in range(200):
        totals.append(np.exp(step.run(*batch, BackwardOptions(1, seed, rates))))
        head += model.head_VD.grad / 200
    assert np.std(totals, axis=0).min() > 0
    np.testing.assert_allclose(np.mean(totals, axis=0), np.exp(losses), rtol=0.05)
    assert joint_error({"": head}, {"": expected["embed_tokens.weight" if tied else "lm_head.weight"]}) < 0.03


def test_an_unknown_id_and_too_long_a_row_are_refused_and_no_targets_give_no_gradient():
    model = random_model(np.random.default_rng(3), max_seq_len=8)
    step = native(model)
    ids = np.ones((1, 8), np.int64)
    for tokens, targets in ((ids * 5000, ids), (ids, ids * 5000), (-ids, ids)):
        with pytest.raises(IndexError, match="outside the vocabulary"):
            step.run(tokens, None, targets)
    with pytest.raises(UserError, match="max_seq_len of 8"):
        step.run(np.ones((1, 9), np.int64), None, np.ones((1, 9), np.int64))
    step.run(ids, None, ids, BackwardOptions(1))
    for rows in (1, 0):
        assert not step.run(ids[:rows], None, -100 * ids[:rows], BackwardOptions(1)).any()
        assert not any(one.any() for one in gradients(model).values())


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
