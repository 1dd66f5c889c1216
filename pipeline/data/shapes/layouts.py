"""Finds the shape of a file's records, and the columns of their parts. The first record decides for all."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from pipeline.data.shapes import chats, pairs, problems, tasks, texts
from pipeline.data.shapes.choices import ANSWERS, has_choices
from pipeline.data.shapes.columns import USUAL, Mapped, NoShapeError, Row
from pipeline.data.shapes.fields import Fields, parsed, plain_name
from pipeline.data.shapes.messages import as_messages, is_message

# Where a record has several prompts or answers, these belong together.
USUAL_PAIRS = [("instruction", "output"), ("instruction", "response"), ("prompt", "completion")]
USUAL_PAIRS += [("prompt", "response"), ("question", "answer"), ("question", "response"), ("query", "response")]
# Alone, such a column may as well hold a name.
SPEAKER_PAIRS = [("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("human", "bot")]
WRAPPERS = ("data", "train", "records", "rows", "items", "examples", "documents", "chats", "texts")
NO_WRAPPERS = {"test", "validation", "val", "valid", "dev", "parts"}
NO_WRAPPERS |= {name for part, names in USUAL.items() if part != "messages" for name in names}
TASK_PROMPTS = ("query", "question", "prompt", "context", "ctx", "instruction", "problem", "input")
MINIMAL_PAIRS = (("sentence_good", "sentence_bad"), ("good", "bad"))


@dataclass(frozen=True)
class Layout:
    shape: str
    adapter: Callable[[Row], Iterator[Any]]
    columns: Mapped


def _with(row: Row, **found: str) -> Mapped:
    return {part: (column,) for part, column in found.items()} | dict(row.mapped)


def _candidates(row: Row, part: str, usual: tuple[str, ...] | None = None) -> list[str]:
    return [row.mapped[part][0]] if part in row.mapped else row.free(usual or USUAL[part])


def _proposal(row: Row, *parts: str) -> dict[str, str]:
    """For each part a column of its usual name, or else those with the most text, in their order."""
    found = {part: names[0] for part in parts if (names := _candidates(row, part))}
    taken = {plain_name(column) for column in [*found.values(), *(c for cs in row.mapped.values() for c in cs)]}
    sizes = {column: size for column, size in _leaves(row.fields) if plain_name(column) not in taken}
    missing = [part for part in parts if part not in found]
    longest = sorted(sizes, key=lambda column: -sizes[column])[: len(missing)]
    found |= zip(missing, (column for column in sizes if column in longest), strict=False)
    return {part: found[part] for part in parts} if len(found) == len(parts) else {}


def _leaves(fields: Fields) -> Iterator[tuple[str, int]]:
    for column in fields:
        value = fields.peek(plain_name(column))
        if isinstance(value, dict):
            yield from ((f"{column}.{inner}", size) for inner, size in _leaves(Fields(value)))
        else:
            size = sum(map(len, texts.all_text(value)))
            is_label = plain_name(column).endswith("id") or not size or str(value).isdigit()
            yield column, 0 if is_label else size


def _only(row: Row, found: list[dict[str, str]]) -> dict[str, str]:
    keys = [plain_name(key) for key in row.fields]
    twice = [name for name in found[0].values() if keys.count(name) > 1 and not row.is_claimed(name)]
    if len(found) > 1 or twice:
        raise NoShapeError("more than one column could hold the data", found[0], ambiguous=True)
    return found[0]


def _prompts_and_answers(row: Row) -> list[dict[str, str]]:
    prompts = _candidates(row, "prompt")
    answers = _candidates(row, "answer")
    if "answer" not in row.mapped and has_choices(row):
        answers = answers or row.free(ANSWERS)[:1]
    both = [(prompt, answer) for prompt in prompts for answer in answers]
    found = [pair for pair in USUAL_PAIRS if pair in both] or [pair for pair in both if pair[0] != "input"] or both
    found = found or [pair for pair in SPEAKER_PAIRS if len(row.free(pair)) == len(pair)]
    return [{"prompt": prompt, "answer": answer} for prompt, answer in found]


def _message_columns(row: Row) -> list[str]:
    if "prompt" in row.mapped and "messages" not in row.mapped:
        return []
    return _candidates(row, "messages") or [name for name in row.free(("contents",)) if _holds_messages(row, name)]


def _holds_messages(row: Row, column: str) -> bool:
    value = row.fields.peek(plain_name(column))
    return isinstance(parsed(value), list) and as_messages(value) is not None


def _is_squad(row: Row) -> bool:
    inner = row.fields.peek("paragraphs")
    return "qas" in row.fields or (isinstance(inner, list) and any(isinstance(p, dict) and "qas" in p for p in inner))


def _chat_layout(row: Row) -> Layout | None:
    if names := _message_columns(row):
        found = _only(row, [{"messages": name} for name in names])
        return Layout("messages", chats.from_messages, _with(row, **found))
    if both := _prompts_and_answers(row):
        return Layout("prompt and answer", chats.from_prompt_and_answer, _with(row, **_only(row, both)))
    if "mapping" in row.fields and "current_node" in row.fields:
        return Layout("ChatGPT's export", chats.from_chatgpt_export, row.mapped)
    return Layout("SQuAD", chats.from_squad, row.mapped) if _is_squad(row) else None


def _chats(row: Row) -> Layout:
    if layout := _chat_layout(row):
        return layout
    listed = next((column for column in row.fields if _holds_messages(row, column)), None)
    proposal = {"messages": listed} if listed else _proposal(row, "prompt", "answer")
    raise NoShapeError("no chat format has these columns", proposal)


def _text(row: Row) -> Layout:
    names = _candidates(row, "text") if "text" in row.mapped or not row.mapped else []
    if not names:
        if layout := _chat_layout(row):
            return layout
        raise NoShapeError("cannot tell which column holds the text", _proposal(row, "text"))
    rivals = [] if row.mapped else [{"messages": name} for name in row.free(USUAL["messages"])]
    column = _only(row, [{"text": name} for name in names] + rivals)["text"]
    value = row.fields.peek(plain_name(column))
    if _holds_messages(row, column) and (isinstance(value, list) or plain_name(column) in USUAL["messages"]):
        return Layout("messages", chats.from_messages, {"messages": (column,)})
    return Layout("text", texts.from_text, _with(row, text=column))


def _preferences(row: Row) -> Layout:
    found = {side: names[0] for side in pairs.SIDES if (names := _candidates(row, side))}
    if len(found) < len(pairs.SIDES):
        proposal = _proposal(row, "prompt", *pairs.SIDES) or _proposal(row, *pairs.SIDES)
        raise NoShapeError("needs 'chosen' and 'rejected'", proposal)
    chosen = row.fields.peek(plain_name(found["chosen"]))
    if not (row.column("prompt") or row.column("messages") or as_messages(chosen) or pairs.transcript(chosen)):
        raise NoShapeError("has no prompt", _proposal(row, "prompt", *pairs.SIDES), ambiguous=True)
    return Layout("preference pair", pairs.from_pair, _with(row, **found))


def _task(row: Row) -> Layout:
    for good, bad in MINIMAL_PAIRS:
        if _candidates(row, "chosen", (good,)) and _candidates(row, "rejected", (bad,)):
            return Layout("minimal pair", tasks.from_minimal_pair, _with(row, chosen=good, rejected=bad))
    prompts = _candidates(row, "prompt", TASK_PROMPTS)
    answers = _candidates(row, "answer", (*ANSWERS, *USUAL["answer"]))
    if prompts and answers:
        return Layout("question", tasks.from_question, _with(row, prompt=prompts[0], answer=answers[0]))
    if _is_squad(row):
        return Layout("SQuAD", tasks.from_squad_questions, row.mapped)
    raise NoShapeError("is no benchmark item", _proposal(row, "prompt", "answer"))


def _problems(row: Row) -> Layout:
    if not _chat_layout(row) and (prompts := _candidates(row, "prompt")):
        layout = Layout("prompt", problems.from_prompt, _with(row, prompt=prompts[0]))
    else:
        layout = _chats(row)
    return Layout(layout.shape, partial(problems.with_record, layout.adapter), layout.columns)


CHAT_ROLES = ("chats", "problems")
FINDERS = {"chats": _chats, "problems": _problems, "preferences": _preferences, "task": _task}


def for_role(mapped: Mapped, role: str) -> Mapped:
    """The `text_column` of chats names their messages."""
    if role not in CHAT_ROLES or "text" not in mapped:
        return mapped
    return {"messages" if part == "text" else part: columns for part, columns in mapped.items()}


def find_layout(record: dict[str, Any], role: str, mapped: Mapped) -> Layout:
    row = Row(Fields(record), for_role(mapped, role))
    row.check_mapped("text", "messages", "prompt", "answer", "chosen", "rejected")
    return FINDERS.get(role, _text)(row)


def fits(record: dict[str, Any], role: str, mapped: Mapped) -> bool:
    """Whether some of its columns are known, if not which to take."""
    try:
        find_layout(record, role, mapped)
    except NoShapeError as error:
        return error.ambiguous
    return True


def wraps_records(key: str, first: Any, role: str, mapped: Mapped) -> bool:
    """Whether the list under this key, which starts with `first`, holds a file's records."""
    name = plain_name(key)
    if is_message(first) or name in NO_WRAPPERS or Row(Fields({}), mapped).is_claimed(name):
        return False
    return name in WRAPPERS or (isinstance(first, dict) and fits(first, role, mapped))
