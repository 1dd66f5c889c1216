"""Tokenises chats with another model's chat template.

A chat is one sequence as long as each prompt continues the text before it. If the template rewrites an earlier turn,
the chat is split there, so that every answer is still trained after the prompt that it has at inference.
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
from pipeline.tokenization.reasoning import ReasoningFormat
from pipeline.tokenization.transformers_files import ESCAPE, Escaper, any_of, with_unescaping

Span = tuple[int, int]
"""The start and the end of an answer, in characters."""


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
        self._has_think_tags = THINK_END in template or THINK_END in self._added
        self._left_out = lru_cache(4096)(partial(probing.left_out, self._exchange))
        self.text = with_fixed_date(template)

    @cached_property
    def _renderer(self) -> TemplateRenderer:
        return probing.configure_for_template(
            TemplateRenderer(self.text, self._names), has_think_tags=self._has_think_tags
        )

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(json.dumps(self._description))

    @cached_property
    def _unescaping(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(json.dumps(with_unescaping(self._description)))

    def _encode(self, text: str) -> tokenizers.Encoding:
        return (self._unescaping if ESCAPE in text else self._tokenizer).encode(text, add_special_tokens=False)

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escape(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        return self._escape(value) if isinstance(value, str) else value

    def _prepared(self, chat: Chat, *, include_reasoning: bool) -> Chat:
        """Escapes the special tokens in a chat's texts, and removes reasoning that is not to be trained."""
        plain: Chat = self._escaped(chat)
        for message in plain["messages"]:
            if not (include_reasoning and message.get("reasoning")):
                message.pop("reasoning", None)
        return plain

    @cached_property
    def _after_content(self) -> str:
        """What the template writes after an answer's content."""
        return exchange(self._renderer, probing.PLAIN, 1).answer.rpartition(probing.CONTENT)[2]

    @cached_property
    def _turn_end(self) -> str | None:
        """The EOS token of an assistant's turn, if the template has one."""
        found = self._special.search(self._after_content) or self._marker.search(self._after_content)
        return found[0] if found else None

    @cached_property
    def _stray_generation_prompt(self) -> str:
        """The generation prompt that some templates add after the last answer, even if it is not asked for."""
        rest = self._after_content.partition(self._turn_end)[2] if self._turn_end else ""
        return rest.lstrip() if self._special.sub("", rest).strip() else ""

    @cached_property
    def _next_turn_openers(self) -> dict[bool, str]:
        """For a template without an EOS token: the token that opens the next turn, by whether that turn is a tool's."""
        ends = dict.fromkeys((False, True), self._names.get("eos_token", ""))
        asking = probing.probe_chat(probing.USER, probing.ANSWER, probing.USER)
        for calls, chat in ((False, asking), (True, probing.CALLING)):
            with suppress(RefusedChatError):
                last = exchange(self._renderer, chat, 1).answer.strip()[-16:]
                if found := self._special.match(self._renderer.text(chat, 3).rpartition(last)[2].lstrip()):
                    ends[calls] = found[0]
        return ends

    def _exchange(self, chat: Chat, turn: int) -> Exchange:
        prompt, answer = exchange(self._renderer, chat, turn)
        if self._turn_end is None:
            answer += self._next_turn_openers["tool_calls" in chat["messages"][turn]]
        answer = answer.removesuffix(self._stray_generation_prompt)
        return Exchange(prompt, answer if self._trains_spacing else answer.rstrip())

    def _end_in_later_prompt(self, later: str, text: str, start: int) -> int | None:
        """Where the answer at `start` ends in a later prompt, or None if the template has rewritten it there.

        The later prompt may lack what the template writes at the end of a whole chat.
        """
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
        """Yields the text of each training sequence of a chat, and the spans of its answers."""
        text = ""
        spans: list[Span] = []
        # An answer that opens a chat has no prompt at all.
        for turn in (turn for turn, message in enumerate(chat["messages"]) if turn and is_trained(message)):
            prompt, answer = self._exchange(chat, turn)
            if spans and (end := self._end_in_later_prompt(prompt, text, spans[-1][0])):
                spans[-1] = spans[-1][0], end
            elif spans:
                yield text, spans
                spans = []
            text = prompt + answer
            spans.append((len(prompt), len(text)))
        yield text, spans

    def _tokenized(self, text: str, spans: list[Span]) -> TokenizedChat:
        """Tokenises a sequence. A token that spans the end of a prompt counts as part of the answer."""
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
        parts = [self._tokenized(text, spans) for text, spans in self._sequences(chat)]
        if lost := self.left_out(chat, include_reasoning=include_reasoning) & {probing.CALLS, probing.ANSWERS}:
            raise RefusedChatError(f"a chat has {min(lost)}, which the model's chat template leaves out")
        return parts

    def render_prompt(self, chat: Chat, *, include_reasoning: bool) -> TokenIds:
        chat = self._prepared(chat, include_reasoning=include_reasoning)
        return np.array(self._encode(self._renderer.text(chat, len(chat["messages"]), prompt=True)).ids, dtype=np.int64)

    def left_out(self, chat: Chat, *, include_reasoning: bool) -> set[str]:
        turns = (ProbeTurn.of(message) for message in chat["messages"])
        shape = tuple(turn._replace(reasons=turn.reasons and include_reasoning) for turn in turns)
        return self._left_out(shape, bool(chat.get("tools")))

    @cached_property
    def _reasoning_format(self) -> ReasoningFormat:
        return ReasoningFormat.of(self._exchange, has_think_tags=self._has_think_tags)

    def split_reasoning(self, text: str, prompt: str | None = None, *, growing: bool = False) -> list[str]:
        return self._reasoning_format.split_reasoning(text, prompt, growing=growing)

    def turn_ends(self) -> list[int]:
        """The id of the special token that ends an assistant's turn, in a list that is empty if there is none."""
        end = self._turn_end or self._next_turn_openers[False]
        return [self._added[end]] if end in self._added else []

    def markers(self) -> set[int]:
        """The ids of the added tokens that the template writes."""
        found: set[int] = set()
        for chat in (
            probing.probe_chat(ProbeTurn("system"), probing.USER, probing.ANSWER),
            probing.REASONED,
            probing.CALLING,
        ):
            with suppress(RefusedChatError):
                for text, _ in self._sequences(chat):
                    found.update(self._encode(text).ids)
        return found & set(self._added.values())
