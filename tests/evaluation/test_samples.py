import json
from dataclasses import replace

import pytest
import torch

import snakelm
from pipeline.config.keys import keyed_values
from pipeline.config.outputs import ScoringSettings
from pipeline.data.documents import read_documents
from pipeline.evaluation.answers import answer_chats
from pipeline.evaluation.evaluator import Evaluator
from pipeline.evaluation.held_out import HeldOut
from pipeline.evaluation.samples import held_out_prompts, opening
from pipeline.models.folders import load_model
from pipeline.store.atomic import write_readable_json


@pytest.mark.parametrize(
    ("text", "size", "expected"),
    [
        ("\n Once upon a time there", 14, "Once upon a"),
        ("Once upon a time there", 16, "Once upon a time"),
        ("Жил был старый кот", 24, "Жил был"),
        ("从前有一座山，山里有座庙", 16, "从前有一座"),
        ("น้ำที่นี่เย็น", 15, "น้ำ"),
        ("a " + "b" * 30, 10, "a bbbbbbbb"),
        ("Too short", 64, "Too short"),
        (" \n", 64, ""),
    ],
)
def test_an_opening_ends_with_a_word_or_else_a_whole_letter(text, size, expected):
    assert opening(text.encode(), size) == expected


def test_the_new_default_of_the_prompts_is_in_the_key_and_the_user_s_own_win():
    assert keyed_values(ScoringSettings())["prompts"] == "auto"
    given = ("Hi", ["auto"], None)
    assert [ScoringSettings(prompts=value).prompts for value in given] == [("Hi",), ("auto",), ()]


def test_readable_json_keeps_letters_and_lone_surrogates(tmp_path):
    value = {"кот": "数据 🙂 \udce9 \\ud800"}
    write_readable_json(tmp_path / "a.json", value)
    text = (tmp_path / "a.json").read_text(encoding="utf-8")
    assert '"кот": "数据 🙂 ' in text
    assert json.loads(text) == value


def test_an_answer_may_run_to_max_tokens_however_short_its_reference(finished_once):
    saved = load_model(finished_once.results / "pretrain" / "model")
    stops = torch.tensor(sorted(saved.tokenizer.special_ids.values()))
    saved.model.state_logits = lambda states, logits=saved.model.state_logits: logits(states).index_fill(
        -1, stops, -1e9
    )
    chat = {"messages": [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "a"}]}
    [answer] = answer_chats(saved, [chat], 40)
    assert (answer.completion.counts["passes"], answer.ended) == (40, False)


def test_equal_weights_give_equal_samples_whether_or_not_their_folder_is_a_chat_model_s(finished_once):
    folder = finished_once.results / "sft" / "model"
    tuned = load_model(folder)
    plain = replace(tuned, training=replace(tuned.training, chat=None))
    settings = ScoringSettings(prompts="Who is Mia?", max_tokens=12)
    evaluator = Evaluator(HeldOut(), settings, 5, tuned.training)
    [before], [after] = (evaluator.evaluate(saved).samples["prompts"] for saved in (plain, tuned))
    model, options = snakelm.load(folder), {"max_tokens": 12, "temperature": 0.7, "seed": 5}
    expected = {
        key: model.completion("Who is Mia?", chat=chat, **options).complete().text
        for key, chat in (("text", True), ("continuation", False))
    }
    assert before == after == {"prompt": "Who is Mia?", "format": "chat", **expected}


def test_default_prompts_come_from_the_validation_text_or_else_the_held_out_chats(finished_once):
    saved = load_model(finished_once.results / "sft" / "model")
    documents, chats = finished_once.results / "data" / "val.parquet", finished_once.results / "chats"
    prompts = held_out_prompts(saved, HeldOut(documents=documents, chats=chats))
    texts = [document.text for document in read_documents(documents)]
    assert len({prompt.text for prompt in prompts}) == min(3, len(texts))
    assert all(any(text.startswith(prompt.text) for text in texts) and prompt.chat_ids is None for prompt in prompts)

    asked = {json.loads(line)["messages"][0]["content"] for line in (chats / "val.jsonl").read_text().splitlines()}
    prompts = held_out_prompts(saved, HeldOut(chats=chats))
    assert prompts
    for prompt in prompts:
        assert prompt.text in asked
        assert saved.tokenizer.decode(prompt.chat_ids).endswith(f"{prompt.text}<|im_end|>\n<|im_start|>assistant\n")
