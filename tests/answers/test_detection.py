"""What kind the answers are, and the schema that is inferred for JSON."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.answers import AnswerSettings
from pipeline.data.answers.copied_values import copied_keys
from pipeline.data.answers.detection import find_format
from pipeline.data.answers.json_values import as_decoded, same_json
from pipeline.data.answers.schema_inference import infer_schema
from pipeline.data.documents import Document
from pipeline.errors import UserError
from tests.answers.jobs import TOPICS, bookings, requests
from tests.projects import questions

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abcd"), inner, max_size=3),
    max_leaves=8,
)


def format_of(rows, system=None, **settings):
    documents = []
    for line, (prompt, answer) in enumerate(rows, 1):
        turns = [("system", system)] * bool(system) + [("user", prompt), ("assistant", answer)]
        chat = {"messages": [{"role": role, "content": content} for role, content in turns]}
        documents.append(Document(json.dumps(chat), f"chats.csv:{line}", 0, True))
    return find_format(documents, AnswerSettings(**settings), include_reasoning=False)


def json_rows():
    return [(text, json.dumps(fields)) for text, fields in bookings()]


def test_repeated_short_answers_are_labels_and_a_common_system_prompt_is_kept():
    found = format_of(requests(), system="Route it.")
    assert (found.kind, set(found.labels), found.system) == ("label", set(TOPICS), "Route it.")


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param([(one["question"], one["answer"]) for one in questions(2000)], id="answers from the prompt"),
        pytest.param([(f"{a} + {b}", str(a + b)) for a in range(20) for b in range(20)], id="sums"),
        pytest.param([(f"Hello {n}", ("I am a bot.", "I was made here.")[n % 2]) for n in range(99)], id="sentences"),
        pytest.param([(f"Request {n}", "ok") for n in range(99)], id="one answer"),
        pytest.param([(f"Capital {n}", f"City{n % 60}") for n in range(99)], id="many answers that occur once"),
        pytest.param([*requests(), ("Why?", "Well, " * 40)], id="one long answer"),
        pytest.param([*json_rows(), ("Hello", "Hi")], id="JSON but for one"),
    ],
)
def test_in_doubt_the_answers_are_free_text(rows):
    assert format_of(rows).kind == "text"


def test_real_chats_are_free_text_and_real_tasks_are_not(real_data):
    alpaca = json.loads((real_data / "chats/alpaca-instructions.json").read_bytes())
    assert format_of([(one["instruction"], one["output"]) for one in alpaca]).kind == "text"
    scan = map(json.loads, (real_data / "rewards/scan-train.jsonl").read_bytes().splitlines())
    assert format_of([(one["prompt"], one["completion"]) for one in scan]).kind == "text"
    snips, unseen = (
        list(map(json.loads, (real_data / f"tasks/snips-{part}.jsonl").read_bytes().splitlines()))
        for part in ("train", "test")
    )
    validator = jsonschema.Draft202012Validator(
        format_of([(one["text"], json.dumps(one["fields"])) for one in snips]).schema
    )
    assert all(validator.is_valid(one["fields"]) for one in unseen)


def test_a_schema_fixes_keys_and_types_but_allows_new_values():
    validator = jsonschema.Draft202012Validator(format_of(json_rows()).schema)
    new = {"name": "Zoë", "seats": 2.5, "country": "Peru"}
    assert validator.is_valid(new)
    assert not any(map(validator.is_valid, [new | {"seats": "2"}, new | {"age": 3}, {"name": "Zoë"}, [new]]))


def test_keys_that_are_data_stay_open():
    schema = infer_schema([{f"item {number}": number} for number in range(50)])
    jsonschema.validate({"tea": 2}, schema)


@given(st.lists(JSON_VALUES, min_size=1, max_size=6))
def test_every_example_fits_its_schema_and_keeps_its_meaning_when_respelt(values):
    schema = infer_schema(values)
    for value in values:
        jsonschema.validate(value, schema)
        assert json.loads(as_decoded(value, schema)) == value
        assert same_json(as_decoded(value, schema), json.dumps(value, indent=1))


@pytest.mark.parametrize(
    ("one", "other"), [("1", "true"), ("[1, 2]", "[2, 1]"), ('{"a": 1}', '{"a": "1"}'), ("x", "x")]
)
def test_different_values_and_broken_json_never_match(one, other):
    assert not same_json(one, other)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([("a", "yes"), ("b", "yess")], {"labels": ["yes", "no"]}, "chats.csv:2: the answer 'yess' is none of.*yes"),
        ([("a", "{}"), ("b", "{'a': 1}")], {"kind": "json"}, "chats.csv:2: the answer is not JSON"),
        ([("a", '{"n": "1"}')], {"schema": {"properties": {"n": {"type": "number"}}}}, r"chats.csv:1: .* at \$\.n"),
    ],
)
def test_an_answer_that_breaks_the_declared_format_is_named(rows, settings, message):
    with pytest.raises(UserError, match=message):
        format_of(rows, **settings)


def test_a_key_counts_as_copied_only_if_its_values_are_ever_new_spans_of_the_prompt():
    def row(number):
        answer = {
            "people": [{"name": f"Ann{number}"}],
            "tags": [f"tag{number}"],
            "unit": "kg",
            "part": f"nn{number}",
            "upper": f"TAG{number}",
            "padded": f"Ann{number} ",
            "city": "unknown" if number < 3 else f"Rome{number}",
            "typed": "Rme" if number < 1 else f"Rome{number}",
        }
        return f"Ann{number} sent 5 kg to Rome{number} (tag{number})", json.dumps(answer)

    assert copied_keys(map(row, range(400))) == ["name", "tags", "typed"]
    assert copied_keys(map(row, range(5, 15))) == []
