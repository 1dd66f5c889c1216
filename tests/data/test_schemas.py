"""Records of every shape. `misread/` holds small files in the shapes of real ones."""

import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.errors import UserError
from tests.data.sources import chats, example, ingest, read, save, texts
from tests.projects import write_jsonl

FILES = Path(__file__).with_name("misread")
SUM = "What is 1 plus 1?"
ADDS = 'assistant: add({"a": 1})'
RETRY = f"user: {SUM} | (assistant): WRONG ANSWER | user: Try again. | assistant: It is 2."
PLAIN = f"user: {SUM} | assistant: It is 2."


def spelled(messages):
    """A turn that isn't trained has its role in brackets."""
    turns = []
    for message in messages:
        calls = "".join(f"{call['name']}({call['arguments']})" for call in message.get("tool_calls", []))
        role = f"({message['role']})" if message.get("weight") == 0 else message["role"]
        turns.append(f"{role}: {message['content']}{calls}")
    return " | ".join(turns)


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "kto-label.jsonl": "user: What is 2 plus 1? | assistant: It is 3.",
        "turn-loss.jsonl": RETRY,
        "turn-train.jsonl": RETRY,
        "prompt-completion-history.jsonl": RETRY,
        "passage.jsonl": "user: Box 1 holds a key.\n\nWhat is in box 1? | assistant: A key.",
        "squad-flat.jsonl": "user: Box 1 holds a key.\n\nWhat is in box 1? | assistant: a key",
        "choices.jsonl": "user: Which is 1 plus 1?\nA. 1\nB. 2\nC. 3 | assistant: 2",
        "abcd.csv": "user: Capital of France?\nA. Rome\nB. Paris\nC. Oslo\nD. Bern | assistant: Paris",
        "messages-plus-response.jsonl": f"user: Hello. | assistant: Hello! | {PLAIN}",
        "tools-in-system.jsonl": f"user: {SUM} | {ADDS} | tool: 2 | assistant: It is 2.",
        "swift-roles.jsonl": f"user: {SUM} | {ADDS} | tool: 2 | assistant: It is 2.",
        "call-args.jsonl": f'user: {SUM} | assistant: add({{"a": 1, "b": 1}}) | tool: 2 | assistant: It is 2.',
        "call-empty-string.jsonl": "user: What time is it in room 1? | assistant: now({})"
        " | tool: noon | assistant: Noon.",
        "call-order.jsonl": 'user: Weather in towns A1 and B1? | assistant: weather({"town":"A"})weather({"town":"B"})'
        " | tool: sun | tool: rain | assistant: Sun in A, rain in B.",
        "anthropic-tool-use.jsonl": f'system: Use tools. | user: {SUM} | assistant: Adding.add({{"a": 1}}) | tool: 2'
        " | assistant: It is 2.",
        "list-answer.jsonl": "user: Name three colours for room 1. | assistant: red\ngreen\nblue",
        "object-answer.jsonl": 'user: Extract the count.\n\nI have 1 pears. | assistant: {"fruit": "pear", "count": 1}',
        "gemini.jsonl": f"system: Be brief. | {PLAIN}",
        **dict.fromkeys(("nan.jsonl", "json-cells.csv", "prompt-output.jsonl", "parts-value.jsonl"), PLAIN),
        "chatgpt-export.json": PLAIN,
    }.items(),
)
def test_a_chat_of_each_shape_is_read_rightly(name, expected):
    assert spelled(chats(FILES / name)[0]["messages"]) == expected


@pytest.mark.parametrize(
    ("name", "before", "rejected"),
    [
        ("python-repr-pairs.csv", f"user: {SUM}", "No idea."),
        ("hh.jsonl", f"user: {SUM}", "No idea."),
        ("openai-dpo.jsonl", f"user: {SUM}", "No."),
        ("dpo-both.jsonl", f"system: Use digits. | user: Hi. | (assistant): Hello. | user: {SUM}", "No."),
        (
            "dpo-multiturn-completion.jsonl",
            f"system: Use digits. | user: {SUM} | (assistant): Plus one? | user: Yes.",
            "No idea.",
        ),
    ],
)
def test_the_prompt_and_its_history_precede_both_answers(name, before, rejected):
    pair = json.loads(texts(FILES / name, role="preferences")[0])
    assert spelled(pair["messages"]) == f"{before} | assistant: It is 2."
    assert spelled(pair["rejected"]) == f"{before} | assistant: {rejected}"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("task-context.jsonl", {"question": "Box 1 holds a key.\n\nWhat is in box 1?", "answer": 0}),
        ("abcd.csv", {"kind": "choices", "choices": ["Rome", "Paris", "Oslo", "Bern"], "answer": 1}),
        ("task-several-answers.jsonl", {"answers": ["Shakespeare", "William Shakespeare"]}),
    ],
)
def test_a_benchmark_item_has_its_context_its_choices_and_all_its_answers(name, expected):
    assert expected.items() <= json.loads(texts(FILES / name, role="task")[0]).items()


