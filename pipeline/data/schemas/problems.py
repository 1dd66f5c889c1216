"""Reads RL problems: chats whose last answer may be missing. Each keeps its whole record for the reward functions."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from pipeline.data.schemas.chats import answer_turns, build_chat, prompt_turns
from pipeline.data.schemas.choices import accepted_answers, read_choices
from pipeline.data.schemas.columns import Row
from pipeline.data.schemas.fields import normalize_key
from pipeline.data.schemas.messages import as_messages
from pipeline.tokenization.chat import Chat, message_pieces

WRITTEN_OUT = ("response", "output", "completion", "solution")
"""A list in one of these columns holds the lines of one answer. In any other, each entry is an accepted answer."""
_WORKED_ANSWER = re.compile("answer|solution|response|output|completion|rationale|reasoning|explanation", re.IGNORECASE)


def from_prompt(row: Row) -> Iterator[Chat]:
    """For a file whose first record has no answer. Later records may still have one."""
    row.require("prompt")
    column = row.column("answer")
    answer = answer_turns(row, row.take("answer"), column) if column else []
    yield build_chat(row, prompt_turns(row) + answer)


def _right_answers(row: Row) -> list[str]:
    """The accepted answers. It is empty if the chat's last turn is the only one."""
    column = row.column("answer")
    if column is None or column in WRITTEN_OUT or read_choices(row):
        return []
    value = row.take("answer")
    if as_messages(value) or (isinstance(value, list) and any(isinstance(v, dict) and "type" in v for v in value)):
        return []
    return accepted_answers(value, row.fields, column, is_table=row.conventions.is_table)


def with_record(adapter: Callable[[Row], Iterator[Any]], row: Row) -> Iterator[dict[str, Any]]:
    record = {key.strip(): row.fields.peek(normalize_key(key)) for key in row.fields}
    for chat in adapter(row):
        problem = chat | {"record": record}
        messages = problem["messages"]
        roles = [message["role"] for message in messages[-2:]]
        if roles == ["assistant", "assistant"] and "answer" in row.mapped:
            del messages[-2]  # The chat's own worked answer, which the model must not see.
        if roles[-1:] == ["assistant"] and (answers := _right_answers(row)):
            messages[-1]["content"] = answers[0]
            if answers[1:]:
                problem["also_right"] = answers[1:]
        yield problem


def may_belong_to_prompt(column: str, value: Any) -> bool:
    """Whether an unused column holds a sentence, and is not named like a worked solution."""
    words = value.split() if isinstance(value, str) else []
    is_sentence = len(words) > 7 or (len(words) > 3 and words[-1].endswith((".", "?", "!")))
    return is_sentence and not _WORKED_ANSWER.search(column)


def split_answer(problem: dict[str, Any]) -> tuple[Chat, str | None]:
    """Splits a stored problem into the chat before its last answer, and that answer."""
    messages = list(problem["messages"])
    answer = "".join(message_pieces(messages.pop())) if messages[-1]["role"] == "assistant" else ""
    chat = Chat(messages=messages, tools=problem["tools"]) if "tools" in problem else Chat(messages=messages)
    return chat, answer if answer.strip() else None
