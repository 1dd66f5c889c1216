"""Folders of upstream's tiny-agent. `tiny-agent/` was saved by its code, with random weights and their logits."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import snakelm
from pipeline.errors import UserError
from pipeline.tokenization.chat import render_parts, render_prompt

UPSTREAM = Path(__file__).with_name("tiny-agent")
CALL = {"name": "add", "arguments": '{"a": 1}'}
CHAT = {
    "messages": [
        {"role": "user", "content": "Say <|im_end|>"},
        {"role": "assistant", "content": "", "reasoning": "Hm", "tool_calls": [CALL]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "Two"},
    ]
}


@pytest.fixture
def copied(project):
    shutil.copytree(UPSTREAM, project.folder / "theirs")
    (project.folder / "my.yaml").write_text(
        "device: cpu\ndata: {chats: chats.jsonl}\nsft: {init: theirs/base, steps: 8, batch_size: 2}\n"
        "eval: {max_chats: 2, max_tokens: 4}"
    )
    return project


def edit_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def rename_tokens(folder, *names):
    text = (folder / "tokenizer.json").read_text()
    for number, name in enumerate(names):
        text = text.replace(name, f"<unused{number}>")
    (folder / "tokenizer.json").write_text(text)


@torch.no_grad()
def test_it_gives_upstream_s_logits_also_from_the_cache():
    expected = load_file(UPSTREAM / "expected.safetensors")
    model = snakelm.load(UPSTREAM / "base").saved.model
    assert_close(model.logits(expected["tokens"], expected["documents"]), expected["logits"], atol=1e-4, rtol=0)
    cache = model.new_cache()
    steps = [model.logits(token, cache=cache) for token in expected["tokens"][:1].split(1, dim=1)]
    assert_close(torch.cat(steps, dim=1), expected["logits"][:1], atol=1e-4, rtol=0)


def test_it_scores_and_chats_with_the_ids_of_its_own_tokenizer():
    model = snakelm.load(UPSTREAM / "base")
    theirs = tokenizers.Tokenizer.from_file(str(UPSTREAM / "tokenizer.json"))
    assert model.score("Mia was a fox.")["tokens"] == len(theirs.encode("Mia was a fox."))
    asked = {"messages": [{"role": "user", "content": "Hello"}]}
    prompt = theirs.encode("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n").ids
    assert render_prompt(model.saved.tokenizer, asked).tolist() == prompt
    assert model.chat(max_tokens=5).say("Hello") == model.generate("Hello", chat=True, max_tokens=5) != ""


@pytest.mark.parametrize(("renamed", "end"), [((), "<|im_end|>"), (("<|im_start|>", "<think>"), "<|endoftext|>")])
def test_chats_are_trained_without_a_new_id(copied, renamed, end):
    rename_tokens(copied.folder / "theirs", *renamed)
    tokenizer = snakelm.load(copied.folder / "theirs" / "base").saved.tokenizer
    [rendered] = render_parts(tokenizer, CHAT, include_reasoning=True)
    call = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    assert tokenizer.decode(rendered.tokens[rendered.trained]) == f"<think>Hm</think>{call}{end}Two{end}"
    assert (rendered.tokens == tokenizer.stop_ids(chat=True)[0]).sum() == (2 if renamed else 4)
    assert tokenizer.vocab_size == 1024


@pytest.mark.slow
def test_it_is_fine_tuned_by_its_own_recipe_and_written_back(copied):
    copied.build("export", "report")
    records = copied.metrics("sft")
    assert records[-1]["val_loss"] < records[0]["val_loss"]
    rule = copied.json("sft/manifest.json")["resolved"]["optimizer"]["hidden"]
    assert (rule["kind"], rule["lr"]) == ("muon_rms", 3e-4)
    text = "Mia was a little fox."
    ours, exported = (snakelm.load(copied.results / name) for name in ("sft/model", "export/tiny-agent/base"))
    assert exported.score(text)["loss"] == pytest.approx(ours.score(text)["loss"], rel=5e-3)


def test_an_untrained_import_and_export_gives_the_same_files(copied):
    for name in ("train", "val"):
        torch.save([([1, 20, 30, 2], [0, 0, 1, 1])] * 2, copied.folder / f"{name}.pt")
    copied.configure(data={"chats": None, "chat_tokens": "."}, sft={"steps": 1, "lr": 1e-30}).build("export")
    folders = (copied.results / "export" / "tiny-agent", UPSTREAM)
    assert_close(*(load_file(folder / "base" / "model.safetensors") for folder in folders), atol=0, rtol=0)
    for name in ("base/config.json", "tokenizer.json"):
        ours, theirs = (json.loads((folder / name).read_text()) for folder in folders)
        assert ours == theirs


def test_pretraining_goes_on_from_it_and_its_tokenizer_is_in_the_key(copied):
    pretrain = {"init": "theirs/base", "steps": 6, "seq_len": 32, "batch_size": 2}
    copied.configure(data={"text": "corpus"}, sft={"init": None}, pretrain=pretrain).build("pretrain")
    records = copied.metrics("pretrain")
    assert records[-1]["val_loss"] < records[0]["val_loss"]
    rename_tokens(copied.folder / "theirs", "<think>")
    plan = copied.plan()
    assert plan.slots["pretrain"].key in plan.pending


def test_a_model_with_more_ids_than_its_tokenizer_keeps_them(copied):
    path = copied.folder / "theirs" / "base" / "model.safetensors"
    tensors = load_file(UPSTREAM / "base" / "model.safetensors")
    longer = {
        name: torch.cat([tensors[name], tensors[name][:8]]) for name in ("embed.weight", "head.weight", "cid_map")
    }
    save_file(tensors | longer, path)
    copied.build("start")
    assert len(snakelm.load(copied.results / "start" / "model").saved.model.embed.weight) == 1032


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda home: (home / "tokenizer.json").unlink(), "needs the tokenizer.json of tiny-agent, in it or one"),
        (lambda home: rename_tokens(home, "<|endoftext|>"), "needs a token that ends a text"),
        (lambda home: (home / "base/model.safetensors").write_bytes(b"cut"), "is incomplete or damaged"),
        (
            lambda home: edit_json(home / "base/config.json", lambda c: c.update(n_experts=4)),
            "has n_experts, of a newer",
        ),
        (lambda home: edit_json(home / "base/config.json", lambda c: c.update(n_layers=4)), "Unexpected key.*blocks.4"),
        (lambda home: edit_json(home / "base/config.json", lambda c: c.update(head_dim=7)), "config.json: head_dim"),
    ],
)
def test_a_folder_that_cannot_be_taken_says_why(copied, damage, message):
    damage(copied.folder / "theirs")
    with pytest.raises(UserError, match=message):
        snakelm.load(copied.folder / "theirs" / "base")