def test_texts_of_odd_files():
    assert texts(FILES / "wrapper-desc.json") == texts(FILES / "ragged.csv") == ["one", "two"]
    assert ingest(FILES / "wrapper-desc.json")[1]["unused_keys"] == {"content": 1}
    assert "varmış" in texts(FILES / "turkish-cp1254.txt")[0]
    assert "měl tři" in texts(FILES / "czech-cp1250.txt")[0]


def test_tools_reasoning_and_rejected_answers_are_kept_or_counted():
    assert chats(FILES / "tools-in-system.jsonl")[0]["tools"][0]["function"]["description"] == "Adds."
    assert ingest(FILES / "kto-label.jsonl", role="chats")[1]["dropped"] == {"labelled false": 3}
    for name, key in (("thinking-key.jsonl", "thinking"), ("reasoning-key.jsonl", "reasoning_content")):
        assert ingest(FILES / name, role="chats")[1]["unused_keys"] == {f"messages.{key}": 6}
        documents, counts = ingest(FILES / name, role="chats", include_reasoning=True)
        assert json.loads(documents[0].text)["messages"][1]["reasoning"] == "Count on by one."
        assert "unused_keys" not in counts


@pytest.mark.parametrize(
    ("name", "role", "warning"),
    [
        ("rendered-pair.jsonl", "chats", r"6 records hold the markers .*<\|im_start\|>"),
        ("rendered.jsonl", "text", r"6 records hold the markers .*<\|im_start\|>"),
        ("folder-with-splits", "chats", r"\(test.jsonl, valid.jsonl\).* exclude.* data.chat_validation"),
        ("folder-with-readme", "chats", r"not used: category \(6\)"),
    ],
)
def test_what_can_hardly_be_meant_gets_one_warning(name, role, warning):
    (found,) = read(FILES / name, role=role)[2].warnings(role)
    assert re.search(warning, found)


def test_other_branches_of_an_export_are_named_and_not_trained(tmp_path):
    (record, *_) = json.loads((FILES / "chatgpt-export.json").read_text())
    record["mapping"]["d"] = json.loads(json.dumps(record["mapping"]["c"]).replace("It is 2.", "Regenerated"))
    documents, counts = ingest(write_jsonl(tmp_path / "a.jsonl", [record] * 2), role="chats")
    assert spelled(json.loads(documents[0].text)["messages"]) == PLAIN
    assert counts["unused_keys"]["mapping.(other branches)"] == 2


def test_a_call_without_a_reply_comes_after_those_that_have_one():
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in "ab"]
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": calls}]
    chat = example({"messages": [*messages, {"role": "tool", "tool_call_id": "b", "content": "for b"}]}, "chats")
    assert spelled(chat["messages"]) == "user: Go | assistant: b({})a({}) | tool: for b"


def pasted(message):
    return yaml.safe_load(re.search(r"columns: \{.*\}", message)[0])


TURNS = [{"role": "user", "content": "Asked"}, {"role": "assistant", "content": "Said"}]


@pytest.mark.parametrize(
    ("role", "record"),
    [
        ("chats", {"id": "row-0000000001", "Context": "Asked", "Response": "Said"}),
        ("chats", {"instruction": "Asked", "response": "Said", "prompt": "### Asked"}),
        ("chats", {"no": "Asked", "the reply, {really}: #1": "Said"}),
        ("chats", {"n": 1, "data": {"q": "Asked", "a": "Said"}}),
        ("chats", {"dialogue": TURNS}),
        ("chats", {"messages": TURNS, "conversation": TURNS}),
        ("text", {"id": 1, "Abstract": "Asked and Said"}),
        ("text", {"text": "Asked and Said", "content": "b"}),
        ("preferences", {"q": "Asked", "better": "Said", "worse": "No"}),
        ("preferences", {"q": "Asked", "chosen": "Said", "rejected": "No"}),
        ("task", {"q": "Asked", "a": "Said"}),
    ],
)
def test_the_columns_that_an_error_proposes_work(tmp_path, role, record):
    path = write_jsonl(tmp_path / "a.jsonl", [record] * 2)
    with pytest.raises(UserError, match=f"a.jsonl:1: .*Its columns are: {re.escape(', '.join(record))}") as error:
        texts(path, role=role)
    assert re.search("Asked.*Said", texts(path, role=role, **pasted(str(error.value)))[0])


@pytest.mark.parametrize("name", ["own-columns.csv", "two-pairs.jsonl"])
def test_own_columns_are_read_by_the_line_that_is_printed(name):
    with pytest.raises(UserError) as error:
        chats(FILES / name)
    assert spelled(chats(FILES / name, **pasted(str(error.value)))[0]["messages"]) == PLAIN


def test_every_part_of_a_chat_can_have_any_name(tmp_path):
    record = {"a": "S", "b": "C", "c": "Q", "d": "R", "e": "B", "f": '[{"name": "t"}]', "g": "x", "h": "y"}
    columns = dict(zip(("system", "context", "prompt", "reasoning", "answer", "tools"), "abcdef", strict=True))
    (chat,) = chats(write_jsonl(tmp_path / "a.jsonl", [record]), columns=columns | {"choices": ["g", "h"]})
    assert spelled(chat["messages"]) == "system: S | user: C\n\nQ\nA. x\nB. y | assistant: y"
    assert (chat["messages"][-1]["reasoning"], chat["tools"]) == ("R", [{"name": "t"}])


