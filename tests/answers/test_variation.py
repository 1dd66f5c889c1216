"""Augmentation: each variant must still have the right answer."""

import json
import re
from random import Random

import numpy as np
import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.answers.variation import Example, JsonVariation, LabelVariation
from pipeline.data.augmented_chats import AugmentedChats
from pipeline.data.batch import IGNORE
from pipeline.data.batches import PackedChats
from pipeline.data.chats.jobs import read_chats
from pipeline.tokenization.base import load_tokenizer
from tests.answers.jobs import CITIES, NAMES, TOPICS, bookings


def variants(kind, rows, times=10):
    examples = [Example(*row) for row in rows]
    vary = kind(examples)
    random = Random(0)
    return [(example, vary(example, random)) for example in examples for _ in range(times)]


@given(st.lists(st.text(min_size=1, max_size=30), min_size=1, max_size=5))
def test_any_text_keeps_its_label_and_gets_no_foreign_character(texts):
    known = set("".join(texts)) | {character for text in texts for character in text.lower()} | {"ς", "σ"}
    for _, varied in variants(LabelVariation, [(text, "a") for text in texts]):
        assert varied.answer == "a"
        assert varied.prompt
        assert set(varied.prompt) <= known


@pytest.mark.parametrize("text", ["我的卡还没有到请问什么时候能到", "บัตรของฉันยังมาไม่ถึงเลย", "मेरा कार्ड अभी तक नहीं आया है"])
def test_every_script_varies_a_little_and_keeps_its_marks_on_their_letters(text):
    found = [varied.prompt for _, varied in variants(LabelVariation, [(text, "a")], times=200)]
    assert len(set(found)) > 50
    assert 0.85 < np.mean([len(prompt) for prompt in found]) / len(text) < 1.05
    letters = set(regex.findall(r"\P{M}\p{M}*", text))
    assert all(set(regex.findall(r"\P{M}\p{M}*", prompt)) <= letters for prompt in found)


def test_copied_values_change_in_both_places_and_derived_ones_stay_true():
    rows = [(text, json.dumps(fields | {"city": text.split(" in ")[1].split()[0]})) for text, fields in bookings()]
    pairs = variants(JsonVariation, rows)
    for _, varied in pairs:
        answer = json.loads(varied.answer)
        assert all(re.search(rf"\b{answer[key]}\b", varied.prompt) for key in ("name", "seats", "city"))
        assert answer["country"] == CITIES[answer["city"]]
        assert isinstance(answer["seats"], int)
        assert answer["name"] in NAMES
    assert np.mean([example.answer != varied.answer for example, varied in pairs]) > 0.5


def test_a_field_of_ever_new_values_gets_new_ones():
    rows = [(f"play song{number} by band{number} now", json.dumps({"song": f"song{number}"})) for number in range(99)]
    answers = [(varied.prompt, json.loads(varied.answer)["song"]) for _, varied in variants(JsonVariation, rows)]
    assert all(song in prompt for prompt, song in answers)
    assert any(song.startswith("band") for _, song in answers)


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("to New York from York", {"to": "New York", "from": "York"}),
        ("from Rome to Rome", {"to": "Rome", "from": "Rome"}),
        ("to Romeo from Bonn", {"to": "Rome"}),
    ],
)
def test_a_value_without_one_clear_place_is_left_alone(prompt, answer):
    others = [(f"to {one} from {two}", json.dumps({"to": one, "from": two})) for one in CITIES for two in NAMES]
    row = (prompt, json.dumps(answer))
    assert {varied for example, varied in variants(JsonVariation, [row, *others]) if example == row} == {row}


@pytest.mark.slow
def test_rows_repeat_by_seed_and_epoch_and_train_the_same_labels(router):
    folder = router.results / "chats"
    tokenizer = load_tokenizer(router.results / "tokenizer")
    packed = PackedChats.of(folder, "train")
    everything = list(range(len(packed)))

    def batch(seed, epoch, indices=everything):
        rows = AugmentedChats(packed, read_chats(folder / "train.jsonl"), "label", tokenizer, 2048, seed)
        return rows.fetch(indices, [epoch] * len(indices), len(indices))

    first = batch(0, 0)
    plain = packed.fetch(everything, [0] * len(packed), len(packed))
    assert np.array_equal(first.targets[first.targets != IGNORE], plain.targets[plain.targets != IGNORE])
    assert np.array_equal(first.inputs[[5, 2]], batch(0, 0, [5, 2]).inputs)
    for other in (batch(1, 0), batch(0, 1), plain.widened(first.inputs.shape[1])):
        assert (first.inputs != other.inputs).any(1).mean() > 0.8
    for inputs, documents in zip(first.inputs, first.documents, strict=True):
        for number in set(documents):
            text = tokenizer.decode(inputs[documents == number])
            assert text.count("<|im_start|>user") == 1
            assert any(f"assistant\n{label}" in text for label in TOPICS)
