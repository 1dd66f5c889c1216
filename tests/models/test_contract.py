"""What the rest of snakelm relies on, for every family."""

import copy
import shutil

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pipeline.config.models import FAMILIES
from pipeline.config.training import PretrainSettings
from pipeline.data.batches import Batch
from pipeline.errors import UserError
from pipeline.generation.decoding import generate
from pipeline.generation.sampling import Sampling
from pipeline.models.folders import Training, load_model, save_model
from pipeline.runtime import Runtime
from pipeline.training.rules import optimizer_rules
from pipeline.training.torch_backend import TorchBackend
from tests.models.families import ARCHS, tiny, tokens

pytestmark = pytest.mark.parametrize("arch", ARCHS)
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def test_later_tokens_and_other_rows_never_change_earlier_logits(arch):
    model, tokenizer = tiny(arch)
    first, second = tokens(tokenizer, 40), tokens(tokenizer, 40, story=7)
    changed = torch.cat([torch.cat([first[:, :25], second[:, 25:]], dim=1), second])
    before, after = model.logits(first), model.logits(changed)
    assert_close(after[:1, :25], before[:, :25], **CLOSE)
    assert not torch.allclose(after[:1, 25:], before[:, 25:], atol=1e-3)


def test_a_chat_has_the_same_logits_alone_and_packed(arch):
    if not FAMILIES[arch].can_pack:
        pytest.skip("this family gets one chat per row")
    model, tokenizer = tiny(arch)
    first, second = tokens(tokenizer, 13), tokens(tokenizer, 21, story=7)
    packed, documents = torch.cat([first, second], dim=1), torch.tensor([[1] * 13 + [2] * 21])
    assert_close(model.logits(packed, documents)[:, 13:], model.logits(second), **CLOSE)
    assert not torch.allclose(model.logits(packed)[:, 13:], model.logits(second), atol=1e-3)


@torch.no_grad()
def test_cached_decoding_equals_the_full_pass_and_a_cache_can_be_forked(arch):
    model, tokenizer = tiny(arch)
    row, cache = tokens(tokenizer, 90), model.new_cache()
    parts = [model.logits(row[:, :5], cache=cache)]
    model.logits(tokens(tokenizer, 3, story=7), cache=copy.deepcopy(cache))
    parts += [model.logits(part, cache=cache) for part in row[:, 5:].split([*[1] * 70, 15], dim=1)]
    assert_close(torch.cat(parts, dim=1), model.logits(row), **CLOSE)


def test_a_saved_and_moved_folder_gives_the_same_logits(arch, tmp_path):
    model, tokenizer = tiny(arch)
    save_model(tmp_path / "here", model, model.state_dict(), tokenizer, Training("pretrain", 1, 1, 1.0, 32, None))
    torch.manual_seed(1)
    saved = load_model(shutil.move(tmp_path / "here", tmp_path / "there"), to_train=True)
    assert torch.equal(saved.model.logits(tokens(saved.tokenizer, 30)), model.logits(tokens(tokenizer, 30)))


def test_every_parameter_has_a_role_and_a_gradient_with_or_without_checkpointing(arch):
    gradients = []
    for recomputes in (False, True):
        model, tokenizer = tiny(arch)
        model.grad_checkpoint = recomputes
        row = tokens(tokenizer, 201)
        model.train()(row[:, :-1], None, row[:, 1:]).total.backward()
        gradients.append({name: weight.grad.to_dense() for name, weight in model.named_parameters()})
    assert [name for name, gradient in gradients[0].items() if not gradient.any()] == []
    assert_close(*gradients)
    assert set(model.roles()) == set(gradients[0])
    assert sum(weight.numel() for weight in model.parameters()) == model.settings.parameters(tokenizer.vocab_size)


def test_bf16_and_the_compiler_s_tracing_give_the_same_loss_under_the_same_names(arch):
    model, tokenizer = tiny(arch)
    row, names = tokens(tokenizer, 21), list(model.state_dict())
    expected = model(row[:, :-1], None, row[:, 1:]).total
    with torch.autocast("cpu", torch.bfloat16):
        rough = model(row[:, :-1], None, row[:, 1:]).total
    rough.backward()
    assert_close(rough, expected, rtol=0.02, atol=0)
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True, dynamic=False)
    traced = model(row[:, :-1], None, row[:, 1:]).total
    traced.backward()
    torch.compiler.reset()
    assert_close(traced, expected, **CLOSE)
    assert list(model.state_dict()) == names


def test_ignored_targets_add_nothing(arch):
    model, tokenizer = tiny(arch)
    row = tokens(tokenizer, 21)
    targets = row[:, 1:].clone()
    targets[:, 5:] = -100
    whole, partial = model(row[:, :-1], None, row[:, 1:]), model(row[:, :-1], None, targets)
    assert_close(partial.nll_BT[:, :5], whole.nll_BT[:, :5], **CLOSE)
    assert not partial.nll_BT[:, 5:].any()
    assert_close(partial.total, model(row[:, :5], None, row[:, 1:6]).total, **CLOSE)
    assert model(row[:, :-1], None, torch.full_like(targets, -100)).total == 0


def test_it_learns_a_sequence_and_generates_it_without_a_second_shift(arch):
    model, tokenizer = tiny(arch, randomised=False)
    row = tokens(tokenizer, 33).numpy()
    rules = optimizer_rules(PretrainSettings(optimizer="adamw", lr=5e-3), 64, 32, 60, "random")
    backend = TorchBackend(model, rules, Runtime(torch.device("cpu"), "fp32", 1), micro_tokens=32, grad_clip=1, seed=0)
    for step in range(60):
        backend.update(step, Batch(row[:, :-1], row[:, 1:]), min(1, (60 - step) / 20))
    assert np.array_equal(np.concatenate(list(generate(model.eval(), row[0, :5], (), Sampling(28)))), row[0, 5:])


def test_a_sequence_beyond_max_seq_len_is_refused(arch):
    model, tokenizer = tiny(arch, max_seq_len=16)
    with pytest.raises(UserError, match="max_seq_len"):
        model.logits(tokens(tokenizer, 17))
