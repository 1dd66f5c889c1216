"""Reads preference records: a prompt with a `chosen` and a `rejected` answer, as text or as messages."""

from typing import Any

from pipeline.data.reading.layouts import MESSAGE_COLUMNS, Layout, are_messages, columns_of, is_json
from pipeline.data.reading.messages import chat_of, from_json
from pipeline.data.reading.records import MalformedError
from pipeline.tokenization.chat import Chat, Message, is_trained

PROMPT_COLUMNS = ("prompt", "instruction", "question", "query", *MESSAGE_COLUMNS, "input")
SIDES = ("chosen", "rejected")


def _cell(value: Any) -> Any:
    """A table holds messages as JSON text, and ShareGPT's form has one message instead of a list."""
    if is_json(value):
        try:
            parsed = from_json(value, "a cell")
        except MalformedError:
            return value
        speaks = are_messages(parsed) and {"role", "from"} & set(parsed[0])
        return parsed if speaks else value
    return [value] if isinstance(value, dict) else value


def _whole_chat(fields: dict[str, Any], side: str) -> Chat:
    answer = fields[side]
    if are_messages(answer):
        chat = chat_of(answer, fields.get("system"), fields.get("tools"))
        if any(message["role"] == "user" for message in chat["messages"]):
            return chat  # It holds its own prompt.
    prompt = next((column for column in PROMPT_COLUMNS if column in fields), None)
    if prompt is None:
        raise MalformedError(f"has no prompt: none of {', '.join(PROMPT_COLUMNS)}, and no user's message in '{side}'")
    return Layout((prompt, side)).chat(fields)


def pair_of(record: Any) -> dict[str, Any] | None:
    """The chosen chat, with the other one's messages as `rejected`. None where an answer or the prompt is blank.

    Only what follows the shared turns is trained.
    """
    fields = {name: _cell(value) for name, value in columns_of(record).items()} if isinstance(record, dict) else {}
    if not set(SIDES) <= set(fields):
        raise MalformedError(f"needs 'chosen' and 'rejected'. Its keys are: {', '.join(fields) or '(none)'}")
    chosen, rejected = (_whole_chat(fields, side) for side in SIDES)
    sides: tuple[list[Message], ...] = chosen["messages"], rejected["messages"]
    for first, second in zip(sides[0][:-1], sides[1][:-1], strict=False):
        if first != second:
            break
        if first["role"] == "assistant":
            first["weight"] = second["weight"] = 0
    asked = [next((m["content"].strip() for m in side if m["role"] == "user"), "") for side in sides]
    if asked[0] != asked[1]:
        raise MalformedError("'chosen' and 'rejected' answer different prompts")
    complete = asked[0] and all(any(map(is_trained, side)) for side in sides)
    return {**chosen, "rejected": sides[1]} if complete else None
