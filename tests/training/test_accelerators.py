"""Training with an accelerator's settings, computed on the CPU."""

import copy
import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.config.families import model_settings
from pipeline.config.training import DpoSettings, PretrainSettings, SftSettings
from pipeline.data.batch import Batch
from pipeline.data.batches import Batches, PreferencePairs, RowDataset
from pipeline.data.chats.packing import best_fit
from pipeline.models import loss
from pipeline.models.folders import SavedModel, TrainingInfo
from pipeline.tokenization.base import ChatStyle
from pipeline.training import budget
from pipeline.training.backends import loss_scale
from pipeline.training.backends.shapes import best_sizes
from pipeline.training.objectives import CROSS_ENTROPY, preference
from pipeline.training.reference import ReferenceScorer
from pipeline.training.spec import TrainingSpec
from pipeline.training.trainer import Trainer
from tests.devices.simulated import accelerator, on_an_accelerator
from tests.models.families import CPU, backend_for, tiny, uneven_batch
from tests.training.interruptions import at_step, crash, resumable, untimed


class Chats(RowDataset):
    """Random tokens, in chats of log-normal lengths whose second half is trained."""

    def __init__(self, count, length=256, *, pack=False):
        random = np.random.default_rng(0)
        lengths = random.lognormal(np.log(length / 4), 0.55, count).clip(8, length).astype(int)
        rows = best_fit(lengths.tolist(), length) if pack else [[index] for index in range(count)]
        self.length = length
        self.all = Batch.blank(len(rows), length, (), documents=True)
        for row, chats in enumerate(rows):
            start = 0
            for number, size in enumerate(lengths[chats], 1):
                end = self.all.put(row, start, random.integers(300, size=size + 1), np.arange(size + 1) > size / 2)
                self.all.documents[row, start:end], start = number, end

    def __len__(self):
        return len(self.all)

    def fetch(self, indices, epochs, rows):
        return self.all[list(indices)].padded(rows)


def trainer_for(model, tokenizer, rows, runtime, **keys):
    is_paired = rows.rows_per_example > 1
    stage = (DpoSettings if is_paired else SftSettings)(epochs=1, **keys)
    start = SavedModel(model, tokenizer, TrainingInfo("sft", 1, 1, 1.0, 32, ChatStyle()))
    objective = preference(0.1) if is_paired else CROSS_ENTROPY
    spec = TrainingSpec("sft", stage, model.settings, tokenizer, rows, rows, 0, start, ChatStyle(), objective=objective)
    return Trainer(spec, budget.resolve_settings(spec, runtime), runtime)


@pytest.mark.parametrize(
    ("stage", "packs", "most_padding"),
    [("sft", True, 0.05), ("dpo", True, 0.1), ("sft", False, 0.2), ("dpo", False, 0.4)],
)
def test_an_epoch_has_few_shapes_and_little_padding(monkeypatch, stage, packs, most_padding):
    """The two answers of a pair have unrelated lengths here, which only packing can make up for."""
    model, tokenizer = tiny("qwen3")
    monkeypatch.setattr(type(model.settings), "can_pack", packs)
    chats = Chats(4000, pack=packs and stage == "sft")
    rows = chats if stage == "sft" else PreferencePairs(chats, np.zeros(len(chats), dtype=np.float32))
    run = trainer_for(model, tokenizer, rows, accelerator())
    given = [run.backend._shapes(run.batches.batch(step)) for step in range(run.schedule.steps)]
    assert sum(batch.target_count for batch in given) == chats.all.target_count
    assert len({batch.inputs.shape for batch in given}) <= 8
    assert 1 - (chats.all.documents > 0).sum() / sum(batch.inputs.size for batch in given) < most_padding


