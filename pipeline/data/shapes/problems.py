"""Problems: chats whose last answer may be missing, each with its whole record for the rewards."""

from collections.abc import Callable, Iterator
from typing import Any

from pipeline.data.shapes.chats import answer_turns, finished, prompt_turns
from pipeline.data.shapes.choices import alternatives
from pipeline.data.shapes.columns import Row
from pipeline.data.shapes.fields import plain_name
from pipeline.tokenization.chat import Chat, body


def from_prompt(row: Row) -> Iterator[Chat]:
    """Later records may have the answer that the first one lacks."""
    row.require("prompt")
    column = row.column("answer")
    answer = answer_turns(row, row.take("answer"), column) if column else []
    yield finished(row, prompt_turns(row) + answer)


def with_record(adapter: Callable[[Row], Iterator[Any]], row: Row) -> Iterator[dict[str, Any]]:
    record = {key.strip(): row.fields.peek(plain_name(key)) for key in row.fields}
    further: dict[str, Any] = {"record": record}
    if row.column("answer") == "answers" and (others := alternatives(row.take("answer"), row.fields, "answers")[1:]):
        further["also_right"] = others
    return (chat | further for chat in adapter(row))


def split_answer(stored: dict[str, Any]) -> tuple[Chat, str | None]:
    """The chat up to its last answer, and that answer."""
    messages = list(stored["messages"])
    answer = "".join(body(messages.pop())) if messages[-1]["role"] == "assistant" else ""
    chat = Chat(messages=messages, tools=stored["tools"]) if "tools" in stored else Chat(messages=messages)
    return chat, answer if answer.strip() else None
