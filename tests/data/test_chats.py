import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from pipeline.data.chats import packing
from pipeline.data.chats.packing import best_fit
from pipeline.errors import UserError
from pipeline.store.manifests import add_counts
from pipeline.tokenization.base import load_tokenizer
from tests.data.sources import chats, ingest, save, texts
from tests.projects import write_jsonl


def turns(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": content} for index, content in enumerate(contents)]


PLAIN = {"messages": turns("Add\n\n1, 2", "3")}


@pytest.mark.parametrize(
    "record",
    [
        PLAIN,
        PLAIN["messages"],
        {"Messages": json.dumps(PLAIN["messages"])},
        {"conversations": [{"from": "human", "value": "Add\n\n1, 2"}, {"from": "gpt", "value": "3"}]},
        {"instruction": "Add", "input": "1, 2", "output": "3", "text": "a rendered copy"},
        {"prompt": "Add\n\n1, 2", "completion": "3"},
        {"prompt": PLAIN["messages"][:1], "completion": PLAIN["messages"][1:]},
        {"Question": "Add\n\n1, 2", "Answer": 3},
    ],
)
def test_each_format_gives_the_same_chat(tmp_path, record):
    assert chats(write_jsonl(tmp_path / "a.jsonl", [record, record])) == [PLAIN, PLAIN]


def test_sharegpt_tool_turns_equal_openai_ones_in_json_and_parquet(tmp_path):
    tools = [{"name": "add", "parameters": {"a": "number"}}, {"name": "stop"}]
    call = {"name": "add", "arguments": {"a": 1}}
    speakers = {"human": "Hi", "function_call": json.dumps(call), "observation": "1", "gpt": "One."}
    sharegpt = {
        "conversations": [{"from": k, "value": v} for k, v in speakers.items()],
        "tools": json.dumps(tools),
        "system": "S",
    }
    messages = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": '{"a": 1}'}}]},
        {"role": "tool", "tool_call_id": "1", "content": "1"},
        {"role": "assistant", "content": "One."},
    ]
    write_jsonl(tmp_path / "a.jsonl", [sharegpt])
    write_jsonl(tmp_path / "b.jsonl", [{"messages": messages, "tools": tools}])
    rows = [dict.fromkeys(("role", "content", "tool_calls")) | message for message in messages]
    pq.write_table(pa.Table.from_pylist([{"messages": rows, "tools": tools}]), tmp_path / "c.parquet")
    first, second, third = chats(tmp_path)
    assert first == second == third
    assert first["messages"][2]["tool_calls"] == [{"name": "add", "arguments": '{"a": 1}'}]


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ({"role": "narrator", "content": "x"}, "message 2 has the unknown role 'narrator'"),
        ({"role": "assistant", "contents": "x"}, "message 2 has no 'content'"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "message 2 has a part of type 'image_url'"),
        ({"role": "assistant", "content": "x", "weight": 0.5}, "message 2 has weight 0.5"),
    ],
)
def test_a_bad_message_names_its_record(tmp_path, message, problem):
    with pytest.raises(UserError, match=f"a.jsonl:2: {problem}"):
        chats(write_jsonl(tmp_path / "a.jsonl", [PLAIN, {"messages": [PLAIN["messages"][0], message]}]))


def test_a_chat_whose_prompt_is_missing_is_counted_and_not_trained(tmp_path):
    documents, counts = ingest(save(tmp_path, "a.csv", "question,answer\n,lost\nasked,kept\n"), role="chats")
    assert (len(documents), counts["dropped"]) == (1, {"empty": 1})


def test_chats_come_from_a_spreadsheet_and_serve_as_pretraining_text(tmp_path):
    assert chats(save(tmp_path, "a.csv", 'FAQ\nQuestion;Answer\n"Add\n\n1, 2";3\n')) == [PLAIN]
    assert texts(write_jsonl(tmp_path / "a.jsonl", [PLAIN])) == ["user: Add\n\n1, 2\n\nassistant: 3"]


@pytest.mark.parametrize("include", [False, True])
def test_chats_as_pretraining_text_keep_their_roles_and_the_reasoning_that_is_asked_for(project, include):
    for name, number in (("train", 1), ("held", 2)):
        call = {"name": "add", "arguments": "{}"}
        messages = [
            {"role": "system", "content": "Be brief"},
            {"role": "user", "content": f"Add {number}"},
            {"role": "assistant", "content": "Wait", "reasoning": "I need a tool", "tool_calls": [call]},
            {"role": "tool", "content": "3"},
        ]
        write_jsonl(project.folder / f"{name}.jsonl", [{"messages": messages, "tools": [{"name": "add"}]}])
    data = {"text": "train.jsonl", "validation": "held.jsonl", "clean": {"decontaminate": False}}
    project.configure(data=data | {"include_reasoning": include}).build("data")
    for name, number in (("train", 1), ("val", 2)):
        assert "".join(pq.read_table(project.results / "data" / f"{name}.parquet")["text"].to_pylist()) == (
            f'tools: [{{"name": "add"}}]\n\nsystem: Be brief\n\nuser: Add {number}\n\n'
            + "reasoning: I need a tool\n\n" * include
            + 'assistant: Wait\n{"name": "add", "arguments": {}}\n\ntool: 3'
        )


