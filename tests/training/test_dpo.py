"""DPO: its loss, the forms of a preference pair, and the stage."""

import csv
import json
import math
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline.data.batch import Batch
from pipeline.data.batches import PackedChats, PreferencePairs
from pipeline.data.schemas.columns import UnknownSchemaError
from pipeline.errors import UserError
from pipeline.training.objectives import preference
from tests.data.sources import example
from tests.models.families import backend_for, tiny, tokens
from tests.projects import pairs, write_jsonl
from tests.training.interruptions import at_step, crash, resumable

pair_of = partial(example, role="preferences")
ASK, YES, NO = (
    {"role": role, "content": text} for role, text in (("user", "Hi"), ("assistant", "Yes"), ("assistant", "No"))
)


@pytest.mark.parametrize("micro_pairs", [1, 2])
def test_the_loss_and_the_step_equal_those_worked_out_from_the_logits(micro_pairs):
    model, tokenizer = tiny("qwen3")
    rows = torch.cat([tokens(tokenizer, 13, story) for story in range(4)])
    spans, reference = [(3, 12), (3, 7), (8, 10), (8, 12)], [-50.0, -26.0, -9.0, -27.0]
    logs, targets = model.logits(rows[:, :-1]).log_softmax(-1), np.full((4, 12), -100)
    gains = []
    for row, (first, last) in enumerate(spans):
        targets[row, first:last] = rows[row, first + 1 : last + 1]
        gains.append(sum(logs[row, at, rows[row, at + 1]] for at in range(first, last)) - reference[row])
    margins = [gains[0] - gains[1], gains[2] - gains[3]]
    expected = sum(-torch.log(1 / (1 + torch.exp(-0.3 * margin))) for margin in margins) / 2
    expected.backward()
    backend = backend_for(tiny("qwen3")[0], lr=1.0, objective=preference(0.3), micro_tokens=24 * micro_pairs)
    figures = backend.update(
        0, Batch(rows[:, :-1].numpy(), targets, None, {"reference": np.float32(reference)}, 2).padded(6), 1.0
    )
    assert float(figures["loss"]) == pytest.approx(expected.item(), rel=1e-5)
    assert float(figures["accuracy"]) == sum(bool(margin > 0) for margin in margins) / 2
    torch.testing.assert_close(
        backend.weights(), {name: weight - weight.grad for name, weight in model.named_parameters()}
    )


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Hi", "chosen": "Yes", "rejected": "No"},
        {"instruction": "Hi", "input": "", "output": "Maybe", "Chosen": "Yes", "Rejected": "No"},
        {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
        {"chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": "Hi", "chosen": json.dumps([ASK, YES]), "rejected": json.dumps([ASK, NO])},
        {
            "conversations": [{"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": NO,
        },
    ],
)
def test_every_form_of_a_pair_reads_alike(record):
    assert pair_of(record) == {"messages": [ASK, YES], "rejected": [ASK, NO]}


def test_shared_turns_are_context_and_a_broken_pair_is_named():
    pair = pair_of({"chosen": [ASK, NO, ASK, YES], "rejected": [ASK, NO, ASK, NO]})
    assert [message.get("weight") for message in pair["rejected"]] == [None, 0, None, None]
    assert pair_of({"prompt": "Hi", "chosen": "Yes", "rejected": " "}) is None
    for record, message in (
        ({"prompt": "Hi", "chosen": "Yes"}, "needs 'chosen' and 'rejected'"),
        ({"chosen": "a", "rejected": "b"}, "no prompt"),
    ):
        with pytest.raises(UnknownSchemaError, match=message):
            pair_of(record)


def test_dpo_follows_sft_with_the_reference_scored_once(finished, precision):
    odd = [
        {"prompt": "Same", "chosen": "a", "rejected": "a"},
        {"prompt": "Long", "chosen": "a", "rejected": "b7" * 110},
    ]
    with (finished.folder / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "chosen", "rejected"], *(pair.values() for pair in pairs() + odd)])
    dpo = {"steps": 12, "lr": 1e-3, "seq_len": 200, "batch_size": 4}
    finished.configure(data={"preferences": "pairs.csv"}, dpo=dpo).build()
    counts = finished.json("preferences/manifest.json")["counts"]
    assert (counts["dropped"], counts["train_pairs"] + counts["validation_pairs"]) == (
        {"equal answers": 1, "too long": 1},
        60,
    )
    records, scores = finished.metrics("dpo"), finished.json("eval/metrics.json")
    assert finished.json("dpo/manifest.json")["precision"] == precision
    assert (records[0]["val_loss"], records[0]["val_accuracy"]) == pytest.approx((math.log(2), 0.5), abs=1e-4)
    assert (scores["sft"]["preference_accuracy"], scores["dpo"]["preference_accuracy"]) == (0.5, 1.0)
    assert "preference accuracy from 50% to 100%" in (finished.results / "report.html").read_text()

    (stored,) = finished.results.glob(".store/reference/*/out/reference.safetensors")
    rows = PreferencePairs(PackedChats.of(finished.results / "preferences", "val"), load_file(stored)["val"]).fetch(
        [0], [0], 1
    )
    folder = finished.results / "sft" / "model"
    logits, targets = (
        AutoModelForCausalLM.from_pretrained(folder)(torch.from_numpy(rows.inputs)).logits,
        torch.from_numpy(rows.targets),
    )
    expected = -torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none").sum(1)
    assert rows.extras["reference"] == pytest.approx(expected.tolist(), abs=1e-3)
    assert AutoTokenizer.from_pretrained(folder).decode(targets[1][targets[1] >= 0]) == "I will not say.<|im_end|>"
    finished.configure(dpo={"beta": 0.5}).build("dpo")
    assert len(list(finished.results.glob(".store/reference/*/done"))) == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"model": {"dropout": 0.3}},
        {"model": {"arch": "chimera", "size": "micro"}, "pretrain": {"grad_accum": 1}},
        {"dpo": {"lora": {"dropout": 0.2}}},
        {"dpo": {"optimizer": "mezo", "lr": 1e-12}},
    ],
    ids=["dropout", "random depth", "lora", "mezo"],
)
def test_the_policy_starts_as_its_reference_in_training_too(project, precision, changes):
    write_jsonl(project.folder / "pairs.jsonl", pairs(4))
    short = {"steps": 2, "snapshots": [], "eval_tokens": 64}
    dpo = short | {"steps": 1, "batch_size": 1, "seq_len": 224}
    project.configure(data={"preferences": "pairs.jsonl"}, pretrain=short, sft=short, dpo=dpo).configure(**changes)
    before, first_update = project.build("dpo").metrics("dpo")
    tolerance = 0.02 if "mezo" in str(changes) else 1e-4  # MeZO's losses are those of perturbed weights.
    assert [before["val_loss"], first_update["loss"]] == pytest.approx([math.log(2)] * 2, abs=tolerance)


def test_dpo_resumes_exactly_on_rows_of_features_too(tmp_path, monkeypatch, precision):
    straight, broken = (resumable(tmp_path / name, "luna") for name in "ab")
    for project in (straight, broken):
        write_jsonl(project.folder / "pairs.jsonl", pairs(12))
        project.configure(
            data={"preferences": "pairs.jsonl"}, dpo={"epochs": 2, "batch_size": 3, "checkpoint_every": 3}
        ).build("sft")
    at_step(monkeypatch, 4, crash)
    with pytest.raises(RuntimeError, match="power cut"):
        broken.build("dpo")
    assert broken.build("dpo").weights("dpo", "ckpt_100") == straight.build("dpo").weights("dpo", "ckpt_100")
    with pytest.raises(UserError, match="needs a chat model"):
        straight.configure(data={"chats": None}).plan()