@pytest.mark.parametrize("part", ["answer", "context", "system", "tools"])
def test_a_misspelt_column_is_refused(tmp_path, part):
    with pytest.raises(UserError, match=r"has no column 'nottes'. Did you mean 'notes'"):
        chats(save(tmp_path, "a.csv", "prompt,answer,notes\na,b,c"), columns={part: "nottes"})


def test_a_named_column_may_be_missing_from_some_records(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "b", "title": "B"}])
    assert texts(path, **pasted(read(path)[2].warnings("text")[0])) == ["a", "B\n\nb"]


@pytest.mark.parametrize(
    ("title", "settings", "warns"),
    [("Alice", {}, False), ("A summary. " * 9, {}, True), ("A summary. " * 9, {"text_column": "text"}, False)],
)
def test_an_unused_key_is_a_warning_only_if_it_holds_much_text_that_nobody_chose_to_leave(
    tmp_path, title, settings, warns
):
    stats = read(write_jsonl(tmp_path / "a.jsonl", [{"book": title, "text": "Some words. " * 9}] * 3), **settings)[2]
    said = stats.warnings("text") if warns else stats.notes()
    assert "not used: book (3)" in said[0]
    assert len(stats.warnings("text") + stats.notes()) == 1


@pytest.mark.parametrize(
    ("role", "record"),
    [
        ("chats", {"id": "chat-1", "messages": TURNS}),
        ("preferences", {"instruction": "Q", "output": "Third", "chosen": "a", "rejected": "b"}),
        ("task", {"sentence_good": "a", "sentence_bad": "b", "field": "syntax"}),
    ],
)
def test_a_key_that_could_never_help_is_named_without_a_warning(tmp_path, role, record):
    stats = read(write_jsonl(tmp_path / "a.jsonl", [record]), role=role)[2]
    assert (len(stats.notes()), stats.warnings(role)) == (1, [])


def role_of(path):
    if path.stem.startswith("task"):
        return "task"
    return "preferences" if re.search("dpo|hh", path.stem) else "validation" if path.stem == "rendered" else "chats"


SQUAD = {"paragraphs": [{"context": "C", "qas": [{"question": "Q", "answers": [{"text": "A", "answer_start": 0}]}]}]}
SHAPES = [
    (role_of(path), json.loads(path.read_text().splitlines()[1 if "kto" in path.stem else 0]))
    for path in sorted(FILES.glob("*.jsonl"))
    if path.stem != "two-pairs"
]
SHAPES += [("chats", json.loads((FILES / "chatgpt-export.json").read_text())[0]), ("chats", SQUAD), ("task", SQUAD)]
SHAPES += [("validation", record) for role, record in SHAPES if role == "chats"]
SHAPES += [("preferences", {"chosen": TURNS, "rejected": [TURNS[0], TURNS[1] | {"content": "No"}]})]


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(item)


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=2)
@given(st.text("xyzé _", min_size=3).filter(str.strip), st.booleans())
def test_an_unknown_key_anywhere_is_in_the_result_or_is_named(tmp_path_factory, shape, key, nested):
    role, record = shape
    for place in range(len(list(objects_in(record)))):
        changed = json.loads(json.dumps(record))
        target = list(objects_in(changed))[place]
        target[key] = {"inner": ["SECRET"]} if nested else "SECRET"
        documents, counts = ingest(write_jsonl(tmp_path_factory.getbasetemp() / "key.jsonl", [changed] * 2), role=role)
        named = [count for name, count in counts.get("unused_keys", {}).items() if name.endswith((key, "branches)"))]
        assert "SECRET" in documents[0].text or named == [2]


@pytest.mark.parametrize(("role", "record"), SHAPES)
def test_the_way_to_use_a_column_that_a_warning_gives_works(tmp_path, role, record):
    path = write_jsonl(tmp_path / "a.jsonl", [record | {"My notes": "SECRET, and longer than the rest"}] * 2)
    documents, _, stats = read(path, role=role)
    after = texts(path, role=role, **pasted(stats.warnings(role)[0]))[0]
    assert "SECRET" in after
    assert set(re.findall(r"[A-Z]\w+", documents[0].text)) <= set(re.findall(r"[A-Z]\w+", after))


@pytest.mark.parametrize(("name", "count"), [("squad-form.json", 1190), ("fairytale-questions.jsonl", 1025)])
def test_real_questions_follow_their_contexts(real_data, name, count):
    path = real_data / "chats" / name
    first = json.loads(path.read_text() if name.endswith("json") else path.read_text().partition("\n")[0])
    context = (first["data"][0]["paragraphs"][0] if "data" in first else first)["context"]
    found = chats(path)
    assert len(found) == count
    assert found[0]["messages"][0]["content"].startswith(f"{context}\n\n")
