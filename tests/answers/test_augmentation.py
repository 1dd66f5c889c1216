"""Augmentation: each variant must still have the right answer."""

import json
import re
from itertools import permutations
from random import Random

import numpy as np
import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.answers.copied_values import mostly_copied_fields
from pipeline.data.answers.json_values import Field
from pipeline.data.augmentation.chats import AugmentedChats, Example, Placed, Variant, examples_of, rendered
from pipeline.data.augmentation.extraction import SwappedValues, TaggedValues
from pipeline.data.augmentation.labels import LARGEST_SHARE, NoisyLabels, TaughtLabels, label_augmentation
from pipeline.data.augmentation.linear_teacher import LinearTeacher
from pipeline.data.augmentation.templates import Crossover, template_of
from pipeline.data.batch import IGNORE, Batch
from pipeline.data.batches import PackedChats
from pipeline.data.chats.jobs import read_chats
from pipeline.tokenization.base import load_tokenizer
from pipeline.tokenization.ranks import PATTERNS, RankTokenizer
from tests.answers.jobs import CITIES, NAMES, TOPICS, bookings, requests

BYTES = RankTokenizer("bpe", {bytes([byte]): byte for byte in range(256)}, PATTERNS["qwen2"])


def variants(kind, rows, times=10):
    examples = [Example(*row) for row in rows]
    found = kind(examples).vary(examples * times, [Random(0)] * len(examples) * times)
    return [(example, variant.example) for example, variant in zip(examples * times, found, strict=True)]


def batch_of(augmentation, variant):
    """With the variant in the second row, after three positions."""
    messages = [
        {"role": role, "content": text} for role, text in zip(("user", "assistant"), variant.example, strict=True)
    ]
    chat = rendered(BYTES, {"messages": messages})
    batch = Batch.blank(2, 200, (), documents=True)
    batch.put(1, 3, chat.tokens, chat.trained)
    return augmentation.with_targets(batch, [Placed(variant, chat, 1, 3)])


@given(st.lists(st.text(min_size=1, max_size=30), min_size=1, max_size=5))
def test_any_text_keeps_its_label_and_gets_no_foreign_character(texts):
    known = set("".join(texts)) | {character for text in texts for character in text.lower()} | {"ς", "σ"}
    for _, varied in variants(NoisyLabels, [(text, "a") for text in texts]):
        assert varied.answer == "a"
        assert varied.prompt
        assert set(varied.prompt) <= known


@pytest.mark.parametrize("text", ["我的卡还没有到请问什么时候能到", "บัตรของฉันยังมาไม่ถึงเลย", "मेरा कार्ड अभी तक नहीं आया है"])
def test_every_script_varies_a_little_and_keeps_its_marks_on_their_letters(text):
    found = [varied.prompt for _, varied in variants(NoisyLabels, [(text, "a")], times=200)]
    assert len(set(found)) > 50
    assert 0.85 < np.mean([len(prompt) for prompt in found]) / len(text) < 1.05
    letters = set(regex.findall(r"\P{M}\p{M}*", text))
    assert all(set(regex.findall(r"\P{M}\p{M}*", prompt)) <= letters for prompt in found)


def test_copied_values_change_in_both_places_and_derived_ones_stay_true():
    rows = [(text, json.dumps(fields | {"city": text.split(" in ")[1].split()[0]})) for text, fields in bookings()]
    pairs = variants(SwappedValues, rows)
    for _, varied in pairs:
        answer = json.loads(varied.answer)
        assert all(re.search(rf"\b{answer[key]}\b", varied.prompt) for key in ("name", "seats", "city"))
        assert answer["country"] == CITIES[answer["city"]]
        assert isinstance(answer["seats"], int)
        assert answer["name"] in NAMES
    assert np.mean([example.answer != varied.answer for example, varied in pairs]) > 0.5


def test_crossover_makes_new_prompts_whose_cues_still_fit_their_fields():
    """Both fields have the same values and follow the same word, so only an earlier word tells them apart."""
    random = Random(0)
    examples = []
    for at in range(200):
        days = {key: f"May-{day}" for key, day in zip(("out", "back"), random.sample(range(10, 30), 2), strict=True)}
        keys = random.sample(list(days), random.randint(1, 2))
        parts = " and ".join(f"{key} we go on {days[key]}" for key in keys)
        answer = {"trip": {key: days[key] if key in keys else None for key in days}}
        examples.append(Example(f"Hello{at} {parts} thanks{at}", json.dumps(answer)))
    fields = mostly_copied_fields(examples)
    templates = [template_of(example, fields) for example in examples]
    crossover = Crossover(templates)
    new = 0
    for template in templates:
        crossed = crossover.crossed(template, random)
        values = [*(slot.value for slot in crossed.slots), ""]
        prompt = "".join(text + value for text, value in zip(crossed.between, values, strict=True))
        said = dict(re.findall(r"(out|back) we go on (\S+)", prompt))
        assert crossed.answer == {"trip": {"out": None, "back": None} | said}
        assert prompt.count("May") == len(said)
        new += len(set(re.findall(r"(?:Hello|thanks)(\d+)", prompt))) == 2
    assert new > 100


def test_a_field_of_ever_new_values_gets_new_ones():
    rows = [(f"play song{number} by band{number} now", json.dumps({"song": f"song{number}"})) for number in range(99)]
    answers = [(varied.prompt, json.loads(varied.answer)["song"]) for _, varied in variants(SwappedValues, rows)]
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
    assert {varied for example, varied in variants(SwappedValues, [row, *others]) if example == row} == {row}