@pytest.mark.parametrize("longest", [64, 2048])
def test_packed_pairs_give_the_update_of_one_answer_to_a_row(longest):
    chats = Chats(12, 64)
    pairs = PreferencePairs(chats, np.linspace(-90, -40, 12, dtype=np.float32))
    results = []
    for runtime in (CPU, accelerator()):
        run = trainer_for(*tiny("qwen3", max_seq_len=longest), pairs, runtime, optimizer="sgd", lr=0.1, kernels="torch")
        batch = run.batches.batch(0)
        results.append((run.backend.update(0, batch, 1.0), run.backend.weights()))
    assert run.backend._shapes(batch).inputs.size < 0.3 * batch.inputs.size
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_pairs_are_not_packed_for_a_model_whose_n_grams_would_reach_the_neighbour():
    pairs = PreferencePairs(Chats(12, 64), np.zeros(12, dtype=np.float32))
    for boundaries, kind in (("documents", "packed"), ("rows", "cut")):
        assert (
            trainer_for(*tiny("moth", engram_boundaries=boundaries), pairs, accelerator()).backend._shapes.kind == kind
        )


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["qwen3", "moth"])
@pytest.mark.parametrize("on_cpu", [True, False])
def test_in_bf16_the_margin_of_every_batch_starts_at_0(monkeypatch, arch, on_cpu):
    if not on_cpu:
        on_an_accelerator(monkeypatch)
    model, tokenizer = tiny(arch)
    chats = Chats(24, 128)
    scorer = ReferenceScorer(copy.deepcopy(model), DpoSettings(precision="bf16", batch_size=3), "cpu", 1, chats)
    run = trainer_for(
        model, tokenizer, PreferencePairs(chats, scorer.log_probabilities(chats)), scorer.runtime, batch_size=1
    )
    margins = [float(run.backend.update(step, run.batches.batch(step), 0.0)["margin"]) / 0.1 for step in range(12)]
    assert max(map(abs, margins)) < 0.01


@given(st.lists(st.integers(1, 40), min_size=1, max_size=9), st.integers(1, 3))
def test_the_chosen_padded_lengths_waste_the_fewest_tokens(needed, count):
    def total(sizes):
        return sum(min((size for size in sizes if size >= one), default=math.inf) for one in needed)

    found = best_sizes(needed, count)
    assert len(found) <= count
    assert total(found) == min(map(total, itertools.combinations_with_replacement(set(needed), count)))


@settings(max_examples=25)
@given(st.integers(1, 150), st.integers(1, 6), st.integers(0, 5))
def test_batches_grouped_by_length_still_visit_each_row_once_an_epoch(count, size, short):
    chats = Chats(count, 64)
    chats.all.inputs[:, 0] = np.arange(count)
    limit = max(1, 3 * count - short)
    batches = Batches(chats, size, 1, limit, by_length=True)
    seen = np.concatenate([batches.batch(step).inputs[:, 0] for step in range(math.ceil(limit / size))])[:limit]
    plain = np.concatenate([Batches(chats, size, 1, limit).batch(step).inputs[:, 0] for step in range(len(seen))])
    for first in range(0, limit, count):
        assert sorted(seen[first : first + count]) == sorted(plain[:limit][first : first + count])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.shapes.add((str(operation), *(tuple(one.shape) for one in arguments if torch.is_tensor(one))))
        return operation(*arguments, **options or {})


@pytest.mark.parametrize("cap", [0.0, 2.0])
@pytest.mark.parametrize("form", ["fused", "recomputed", "compiled"])
def test_the_loss_has_one_shape_for_any_targets_and_an_aligned_vocabulary(monkeypatch, form, cap):
    monkeypatch.setattr(loss, "_compiled", lambda function: function)
    torch.manual_seed(0)
    hidden, weight = torch.randn(2, 128, 8, requires_grad=True), torch.randn(101, 8, requires_grad=True)
    scales = 1 if form == "fused" else torch.rand(2, 128)
    shapes = []
    for share in (0.1, 0.37, 0.9):
        targets = torch.randint(101, (2, 128)).masked_fill(torch.rand(2, 128) > share, -100)
        logits = cap * torch.tanh(hidden @ weight.T / cap) if cap else hidden @ weight.T
        expected = torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none")
        with Operations() as operations:
            options = {"recomputed": form != "fused", "compiled": form == "compiled", "few_shapes": True}
            found = loss.head_loss(hidden, weight, targets, cap=cap, **options)
            total = found.total if form == "fused" else (found.nll_BT * scales).sum()
            gradients = torch.autograd.grad(total, (hidden, weight))
        assert_close(found.nll_BT, expected)
        assert_close(gradients, torch.autograd.grad((expected * scales).sum(), (hidden, weight)), atol=1e-4, rtol=1e-4)
        shapes.append(operations.shapes)
    assert shapes[0] == shapes[1] == shapes[2]
    assert {size for name, *operands in shapes[0] if ".mm" in name for shape in operands for size in shape} == {
        8,
        64,
        128,
    }


