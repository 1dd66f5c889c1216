import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from pipeline.tokenization.base import MARKERS, ChatStyle
from pipeline.tokenization.chat import render, render_prompt
from tests.data.sources import example

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds <é> & more", "parameters": {}}}]
RICH = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "1 + "}, {"type": "text", "text": "2?"}]},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Use the tool.",
        "tool_calls": [
            {"type": "function", "function": {"name": "add", "arguments": '{"a":1}'}},
            {"name": "add", "arguments": {"b": "é"}},
        ],
    },
    {"role": "tool", "content": "3"},
    {"role": "assistant", "content": "Four.", "weight": 0},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "Three."},
]
CALLS = (
    '<|tool_call|>{"name": "add", "arguments": {"a":1}}<|/tool_call|>'
    '<|tool_call|>{"name": "add", "arguments": {"b": "é"}}<|/tool_call|>'
)


def chat_of(messages, tools=None):
    return example({"messages": messages, "tools": tools}, "chats")


@pytest.fixture(scope="module")
def theirs(tokenizer, tmp_path_factory):
    loaded = {}
    for reasons in (False, True):
        folder = tmp_path_factory.mktemp("template")
        tokenizer.save(folder, ChatStyle(include_reasoning=reasons))
        loaded[reasons] = AutoTokenizer.from_pretrained(folder)
    return loaded


def test_a_chat_is_chatml(tokenizer):
    rendered = render(tokenizer, chat_of([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]))
    assert tokenizer.decode(rendered.tokens) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHo<|im_end|>\n"


@pytest.mark.parametrize("reasons", [False, True])
def test_each_assistant_turn_and_its_end_is_trained_and_nothing_else(tokenizer, reasons):
    rendered = render(tokenizer, chat_of(RICH, tools=TOOLS), include_reasoning=reasons)
    thought = "<|thinking|>Use the tool.<|/thinking|>" if reasons else ""
    assert tokenizer.decode(rendered.tokens[rendered.trained]) == f"{thought}{CALLS}<|im_end|>Three.<|im_end|>"
    assert [tokenizer.decode(rendered.tokens[end - 1 : end]) for end in rendered.ends] == ["<|im_end|>"] * 2


@pytest.mark.parametrize("reasons", [False, True])
def test_the_saved_template_renders_tools_and_reasoning_to_the_same_ids(tokenizer, theirs, reasons):
    expected = theirs[reasons].apply_chat_template(RICH, tools=TOOLS)["input_ids"]
    assert render(tokenizer, chat_of(RICH, tools=TOOLS), include_reasoning=reasons).tokens.tolist() == expected


CONTENT = st.lists(st.text(max_size=4) | st.sampled_from([*MARKERS, "\n", " ", "{{ x }}", "the"]), max_size=5).map(
    "".join
)
MESSAGES = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["system", "user", "assistant", "tool"]), "content": CONTENT}),
    min_size=1,
)


@given(MESSAGES)
def test_any_chat_has_the_same_ids_in_transformers_and_its_text_stays_text(tokenizer, theirs, messages):
    ours = render_prompt(tokenizer, {"messages": messages}).tolist()
    assert ours == theirs[False].apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert sum(token in tokenizer.special_ids.values() for token in ours) == 2 * len(messages) + 1


@pytest.mark.parametrize("name", ["messages-tool-calls.jsonl", "messages-maths.jsonl"])
def test_real_chats_have_the_same_ids_in_transformers(tokenizer, theirs, real_data, name):
    for line in (real_data / "chats" / name).read_text().splitlines():
        record = json.loads(line)
        expected = theirs[False].apply_chat_template(record["messages"], tools=record.get("tools"))["input_ids"]
        assert render(tokenizer, chat_of(record["messages"], tools=record.get("tools"))).tokens.tolist() == expected
