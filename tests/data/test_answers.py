"""Which column is the answer and what it means, in the shapes of public data sets."""

import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.data import ingest
from pipeline.data.schemas.problems import split_answer
from pipeline.errors import UserError
from tests.data.sources import chats, example, read, save, texts
from tests.data.test_schemas import pasted, spelled
from tests.projects import write_jsonl

ASKED = {"role": "user", "content": "Q"}
WORKED = {"role": "assistant", "content": "Worked out."}


@pytest.mark.parametrize(
    ("record", "prompt", "accepted"),
    [
        ({"ID": "1", "Body": "Story.", "Question": "Q", "Equation": "9 - 2", "Answer": 7.0}, "Story.\n\nQ", "7|7.0"),
        ({"story": "Story.", "question": "Q"}, "Story.\n\nQ", ""),
        ({"prompt": "Q", "story": "What someone wrote."}, "Q", ""),
        ({"question": "Q", "solution": "Worked out.", "final_answer": "23"}, "Q", "23"),
        ({"problem": "Q", "solution": "Worked out.", "answer": "23"}, "Q", "23"),
        ({"problem": "Q", "solution": "Worked out.", "final_answer": None}, "Q", ""),
        ({"problem": "Q", "answer": "23", "messages": [ASKED, WORKED]}, "Q", "23"),
        ({"messages": [ASKED], "ground_truth": "23"}, "Q", "23"),
        ({"messages": [ASKED], "solution": "23"}, "Q", "23"),
        ({"prompt": [ASKED], "reward_model": {"ground_truth": "23", "style": "rule"}}, "Q", "23"),
        ({"question": "Q", "answer": ["ice", "water ice"]}, "Q", "ice|water ice"),
        ({"question": "Q", "answer": {"value": "York", "aliases": ["Eboracum", "York"]}}, "Q", "York|Eboracum"),
        ({"question": "Q", "answers": {"text": ["a", "b"], "answer_start": [0, 1]}}, "Q", "a|b"),
        ({"question": "Q", "answer": '["a", "b"]'}, "Q", '["a", "b"]'),
        ({"question": "Q", "answer": {"text": "a", "count": 1}}, "Q", '{"text": "a", "count": 1}'),
        ({"instruction": "Q", "output": ["a", "b"]}, "Q", "a\nb"),
        ({"question": "Q", "choices": ["a", "b"], "answer": "B"}, "Q\nA. a\nB. b", "b"),
    ],
)
def test_a_problem_has_its_whole_prompt_and_its_final_answers(record, prompt, accepted):
    problem = example(record, "problems")
    chat, expected = split_answer(problem)
    assert spelled(chat["messages"]) == f"user: {prompt}"
    assert "|".join([expected or "", *problem.get("also_right", ())]) == accepted


def test_a_first_problem_without_a_story_costs_the_others_nothing(tmp_path):
    records = [{"question": "Q", "answer": "1"}, {"body": "Story.", "question": "Q", "answer": "2"}]
    found = texts(write_jsonl(tmp_path / "a.jsonl", records), role="problems")
    assert [json.loads(one)["messages"][0]["content"] for one in found] == ["Q", "Story.\n\nQ"]


def test_a_table_spells_its_list_of_right_answers(tmp_path):
    (stored,) = texts(save(tmp_path, "a.csv", "question,answer\nQ,\"['ice', 'water ice']\""), role="problems")
    assert (split_answer(json.loads(stored))[1], json.loads(stored)["also_right"]) == ("ice", ["water ice"])


def test_sentences_that_the_model_of_a_problem_does_not_see_are_named(tmp_path):
    record = {"setup": "A crate holds nine pears.", "question": "Q", "answer": "9", "level": "very hard"}
    path = write_jsonl(tmp_path / "a.jsonl", [record | {"solution": "There are nine, as it says."}])
    (warning,) = read(path, role="problems")[2].warnings("problems")
    assert "doesn't see the text in setup;" in warning
    (document,), _, stats = read(path, role="problems", **pasted(warning))
    assert json.loads(document.text)["messages"][0]["content"] == "A crate holds nine pears.\n\nQ"
    assert not stats.warnings("problems")


@pytest.mark.parametrize(
    "record",
    [
        {"conversation": [{"human": "a", "assistant": "b"}, {"human": "c", "assistant": "d"}]},
        {"conversation": [{"system": "", "input": "a", "output": "b"}, {"input": "c", "output": "d"}]},
        {"messages": [{"Question": "a", "Answer": "b"}, {"Question": "c", "Answer": "d"}]},
        {"conversations": [["a", "b"], ["c", "d"]]},
        {"conversations": ["a", "b", "c", "d"]},
        {"id": "0", "data": ["a", "b", "c", "d"]},
    ],
)
@pytest.mark.parametrize("copies", [1, 2])
def test_turns_without_roles_alternate(tmp_path, record, copies):
    found = texts(write_jsonl(tmp_path / "a.jsonl", [record] * copies), role="chats")
    assert spelled(json.loads(found[0])["messages"]) == "user: a | assistant: b | user: c | assistant: d"


