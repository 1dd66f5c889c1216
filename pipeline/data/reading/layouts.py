"""Finds the columns that hold a file's text or chats. A file's first record decides for all of them."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.config.base import suggestion
from pipeline.data.reading.messages import chat_of, from_json, text_of
from pipeline.data.reading.records import MalformedError
from pipeline.errors import UserError
from pipeline.tokenization.chat import Chat, Marker, body

TEXT_COLUMNS = ("text", "content", "document", "body", "story", "article", "raw_content")
MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("query", "response"),
    ("input", "output"),
)


def _name(column: str) -> str:
    return column.strip().lower()


def columns_of(record: dict[str, Any]) -> dict[str, Any]:
    return {_name(column): value for column, value in record.items()}


def candidates(columns: Iterable[str], *, chats: bool, chosen: str | None) -> list[tuple[str, ...]]:
    """The known columns, or pairs of them, that could hold the data."""
    names = {_name(column) for column in columns}
    if chosen:
        return [(_name(chosen),)] if _name(chosen) in names else []
    single: list[tuple[str, ...]] = [
        (name,) for name in MESSAGE_COLUMNS + (() if chats else TEXT_COLUMNS) if name in names
    ]
    pairs: list[tuple[str, ...]] = [pair for pair in PAIRS if names >= set(pair)]
    return single or [pair for pair in pairs if pair[0] != "input"] or pairs


def chat_as_text(chat: Chat, *, include_reasoning: bool) -> str:
    """For pretraining: each turn is a paragraph that opens with its role."""
    turns = [("tools", json.dumps(chat["tools"], ensure_ascii=False))] if "tools" in chat else []
    for message in chat["messages"]:
        if include_reasoning:
            turns.append(("reasoning", message.get("reasoning", "")))
        pieces = (piece for piece in body(message) if piece and not isinstance(piece, Marker))
        turns.append((message["role"], "\n".join(pieces)))
    return "\n\n".join(f"{role}: {text}" for role, text in turns if text.strip())


def all_text(value: Any) -> Iterator[str]:
    """Every string in a benchmark's record, whatever its columns."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from all_text(item)


@dataclass(frozen=True)
class Layout:
    columns: tuple[str, ...]
    """One column, a prompt's and an answer's, or none where a record is itself the text or the messages."""

    @classmethod
    def find(cls, record: Any, where: str, *, chats: bool, chosen: str | None) -> "Layout":
        if not isinstance(record, dict):
            return cls(())
        found = candidates(record, chats=chats, chosen=chosen)
        if len(found) == 1:
            values = [value for column, value in record.items() if _name(column) in found[0]]
            if len(values) == len(found[0]):
                return cls(found[0])
        listed = ", ".join(record) or "(none)"
        if chosen and not found:
            raise UserError(
                f"{where}: has no column '{chosen}'. Its columns are: {listed}. {suggestion(chosen, record)}"
            )
        if found:
            raise UserError(
                f"{where}: more than one column could hold the data, among: {listed}. Name one as 'text_column'."
            )
        if chats:
            raise UserError(
                f"{where}: no chat format has the columns: {listed}. Use messages, conversations, instruction and "
                "output, prompt and completion, or question and answer, or name the messages as 'text_column'."
            )
        raise UserError(f"{where}: cannot tell which column holds the text, among: {listed}. Name it as 'text_column'.")

    def _fields(self, record: Any) -> dict[str, Any]:
        if not isinstance(record, dict):
            raise MalformedError(f"expected an object with '{self.columns[0]}', as in the file's first record")
        fields = columns_of(record)
        for column in self.columns:
            if column not in fields:
                raise MalformedError(
                    f"has no '{column}', unlike the file's first record. Its keys are: {', '.join(record)}"
                )
        return fields

    def chat(self, record: Any) -> Chat:
        if not self.columns:
            if not isinstance(record, list):
                raise MalformedError("expected a chat: a list of messages, or an object with 'messages'")
            return chat_of(record)
        fields = self._fields(record)
        system, tools = (
            fields.get("system") or fields.get("system_prompt"),
            fields.get("tools") or fields.get("functions"),
        )
        if len(self.columns) == 1:
            return chat_of(fields[self.columns[0]], system, tools)
        prompt, answer = (fields[column] for column in self.columns)
        turns: list[Any] = []
        for pair in from_json(fields.get("history"), "'history'") or []:
            if not isinstance(pair, list) or len(pair) != 2:
                raise MalformedError("'history' is not a list of [prompt, answer] pairs")
            turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
        if are_messages(prompt):
            turns += prompt
        else:
            extras = [fields.get(column) for column in ("input", "context") if column not in self.columns]
            texts = [text_of(value, f"'{self.columns[0]}' or its input") for value in (prompt, *extras)]
            turns.append({"role": "user", "content": "\n\n".join(text for text in texts if text.strip())})
        reasoning = fields.get("reasoning") or fields.get("reasoning_content")
        turns += answer if are_messages(answer) else [{"role": "assistant", "content": answer, "reasoning": reasoning}]
        return chat_of(turns, system, tools)

    def text(self, record: Any, *, include_reasoning: bool) -> str:
        value = self._fields(record)[self.columns[0]] if self.columns else record
        holds_messages = are_messages(value) or (self.columns and self.columns[0] in MESSAGE_COLUMNS and is_json(value))
        if len(self.columns) == 2 or holds_messages:
            return chat_as_text(self.chat(record), include_reasoning=include_reasoning)
        if isinstance(value, bytes):
            return value.decode(errors="surrogateescape")
        if value is None or value == []:
            return ""
        if not isinstance(value, str):
            what = f"'{self.columns[0]}'" if self.columns else "the record"
            raise MalformedError(f"{what} holds a value of type {type(value).__name__}, not text")
        return value


def are_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "type" not in value[0]


def is_json(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith(("[{", "[\n", "[ ", "[]"))
