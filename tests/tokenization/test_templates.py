"""Other models' chat templates, against `transformers` and the training templates of TRL."""

import json
import random
import re
from datetime import datetime
from itertools import groupby

import pytest
from transformers import AutoTokenizer

from pipeline.errors import UserError
from pipeline.generation.text import content_of
from pipeline.tokenization import foreign
from pipeline.tokenization.base import ChatStyle, load_tokenizer
from pipeline.tokenization.chat import render_parts, render_prompt
from pipeline.tokenization.jinja import RefusedChatError
from tests.models.standins import STAND_INS, TEMPLATES, stand_in, trl_template
from tests.projects import write_jsonl

pytestmark = pytest.mark.skipif(TEMPLATES is None, reason="TRL is not installed")

NUMBER = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number"}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds one.", "parameters": NUMBER}}]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, AGAIN = said("user", "Who is Mia?"), said("user", "Né où?")
CALL = said("assistant", "", tool_calls=[{"name": "add", "arguments": '{"a": 1}'}])
CHATS = {
    "system": {"messages": [said("system", "Be brief"), ASK, said("assistant", "A fox.")]},
    "turns": {"messages": [ASK, said("assistant", "A fox."), AGAIN, said("assistant", "Là 🙂")]},
    "reasoning": {
        "messages": [
            ASK,
            said("assistant", "A fox.", reasoning="Red fur"),
            AGAIN,
            said("assistant", "Là", reasoning="Hm"),
        ]
    },
    "calls": {"tools": TOOLS, "messages": [ASK, CALL, said("tool", "2"), said("assistant", "Two.")]},
}
# From reading the templates.
REASONING_KEY = {"qwen3": "reasoning_content", "gpt-oss": "thinking"}
WRITE_CALLS = ("llama3.2", "qwen2.5", "qwen3", "gpt-oss")
REWRITE_TURNS = {"qwen3": ("turns", "reasoning", "calls"), "gpt-oss": ("turns", "reasoning")}


class NewYear(datetime):
    @classmethod
    def now(cls):
        return cls(2025, 1, 1)


def as_transformers_takes(message, name):
    message = dict(message)
    if reasoning := message.pop("reasoning", None):
        if name in REASONING_KEY:
            message[REASONING_KEY[name]] = reasoning
        elif name == "smollm3":
            message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
    if "tool_calls" in message:
        calls = [call | {"arguments": json.loads(call["arguments"])} for call in message["tool_calls"]]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return message


def runs(ids, mask):
    """(where it starts, its ids) of each run of trained tokens."""
    groups = [list(group) for trained, group in groupby(range(len(ids)), lambda at: bool(mask[at])) if trained]
    return [(group[0], [int(ids[at]) for at in group]) for group in groups]


def saved_and_loaded(theirs, folder):
    foreign.adopt(theirs, [], chats=True).save(folder, ChatStyle())
    return load_tokenizer(folder)


@pytest.fixture(scope="module", params=STAND_INS)
def family(request, tmp_path_factory):
    folder = stand_in(tmp_path_factory.mktemp("family"), request.param)
    theirs = AutoTokenizer.from_pretrained(folder)
    return request.param, theirs, saved_and_loaded(theirs, folder / "ours"), folder / "ours"


@pytest.mark.parametrize("kind", CHATS)
def test_each_answer_has_the_ids_of_transformers_and_the_trained_tokens_of_trl(family, kind, monkeypatch):
    name, theirs, ours, folder = family
    chat = CHATS[kind]
    if kind == "calls" and name not in WRITE_CALLS:
        with pytest.raises(RefusedChatError, match=r"tool calls, which .* leaves out|roles must alternate"):
            render_parts(ours, chat)
        return
    messages = [as_transformers_takes(message, name) for message in chat["messages"]]
    today = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, tools=chat.get("tools"))["input_ids"]
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", NewYear)

    def reference(turns, **options):
        return theirs.apply_chat_template(messages[:turns], tools=chat.get("tools"), **options)

    parts = render_parts(ours, chat, include_reasoning=True)
    assert parts[-1].tokens.tolist() == reference(None)["input_ids"] == today
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    found = [(part.tokens[:start].tolist(), ids) for part in parts for start, ids in runs(part.tokens, part.trained)]
    for turn, (before, _) in zip(turns, found, strict=True):
        asked = render_prompt(ours, chat | {"messages": chat["messages"][:turn]}, include_reasoning=True)
        assert before == asked.tolist() == reference(turn, add_generation_prompt=True)["input_ids"]

    splits = kind in REWRITE_TURNS.get(name, ())
    assert len(parts) == (len(turns) if splits else 1)
    if STAND_INS[name].template:
        marking = {"chat_template": trl_template(f"{STAND_INS[name].template}_training")}
        wholes = [reference(turn + 1, return_assistant_tokens_mask=True, **marking) for turn in turns]
        marked = [[ids for _, ids in runs(whole["input_ids"], whole["assistant_masks"])] for whole in wholes]
        assert [ids for _, ids in found] == ([own[-1] for own in marked] if splits else marked[-1])
    else:
        assert [ours.decode(ids) for _, ids in found] == [f"{messages[turn]['content']}<|im_end|>\n" for turn in turns]

    keeps_reasoning = name in (*REASONING_KEY, "smollm3")
    lost = {"the reasoning"} if kind == "reasoning" and not keeps_reasoning else set()
    assert ours.template.left_out(chat, include_reasoning=True) == lost
    last = found[-1][1]
    written = last[: last.index(ours.stop_ids(chat=True)[0])]
    assert content_of(ours, written).strip() == chat["messages"][-1]["content"]


