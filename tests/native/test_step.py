"""The native step against PyTorch's autograd."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pipeline.errors import UserError
from pipeline.models.base import IGNORE, PLAIN, ForwardOptions
from pipeline.models.native.step import Rows, SoftTargets
from pipeline.training.objectives import Inputs, distillation
from tests.native.cpus import CPUS
from tests.native.models import (
    FAMILIES,
    KINDS,
    autograd,
    gradients,
    joint_error,
    native_step,
    random_model,
    random_rows,
    vocab_size_of,
    worst_error,
)


def trained(step, rows, *arguments):
    losses = step.train(rows, *arguments)
    step.collect_gradients()
    return losses.nll_BT.numpy()


@pytest.mark.parametrize("kind", [*KINDS, *FAMILIES])
@pytest.mark.parametrize("cpu", CPUS)
def test_losses_and_gradients_are_those_of_autograd_for_any_shape_prefix_and_weighting(cpu, kind):
    for seed in range((16 if kind in KINDS else 8) if cpu == "own" else 3):
        rng = np.random.default_rng([seed, len(cpu)])
        model = random_model(rng, kind)
        options = {"workers": int(rng.integers(1, 4)), "threads": int(rng.integers(1, 4))}
        step = native_step(model, cpu, activation_bytes=rng.choice([0, np.inf]), **options)

        rows = random_rows(rng, model)
        weights = rng.normal(size=rows.tokens_BT.shape[:2]).astype(np.float32)
        losses, expected = autograd(model, rows, weights, temperature=1.3)
        np.testing.assert_allclose(step.score(rows, 1.3).nll_BT, losses, atol=1e-4)
        np.testing.assert_allclose(step.forward(rows, temperature=1.3).nll_BT, losses, atol=1e-4)
        step.backward(weights)
        step.collect_gradients()
        assert worst_error(gradients(model), expected) < 1e-4, seed

        rows = random_rows(rng, model)  # It finds what the first batch left in the buffers.
        losses, expected = autograd(model, rows, 0.01)
        step.train(rows, 0.004)
        np.testing.assert_allclose(trained(step, rows, 0.006), losses, atol=1e-4)
        assert worst_error(gradients(model), expected) < 1e-4, seed

        if kind != "chimera":
            rounded = trained(native_step(model, cpu, int16=True, **options), rows, 0.01)
            assert 0 < np.abs(rounded - losses).max() < 0.02, seed
            assert joint_error(gradients(model), expected) < 0.005, seed

        # Under Chimera, rounding sends tokens to other experts. LFM2 multiplies three rounded numbers.
        for numbers in {"lora": ["bf16", "int8"], "chimera": []}.get(kind, ["bf16"]):
            rounded = trained(native_step(model, cpu, **{numbers: True}, **options), rows, 0.01)
            assert 0 < np.abs(rounded - losses).max() < 0.4, (seed, numbers)
            assert joint_error(gradients(model), expected) < (0.05 if numbers == "bf16" and kind != "lfm2" else 0.12), (
                seed
            )


@pytest.mark.parametrize("kind", KINDS)
def test_soft_targets_have_the_gradient_of_pytorch_s_cross_entropy_with_probabilities(kind):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        model = random_model(rng, kind)
        rows = random_rows(rng, model)
        ids = rng.integers(vocab_size_of(model), size=(*rows.tokens_BT.shape, 1 + 3 * seed))
        probabilities = rng.dirichlet(np.ones(ids.shape[2]), ids.shape[:2]) * (rows.targets_BT != IGNORE)[..., None]
        step = native_step(model, workers=1 + seed % 2, threads=2)
        losses = trained(step, rows, 1, 0, None, SoftTargets(ids, probabilities, 1.5))
        np.testing.assert_allclose(losses, step.score(rows, 1.5).nll_BT, atol=1e-5)

        twin = copy.deepcopy(model).float()
        tokens, documents, targets = (None if array is None else torch.from_numpy(array) for array in rows)
        extras = {"soft_ids": torch.from_numpy(ids), "soft_probabilities": torch.from_numpy(probabilities).float()}
        logits = twin(tokens, documents, targets).logits_BTV / 1.5
        dense = torch.zeros_like(logits).scatter_add(2, *extras.values())
        expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), dense.flatten(0, 1), reduction="sum")
        twin.zero_grad()
        expected.backward()
        assert worst_error(gradients(model), gradients(twin)) < 2e-4, seed
        in_pytorch = distillation(1.5).sums(twin, Inputs(tokens, targets, documents, PLAIN, extras))
        torch.testing.assert_close(in_pytorch["total"], expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("share", [0, 0.1, 0.6, 1])
def test_a_target_with_an_early_exit_is_predicted_by_the_model_without_its_last_block(share):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        model = random_model(rng, layers=2)
        rows = random_rows(rng, model)
        exits = rng.random(rows.targets_BT.shape) < share
        step = native_step(model, workers=1 + seed % 2, threads=2, activation_bytes=np.inf if seed < 2 else 0)
        losses = trained(step, rows, 1, 0, None, None, exits)

        twin = copy.deepcopy(model).float()
        twin.zero_grad()
        tensors = [None if array is None else torch.from_numpy(array) for array in rows]
        in_pytorch = twin(*tensors, ForwardOptions(early_exits_BT=torch.from_numpy(exits)))
        in_pytorch.total.backward()
        np.testing.assert_allclose(losses, in_pytorch.nll_BT.detach(), atol=1e-4)
        assert worst_error(gradients(model), gradients(twin)) < 2e-4, seed
        whole = twin(*tensors).nll_BT.detach()
        del twin.blocks[-1]
        np.testing.assert_allclose(losses, np.where(exits, twin(*tensors).nll_BT.detach(), whole), atol=1e-4)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("kind", [*KINDS, *FAMILIES])
def test_the_bits_depend_on_the_workers_and_not_on_the_threads_or_on_checkpointing(kind, workers):
    rng = np.random.default_rng(0)
    shape = {"heads": 6, "kv_heads": 2, "width": 120, "intermediate_size": 800}
    keys = {} if kind in FAMILIES else shape | ({} if kind == "hub" else {"dropout": 0.1})
    model = random_model(rng, kind, **keys).train()
    sizes = np.array(model.native_network().token_sizes or 33)
    tokens, targets = rng.integers(33, size=(2, 9, 100, *sizes.shape)) % sizes
    results = []
    for threads, activation_bytes in ((1, np.inf), (3, np.inf), (3, 0), (16, np.inf)):
        step = native_step(
            model, int8=kind == "lora", workers=workers, threads=threads, activation_bytes=activation_bytes
        )
        trained(step, Rows(tokens, None, targets), 1, 5)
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
    model = random_model(rng, layers=2).train()
    model.set_dropout(0.25)
    rows = Rows(np.ones((5, 90), np.int64), None, rng.integers(3, size=(5, 90)))
    rows.targets_BT[:, :20] = -100  # Each copy of this prefix has its own mask.
    step = native_step(model, workers=2)
    np.testing.assert_allclose(step.score(rows).nll_BT, autograd(model.eval(), rows, 1)[0], atol=1e-4)
    found = trained(step, rows, 1, 77)
    for layer, block in enumerate(model.blocks):
        block.dropout = CountedDropout(0.25, 77, 2 * layer)
    model.input_dropout = CountedDropout(0.25, 77, 4)
    losses, expected = autograd(model, rows, 1)
    np.testing.assert_allclose(found, losses, atol=1e-4)
    assert worst_error(gradients(model), expected) < 1e-4


def projections_in(operation):
    inner = (one for part in getattr(operation, "operations", ()) for one in projections_in(part))
    return [*getattr(operation, "projections", ()), *inner]


def test_each_adapter_has_a_dropout_of_its_own():
    rng = np.random.default_rng(4)
    model = random_model(
        rng, "lora", dropout=0.25, width=60, heads=2, kv_heads=1, head_dim=32, intermediate_size=64
    ).train()
    rows = Rows(rng.integers(33, size=(5, 90)), None, rng.integers(33, size=(5, 90)))
    blocks = model.native_network().body.operations[:-1]
    branches = [residual.branch for block in blocks for residual in block.operations]
    projections = [one for branch in branches for one in projections_in(branch)]
    sites = {one.adapter.a.values: one.adapter.dropout.site for one in projections if one.adapter}
    assert len(set(sites.values())) == len(sites)
    found = trained(native_step(model), rows, 1, 77)
    for layer in [module for module in model.modules() if hasattr(module, "lora_A")]:
        layer.lora_dropout["default"] = CountedDropout(0.25, 77, sites[layer.lora_A["default"].weight])
    losses, expected = autograd(model, rows, 1)
    np.testing.assert_allclose(found, losses, atol=1e-4)
    assert worst_error(gradients(model), expected) < 1e-4


@pytest.mark.parametrize(("tied", "workers"), [(False, 1), (True, 2)])
def test_a_sampled_softmax_is_exact_when_all_ids_are_drawn_and_else_right_on_average(tied, workers):
    rng = np.random.default_rng(2)
    model = random_model(rng, tie_embeddings=tied, layers=1, vocab_size=1100)
    rows = Rows(rng.integers(50, size=(2, 40)), None, rng.integers(50, size=(2, 40)))
    losses, expected = autograd(model, rows, 1)
    step = native_step(model, workers=workers, threads=2)
    trained(step, rows, 1, 0, torch.ones(1100))
    assert worst_error(gradients(model), expected) < 1e-4

    rates = torch.linspace(0.6, 0.1, 1100)
    totals = []
    head = 0
    for seed in range(200):
        totals.append(np.exp(trained(step, rows, 1, seed, rates)))
        head += model.head_VD.grad / 200
    assert np.std(totals, axis=0).min() > 0
    np.testing.assert_allclose(np.mean(totals, axis=0), np.exp(losses), rtol=0.05)
    assert joint_error({"": head}, {"": expected["embed_tokens.weight" if tied else "lm_head.weight"]}) < 0.03


def test_a_sampled_softmax_corrects_the_gradient_of_a_target_that_occurs_once():
    rng = np.random.default_rng(2)
    model = random_model(rng, tie_embeddings=False, layers=1, vocab_size=100)
    inputs, targets = torch.from_numpy(rng.integers(100, size=(2, 40)))
    rows = Rows.of(inputs[None], None, targets[None])
    rates = torch.ones(100).index_fill(0, targets, 0.01)  # So every id is drawn.
    logits = model.logits(inputs[None])[0]
    is_alone = F.one_hot(targets, 100) * (torch.bincount(targets, minlength=100) == 1)
    loss = F.cross_entropy(logits - is_alone * rates.log(), targets, reduction="sum")
    (expected,) = torch.autograd.grad(loss, model.head_VD)
    exact = autograd(model, rows, 1)[0]
    np.testing.assert_allclose(trained(native_step(model), rows, 1, 0, rates), exact, atol=1e-4)
    assert joint_error({"": model.head_VD.grad}, {"": expected}) < 1e-4


def test_an_unknown_id_and_too_long_a_row_are_refused_and_no_targets_give_no_gradient():
    model = random_model(np.random.default_rng(3), max_seq_len=8)
    step = native_step(model)
    ids = np.ones((1, 8), np.int64)
    for tokens, targets in ((ids * 5000, ids), (ids, ids * 5000), (-ids, ids)):
        with pytest.raises(IndexError, match="outside the vocabulary"):
            step.score(Rows(tokens, None, targets))
    with pytest.raises(UserError, match="max_seq_len of 8"):
        step.score(Rows(np.ones((1, 9), np.int64), None, np.ones((1, 9), np.int64)))
    trained(step, Rows(ids, None, ids), 1)
    for rows in (1, 0):
        assert not trained(step, Rows(ids[:rows], None, -100 * ids[:rows]), 1).any()
        assert not any(one.any() for one in gradients(model).values())


@pytest.mark.parametrize("cpu", CPUS)
def test_ternary_weights_in_integers_give_the_losses_of_floats_but_for_8_bits_of_rounding(cpu):
    for seed, (width, inner) in enumerate([(20, 17), (64, 300), (70, 1100)]):
        rng = np.random.default_rng(seed)
        shape = {"width": width, "intermediate_size": inner, "layer_pattern": "GD", "looping": {"loop_default": 1}}
        model = random_model(rng, "chimera", **shape)
        rows = random_rows(rng, model)
        step = native_step(model, cpu, int8=True, workers=1 + seed % 2, threads=2)
        for _ in range(2):
            expected = autograd(model, rows, 1)[0]
            assert 0 < np.linalg.norm(step.score(rows).nll_BT.numpy() - expected) < 0.03 * np.linalg.norm(expected)
            model.blocks[0].ffn[1].down_proj.weight.data.neg_()  # The codes follow the weights.


@pytest.mark.parametrize("activation_bytes", [0, np.inf])
def test_each_expert_s_tokens_are_counted_once_under_any_number_of_loops(activation_bytes):
    rng = np.random.default_rng(5)
    model = random_model(rng, "chimera", moe={"n_routed_experts": 5})
    rows = Rows(rng.integers(33, size=(3, 50)), None, rng.integers(33, size=(3, 50)))
    rows.targets_BT[1, 20:] = IGNORE
    step = native_step(model, workers=2, threads=2, activation_bytes=activation_bytes)
    for seed in range(4):
        twin = copy.deepcopy(model)
        twin(torch.tensor(rows.tokens_BT), None, torch.tensor(rows.targets_BT), ForwardOptions(seed=seed, tally=True))
        step.score(rows)
        step.train(rows, 1, loops=model.loops_for(seed))
        torch.testing.assert_close(model.tallies()[1:], twin.tallies()[1:])