def test_each_token_of_a_prompt_is_trained_on_the_tag_of_its_field():
    example = Example("à Rome for Bo Li", json.dumps({"name": "Bo Li", "city": "Rome"}))
    tagging = TaggedValues([example], BYTES)
    pieces = [("à ", None), ("Rome", Field("city", "city")), (" for ", None), ("Bo Li", Field("name", "name"))]
    batch = batch_of(tagging, Variant(example, pieces))
    start = 3 + len("_user\n")
    tags = batch.targets[1, start : start + len(example.prompt.encode())].tolist()
    letters = {IGNORE: " "} | dict(zip([tag for tag in dict.fromkeys(tags) if tag != IGNORE], "oCcNn", strict=True))
    assert "".join(map(letters.get, tags)) == "oo Cccc ooo Nn nn"
    assert not set(letters) & set(example.answer.encode())
    assert set(batch.targets[batch.extras["early_exits"]]) == set(tags) - {IGNORE}
    untagged = batch_of(tagging, Variant(example, []))
    assert (batch.targets != untagged.targets).sum() == len("ooCcccoooNnnn")


def test_the_pieces_of_a_variant_spell_its_prompt_and_its_values():
    examples = [Example(text, json.dumps(fields)) for text, fields in bookings()]
    for (prompt, answer), pieces in SwappedValues(examples).vary(examples, [Random(0)] * len(examples)):
        assert "".join(text for text, _ in pieces).rstrip() == prompt
        values = {field: text for text, field in pieces if field}
        assert values == {Field(key, key): str(json.loads(answer)[key]) for key in ("name", "seats")}


@pytest.mark.parametrize("labels", [2, 3])
def test_the_teacher_learns_pairs_of_words_and_scores_each_prompt_alone(labels):
    """No word alone says anything about the label."""
    words = ["red", "绿", "blue"][:labels]
    rows = [
        (f"{first} {filler} {second}y", (one + two) % labels)
        for one, first in enumerate(words)
        for two, second in enumerate(["cat", "dog", "fox"][:labels])
        for filler in ("the", "a", "my", "our", "that", "one", "some")
    ]
    teacher = LinearTeacher(*zip(*(row for row in rows if "some" not in row[0]), strict=True))
    prompts, expected = zip(*(row for row in rows if "some" in row[0]), strict=True)
    found = teacher.probabilities([*prompts, "", "???"])
    assert found[:-2].argmax(1).tolist() == list(expected)
    np.testing.assert_allclose(found.sum(1), 1, rtol=1e-5)
    assert np.array_equal(found, np.concatenate([teacher.probabilities([one]) for one in [*prompts, "", "???"]]))


def test_a_teacher_that_cannot_do_the_job_is_left_out():
    """The label says which of two words comes first, and they are never neighbours."""
    rows = [
        Example(f"{number} x {first} x {second} x", first)
        for number in range(100)
        for first, second in permutations(("hot", "wry"))
    ]
    assert isinstance(label_augmentation(rows[40:], rows[:40], BYTES), NoisyLabels)
    easy = [Example(*row) for row in requests()]
    assert label_augmentation(easy[80:], easy[:80], BYTES).share > 0.9 * LARGEST_SHARE
    assert isinstance(label_augmentation(easy[80:], easy[:80], None), NoisyLabels)


def test_soft_targets_are_the_next_tokens_of_the_labels_that_begin_alike():
    labels = ["ab", "abc", "ax", "z"]
    examples = [Example(label, label) for label in labels] * 2
    note = (np.arange(4), np.array([0.1, 0.2, 0.3, 0.4], np.float32))
    batch = batch_of(TaughtLabels(examples, examples, BYTES), Variant(Example("?", "abc"), note))
    is_target = batch.targets != IGNORE
    found = np.zeros((4, BYTES.vocab_size))
    soft = (batch.extras[name][is_target] for name in ("soft_ids", "soft_probabilities"))
    np.add.at(found, (np.arange(4)[:, None], next(soft)), next(soft))
    end = batch.targets[is_target][-1]
    expected = np.zeros_like(found)
    expected[0, list(b"az")] = 0.6, 0.4
    expected[1, list(b"bx")] = 0.5, 0.5
    expected[2, [end, ord("c")]] = 1 / 3, 2 / 3
    expected[3, end] = 1
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert not batch.extras["soft_probabilities"][~is_target].any()


@pytest.mark.slow
def test_rows_repeat_by_seed_and_epoch_whatever_shares_their_batch(router):
    folder = router.results / "chats"
    tokenizer = load_tokenizer(router.results / "tokenizer")
    packed = PackedChats.of(folder, "train")
    chats = read_chats(folder / "train.jsonl")
    taught = TaughtLabels(examples_of(chats), examples_of(read_chats(folder / "val.jsonl")), tokenizer)
    everything = list(range(len(packed)))

    def batch(seed, epoch, indices=everything):
        rows = AugmentedChats(packed, chats, taught, tokenizer, 2048, seed)
        return rows.fetch(indices, [epoch] * len(indices), len(indices))

    first = batch(0, 0)
    np.testing.assert_equal(first[[5, 2]].arrays(), batch(0, 0, [5, 2]).arrays())
    plain = packed.fetch(everything, [0] * len(packed), len(packed))
    for other in (batch(1, 0), batch(0, 1), plain.widened(first.inputs.shape[1])):
        assert (first.inputs != other.inputs).any(1).mean() > 0.8
    for inputs, documents in zip(first.inputs, first.documents, strict=True):
        for number in set(documents):
            text = tokenizer.decode(inputs[documents == number])
            assert text.count("<|im_start|>user") == 1
            assert any(f"assistant\n{label}" in text for label in TOPICS)
