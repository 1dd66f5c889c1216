"""Under `seq_len: auto`, nothing that fits the model is dropped, and a long chat costs only its own step."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline.data.batches import Batches, DataParallelShard, PackedChats
from pipeline.data.chats.packing import FittedChats, RowLengths, arrange
from pipeline.errors import UserError
from pipeline.training.plan.shapes import choose_shapes
from tests.data.test_chats import MANY, packed, turns
from tests.projects import pairs, write_jsonl


def name_held_out(project, records):
    write_jsonl(project.folder / "held.jsonl", [{"messages": messages} for messages in records])
    return {"chat_validation": "held.jsonl"}


@pytest.mark.parametrize(("short", "long"), [(20, 1), (100, 1), (100, 6)])
def test_long_chats_are_kept_and_leave_the_other_rows_as_they_were(project, short, long):
    data = name_held_out(project, [turns("held", "short"), turns("?" * 900, "long")])
    *_, before = packed(project, MANY[:short], data)
    answers = [str(number) * 300 * (1 + number) for number in range(long)]
    train, held_out, counts = packed(project, MANY[:short] + [turns(f"Say {one[0]}", one) for one in answers], data)
    assert {f"{answer}|" for answer in answers} < set(train)
    assert sorted(held_out) == ["long|", "short|"]
    assert (counts["dropped"], counts["cut"]) == ({}, 0)
    assert (counts["seq_len"], counts["rows"], counts["long_rows"]) == (32, before["rows"] + long, long)


@pytest.mark.parametrize("seq_len", ["auto", 64])
def test_a_chat_beyond_the_context_is_named_left_out_and_counted(project, caplog, seq_len):
    data = name_held_out(project, [turns("?" * 200, "fits"), turns("?" * 3000, "lost")])
    train, held_out, counts = packed(project, [*MANY, turns("Tell all", "word " * 4000)], data, seq_len=seq_len)
    assert (len(train), held_out, counts["dropped"]) == (100, ["fits|"], {"too long": 2})
    assert "and left out: chats.jsonl:101" in caplog.text
    assert "held-out chat is longer than the model's context of 2,048 tokens, and left out: held.jsonl:2" in caplog.text


def test_chats_that_mostly_exceed_the_context_name_one_that_holds_them(project):
    records = [turns(f"{number}" + "?" * 2100, "a") for number in range(40)] + MANY[:5]
    with pytest.raises(UserError, match=r"longer than the model's context .* set model.max_seq_len: 2128"):
        packed(project, records)
    assert packed(project.configure(model={"max_seq_len": 2128}), records)[2]["dropped"] == {}


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.integers(2, 101), min_size=1, max_size=30), st.booleans())
def test_every_chat_lands_once_in_a_row_that_holds_it(sizes, pack):
    lengths = np.array(sizes)
    layout = arrange(FittedChats(lengths, lengths), np.arange(len(sizes)), RowLengths(16, 100), seed=0, pack=pack)
    assert sorted(chat for rows in layout.values() for row in rows for chat in row) == list(range(len(sizes)))
    assert set(layout) <= {16, 32, 64, 100}
    assert all(sum(sizes[chat] - 1 for chat in row) <= length for length, rows in layout.items() for row in rows)


def test_only_the_step_with_the_long_row_is_wide_and_alike_in_every_process(project):
    packed(project, [*MANY[:39], turns("?" * 200, "a")], name_held_out(project, [turns("held", "out")]))
    rows = PackedChats.of(project.results / "chats", "train")
    first, second = (Batches(rows, 8, seed=0, shard=DataParallelShard(rank, 2)) for rank in range(2))
    widths = [[batches.batch(step).inputs.shape[1] for step in range(5)] for batches in (first, second)]
    assert widths[0] == widths[1]
    assert sorted(widths[0]) == [32, 32, 32, 32, 256]

    whole = Batches(rows, 8, seed=0)
    shapes = choose_shapes(whole, 8 * 32, 2048, packed=True)
    micros = whole.batch(widths[0].index(256)).split(8 * 32)
    assert sorted(shapes(micro).inputs.shape for micro in micros) == [(1, 32)] * 7 + [(1, 256)]


@pytest.mark.slow
@torch.no_grad()
def test_long_chats_and_pairs_are_trained_and_scored_as_transformers_scores_them(finished):
    held = [turns("Who?", "A fox."), turns("Who? " * 150, "A little fox.")]
    long_pairs = [{"prompt": f"{n} " + "Why? " * 150, "chosen": "Yes.", "rejected": "No."} for n in range(3)]
    write_jsonl(finished.folder / "pairs.jsonl", pairs() + long_pairs)
    data = {"preferences": "pairs.jsonl"} | name_held_out(finished, held)
    with torch.enable_grad():
        finished.configure(data=data, dpo={"epochs": 1, "batch_size": 3, "lr": 1e-9, "log_every": 1}).build("eval")
    counts = finished.json("preferences/manifest.json")["counts"]
    assert (counts["dropped"], counts["train_pairs"] + counts["validation_pairs"]) == ({}, 63)
    assert PackedChats.of(finished.results / "preferences", "train").longest > 2 * counts["seq_len"]
    # Where the policy has not moved, every pair's loss is log 2, unless a row has another's reference.
    losses = [record["loss"] for record in finished.metrics("dpo")]
    assert losses == pytest.approx([math.log(2)] * len(losses), abs=0.02)

    folder = finished.results / "sft" / "model"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    nlls = []
    for messages in held:
        start = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"][:-1])
        logits = model(ids[None, :-1]).logits[0]
        nlls += torch.nn.functional.cross_entropy(logits[start - 1 :], ids[start:], reduction="none").tolist()
    assert finished.json("eval/metrics.json")["sft"]["chat_loss"] == pytest.approx(np.mean(nlls), rel=1e-4)
