"""A model with random weights may write anything, so whatever it writes here shows what the constraint allows."""

import json
import math
import re

import jsonschema
import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import snakelm
from pipeline.config.answers import AnswerFormat
from pipeline.generation.confidence import confidence, fit_calibration
from pipeline.generation.text import chat_prompt
from pipeline.models.folders import SavedModel, TrainingInfo
from pipeline.tokenization.base import TURN_END, ChatStyle
from tests.models.families import ARCHS, smallest

LABELS = ["yes", "yes please", 'no "never"', "是", "a\\b"]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "tags": {"type": "array", "items": {"type": "object", "properties": {"n": {"type": "integer"}}}},
        "sure": {"type": "boolean"},
    },
    "required": ["name", "tags", "sure"],
    "additionalProperties": False,
}
PROMPTS = [f"Request {number}" for number in range(12)]


def model_for(answers, arch="qwen3"):
    return snakelm.Model(SavedModel(*smallest(arch), TrainingInfo("sft", 0, 0, 1.0, 32, ChatStyle(), answers=answers)))


@pytest.mark.parametrize("arch", [arch for arch in [*ARCHS, "hub"] if arch != "luna"])
def test_every_way_to_generate_gives_a_label(arch):
    model = model_for(AnswerFormat("label", LABELS), arch)
    sampled = {model.generate("Hello", chat=True, temperature=50.0, seed=seed) for seed in range(12)}
    assert len(sampled) > 2
    others = {
        *model.generate(PROMPTS, chat=True, temperature=5.0),
        "".join(model.stream("Hello", chat=True)),
        model.chat().say("Hello"),
        model.generate("Hello", chat=True, max_tokens=1),
        *(one["prediction"] for one in model.predict(PROMPTS)),
    }
    assert sampled | others <= set(LABELS)


@pytest.mark.parametrize("max_tokens", [1, 2, 7, 12, 20, 33, 80])
def test_json_fits_its_schema_wherever_it_is_cut_off(max_tokens):
    model = model_for(AnswerFormat("json", schema=SCHEMA))
    for seed, prompt in enumerate(PROMPTS):
        text = model.generate(prompt, chat=True, temperature=3.0, seed=seed, max_tokens=max_tokens)
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize("arch", ["qwen3", "hub"])
def test_the_values_of_copied_keys_are_whole_words_of_the_prompt(arch):
    text = {"type": "string", "maxLength": 60}
    names = {"type": "array", "items": text, "minItems": 2, "maxItems": 2}
    properties = {"name": text, "names": names, "free": {"type": "string", "minLength": 6, "maxLength": 6}}
    schema = SCHEMA | {"properties": properties, "required": list(properties)}
    model = model_for(AnswerFormat("json", schema=schema, copied_keys=["name", "names"]), arch)
    prompt = 'Zoë said "北京 is 5\\6 full"'
    seen = model.saved.tokenizer.decode(chat_prompt(model.saved, {"messages": [{"role": "user", "content": prompt}]}))
    answers = [model.completion(prompt, chat=True, temperature=9.0, seed=seed, max_tokens=400) for seed in range(25)]
    found = [json.loads(one.text) for one in answers if one.complete().finished]
    spans = {value for one in found for value in (one["name"], *one["names"])}
    assert len(spans) > 8
    for span in spans:
        assert re.search(rf"(?!(?<=[a-zZë])[a-zë]){re.escape(span)}(?!(?<=[a-zZë])[a-zë])", seen), span
        assert span == span.strip()
    assert any(one["free"] not in seen for one in found)


def test_a_copied_key_follows_its_schema_where_the_prompt_has_no_value_for_it():
    schema = SCHEMA | {"properties": {"name": {"enum": ["Zed"]}}, "required": ["name"]}
    [found] = model_for(AnswerFormat("json", schema=schema, copied_keys=["name"])).predict("Hello")
    assert found["prediction"] == '{"name": "Zed"}'


@pytest.mark.parametrize("arch", ["qwen3", "hub"])
def test_the_model_does_not_run_for_the_rest_of_a_decided_label(arch):
    labels = ["a long label of many tokens", "but this one is long too"]
    model = model_for(AnswerFormat("label", labels), arch)
    completion = model.completion("Hello", chat=True)
    assert "".join(completion.stream()) in labels
    assert completion.finished
    assert completion.counts["passes"] <= 2 < len(completion.tokens)


def test_plain_text_is_not_constrained():
    model = model_for(AnswerFormat("label", LABELS))
    assert model.generate("Once", chat=False, max_tokens=20) not in LABELS


def test_the_confidence_is_the_probability_among_the_labels():
    model = model_for(AnswerFormat("label", ["x", "y", "z"]))
    saved = model.saved
    prompt = chat_prompt(saved, {"messages": [{"role": "user", "content": "Hello"}]})
    ids = [saved.tokenizer.encode(label).item() for label in "xyz"]
    with torch.no_grad():
        expected = saved.model.logits(torch.from_numpy(prompt.astype(np.int64))[None])[0, -1, ids].softmax(0)
    [found] = model.predict("Hello")
    assert found["prediction"] == "xyz"[expected.argmax()]
    assert found["confidence"] == pytest.approx(float(expected.max()), abs=2e-3)
    assert saved.tokenizer.special_ids[TURN_END] not in ids


def test_calibration_is_a_logistic_regression_on_the_logit():
    random = np.random.default_rng(0)
    logits = random.normal(3, 3, 50_000)
    are_right = random.random(50_000) < 1 / (1 + np.exp(0.5 - 0.4 * logits))
    found = fit_calibration([-math.log1p(math.exp(-logit)) for logit in logits], are_right)
    expected = LogisticRegression(C=1e9).fit(logits[:, None], are_right)
    assert (found.slope, found.intercept) == pytest.approx(
        (expected.coef_.item(), expected.intercept_.item()), abs=0.01
    )


def test_a_few_unlucky_validation_chats_change_the_calibration_little():
    found = fit_calibration([math.log(0.95)] * 10, [True] * 7 + [False] * 3)
    assert 0.8 < confidence([math.log(0.95)], AnswerFormat("label", LABELS, calibration=found)) < 0.93


def test_a_schema_that_cannot_be_followed_is_refused_by_name():
    model = model_for(AnswerFormat("json", schema={"type": "array", "uniqueItems": True}))
    with pytest.raises(snakelm.UserError, match=r"cannot be constrained to the schema.*uniqueItems"):
        model.predict("Hello")