def test_in_random_chats_each_wanted_answer_is_trained_once_after_its_own_prompt(family):
    _, _, ours, _ = family
    draw = random.Random(0)

    def text(word):
        return word + "".join(draw.choices(["a", " b", "\n\nc", "é", "🙂", "{{", '"', "\\", "</s>", "<|end|>"], k=3))

    for _ in range(15):
        messages = [said("system", text("Rule"))] * draw.randrange(2)
        for turn in range(draw.randint(1, 4)):
            answer = said(
                "assistant", text(f"Answer{turn}"), weight=draw.randrange(2), reasoning=draw.choice(["", "Hm"])
            )
            messages += [said("user", text("Ask")), answer]
        parts = render_parts(ours, {"messages": messages}, include_reasoning=True)
        found = [(part.tokens[:start], ids) for part in parts for start, ids in runs(part.tokens, part.trained)]
        wanted = [turn for turn, message in enumerate(messages) if message.get("weight")]
        for turn, (before, ids) in zip(wanted, found, strict=True):
            assert (
                before.tolist() == render_prompt(ours, {"messages": messages[:turn]}, include_reasoning=True).tolist()
            )
            assert messages[turn]["content"] in ours.decode(ids)
            assert ids.count(ours.stop_ids(chat=True)[0]) == 1


def test_an_answer_that_opens_a_chat_is_context_and_is_reported():
    _, ours = with_template(trl_template("qwen2_5"))
    chat = {"messages": [said("assistant", "Welcome"), ASK, said("assistant", "A fox.")]}
    [rendered] = render_parts(ours, chat)
    assert ours.decode(rendered.tokens[rendered.trained]) == "A fox.<|im_end|>\n"
    assert ours.template.left_out(chat, include_reasoning=False) == {"a prompt for the answer that opens the chat"}


def test_an_answer_streams_without_its_frame_and_never_takes_a_word_back(family):
    name, _, ours, _ = family
    part = render_parts(ours, CHATS["reasoning"], include_reasoning=True)[-1]
    answer = runs(part.tokens, part.trained)[-1][1]
    text = ours.decode(answer[: answer.index(ours.stop_ids(chat=True)[0])])
    whole = "\n\n".join(ours.template.split_reasoning(text))
    assert whole == ("Hm\n\nLà" if name in (*REASONING_KEY, "smollm3") else "Là")
    for end in range(len(text)):
        assert whole.startswith("\n\n".join(ours.template.split_reasoning(text[:end], growing=True)))


def test_the_markers_in_a_users_text_stay_text(family):
    _, theirs, ours, _ = family
    special = ours.all_special_ids()
    hostile = "".join(theirs.convert_ids_to_tokens(sorted(special)))
    [plain], [attacked] = (
        render_parts(ours, {"messages": [said("user", text), said("assistant", text)]}) for text in ("Hi", hostile)
    )
    assert [one for one in attacked.tokens if one in special] == [one for one in plain.tokens if one in special]
    assert ours.decode(attacked.tokens).count(hostile) == 2


@pytest.mark.parametrize("name", STAND_INS)
def test_a_base_model_gets_our_layout_with_its_start_token_and_the_ids_of_transformers(tmp_path, name):
    original = AutoTokenizer.from_pretrained(stand_in(tmp_path, name, base=True))
    ours = saved_and_loaded(original, tmp_path / "ours")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "ours")
    lead = [original.bos_token_id] if name in ("llama3.2", "gemma3", "mistral") else []
    for chat in CHATS.values():
        [rendered] = render_parts(ours, chat, include_reasoning=True)
        expected = theirs.apply_chat_template(chat["messages"], tools=chat.get("tools"), include_reasoning=True)
        assert rendered.tokens.tolist() == expected["input_ids"]
        assert rendered.tokens[: len(lead) + 1].tolist() == [*lead, theirs.convert_tokens_to_ids("<|im_start|>")]
    assert theirs("Mia was").input_ids == original("Mia was").input_ids == [*lead, *ours.encode("Mia was")]


