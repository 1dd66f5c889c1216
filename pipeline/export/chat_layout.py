"""Learns the fixed text that a chat template writes between messages, so that Ollama can write it without Jinja.

Chats with placeholder texts are rendered with the template, and split at the placeholders. The texts in between are the
"gaps". They are then checked on other chats, which must get the same token ids as from the template.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

from pipeline.errors import UserError
from pipeline.export.gguf_tokenizer import ServedTokenizer
from pipeline.tokenization.chat import Chat, Message

SYSTEM = "QzxSystemQzx"
TOOLS = "QzxToolsQzx"
TEXT = "QzxTextQzx"
START = "start"
END = "end"
ROLES = {"u": "user", "a": "assistant", "t": "tool"}
# A letter is a message of that role. `c` is an answer that only calls a tool, and `d` one with text and two calls.
PLAIN_CHATS = ("u", "uau", "uauau")
TOOL_CHATS = ("uct", "udtt", "uctct", "uctau", "uauct")
RARE_CHATS = ("au", "auau")
RARE_TOOL_CHATS = ("uctu", "uctuau", "uctdtt")


class GapContext(NamedTuple):
    """The conditions that a gap's text may depend on."""

    system: bool
    tools: bool
    last: bool
    """Whether the user's last message follows the gap."""


class ChatPiece(NamedTuple):
    """A variable part of a chat: a message's text, or a tool call's name or arguments."""

    kind: str
    """A role, or a call's `name` or `arguments`."""
    text: str
    last: bool = False


@dataclass
class ChatLayout:
    """A chat template, reduced to what a Go template can reproduce."""

    gaps: dict[tuple[str, str], dict[GapContext, str]] = field(default_factory=dict)
    """Keyed by the kinds of the pieces before and after. `SYSTEM` and `TOOLS` mark where those are inserted."""
    trimmed: dict[str, str] = field(default_factory=dict)
    """The roles whose texts the template strips of white space, each with its method: `strip` or `lstrip`."""
    tool_separator: str | None = None
    """The text between two tool definitions. None if the layout has no tools."""
    default_system: str | None = None
    thinking: tuple[str, str] | None = None
    """The markers around an answer's reasoning."""
    exact: bool = True
    """Whether the layout gave the template's token ids on every chat that was checked."""

    @property
    def takes_system(self) -> bool:
        return any(SYSTEM in gap for cases in self.gaps.values() for gap in cases.values())

    def _text(self, role: str, text: str) -> str:
        return getattr(text, self.trimmed[role])() if role in self.trimmed else text

    def fill(self, chat: Chat) -> str:
        """Renders a chat as the Go template will."""
        first = chat["messages"][0]
        system = first["content"] if first["role"] == "system" else self.default_system
        tools = (self.tool_separator or "").join(map(_json, chat.get("tools", [])))
        text = ""
        before = START
        for piece in _pieces(chat):
            gap = self.gaps[before, piece.kind][GapContext(system is not None, bool(tools), piece.last)]
            text += gap.replace(SYSTEM, self._text("system", system or "")).replace(TOOLS, tools)
            text += self._text(piece.kind, piece.text)
            before = piece.kind
        return text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tools(*names: str) -> list[Any]:
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    functions = [{"name": name, "description": "Looks it up.", "parameters": parameters} for name in names]
    return [{"type": "function", "function": function} for function in functions]


def _chat(letters: str, text: str, system: str | None, tools: list[Any]) -> Chat:
    messages = [] if system is None else [Message(role="system", content=system)]
    for letter in letters:
        message = Message(role=ROLES.get(letter, "assistant"), content="" if letter == "c" else text)
        if letter in "cd":
            call = {"name": text.split()[0], "arguments": _json({"city": text})}
            message["tool_calls"] = [call] if letter == "c" else [call, call]
        messages.append(message)
    return Chat(messages=messages, tools=tools) if tools else Chat(messages=messages)


def _pieces(chat: Chat) -> Iterator[ChatPiece]:
    messages = chat["messages"]
    last = max(index for index, message in enumerate(messages) if message["role"] == "user")
    for index, message in enumerate(messages):
        if message["role"] != "system" and message["content"]:
            yield ChatPiece(message["role"], message["content"], index == last)
        for call in message.get("tool_calls", []):
            yield from (ChatPiece("name", call["name"]), ChatPiece("arguments", call["arguments"]))
    yield ChatPiece(END, "")


