"""Tokenises a chat in ChatML, and marks the tokens that are trained.

`chatml.jinja` is the same format for other tools. A test checks that both give the same token ids.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from pipeline.tokenization import base
from pipeline.tokenization.base import TokenIds, Tokenizer

LONGEST_CACHED_TURN = 1000
"""In characters. Labels and system prompts repeat. Longer turns would only fill a server's memory."""


class Message(TypedDict):
    role: str
    """system, user, assistant or tool."""
    content: str
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, str]]]
    """Each has `name`, and `arguments` as JSON text."""
    weight: NotRequired[int]
    """0 marks an assistant's turn as context only."""


class Chat(TypedDict):
    messages: list[Message]
    tools: NotRequired[list[Any]]


class Marker(str):
    """The spelling of a special token, which is inserted by its id."""

    __slots__ = ()


@dataclass(frozen=True)
class TokenizedChat:
    tokens: TokenIds
    trained: NDArray[np.bool_]
    """The loss mask: whether each token is a target."""
    ends: list[int]
    """The length of the chat after the EOS token of each trained turn. A long chat may be truncated there."""


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def message_pieces(message: Message, include_reasoning: bool = False) -> Iterator[str]:
    """The texts and special tokens between a turn's header and its EOS token."""
    if include_reasoning and message.get("reasoning"):
        yield from (Marker(base.THINKING), message["reasoning"], Marker(base.THINKING_END))
    yield message["content"]
    for call in message.get("tool_calls", []):
        name = json.dumps(call["name"], ensure_ascii=False)
        yield from (
            Marker(base.TOOL_CALL),
            f'{{"name": {name}, "arguments": {call["arguments"]}}}',
            Marker(base.TOOL_CALL_END),
        )


@lru_cache(maxsize=16)
def _fixed_text(tokenizer: Tokenizer, text: str) -> TokenIds:
    """For the few texts that every chat has."""
    return tokenizer.encode_in_chat(text)


def _turn(tokenizer: Tokenizer, role: str, *pieces: str) -> tuple[TokenIds, int]:
    """The token ids of a turn up to its EOS token, and the length of its header."""
    header = _fixed_text(tokenizer, f"{role}\n")
    # Other tools encode all text between two markers as one string, so the header joins the text after it.
    # Where a token spans both, it counts as the assistant's.
    first = header
    if pieces and not isinstance(pieces[0], Marker):
        first = tokenizer.encode_in_chat(f"{role}\n{pieces[0]}")
        pieces = pieces[1:]
    pairs = zip(header.tolist(), first[: len(header)].tolist(), strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    rest = [
        tokenizer.marker(piece) if isinstance(piece, Marker) else tokenizer.encode_in_chat(piece) for piece in pieces
    ]
    token_ids = np.concatenate([tokenizer.marker(base.TURN_START), first, *rest, tokenizer.marker(base.TURN_END)])
    return token_ids, 1 + shared


# With `typed`, a text never stands in for the `Marker` that it spells.
_cached_turn = lru_cache(maxsize=1024, typed=True)(_turn)


def render(tokenizer: Tokenizer, chat: Chat, *, include_reasoning: bool = False) -> TokenizedChat:
    """Tokenises a chat in our ChatML, whatever template the tokenizer has."""
    turns = [
        (message["role"], list(message_pieces(message, include_reasoning)), is_trained(message))
        for message in chat["messages"]
    ]
    if chat.get("tools"):
        tools = json.dumps(chat["tools"], ensure_ascii=False)
        turns.insert(0, ("system", [Marker(base.TOOLS), tools, Marker(base.TOOLS_END)], False))
    newline = _fixed_text(tokenizer, "\n")
    tokens = [tokenizer.chat_bos_ids()]
    length = len(tokens[0])
    trained = [np.zeros(length, dtype=bool)]
    ends = []
    for role, pieces, is_target in turns:
        tokenize = _cached_turn if sum(map(len, pieces)) <= LONGEST_CACHED_TURN else _turn
        turn, header = tokenize(tokenizer, role, *pieces)
        mask = np.zeros(len(turn) + len(newline), dtype=bool)
        if is_target:
            mask[header : len(turn)] = True
            ends.append(length + len(turn))
        tokens += [turn, newline]
        trained.append(mask)
        length += len(mask)
    return TokenizedChat(np.concatenate(tokens), np.concatenate(trained), ends)


def render_parts(tokenizer: Tokenizer, chat: Chat, *, include_reasoning: bool = False) -> list[TokenizedChat]:
    """Tokenises a chat with the tokenizer's template. One that rewrites earlier turns needs several sequences."""
    if tokenizer.template:
        return tokenizer.template.render(chat, include_reasoning=include_reasoning)
    return [render(tokenizer, chat, include_reasoning=include_reasoning)]


def render_prompt(tokenizer: Tokenizer, chat: Chat, *, include_reasoning: bool = False) -> TokenIds:
    """Tokenises a chat followed by the generation prompt, which opens the assistant's next turn."""
    if tokenizer.template:
        return tokenizer.template.render_prompt(chat, include_reasoning=include_reasoning)
    context = render(tokenizer, chat, include_reasoning=include_reasoning).tokens
    return np.concatenate([context, tokenizer.marker(base.TURN_START), _fixed_text(tokenizer, "assistant\n")])
