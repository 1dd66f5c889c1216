"""Detects the schema of a file's records, and which columns it uses. The first record decides for the whole file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from pipeline.data.records import TEXT_SCHEMAS
from pipeline.data.schemas import chats, pairs, problems, tasks, texts
from pipeline.data.schemas.choices import ANSWERS, has_choices
from pipeline.data.schemas.columns import STANDARD_COLUMNS, ColumnMap, Row, UnknownSchemaError
from pipeline.data.schemas.fields import Fields, has_content, normalize_key, parsed
from pipeline.data.schemas.messages import as_messages, is_exchange, is_message
from pipeline.data.schemas.proposals import propose

# Where a record has several prompts or answers, these belong together.
USUAL_PAIRS = [("instruction", "output"), ("instruction", "response"), ("prompt", "completion")]
USUAL_PAIRS += [("prompt", "response"), ("question", "answer"), ("question", "response"), ("query", "response")]
# These count only in pairs, since a column `user` alone could hold a user's name.
SPEAKER_PAIRS = [("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("human", "bot")]
WRAPPERS = ("data", "train", "records", "rows", "items", "examples", "documents", "chats", "texts")
NO_WRAPPERS = {"test", "validation", "val", "valid", "dev", "parts"}
NO_WRAPPERS |= {name for part, names in STANDARD_COLUMNS.items() if part != "messages" for name in names}
TASK_PROMPTS = ("query", "question", "prompt", "context", "ctx", "instruction", "problem", "input")
# Beside a worked solution, the first of these with content has the answer to check. verl keeps it in `reward_model`.
FINAL_ANSWERS = ["final_answer", "final answer", "finalanswer", "reward_model.ground_truth", "ground_truth"]
FINAL_ANSWERS += ["expected_answer", "gold_answer", "golden_answers", "correct_answer", "short_answer"]
FINAL_ANSWERS += ["answer", "answers", "possible_answers"]
MINIMAL_PAIRS = (("sentence_good", "sentence_bad"), ("good", "bad"))


@dataclass(frozen=True)
class RecordSchema:
    name: str
    adapter: Callable[[Row], Iterator[Any]]
    """Turns a record into its examples."""
    columns: ColumnMap


def _with(row: Row, **found: str) -> ColumnMap:
    return {part: (column,) for part, column in found.items()} | dict(row.mapped)


def _with_final_answer(row: Row) -> Row:
    """Prefers a column such as `final_answer` to a worked solution, for the roles that check answers."""
    present = [name for name in FINAL_ANSWERS if row.fields.has(name) and not row.is_claimed(name)]
    if "answer" in row.mapped or has_choices(row) or not present:
        return row
    final = max(present, key=lambda name: has_content(row.fields.follow(name)))
    return Row(row.fields, {**row.mapped, "answer": (final,)})


def _only(row: Row, found: list[dict[str, str]]) -> dict[str, str]:
    """The one way to assign the columns. Raises if there are several."""
    keys = [normalize_key(key) for key in row.fields]
    twice = [name for name in found[0].values() if keys.count(name) > 1 and not row.is_claimed(name)]
    if len(found) > 1 or twice:
        raise UnknownSchemaError("more than one column could hold the data", found[0], ambiguous=True)
    return found[0]


def _prompts_and_answers(row: Row) -> list[dict[str, str]]:
    prompts = row.candidates("prompt")
    answers = row.candidates("answer")
    if "answer" not in row.mapped and has_choices(row):
        answers = answers or row.unclaimed(ANSWERS)[:1]
    both = [(prompt, answer) for prompt in prompts for answer in answers]
    found = [pair for pair in USUAL_PAIRS if pair in both] or [pair for pair in both if pair[0] != "input"] or both
    found = found or [pair for pair in SPEAKER_PAIRS if len(row.unclaimed(pair)) == len(pair)]
    return [{"prompt": prompt, "answer": answer} for prompt, answer in found]


def _message_columns(row: Row) -> list[str]:
    if "prompt" in row.mapped and "messages" not in row.mapped:
        return []
    if names := row.candidates("messages"):
        return names
    if row.unclaimed(("contents",)) and _holds_messages(row, "contents"):
        return ["contents"]
    turns = parsed(row.fields.peek("data"))  # UltraChat's form.
    are_texts = isinstance(turns, list) and len(turns) > 1 and all(isinstance(turn, str) for turn in turns)
    return ["data"] if are_texts and not row.column("prompt") else []


def _holds_messages(row: Row, column: str) -> bool:
    entries = parsed(row.fields.peek(normalize_key(column)))
    return isinstance(entries, list) and any(is_message(entry) or is_exchange(entry) for entry in entries)


def _is_squad(row: Row) -> bool:
    inner = row.fields.peek("paragraphs")
    return "qas" in row.fields or (isinstance(inner, list) and any(isinstance(p, dict) and "qas" in p for p in inner))


def _chat_schema(row: Row) -> RecordSchema | None:
    if names := _message_columns(row):
        found = _only(row, [{"messages": name} for name in names])
        return RecordSchema("messages", chats.from_messages, _with(row, **found))
    if both := _prompts_and_answers(row):
        return RecordSchema("prompt and answer", chats.from_prompt_and_answer, _with(row, **_only(row, both)))
    if "mapping" in row.fields and "current_node" in row.fields:
        return RecordSchema("ChatGPT's export", chats.from_chatgpt_export, row.mapped)
    return RecordSchema("SQuAD", chats.from_squad, row.mapped) if _is_squad(row) else None


def _chats(row: Row) -> RecordSchema:
    if schema := _chat_schema(row):
        return schema
    listed = next((column for column in row.fields if _holds_messages(row, column)), None)
    proposal = {"messages": listed} if listed else propose(row, "prompt", "answer")
    raise UnknownSchemaError("no chat format has these columns", proposal)


def _text(row: Row) -> RecordSchema:
    names = row.candidates("text") if "text" in row.mapped or not row.mapped else []
    if not names:
        if schema := _chat_schema(row):
            return schema
        raise UnknownSchemaError("cannot tell which column holds the text", propose(row, "text"))
    rivals = [] if row.mapped else [{"messages": name} for name in row.unclaimed(STANDARD_COLUMNS["messages"])]
    column = _only(row, [{"text": name} for name in names] + rivals)["text"]
    value = row.fields.peek(normalize_key(column))
    if _holds_messages(row, column) and (
        isinstance(value, list) or normalize_key(column) in STANDARD_COLUMNS["messages"]
    ):
        return RecordSchema("messages", chats.from_messages, {"messages": (column,)})
    return RecordSchema("text", texts.from_text, _with(row, text=column))


def _preferences(row: Row) -> RecordSchema:
    found = {side: names[0] for side in pairs.SIDES if (names := row.candidates(side))}
    if list(found) == ["rejected"] and (usual := row.candidates("answer") or row.candidates("messages")):
        found["chosen"] = usual[0]  # ms-swift adds the rejected answer to an ordinary chat.
    if len(found) < len(pairs.SIDES):
        proposal = propose(row, "prompt", *pairs.SIDES) or propose(row, *pairs.SIDES)
        raise UnknownSchemaError("needs 'chosen' and 'rejected'", proposal)
    chosen = row.fields.peek(normalize_key(found["chosen"]))
    if not (row.column("prompt") or row.column("messages") or as_messages(chosen) or pairs.transcript(chosen)):
        raise UnknownSchemaError("has no prompt", propose(row, "prompt", *pairs.SIDES), ambiguous=True)
    return RecordSchema("preference pair", pairs.from_pair, _with(row, **found))


def _task(row: Row) -> RecordSchema:
    for good, bad in MINIMAL_PAIRS:
        if row.candidates("chosen", (good,)) and row.candidates("rejected", (bad,)):
            return RecordSchema("minimal pair", tasks.from_minimal_pair, _with(row, chosen=good, rejected=bad))
    if not row.unclaimed(("gold",)):
        row = _with_final_answer(row)
    prompts = row.candidates("prompt", TASK_PROMPTS)
    answers = row.candidates("answer", (*ANSWERS, *STANDARD_COLUMNS["answer"]))
    if prompts and answers:
        return RecordSchema("question", tasks.from_question, _with(row, prompt=prompts[0], answer=answers[0]))
    if _is_squad(row):
        return RecordSchema("SQuAD", tasks.from_squad_questions, row.mapped)
    raise UnknownSchemaError("does not have the columns of a benchmark item", propose(row, "prompt", "answer"))


def _problems(row: Row) -> RecordSchema:
    row = _with_final_answer(row)
    if not _chat_schema(row) and (prompts := row.candidates("prompt")):
        schema = RecordSchema("prompt", problems.from_prompt, _with(row, prompt=prompts[0]))
    else:
        schema = _chats(row)
    return RecordSchema(schema.name, partial(problems.with_record, schema.adapter), schema.columns)


def _prompts(row: Row) -> RecordSchema:
    """Without a column of a usual name, the prompt may be in one that is named like a text."""
    if names := _message_columns(row):
        return RecordSchema("messages", chats.from_request, _with(row, messages=names[0]))
    usual = [found["prompt"] for found in _prompts_and_answers(row)]
    if names := usual or row.candidates("prompt") or row.candidates("text"):
        return RecordSchema("prompt", chats.from_request, _with(row, prompt=names[0]))
    raise UnknownSchemaError("cannot tell which column holds the input")


MESSAGE_LIST_SCHEMAS = ("chats", "problems", "prompts")
"""The target schemas for which a bare list, or the source's `text_column`, holds messages."""
_DETECTORS = {"chats": _chats, "problems": _problems, "preferences": _preferences, "task": _task, "prompts": _prompts}


