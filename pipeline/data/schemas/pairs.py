"""Preference records: a prompt with a `chosen` and a `rejected` answer, as text, as messages or as transcripts."""

import copy
import itertools
import re
from collections.abc import Iterator
from typing import Any

from pipeline.data.schemas.chats import add_context, answer_turns, build_chat, prompt_turns
from pipeline.data.schemas.columns import STANDARD_COLUMNS, Row
from pipeline.data.schemas.messages import ROLES, Turn, read_turns
from pipeline.errors import MalformedError
from pipeline.tokenization.chat import Message, is_trained

SIDES = ("chosen", "rejected")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def transcript(text: Any) -> list[Turn] | None:
    """Reads a text in the form of Anthropic's HH data, with `Human:` and `Assistant:`. Other values give None."""
    pieces = _SPEAKER.split(text) if isinstance(text, str) else []
    if pieces[:2] != ["", "Human"] or "Assistant" not in pieces[1::2]:
        return None
    return [Turn(ROLES[speaker.lower()], said) for speaker, said in zip(pieces[1::2], pieces[2::2], strict=True)]


def _role_and_text(turn: Turn) -> tuple[str, str]:
    return turn.role, turn.text.strip()


def _shared_turns(row: Row) -> list[Turn]:
    """The turns that the record gives outside `chosen` and `rejected`."""
    column = row.column("messages")
    turns = read_turns(row.take("messages"), row.fields, column) if column else []
    asked = prompt_turns(row) if row.column("prompt") else []
    if len(asked) == 1:
        asked = transcript(asked[0].text) or asked
    known = set(map(_role_and_text, turns))
    new = [turn for turn in asked if _role_and_text(turn) not in known and (turn.text.strip() or turn.calls)]
    return turns + (asked if turns and len(new) == len(asked) else new if turns else asked)


def _has_prompt(side: list[Turn]) -> bool:
    return side[0].role in ("system", "user")


def _before(row: Row, shared: list[Turn], sides: list[list[Turn]]) -> list[Turn]:
    """The shared turns to put before both sides: those that the sides don't repeat themselves."""
    held = {_role_and_text(turn) for side in sides for turn in side}
    if not _has_prompt(sides[0]):
        ends_with_an_answer = shared and shared[-1].role == "assistant" and _role_and_text(shared[-1]) in held
        return shared[:-1] if ends_with_an_answer else shared
    before = list(itertools.takewhile(lambda turn: _role_and_text(turn) not in held, shared))
    if before == shared and shared and shared[-1].role == "user":
        before = []  # It is the sides' own prompt in other words.
    if any(turn.text.strip() and _role_and_text(turn) not in held for turn in shared[len(before) :]):
        row.fields.leave(row.column("messages") or row.column("prompt"))
    return before


def _side(row: Row, name: str) -> list[Turn]:
    value = row.take(name)
    if row.column(name) in STANDARD_COLUMNS["messages"] and (
        turns := read_turns(value, row.fields, row.column(name) or "")
    ):
        return turns
    return transcript(value) or answer_turns(row, value, row.column(name) or "")


def _with_prompt_of(whole: list[Turn], side: list[Turn]) -> list[Turn]:
    """Gives a bare answer the prompt of the other side. In ms-swift's form, only one side is a whole chat."""
    if _has_prompt(side) or not _has_prompt(whole):
        return side
    last_asked = max(index for index, turn in enumerate(whole) if turn.role != "assistant")
    return copy.deepcopy(whole[: last_asked + 1]) + side


def _request(row: Row) -> Row:
    """The object that holds the prompt. OpenAI's form nests it under `input`. A named context is added later."""
    if isinstance(values := row.fields.peek("input"), dict) and "messages" in values:
        return Row(row.fields.inner(row.fields.take("input"), "input"), {})
    return Row(row.fields, {**row.mapped, "context": ()}) if "context" in row.mapped else row


def from_pair(row: Row) -> Iterator[dict[str, Any] | None]:
    """Yields the chosen chat, with the other chat's messages as `rejected`. Shared turns are not trained."""
    row.require(*SIDES)
    better, worse = (_side(row, name) for name in SIDES)
    own = [_with_prompt_of(worse, better), _with_prompt_of(better, worse)]
    request = _request(row)
    before = _before(request, _shared_turns(request), own)
    wholes = [copy.deepcopy(before) + side for side in own]
    for whole in wholes:
        add_context(row, whole)
    chosen, rejected = (build_chat(request, whole) for whole in wholes)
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
    yield {**chosen, "rejected": sides[1]} if complete else None