def test_fp16_keeps_gradients_that_it_would_round_away_and_repeats_a_step_that_overflows(monkeypatch):
    def change(precision, first_scale):
        monkeypatch.setattr(loss_scale, "FIRST", first_scale)
        model = tiny("qwen3")[0]
        before = model.embed_tokens.weight.detach().clone()
        tiny_loss = replace(CROSS_ENTROPY, sums=lambda *given: {"total": 1e-5 * given[1].run(model).total})
        backend = backend_for(model, lr=1e6, runtime=replace(CPU, precision=precision), objective=tiny_loss)
        backend.update(0, uneven_batch(), 1.0)
        return backend.weights()["embed_tokens.weight"] - before, backend.state_dict().get("optimizer/loss_scale/value")

    expected = change("fp32", 1.0)[0]
    errors, scales = zip(*(change("fp16", first) for first in (1.0, 2.0**16, 2.0**40)), strict=True)
    errors = [float((found - expected).norm() / expected.norm()) for found in errors]
    assert errors[0] > 0.1 > 0.01 > max(errors[1:])
    assert scales[1] == 2**16 < scales[2] < 2**40


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["qwen3", "chimera"])
def test_fp16_on_an_accelerator_resumes_exactly_with_its_scale(tmp_path, monkeypatch, arch):
    on_an_accelerator(monkeypatch)
    monkeypatch.setattr(loss_scale, "GROWTH_STEPS", 2)
    straight, broken = (resumable(tmp_path / name, arch, precision="fp16", steps=7, seq_len=16) for name in "ab")
    straight.build("pretrain")
    at_step(monkeypatch, 4, crash)
    with pytest.raises(RuntimeError, match="power cut"):
        broken.build("pretrain")
    assert broken.build("pretrain").weights("pretrain", "ckpt_100") == straight.weights("pretrain", "ckpt_100")
    records = straight.metrics("pretrain")
    assert untimed(broken.metrics("pretrain")) == untimed(records)
    assert records[-1]["val_loss"] < records[0]["val_loss"]
    assert straight.json("pretrain/manifest.json")["precision"] == "fp16"


class Text(RowDataset):
    length = 256

    def __init__(self, tokens):
        self._rows = int(tokens // self.length)

    def __len__(self):
        return self._rows

    def fetch(self, indices, epochs, rows):
        return Batch(*np.zeros((2, rows, self.length), dtype=np.int64))


def resolved_settings(tokens, minutes, arch="qwen3", keys=None, **card):
    runtime = accelerator(**card)
    model = model_settings({"arch": arch, "size": "auto"})
    stage = PretrainSettings(minutes=minutes)
    spec = TrainingSpec("pretrain", stage, model, tiny(arch)[1], Text(tokens), Text(1e4), 0, free_batch=True)
    choices = budget._guess(
        replace(spec, fixed_keys={"arch": arch} | (keys or {})), runtime, runtime.training_flops(), 60 * minutes
    )
    return choices, model_settings(choices.model)


@pytest.mark.slow
def test_size_auto_fills_an_h100_and_follows_the_corpus():
    books, model = resolved_settings(5e6, 10)
    assert books.total_rows * 256 / 5e6 == pytest.approx(32, rel=0.01)
    assert books.most_steps * books.global_batch == books.total_rows
    assert 2 < model.parameters(0) / 5e6 < 7
    assert books.micro_rows * 256 >= 2**15
    assert resolved_settings(3e5, 10)[1].parameters(0) < model.parameters(0) / 10
    web = resolved_settings(1e10, 10)[0]
    assert web.total_rows < web.most_steps * web.global_batch
    assert web.micro_rows * 256 >= 2**16


@pytest.mark.slow
def test_a_timed_run_on_little_text_ends_early_says_so_and_prints_what_repeats_it(project, monkeypatch, caplog):
    on_an_accelerator(monkeypatch)
    caplog.set_level("INFO", "pipeline")
    text = {"path": "corpus/b.jsonl", "max_documents": 20}
    project.configure(data={"text": text, "chats": None}, model={"size": "auto"}, pretrain=None)
    project.configure(pretrain={"minutes": 4, "seq_len": 32}).build("pretrain")
    assert project.json("pretrain/manifest.json")["epochs"] == pytest.approx(32, abs=1)
    assert "this run will end early" in caplog.text
    weights = project.weights("pretrain")
    printed = yaml.safe_load("".join(line.partition("anywhere, use:\n")[2] for line in caplog.messages))
    project.configure(model=None, pretrain={"minutes": None}).configure(**printed)
    assert project.build("pretrain").weights("pretrain") == weights


def test_a_faster_device_gets_a_larger_batch():
    fast, slow = (
        resolved_settings(1e10, 1, keys={"layers": 2, "width": 64}, **card)[0] for card in ({}, {"flops": 8e12})
    )
    assert fast.global_batch >= 16 * slow.global_batch


def test_compile_auto_does_not_compile_chimera():
    keys = {"layers": 3, "width": 64}
    assert [resolved_settings(1e12, 60, arch, keys)[0].compile for arch in ("qwen3", "chimera")] == [True, False]
