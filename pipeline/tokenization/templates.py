"""Turns chats into tokens with another model's template.

A chat is one sequence where each prompt goes on from the answer before it. Where the template rewrites an earlier
turn, the chat is split, so that every answer still follows its own prompt.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import tokenizers

from pipeline.tokenization import probing
from pipeline.tokenization.base import TokenIds
from pipeline.tokenization.chat import Chat, TokenizedChat, is_trained
from pipeline.tokenization.exchanges import Exchange, exchange
from pipeline.tokenization.jinja import THINK_END, RefusedChatError, TemplateRenderer, with_fixed_date
from pipeline.tokenization.probing import ProbeTurn
from pipeline.tokenization.reasoning import Frame
from pipeline.tokenization.transformers_files import ESCAPE, Escaper, any_of, with_unescaping

Span = tuple[int, int]
"""The characters of an answer."""


class ForeignTemplate:
    def __init__(self, template: str, tokenizer_json: str, names: Mapping[str, str], *, trains_spacing: bool) -> None:
        self._trains_spacing = trains_spacing
        # A post-processor may trim the offsets, and the template has put in what it would add.
        self._description = json.loads(tokenizer_json) | {"post_processor": None}
        added = self._description["added_tokens"]
        self._added = {token["content"]: token["id"] for token in added if token["content"].strip()}
        self._marker = any_of(self._added)
        self._special = any_of(token["content"] for token in added if token["special"])
        self._escape = Escaper(self._description)
        self._names = names
        self._knows_think = THINK_END in template or THINK_END in self._added
        self._left_out = lru_cache(4096)(partial(probing.left_out, self._exchange))
        self.text = with_fixed_date(template)

    @cached_property
    def _jinja(self) -> TemplateRenderer:
        return probing.fitted(TemplateRenderer(self.text, self._names), knows_think=self._knows_think)

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(json.dumps(self._description))

    @cached_property
    def _unescaping(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(json.dumps(with_unescaping(self._description)))

    def _encode(self, text: str) -> tokenizers.Encoding:
        return (self._unescaping if ESCAPE in text else self._tokenizer).encode(text, add_special_tokens=False)

    def _plain(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escape(key): self._plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._plain(item) for item in value]
        return self._escape(value) if isinstance(value, str) else value

    def _prepared(self, chat: Chat, *, include_reasoning: bool) -> Chat:
        """A special token's spelling in a user's text stays text."""
        plain: Chat = self._plain(chat)
        for message in plain["messages"]:
            if not (include_reasoning and message.get("reasoning")):
                message.pop("reasoning", None)
        return plain

    @cached_property
    def _closing(self) -> str:
        """What follows an answer's content."""
        return exchange(self._jinja, probing.PLAIN, 1).answer.rpartition(probing.CONTENT)[2]

    @cached_property
    def _turn_end(self) -> str | None:
        found = self._special.search(self._closing) or self._marker.search(self._closing)
        return found[0] if found else None

    @cached_property
    def _surplus(self) -> str:
        """Some templates open the next answer even where nobody asked them to."""
        rest = self._closing.partition(self._turn_end)[2] if self._turn_end else ""
        return rest.lstrip() if self._special.sub("", rest).strip() else ""

    @cached_property
    def _next_turn(self) -> dict[bool, str]:
        """Without a token that ends a turn, a model ends it by opening the next. By whether a tool's turn follows."""
        ends = dict.fromkeys((False, True), self._names.get("eos_token", ""))
        asking = probing.specimen(probing.USER, probing.ANSWER, probing.USER)
        for calls, chat in ((False, asking), (True, probing.CALLING)):
            with suppress(RefusedChatError):
                last = exchange(self._jinja, chat, 1).answer.strip()[-16:]
                if found := self._special.match(self._jinja.text(chat, 3).rpartition(last)[2].lstrip()):
                    ends[calls] = found[0]
        return ends

    def _exchange(self, chat: Chat, turn: int) -> Exchange:
        prompt, answer = exchange(self._jinja, chat, turn)
        if self._turn_end is None:
            answer += self._next_turn["tool_calls" in chat["messages"][turn]]
        answer = answer.removesuffix(self._surplus)
        return Exchange(prompt, answer if self._trains_spacing else answer.rstrip())

    def _kept_in(self, later: str, text: str, start: int) -> int | None:
        """Where the answer from `start` ends in a later text. What closes the whole chat needn't be there."""
        if later.startswith(text):
            return len(text)
        if self._turn_end is None or self._turn_end not in text[start:]:
            return None
        end = text.rindex(self._turn_end) + len(self._turn_end)
        if self._special.sub("", text[end:]).strip():
            return None
        spaced = len(text) - len(text[end:].lstrip())
        return next((cut for cut in (spaced, end) if later.startswith(text[:cut])), None)

    def _sequences(self, chat: Chat) -> Iterator[tuple[str, list[Span]]]:
        text = ""
        spans: list[Span] = []
        # An answer that opens a chat has no prompt at all.
        for turn in (turn for turn, message in enumerate(chat["messages"]) if turn and is_trained(message)):
            prompt, answer = self._exchange(chat, turn)
            if spans and (end := self._kept_in(prompt, text, spans[-1][0])):
                spans[-1] = spans[-1][0], end
            elif spans:
                yield text, spans
                spans = []
            text = prompt + answer
            spans.append((len(prompt), len(text)))
        yield text, spans

    def _rendered(self, text: str, spans: list[Span]) -> TokenizedChat:
        """A token that spans a prompt's end counts as the answer's."""
        encoding = self._encode(text)
        starts, stops = np.array(encoding.offsets).reshape(-1, 2).T
        trained = np.zeros(len(starts), dtype=bool)
        ends = []
        for first, last in spans:
            own = np.flatnonzero((stops > first) & (starts < last))
            if len(own):
                trained[own[0] : own[-1] + 1] = True
                ends.append(int(own[-1]) + 1)
        return TokenizedChat(np.array(encoding.ids, dtype=np.int64), trained, ends)

    def render(self, chat: Chat, *, include_reasoning: bool) -> list[TokenizedChat]:
        chat = self._prepared(chat, include_reasoning=include_reasoning)
        parts = [self._rendered(text, spans) for text, spans in self._sequences(chat)]
        if lost := self.left_out(chat, include_reasoning=include_reasoning) & {probing.CALLS, probing.ANSWERS}:
            raise RefusedChatError(f"a chat has {min(lost)}, which the model's chat template leaves out")
        return parts

    def render_prompt(self, chat: Chat, *, include_reasoning: bool) -> TokenIds:
        chat = self._prepared(chat, include_reasoning=include_reasoning)
        return np.array(self._encode(self._jinja.text(chat, len(chat["messages"]), prompt=True)).ids, dtype=np.int64)

    def left_out(self, chat: Chat, *, include_reasoning: bool) -> set[str]:
        turns = (ProbeTurn.of(message) for message in chat["messages"])
        shape = tuple(turn._replace(reasons=turn.reasons and include_reasoning) for turn in turns)
        return self._left_out(shape, bool(chat.get("tools")))

    @cached_property
    def _frame(self) -> Frame:
        return Frame.of(self._exchange, knows_think=self._knows_think)

    def split_reasoning(self, text: str, prompt: str | None = None, *, growing: bool = False) -> list[str]:
        return self._frame.split_reasoning(text, prompt, growing=growing)

    def turn_ends(self) -> list[int]:
        """The special token that ends an assistant's turn, if one does."""
        end = self._turn_end or self._next_turn[False]
        return [self._added[end]] if end in self._added else []

    def markers(self) -> set[int]:
        """The added tokens that it writes."""
        found: set[int] = set()
        for chat in (
            probing.specimen(ProbeTurn("system"), probing.USER, probing.ANSWER),
            probing.REASONED,
            probing.CALLING,
        ):
            with suppress(RefusedChatError):
                for text, _ in self._sequences(chat):
                    found.update(self._encode(text).ids)
        return found & set(self._added.values())
