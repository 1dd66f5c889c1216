import re
from itertools import takewhile

import numpy as np
import pytest

import snakelm
from pipeline.config.loading import read_assignments
from pipeline.generation.conversation import Conversation
from pipeline.generation.sampling import Sampling
from pipeline.models.folders import SavedModel, TrainingInfo
from pipeline.tokenization.base import THINKING, THINKING_END, TOOL_CALL, TURN_END, ChatStyle
from snakelm.api import Model
from tests.models.families import ARCHS, tiny
from tests.projects import ROOT


def saved(arch="qwen3", **keys):
    return SavedModel(*tiny(arch, **keys), TrainingInfo("sft", 0, 0, 1.0, 32, ChatStyle()))


def scripted(monkeypatch, *parts):
    """Replaces the model by these tokens, and returns the prompts that it is given."""
    prompts = []

    def stream(model, request):
        prompts.append(request.prompt)
        return takewhile(request.on_token, np.concatenate(parts)[:, None])

    monkeypatch.setattr("pipeline.generation.text.stream", stream)
    return prompts


@pytest.mark.parametrize("arch", ["qwen3", "luna"])
def test_streaming_never_shows_half_a_character_or_a_marker(monkeypatch, arch):
    model = saved(arch)
    encode, marker = model.tokenizer.encode, model.tokenizer.marker
    scripted(
        monkeypatch,
        marker(THINKING),
        encode("é"),
        marker(THINKING_END),
        encode("🙂数"),
        marker(TOOL_CALL),
        encode("!🙂")[:-1],
    )
    conversation = Conversation(model, Sampling())
    assert list(conversation.stream("Hello")) == ["é", "\n\n", "🙂", "数", "!"]
    assert conversation.messages[-1] == {"role": "assistant", "content": "🙂数!"}


def test_old_turns_make_room_and_the_system_prompt_stays(monkeypatch):
    model = saved(max_seq_len=140)
    prompts = scripted(monkeypatch, model.tokenizer.encode("ok"), model.tokenizer.marker(TURN_END))
    conversation = Conversation(model, Sampling(max_tokens=20), system="Be kind")
    for turn in range(9):
        assert conversation.say(f"#{turn}") == "ok"
    last = model.tokenizer.decode(prompts[-1])
    assert last.startswith("<|im_start|>system\nBe kind<|im_end|>\n<|im_start|>user\n#")
    assert "#0" not in last
    assert "#7" in last
    assert max(map(len, prompts)) <= 120
    with pytest.raises(snakelm.UserError, match="too long"):
        conversation.say("x7" * 200)
    assert len(conversation.messages) == 18


@pytest.mark.parametrize("arch", ARCHS)
def test_every_family_chats_and_a_seed_repeats_it(arch):
    model = snakelm.Model(saved(arch))
    answers = [model.chat(temperature=1.0, max_tokens=8, seed=seed).say("Hello") for seed in (1, 1, 2)]
    assert answers[0] == answers[1] != answers[2]


def test_chat_reads_a_pipe_and_resets(finished_once):
    folder = finished_once.results / "sft" / "model"
    options = {"temperature": 1.0, "max_tokens": 6, "top_k": 20}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    lines = b"Who?\r\n\nWhy \xff?\n/reset\nWho?\n/exit\nnever read\n"
    output = finished_once.snakelm("chat", folder, "--system", "Hi", *flags, typed=lines).output
    conversation = snakelm.load(folder).chat("Hi", **options)
    first = conversation.say("Who?")
    second = conversation.say("Why \ufffd?")
    assert output == f"{first}\n{second}\n{first}\n"


def test_the_documented_python_example_runs(finished_once, monkeypatch, capsys):
    monkeypatch.chdir(finished_once.folder)
    example = re.search(r"```python\n(import snakelm.*?)```", (ROOT / "docs" / "using.md").read_text(), re.DOTALL)[1]
    exec(example, {})
    assert 0 < float(capsys.readouterr().out.split()[-1]) < 8


def test_a_model_key_can_be_changed_for_one_call_and_a_wrong_one_is_named(finished_once):
    folder = finished_once.results / "pretrain" / "model"
    model = snakelm.load(folder, changes=read_assignments(["grammar.mode=balanced"]))
    assert model.generate("f([", max_tokens=2) == "])"
    with pytest.raises(snakelm.UserError, match=r"grammar.mode: expected 'plain_text' or 'balanced', found 'even'"):
        snakelm.load(folder, changes={"grammar": {"mode": "even"}})


def test_a_chat_model_that_is_not_told_the_way_gives_a_hint(recwarn):
    model = Model(saved())
    for chat in (True, False):
        model.generate("Who?", chat=chat, max_tokens=1)
    assert not recwarn
    with pytest.warns(UserWarning, match="pass chat=True"):
        assert model.generate("Who?", max_tokens=3) == model.generate("Who?", chat=False, max_tokens=3)