def with_messages_column(mapped: ColumnMap, target_schema: str) -> ColumnMap:
    """For chats, the source's `text_column` names the column of the messages."""
    if target_schema not in MESSAGE_LIST_SCHEMAS or "text" not in mapped:
        return mapped
    return {"messages" if part == "text" else part: columns for part, columns in mapped.items()}


def detect_schema(record: dict[str, Any], target_schema: str, mapped: ColumnMap) -> RecordSchema:
    row = Row(Fields(record), with_messages_column(mapped, target_schema))
    row.check_mapped("text", "messages", "prompt", "answer", "chosen", "rejected")
    return _DETECTORS.get(target_schema, _text)(row)


def fits(record: dict[str, Any], target_schema: str, mapped: ColumnMap) -> bool:
    """Whether a record has known columns, even if it is unclear which of them to use."""
    try:
        detect_schema(record, target_schema, mapped)
    except UnknownSchemaError as error:
        return error.ambiguous
    return True


def wraps_records(key: str, first: Any, target_schema: str, mapped: ColumnMap) -> bool:
    """Whether the list under this key of a JSON file holds the file's records. `first` is its first item."""
    name = normalize_key(key)
    if is_message(first) or name in NO_WRAPPERS or Row(Fields({}), mapped).is_claimed(name):
        return False
    if target_schema not in TEXT_SCHEMAS and isinstance(first, str):
        return False
    return name in WRAPPERS or (isinstance(first, dict) and fits(first, target_schema, mapped))