CHAT = [ASKED, WORKED, {"role": "user", "content": "And?"}, {"role": "assistant", "content": "Green."}]


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"messages": CHAT, "rejected_response": "Purple."}, {}),
        ({"messages": CHAT, "rejected_messages": [*CHAT[:3], WORKED | {"content": "Purple."}]}, {}),
        (
            {"history": [["Q", "Worked out."]], "query": "And?", "response": "Green.", "rejected_response": "Purple."},
            {},
        ),
        ({"messages": CHAT[:3], "response": "Green.", "rejected_response": "Purple."}, {}),
        ({"good": CHAT, "bad": "Purple."}, {"chosen": "good", "rejected": "bad"}),
    ],
)
def test_a_rejected_answer_replaces_the_last_answer_of_a_chat(tmp_path, record, columns):
    pair = json.loads(texts(write_jsonl(tmp_path / "a.jsonl", [record]), role="preferences", columns=columns)[0])
    before = "user: Q | (assistant): Worked out. | user: And? | assistant:"
    assert (spelled(pair["messages"]), spelled(pair["rejected"])) == (f"{before} Green.", f"{before} Purple.")


@pytest.mark.parametrize(
    ("record", "prompt", "answer"),
    [
        ({"label": "1", "review": "The soup came hot."}, "review", "label"),
        ({"id": "7", "sentiment": "very positive", "tweet": "Nice."}, "tweet", "sentiment"),
        ({"y": 0, "sentence": "The soup came hot."}, "sentence", "y"),
        ({"text": "play it", "fields": {"intent": "Play", "service": "a long name"}}, "text", "fields"),
        ({"reply": "Within thirty days.", "mail": "Returns?"}, "mail", "reply"),
        ({"category": "shop", "de": "Guten Tag", "en": "Good day"}, "de", "en"),
        ({"word": "oak", "meaning": "A tree that bears acorns."}, "word", "meaning"),
    ],
)
def test_the_hint_takes_a_label_or_an_object_for_the_answer(tmp_path, record, prompt, answer):
    with pytest.raises(UserError) as error:
        texts(write_jsonl(tmp_path / "a.jsonl", [record] * 2), role="chats")
    assert pasted(str(error.value)) == {"columns": {"prompt": prompt, "answer": answer}}


CITIES = ["Rome", "Oslo", "Bern", "Riga"]


def right_choices(path):
    documents, _, stats = read(path, role="task")
    items = [json.loads(document.text) for document in documents]
    return [item["choices"][item["answer"]] for item in items], stats


@pytest.mark.parametrize(
    ("questions", "right", "first"),
    [
        ([([1, 2, 3, 4], 2), ([1, 2, 3, 4], 3)], ["2", "3"], 0),
        ([([1.0, 2.5], 1), ([4, 5], 5.0)], ["1.0", "5"], 0),
        ([(["1", "2", "3"], "2"), (CITIES, "Oslo")], ["2", "Oslo"], 0),
        ([(["1", "2", "3"], "2"), (CITIES, "0")], ["3", "Rome"], 0),
        ([([1, 2, 3], 2), ([7, 8, 9], 0)], ["3", "7"], 0),
        ([(CITIES, 1), (CITIES, 3)], ["Oslo", "Riga"], 0),
        ([(CITIES, "1")] * 600 + [(CITIES, "4")], ["Rome"] * 600 + ["Riga"], 1),
    ],
)
def test_the_whole_file_tells_how_answers_name_their_choices(tmp_path, questions, right, first):
    records = [{"question": "Q", "choices": choices, "answer": answer} for choices, answer in questions]
    found, stats = right_choices(write_jsonl(tmp_path / "a.jsonl", records))
    assert found == right
    assert ("counting the choices from 1" in "".join(stats.notes())) == first


@pytest.mark.parametrize(
    ("rows", "message"),
    [("Q,1,2,3,2", "a.csv:2: its answer '2' is ambiguous"), ("Q,a,b,c,0\nQ,a,b,c,4", "a.csv:3: .* any of its 3")],
)
def test_an_answer_that_fits_two_choices_or_none_is_refused(tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        right_choices(save(tmp_path, "a.csv", f"question,A,B,C,answer\n{rows}"))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"answer": 145.0}, {"answer": "145", "answers": ["145", "145.0"]}),
        ({"answer": "145.0"}, {"answers": ["145.0", "145"]}),
        ({"answer": 1e-05}, {"answer": "0.00001"}),
        ({"solution": "Worked out.", "final_answer": 23}, {"answers": ["23"]}),
        ({"answer": "7", "body": "Story.", "system": "Be brief."}, {"question": "Story.\n\nQ", "system": "Be brief."}),
    ],
)
def test_a_benchmark_question_expects_its_final_answer_as_people_write_it(record, expected):
    assert expected.items() <= example({"question": "Q", **record}, "task").items()


