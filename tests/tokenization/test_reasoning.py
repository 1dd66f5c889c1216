"""Reasoning that never closes is no answer."""

from itertools import takewhile

import numpy as np
import pytest

from pipeline.doctor.tiny_models import tiny_model
from pipeline.generation.conversation import Conversation
from pipeline.generation.sampling import Sampling
from pipeline.generation.text import Completion, chat_prompt, content_of
from pipeline.models.folders import SavedModel, TrainingInfo
from pipeline.tokenization import foreign
from pipeline.tokenization.base import THINKING, THINKING_END, ChatStyle
from tests.models.standins import RECENT, STAND_INS, TEMPLATES, trl_template

pytestmark = pytest.mark.skipif(TEMPLATES is None, reason="TRL is not installed")

# A family, its template, and what its model writes to open and to close its reasoning.
LAYOUTS = [
    ("qwen3", "qwen3", "<think>\n", "\n</think>\n\n"),
    ("qwen3", "qwen3_thinking_2507", "", "\n</think>\n\n"),
    ("qwen3.5", "qwen3_5_think", "", "\n</think>\n\n"),
    ("qwen3.5", "qwen3_5_nothink", "<think>\n", "\n</think>\n\n"),
    ("gemma4", "gemma4_v5", "<|channel>thought\n", "\n<channel|>"),
    ("ministral3", "mistral_large_4", "[THINK]", "[/THINK]"),
    ("gpt-oss", "gptoss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]


def answers(tokenizer, written, monkeypatch):
    """What rewards, scores and a chat take for the answer, if the model writes these tokens."""
    monkeypatch.setattr(
        "pipeline.generation.text.stream", lambda _, request: takewhile(request.on_token, np.array(written)[:, None])
    )
    saved = SavedModel(
        tiny_model({"size": "micro"})[0], tokenizer, TrainingInfo("sft", 1, 1, None, 32, ChatStyle(True))
    )
    saved.model.settings = saved.model.settings.model_copy(update={"max_seq_len": 2048})
    prompt = chat_prompt(saved, {"messages": [{"role": "user", "content": "2 + 2?"}]})
    conversation = Conversation(saved, Sampling())
    conversation.say("2 + 2?")
    scored = Completion(saved, prompt, Sampling()).complete().after_reasoning
    return {content_of(tokenizer, np.array(written)), scored, conversation.messages[-1]["content"]}


@pytest.mark.parametrize(("name", "template", "opening", "closing"), LAYOUTS, ids=[one[1] for one in LAYOUTS])
def test_only_what_follows_the_end_of_the_reasoning_is_the_answer(name, template, opening, closing, monkeypatch):
    theirs = (STAND_INS | RECENT)[name].tokenizer()
    theirs.chat_template = trl_template(template)
    ours = foreign.adopt(theirs, [], chats=True)
    cases = {f"{opening}maybe 5, or 4": "", f"{opening}maybe 5{closing}4": "4"}
    if opening:
        cases |= {"4": "4", f"4 {opening}or 5": ""}
    for text, expected in cases.items():
        assert answers(ours, theirs.encode(text, add_special_tokens=False), monkeypatch) == {expected}


def test_in_our_own_layout_too(monkeypatch):
    _, ours = tiny_model({"size": "micro"})
    reasoning = [*ours.marker(THINKING), *ours.encode("maybe 5, or 4")]
    closed = [*reasoning, *ours.marker(THINKING_END), *ours.encode("4")]
    assert answers(ours, reasoning, monkeypatch) == {""}
    assert answers(ours, closed, monkeypatch) == {"4"}
    assert answers(ours, closed + reasoning, monkeypatch) == {""}
