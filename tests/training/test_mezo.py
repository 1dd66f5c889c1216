"""MeZO, which estimates the gradient from two forward passes."""

import copy
import math

import pytest
import torch
from torch.testing import assert_close

from pipeline.data.batch import Batch
from pipeline.errors import UserError
from pipeline.models.base import Role
from pipeline.training.backends.mezo import MezoBackend
from tests.models.families import ARCHS, backend_for, tiny, tokens, uneven_batch
from tests.training.interruptions import at_step, crash, resumable


def mezo(model, *, lr=1e-3, decay=0, micro_tokens=64, **constants):
    keys = {"mezo": constants, "weight_decay": decay}
    return backend_for(model, "mezo", kind=MezoBackend, keys=keys, lr=lr, micro_tokens=micro_tokens)


def weight_changes(backend, step, batch, scale=1.0):
    before = copy.deepcopy(backend.weights())
    backend.update(step, batch, scale)
    return {name: weight - before[name] for name, weight in backend.weights().items()}


@pytest.mark.parametrize("direction", ["rademacher", "gaussian"])
def test_a_step_is_the_true_gradient_projected_on_its_direction(direction):
    batch, (reference, _) = uneven_batch(), tiny("qwen3")
    (reference(torch.from_numpy(batch.inputs), None, torch.from_numpy(batch.targets)).total / batch.count).backward()
    backend = mezo(tiny("qwen3")[0], direction=direction)
    slope = copy.deepcopy(backend).update(0, batch, 1.0)["grad_norm"]
    moved = weight_changes(backend, 0, batch)
    # The step is −lr·g·z, and g = ∇·z, so ∇·step = −lr·g².
    along = sum(float((weight.grad * moved[name]).sum()) for name, weight in reference.named_parameters())
    assert along == pytest.approx(-1e-3 * slope**2, rel=0.03)
    sizes = torch.cat([move.flatten() for move in moved.values()]).abs() / (1e-3 * slope)
    assert float(sizes.square().mean()) == pytest.approx(1, abs=0.03)
    assert (float(sizes.std()) < 0.01) == (direction == "rademacher")


@pytest.mark.parametrize("failing_pass", [None, 1, 2])
def test_at_learning_rate_0_the_weights_are_restored_even_if_a_pass_raises(failing_pass):
    model, passes = tiny("qwen3")[0], []
    before = copy.deepcopy(model.state_dict())
    model.register_forward_hook(lambda *_: passes.append(1) or (crash() if len(passes) == failing_pass else None))
    if failing_pass:
        with pytest.raises(RuntimeError, match="power cut"):
            mezo(model).update(0, uneven_batch(), 1.0)
    else:
        mezo(model).update(0, uneven_batch(), 0.0)
    assert len(passes) == (failing_pass or 2)
    assert_close(model.state_dict(), before, atol=1e-6, rtol=0)


def test_momentum_adds_the_first_step_to_the_second_and_is_the_only_state():
    plain, heavy = mezo(tiny("qwen3")[0]), mezo(tiny("qwen3")[0], momentum=0.9)
    first = weight_changes(plain, 0, uneven_batch())
    assert_close(weight_changes(heavy, 0, uneven_batch()), first)
    second = {name: move + 0.9 * first[name] for name, move in weight_changes(plain, 1, uneven_batch(1)).items()}
    assert_close(weight_changes(heavy, 1, uneven_batch(1)), second)
    assert len(heavy.state_dict()) == 2 * len(plain.state_dict()) == 2 * len(first)
    assert all(weight.grad is None for weight in plain._model.parameters())


def test_accumulation_takes_one_direction_and_weights_rows_by_their_targets():
    assert_close(
        *(weight_changes(mezo(tiny("qwen3")[0], micro_tokens=size), 0, uneven_batch()) for size in (16, 64)),
        atol=3e-6,
        rtol=0,
    )


def test_weight_decay_spares_the_norm_weights_and_a_projected_gradient_that_is_not_finite_skips_the_step():
    model = tiny("qwen3")[0]
    before, batch = copy.deepcopy(model.state_dict()), uneven_batch()
    plain, decayed = weight_changes(mezo(tiny("qwen3")[0]), 0, batch), weight_changes(mezo(model, decay=100), 0, batch)
    for name, role in model.roles().items():
        assert_close(before[name] + decayed[name], (before[name] + plain[name]) * (1 if role == Role.GAIN else 0.9))
    factors = [1.0, math.inf]
    model.norm.register_forward_hook(lambda _, __, output: output * factors.pop())
    assert max(float(move.abs().max()) for move in weight_changes(mezo(model, decay=100), 1, batch).values()) < 1e-6


@pytest.mark.parametrize("masked", [False, True])
def test_ternary_weights_that_round_to_0_move_unless_they_are_masked(masked):
    model = tiny("chimera")[0]
    nonzero, moved = model.nonzero_codes(), weight_changes(mezo(model, nonzero_mask=masked), 0, uneven_batch())
    assert all(moved[name][mask].all() for name, mask in nonzero.items())
    assert {bool(moved[name][~mask].any()) for name, mask in nonzero.items()} == {not masked}


def test_both_forward_passes_have_the_same_depth_and_only_the_first_counts_expert_loads(monkeypatch):
    model, calls = tiny("chimera")[0], []
    model.register_forward_pre_hook(lambda _, arguments: calls.append([arguments[3].tally, 0]))
    model.blocks[2].register_forward_hook(lambda *_: calls[-1].append(calls[-1].pop() + 1))
    monkeypatch.setattr(model, "after_update", dict)
    mezo(model).update(0, uneven_batch(), 1.0)
    assert calls == [[True, calls[0][1]], [False, calls[0][1]]]
    assert int(model.experts["7"].load.sum()) == 2 * (2 + 16 + 16)


@pytest.mark.parametrize("arch", ARCHS)
def test_mezo_moves_every_weight_of_every_family(arch):
    model, tokenizer = tiny(arch)
    row = tokens(tokenizer, 17).numpy()
    moved = weight_changes(mezo(model), 0, Batch(row[:, :-1], row[:, 1:]))
    assert all(moved[name].abs().min() > 0 for name, _ in model.named_parameters())


@pytest.mark.slow
def test_mezo_fine_tunes_and_resumes_to_the_same_weights(tmp_path, monkeypatch):
    sft = {"optimizer": "mezo", "lr": 1e-4, "steps": 30, "mezo": {"momentum": 0.5}}
    straight, broken = (resumable(tmp_path / name).configure(sft=sft) for name in "ab")
    at_step(monkeypatch, 10, crash, [MezoBackend])
    with pytest.raises(RuntimeError, match="power cut"):
        broken.build("sft")
    assert broken.build("sft").weights("sft", "ckpt_100") == straight.build("sft").weights("sft", "ckpt_100")
    assert straight.metrics("sft")[-1]["val_loss"] < straight.metrics("sft")[0]["val_loss"]
    with pytest.raises(UserError, match="needs ternary weights"):
        straight.configure(sft={"mezo": {"nonzero_mask": True}}).plan()