@given(st.lists(st.integers(1, 20), max_size=40))
def test_packing_equals_the_textbook_best_fit_decreasing(sizes):
    loads = []
    for size in sorted(sizes, reverse=True):
        fitting = [index for index, load in enumerate(loads) if load + size <= 20]
        if fitting:
            loads[max(fitting, key=loads.__getitem__)] += size
        else:
            loads.append(size)
    rows = best_fit(sizes, 20)
    assert sorted(item for row in rows for item in row) == list(range(len(sizes)))
    assert sorted(sum(sizes[item] for item in row) for row in rows) == sorted(loads)


def packed(project, records, data=None, **sft):
    """The trained text of each chat in the training rows and the held-out rows, and the counts."""
    write_jsonl(project.folder / "chats.jsonl", [{"messages": messages} for messages in records])
    project.configure(tokenizer={"kind": "bytes"}, sft=sft, data=data or {}).build("chats")
    tokenizer, sides = load_tokenizer(project.results / "tokenizer"), []
    for side in ("train", "val"):
        sides.append([])
        for tensors in map(load_file, project.results.glob(f"chats/{side}*.safetensors")):
            for inputs, targets, documents in zip(
                *(tensors[name] for name in ("inputs", "targets", "documents")), strict=True
            ):
                assert (targets[documents == 0] == -100).all()
                for number in range(1, documents.max() + 1):
                    own, following = targets[documents == number], inputs[documents == number][1:]
                    assert ((own[:-1] == following) | (own[:-1] == -100)).all()
                    sides[-1].append(tokenizer.decode(own[own != -100]).replace("<|im_end|>", "|"))
    counts = project.json("chats/manifest.json")["counts"]
    assert counts["read"] == counts["kept"] + sum(counts["dropped"].values())
    sources = add_counts(project.json("chats/manifest.json")["sources"].values())
    assert (sources["kept"], sources["dropped"]) == (counts["kept"], counts["dropped"])
    return *sides, counts


MANY = [turns(f"q{number}", f"a{number}") for number in range(100)]


def test_each_chat_is_packed_once_and_long_ones_are_cut_at_a_turn_or_counted(project, monkeypatch):
    monkeypatch.setattr(packing, "SHARD_TOKENS", 1000)
    odd = [
        turns("two", "x", "more", "y"),
        turns("cut", "kept", "?" * 99, "lost"),
        turns("?" * 99, "lost"),
        turns("alone"),
        MANY[0],
    ]
    train, held_out, counts = packed(project, MANY + odd, seq_len=80)
    assert sorted(train + held_out) == sorted([f"a{number}|" for number in range(100)] + ["x|y|", "kept|"])
    assert (counts["cut"], counts["dropped"]) == (1, {"too long": 1, "no trainable token": 1, "exact duplicate": 1})
    assert len(list(project.results.glob("chats/train-*"))) > 1


def test_a_prompt_is_never_on_both_sides(project):
    records = [
        turns(f"q{number}".upper() if side else f"q{number}", f"{number} {side}")
        for number in range(200)
        for side in (0, 1)
    ]
    train, held_out, _ = packed(project, records)
    assert 4 <= len(held_out) <= 40
    assert not {text.split()[0] for text in train} & {text.split()[0] for text in held_out}


@pytest.mark.parametrize("kind", ["greeting", "stock task"])
def test_chats_that_open_alike_are_split_by_what_they_ask(project, kind):
    def chat(number):
        if kind == "greeting":
            return turns("Hello", "Hi", f"q{number}", f"a{number % 3}")
        return [{"role": "system", "content": f"Note {number}"}, *turns(f"Task {number % 3}", f"a{number % 3}")]

    train, held_out, _ = packed(project, map(chat, range(300)))
    assert 6 <= len(held_out) <= 27
    assert len(set(train)) == 3


def test_a_weight_repeats_a_source_after_the_split(project):
    train, held_out, _ = packed(project, MANY, {"chats": {"path": "chats.jsonl", "weight": 2.5}})
    assert len(train) == round(2.5 * (100 - len(held_out)))
    assert {train.count(text) for text in train} == {2, 3}
    assert len(set(held_out)) == len(held_out)


