"""Records as text for pretraining."""

from collections.abc import Iterator
from typing import Any

from pipeline.data.schemas.columns import Row, paragraphs
from pipeline.data.schemas.fields import as_json, has_content
from pipeline.errors import MalformedError
from pipeline.tokenization.chat import Chat, Marker, message_pieces


def _documents(value: Any, column: str) -> list[str]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, bytes):
        return [value.decode(errors="surrogateescape")]
    if not has_content(value):
        return [""]
    if isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
        return [text for item in value for text in _documents(item, column)]
    raise MalformedError(f"'{column}' holds a value of type {type(value).__name__}, not text")


def from_text(row: Row) -> Iterator[str]:
    """A list of strings is a list of documents, and several columns are the paragraphs of one."""
    row.require("text")
    if len(row.mapped["text"]) > 1:
        yield paragraphs(row.text("text"))
    else:
        yield from _documents(row.take("text"), row.mapped["text"][0])


def chat_as_text(chat: Chat, *, include_reasoning: bool) -> str:
    """Writes a chat as pretraining text. Each turn is a paragraph that starts with its role."""
    turns = [("tools", as_json(chat["tools"]))] if "tools" in chat else []
    for message in chat["messages"]:
        if include_reasoning:
            turns.append(("reasoning", message.get("reasoning", "")))
        pieces = (piece for piece in message_pieces(message) if piece and not isinstance(piece, Marker))
        turns.append((message["role"], "\n".join(pieces)))
    return "\n\n".join(f"{role}: {text}" for role, text in turns if text.strip())