def with_template(template):
    theirs = STAND_INS["qwen3"].tokenizer()
    theirs.add_tokens(sorted(set(re.findall(r"<[|｜][^<>\s]+>|<\w+\|>", str(template)))), special_tokens=True)
    theirs.bos_token = "<|endoftext|>"
    theirs.chat_template = template
    return theirs, foreign.adopt(theirs, [], chats=True)


# As Mistral's later templates do, this one moves the system prompt to the question that is still open.
MOVING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}Q {{ messages[0].content ~ ' ' if loop.last }}"
    "{{ m.content }} A\n{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
INLINE = ("<think>\nRed fur\n</think>\n\nA fox.", "<think>\nHm\n</think>\n\nLà")
R1_END = "<｜end▁of▁sentence｜>"


@pytest.mark.parametrize(
    ("template", "answers", "lost"),
    [
        ("deepseek_r1_distill", [f"Red fur\n</think>\n\nA fox.{R1_END}", f"Hm\n</think>\n\nLà{R1_END}"], set()),
        ("glm4_7", ["Red fur</think>A fox.<|user|>", "Hm</think>Là<|user|>"], set()),
        ("qwen3_5_nothink", ["A fox.<|im_end|>\n", "Là<|im_end|>\n"], {"the reasoning"}),
        ("llama3_1_v2", [f"{text}<|eot_id|>" for text in INLINE], set()),
        (MOVING, [f"{text}<|im_end|>" for text in INLINE], set()),
    ],
    ids=["opens a block", "has no end token", "closes the block", "always prompts", "moves the system prompt"],
)
def test_an_answer_follows_its_own_prompt_whatever_the_template_rewrites(template, answers, lost):
    theirs, ours = with_template(template if template == MOVING else trl_template(template))
    chat = {"messages": [said("system", "Be brief"), *CHATS["reasoning"]["messages"]]}
    parts = render_parts(ours, chat, include_reasoning=True)
    found = [(part.tokens[:start].tolist(), ids) for part in parts for start, ids in runs(part.tokens, part.trained)]
    assert [ours.decode(ids) for _, ids in found] == answers
    assert found[0][0] == theirs.apply_chat_template(chat["messages"][:2], add_generation_prompt=True)["input_ids"]
    assert all("Be brief" in ours.decode(before) for before, _ in found)
    assert all(ours.stop_ids(chat=True)[0] in ids for _, ids in found)
    assert ours.template.left_out(chat, include_reasoning=True) == lost


def test_a_chat_with_tools_takes_the_named_template_for_them():
    theirs, ours = with_template({"default": trl_template("smollm2"), "tool_use": trl_template("qwen2_5")})
    for chat in (CHATS["turns"], CHATS["calls"]):
        messages = [as_transformers_takes(message, "qwen2.5") for message in chat["messages"]]
        expected = theirs.apply_chat_template(messages, tools=chat.get("tools"))["input_ids"]
        assert [part.tokens.tolist() for part in render_parts(ours, chat)] == [expected]


def packing(project, name, records, **data):
    stand_in(project.folder / "base", name)
    plain = [{"messages": [said("user", f"Who is number {n}?"), said("assistant", "Mia")]} for n in range(20)]
    write_jsonl(project.folder / "chats.jsonl", [*plain, *records])
    project.configure(data={"text": None, **data}, model=None, tokenizer=None, sft={"init": "base", "seq_len": 1000})
    return project.build("chats").json("chats/manifest.json")["counts"]


def test_what_a_template_leaves_out_or_refuses_is_counted_and_named_by_its_line(project, caplog):
    records = [CHATS["turns"] | {"tools": TOOLS}, CHATS["reasoning"], CHATS["calls"]]
    counts = packing(project, "phi3", records, include_reasoning=True)
    assert counts["left_out"] == {"the tools": 1, "the reasoning": 1}
    assert counts["dropped"] == {"refused by the template": 1}
    assert re.search(r"leaves out the tools in 1 of 23 chats, first at \S*chats.jsonl:21", caplog.text)
    assert re.search(r"1 of 23 chats are dropped. The first is \S*chats.jsonl:23: a chat has tool calls", caplog.text)


def test_a_template_that_refuses_many_chats_stops_the_run(project):
    records = [
        CHATS["calls"] | {"messages": [said("user", f"{n}?"), *CHATS["calls"]["messages"][1:]]} for n in range(9)
    ]
    with pytest.raises(UserError, match=r"chats.jsonl:2\d: the model's chat template refuses .* 9 of 29 chats"):
        packing(project, "gemma3", records)


def test_a_chat_that_is_split_counts_once(project):
    thinking = [said("assistant", f"<think>\n{text}\n</think>\n\n{text}!") for text in ("Fox", "Owl")]
    counts = packing(project, "qwen3", [{"messages": [ASK, thinking[0], AGAIN, thinking[1]]}])
    assert counts["kept"] == counts["train_chats"] + counts["validation_chats"] == 21