def test_near_duplicate_chats_go_only_when_asked(project):
    question = " ".join(f"word{number}" for number in range(100))
    records = [*MANY, turns(question, "a"), turns(question + " more", "a")]
    assert packed(project, records, seq_len=1024)[2]["dropped"] == {}
    assert packed(project, records, {"chat_clean": {"near_duplicates": True}})[2]["dropped"] == {"near duplicate": 1}


def test_losing_a_fifth_of_the_targets_names_a_length_that_works(project):
    records = MANY + [turns(f"long {number}", "a" * 100) for number in range(5)]
    with pytest.raises(UserError, match=r"would lose 5\d% .* Set sft.seq_len: \d+") as error:
        packed(project, records, seq_len=64)
    assert packed(project, records, seq_len=int(re.findall(r"\d+", str(error.value))[-1]))[2]["dropped"] == {}


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([turns("a"), turns("b", ""), turns("c")], "no chat has a trainable token"),
        ([turns("a", "b")], "no held-out chat is left"),
    ],
)
def test_hopeless_chats_stop_the_run(project, records, message):
    with pytest.raises(UserError, match=message):
        packed(project, records)


@pytest.fixture
def tokenised(project):
    folder = project.folder / "ready"
    folder.mkdir()
    for name in ("train", "val"):
        (np.arange(2000) % 100).astype("<u2").tofile(folder / f"{name}.bin")
        torch.save([(torch.tensor([5, 6, 7, 8]), torch.tensor([0, 0, 1, 0])), ([1, 2], [1, 1])], folder / f"{name}.pt")
    data = {"text": None, "chats": None, "tokens": "ready", "chat_tokens": "ready"}
    return project.configure(data=data, tokenizer={"kind": "bytes"})


@pytest.mark.slow
def test_tokenised_data_is_used_as_it_is(tokenised):
    tokenised.build()
    assert (tokenised.results / "tokens" / "train.bin").read_bytes() == (
        tokenised.folder / "ready" / "train.bin"
    ).read_bytes()
    tensors = load_file(tokenised.results / "chats" / "train.safetensors")
    assert (tensors["inputs"][0, :3].tolist(), tensors["targets"][0, :4].tolist()) == ([5, 6, 1], [-100, 7, 2, -100])
    assert tokenised.json("eval/metrics.json")["pretrain"]["bytes"] == 2000


@pytest.mark.parametrize(
    "tokens",
    [{"train": "a/[x] data.npy", "val": "b/data.npy"}, ["a/[x] data.npy", "b/data.npy"], ["*/*.npy", "b/data.npy"]],
)
def test_token_files_may_have_any_names(tokenised, tokens):
    for name, first in (("a/[x] data.npy", 1), ("b/data.npy", 2)):
        (tokenised.folder / name).parent.mkdir()
        np.array([first, 3, 4], dtype="<u2").tofile(tokenised.folder / name)
    tokenised.configure(data={"tokens": tokens}).build("tokens")
    published = [np.fromfile(tokenised.results / "tokens" / name, "<u2").tolist() for name in ("train.bin", "val.bin")]
    assert published == [[1, 3, 4], [2, 3, 4]]


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ("ready/train.bin", "is one file. Name both"),
        ({"train": "ready/train.bin"}, "expected a folder, or both files"),
        (["ready/train.bin", "ready/lost.bin"], "data.tokens.val: ready/lost.bin is not a file"),
        (["ready/val.bin", "ready/val.bin"], "not a file other than the validation file"),
    ],
)
def test_token_files_that_are_named_wrongly_are_refused(tokenised, tokens, message):
    with pytest.raises(UserError, match=message):
        tokenised.configure(data={"tokens": tokens}).plan()


def test_ids_beyond_the_vocabulary_are_refused(tokenised):
    np.array([1, 2, 265], dtype="<u2").tofile(tokenised.folder / "ready" / "val.bin")
    torch.save([([1, 300], [0, 1])], tokenised.folder / "ready" / "val.pt")
    with pytest.raises(UserError, match=r"val.bin: token 2 has id 265"):
        tokenised.build("tokens")
    with pytest.raises(UserError, match=r"val.pt: example 1 has id 300"):
        tokenised.build("chats")


def test_a_pickle_that_would_run_code_is_refused(tokenised, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save([Payload()], tokenised.folder / "ready" / "train.pt")
    with pytest.raises(UserError, match="never loaded"):
        tokenised.build("chats")
    assert not (tmp_path / "ran").exists()