@pytest.mark.parametrize("role", ["task", "chats", "problems", "text"])
@pytest.mark.parametrize(
    ("answers", "surveyed", "message"),
    [
        ("0 0 1 3", 9, "a.csv: .* line 2 has the answer 0 for 3 choices, but line 5 has the answer 3 for 3"),
        ("3 3 1 0", 9, "a.csv: .* line 5 has the answer 0 for 3 choices, but line 2 has the answer 3 for 3"),
        ("1 0 1 3", 2, "a.csv:5: .* has the answer 3 for 3 choices, but line 3 has the answer 0"),
        ("1 3 1 0", 2, "a.csv:5: .* has the answer 0 for 3 choices, but line 3 has the answer 3"),
        ("1 2 1 3", 2, "a.csv:5: .* but the earlier ones were read as counting from 0"),
    ],
)
def test_answers_that_count_from_0_and_from_1_stop_even_with_skip(
    tmp_path, monkeypatch, role, answers, surveyed, message
):
    monkeypatch.setattr(ingest, "RECORDS_SURVEYED", surveyed)
    path = save(tmp_path, "a.csv", "question,A,B,C,answer\n" + "".join(f"Q,x,y,z,{n}\n" for n in answers.split()))
    with pytest.raises(UserError, match=f"{message}.* as letters") as error:
        texts(path, role=role, on_error="skip")
    assert "on_error" not in str(error.value)


@pytest.mark.parametrize(("role", "column"), [("benchmark", "question"), ("validation", "text")])
def test_the_numbering_does_not_matter_where_the_answers_are_not_read(tmp_path, role, column):
    assert len(texts(save(tmp_path, "a.csv", f"{column},A,B,answer\nQ,x,y,0\nQ,x,y,2"), role=role)) == 2


def test_answers_of_0_and_3_that_are_texts_of_their_choices_are_read(tmp_path):
    path = save(tmp_path, "a.csv", "question,A,B,C,answer\nQ,5,0,7,0\nQ,3,8,9,3\nQ,4,5,6,6")
    assert right_choices(path)[0] == ["0", "3", "6"]


def as_lines_and_as_a_document(folder, record):
    return save(folder, "a.jsonl", f"{record}\n{record}"), save(folder, "a.json", f"[{record},\n{record}]")


@pytest.mark.parametrize("number", ["3.10", "-0.50", "1e5", "2.50E-03", "0.0000001", "0.12345678901234567890", "1e999"])
def test_a_json_number_is_trained_as_the_file_spells_it(tmp_path, number):
    call = '{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": N}}]}'
    records = {
        '{"prompt": N, "answer":N}': "user: N | assistant: N",
        '{"prompt": "a N b", "answer": {"x": [N, null]}}': 'user: a N b | assistant: {"x": [N, null]}',
        '{"messages": [{"role": "user", "content": N}, CALL]}'.replace(
            "CALL", call
        ): 'user: N | assistant: f({"x": N})',
        '{"question": "Q", "choices": "[7, N]", "answer": "B"}': "user: Q\nA. 7\nB. N | assistant: N",
    }
    for record, expected in records.items():
        for path in as_lines_and_as_a_document(tmp_path, record.replace("N", number)):
            assert spelled(chats(path)[1]["messages"]) == expected.replace("N", number)


def test_a_checked_answer_keeps_its_spelling_and_a_reward_gets_its_value(tmp_path):
    for path in as_lines_and_as_a_document(tmp_path, '{"question": "Which Python?", "answer": 3.10}'):
        problem = json.loads(texts(path, role="problems")[0])
        assert (split_answer(problem)[1], problem["record"]["answer"]) == ("3.10", 3.1)
        assert json.loads(texts(path, role="task")[0])["answers"] == ["3.10"]


def test_a_number_finds_its_choice_by_its_spelling_and_else_by_its_value(tmp_path):
    lines = [("[3.1, 3.10]", "3.10"), ("[2.50, 4.00]", "2.5")]
    content = "\n".join(f'{{"question": "Q", "choices": {choices}, "answer": {answer}}}' for choices, answer in lines)
    assert right_choices(save(tmp_path, "a.jsonl", content))[0] == ["3.10", "2.50"]


def test_a_parquet_number_is_trained_with_the_digits_of_its_type(tmp_path):
    table = pa.table({"prompt": pa.array([3.1], pa.float32()), "answer": [Decimal("3.10")]})
    pq.write_table(table, tmp_path / "a.parquet")
    assert spelled(chats(tmp_path / "a.parquet")[0]["messages"]) == "user: 3.1 | assistant: 3.10"
