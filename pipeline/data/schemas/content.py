"""Reads a message's content: a string, or the parts that OpenAI, Anthropic, Gemini and ChatGPT's export write."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from pipeline.data.schemas.fields import Fields, as_written, describe_type, has_content, parse_structure, parsed
from pipeline.errors import MalformedError

PART_KEYS = {"type", "text", "content_type", "functionCall", "function_call", "functionResponse", "function_response"}
PART_KEYS |= {"inlineData", "inline_data", "fileData", "file_data"}
TEXT_PARTS = (None, "text", "input_text", "output_text", "multimodal_text", "code", "execution_output")


class Call(NamedTuple):
    name: str
    arguments: str
    """As JSON text."""
    id: str | None


class Reply(NamedTuple):
    text: str
    to: str | None
    """The id or the name of the tool call that it answers."""


@dataclass
class Content:
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)


def joined(texts: list[str]) -> str:
    """Joins texts, with a line break wherever two have no white space between them."""
    pieces: list[str] = []
    for text in filter(None, texts):
        if pieces and not (pieces[-1][-1].isspace() or text[0].isspace()):
            pieces.append("\n")
        pieces.append(text)
    return "".join(pieces)


def text_of(value: Any, what: str) -> str:
    """A value as text. A list of strings gives its lines, and a number, an object or any other list its JSON.

    `what` names the value in an error.
    """
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, list) and all(isinstance(item, str) or not has_content(item) for item in value):
        return joined([item for item in value if isinstance(item, str)])
    if value is None or value != value:
        return ""
    if isinstance(value, dict | list | int | float | Decimal):
        return as_written(value)
    raise MalformedError(f"{what} is {describe_type(value)}, not text")


def optional_text(value: Any) -> str | None:
    return str(value) if has_content(value) else None


def _arguments(value: Any) -> str:
    """A tool call's arguments as JSON text. Arguments that are JSON text already keep their spelling."""
    if not has_content(value) and not isinstance(value, dict):
        return "{}"
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            json.loads(value)
            return value
    return as_written(parsed(value))


def read_call(outer: Fields, what: str) -> Call:
    outer.take("type")
    outer.take("index")
    function = outer.take("function") if isinstance(outer.peek("function"), dict) else None
    call = outer.inner(function, "function") if function else outer
    name = call.take("name")
    if not isinstance(name, str):
        raise MalformedError(f"{what} has a tool call without a name")
    arguments = call.take("arguments", "args", "input", "parameters")
    return Call(name, _arguments(arguments), optional_text(outer.take("id", "call_id")))


def read_calls(value: Any, owner: Fields, key: str, what: str) -> list[Call]:
    calls = parse_structure(value, f"the tool call of {what}") or []
    found = []
    for call in map(parsed, calls if isinstance(calls, list) else [calls]):
        if not isinstance(call, dict):
            raise MalformedError(f"{what} has a tool call without a name")
        found.append(read_call(owner.inner(call, key), what))
    return found


def _read_part(part: Fields, content: Content, what: str) -> None:
    kind = part.take("type", "content_type")
    if kind in ("tool_use", "tool_call", "function_call"):
        content.calls.append(read_call(part, what))
    elif key := part.first(("functioncall", "function_call")):
        content.calls += read_calls(part.take(key), part, key, what)
    elif kind == "tool_result":
        text = joined(read_content(part.take("content"), part, "content", what).texts)
        content.replies.append(Reply(text, optional_text(part.take("tool_use_id"))))
    elif (key := part.first(("functionresponse", "function_response"))) and isinstance(part.peek(key), dict):
        reply = part.inner(part.take(key), key)
        name = reply.take("name")
        content.replies.append(Reply(text_of(reply.take("response"), what), optional_text(reply.take("id") or name)))
    elif kind in ("thinking", "reasoning") or part.take("thought") is True:
        content.reasoning.append(text_of(part.take_reasoning("thinking", "reasoning", "text"), what))
    elif kind in TEXT_PARTS and (key := part.first(("text", "value", "content", "parts"))):
        _read_into(content, part.take(key), part, key, what)
    else:
        found = f"of type '{kind}'" if kind else f"with the keys {', '.join(part)}"
        raise MalformedError(f"{what} has a part {found}, and only text can be trained")


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and not PART_KEYS.isdisjoint(value)


def _read_into(content: Content, value: Any, owner: Fields, key: str, what: str) -> None:
    if isinstance(value, dict) and ("content_type" in value or "parts" in value or value.get("type") == "text"):
        _read_part(owner.inner(value, key), content, what)
    elif isinstance(value, list) and any(map(_is_part, value)):
        for part in value:
            if isinstance(part, dict):
                _read_part(owner.inner(part, key), content, what)
            else:
                content.texts.append(text_of(part, what))
    else:
        content.texts.append(text_of(value, what))


def read_content(value: Any, owner: Fields, key: str, what: str) -> Content:
    """Reads `value`, which was taken from `owner` under `key`. `what` names it in an error."""
    content = Content()
    _read_into(content, value, owner, key, what)
    return content