def _learn_gaps(layout: ChatLayout, tokenizer: ServedTokenizer, chat: Chat, *, system: bool) -> None:
    """Adds the gaps of a chat, unless the template refuses it or changes its texts."""
    try:
        text = tokenizer.prompt_text(chat)
    except UserError:
        return
    if tools := chat.get("tools"):
        listed = re.search("(.*?)".join(re.escape(_json(tool)) for tool in tools), text, re.DOTALL)
        if not listed:
            return
        layout.tool_separator = listed[1]
        text = text.replace(listed[0], TOOLS)
    pieces = list(_pieces(chat))
    gap = f"((?:(?!{TEXT}).)*?)"
    found = re.fullmatch("".join(gap + re.escape(piece.text) for piece in pieces), text, re.DOTALL)
    if found:
        befores = [START, *(piece.kind for piece in pieces)]
        for before, piece, written in zip(befores, pieces, found.groups(), strict=False):
            cases = layout.gaps.setdefault((before, piece.kind), {})
            cases.setdefault(GapContext(system, bool(tools), piece.last), written)


def _question(tokenizer: ServedTokenizer, system: str | None) -> str | None:
    with suppress(UserError):
        return tokenizer.prompt_text(_chat("u", TEXT, system, []))
    return None


def _default_system(tokenizer: ServedTokenizer) -> str | None:
    """The system prompt that the template inserts when a chat has none."""
    before, placeholder, after = (_question(tokenizer, SYSTEM) or "").partition(SYSTEM)
    found = re.fullmatch(f"{re.escape(before)}(.+){re.escape(after)}", _question(tokenizer, None) or "", re.DOTALL)
    # A Modelfile has no escapes for these.
    if placeholder and found and '"""' not in f'"{found[1]}"' and found[1].replace("\n", "").isprintable():
        return None if any(map(tokenizer.vocabulary.is_special, tokenizer.vocabulary.encode(found[1]))) else found[1]
    return None


def _trimmed(tokenizer: ServedTokenizer) -> Iterator[tuple[str, str]]:
    for role, letters in (("system", "u"), ("user", "u"), ("assistant", "uau"), ("tool", "uct")):
        for method, padded in (("strip", " \n{} \n"), ("lstrip", " \n{}")):
            chat = _chat(letters, TEXT, SYSTEM if role == "system" else None, [])
            with suppress(UserError):
                plain = tokenizer.prompt_ids(chat)
                for message in chat["messages"]:
                    if message["role"] == role:
                        message["content"] = padded.format(message["content"])
                if tokenizer.prompt_ids(chat) == plain:
                    yield role, method
                    break


def _thinking(tokenizer: ServedTokenizer) -> tuple[str, str] | None:
    messages = [Message(role="user", content="Hello"), Message(role="assistant", content="Hello", reasoning=TEXT)]
    with suppress(UserError):
        before, found, after = tokenizer.rendered(messages, prompt=False).partition(TEXT)
        vocabulary = tokenizer.vocabulary
        around = vocabulary.encode(before.rstrip())[-1:] + vocabulary.encode(after.lstrip())[:1]
        if found and len(around) == 2 and all(map(vocabulary.is_marker, around)):
            return vocabulary.tokens[around[0]], vocabulary.tokens[around[1]]
    return None


def _reproduces_template(layout: ChatLayout, tokenizer: ServedTokenizer, *, tools: bool) -> bool:
    """Checks the layout on other texts and longer chats than those that it was learnt from."""
    shapes = [*PLAIN_CHATS, "uauauauau", *([*TOOL_CHATS, "uauctauaudtt"] if tools else [])]
    systems = [None, "Be brief,\nplease."] if layout.takes_system else [None]
    offers = [[], _tools("first", "second", "third")] if tools else [[]]
    try:
        for letters, system, offered in product(shapes, systems, offers):
            chat = _chat(letters, "Where is it? In Oslo, I think.", system, offered)
            if tokenizer.served_ids(layout.fill(chat)) != tokenizer.prompt_ids(chat):
                return False
    except (KeyError, UserError):
        return False
    return True


def find_layout(tokenizer: ServedTokenizer) -> ChatLayout:
    """The most complete layout that reproduces the template. It has no gaps if the template rewrites the texts."""
    trimmed = dict(_trimmed(tokenizer))
    thinking = _thinking(tokenizer)
    for tools, default in product((True, False), dict.fromkeys((_default_system(tokenizer), None))):
        layout = ChatLayout(trimmed=trimmed, default_system=default, thinking=thinking)
        shapes = PLAIN_CHATS + RARE_CHATS + (TOOL_CHATS + RARE_TOOL_CHATS if tools else ())
        systems = [SYSTEM] if default else [SYSTEM, None]
        offers = [[], _tools("one", "two")] if tools else [[]]
        for letters, system, offered in product(shapes, systems, offers):
            _learn_gaps(layout, tokenizer, _chat(letters, TEXT, system, offered), system=system is not None)
        if _reproduces_template(layout, tokenizer, tools=tools):
            return layout
    layout.exact = False
    return layout
