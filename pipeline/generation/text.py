"""From a text or a chat to the text of its completion, whole or streamed."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from pipeline.errors import UserError
from pipeline.generation.batching import generate_together
from pipeline.generation.constraints import constraints_for
from pipeline.generation.decoding import generate
from pipeline.generation.grammar import SyntaxState, scan
from pipeline.generation.requests import Request
from pipeline.generation.sampling import Sampling
from pipeline.models.folders import SavedModel
from pipeline.tokenization.base import (
    END_OF_TEXT,
    THINKING,
    THINKING_END,
    TURN_START,
    TokenIds,
    Tokenizer,
    token_ids_of,
)
from pipeline.tokenization.chat import Chat, render_prompt
from pipeline.tokenization.transformers_files import any_of

PROMPT_END = 8
"""This many tokens at the end of a prompt show whether the chat template has opened a reasoning block."""


def _after_last(tokenizer: Tokenizer, tokens: TokenIds, marker: str) -> int:
    """The position after the last occurrence of this special token, or 0 if there is none."""
    return int(np.flatnonzero(token_ids_of(tokens) == tokenizer.special_ids.get(marker, -1)).max(initial=-1)) + 1


def _leaves_reasoning_open(tokenizer: Tokenizer, answer: TokenIds) -> bool:
    return _after_last(tokenizer, answer, THINKING) > _after_last(tokenizer, answer, THINKING_END)


def content_of(tokenizer: Tokenizer, answer: TokenIds, prompt: TokenIds | None = None) -> str:
    """An answer without its reasoning. It is empty if the reasoning never closes."""
    if tokenizer.template:
        prompt_end = None if prompt is None else tokenizer.decode(prompt[-PROMPT_END:])
        return tokenizer.template.split_reasoning(tokenizer.decode(answer), prompt_end)[-1]
    if _leaves_reasoning_open(tokenizer, answer):
        return ""
    return tokenizer.decode(answer[_after_last(tokenizer, answer, THINKING_END) :])


def answer_stops(tokenizer: Tokenizer) -> set[int]:
    """The token ids that end an answer: the eos tokens, and the start of another turn."""
    return {*tokenizer.stop_ids(chat=True), tokenizer.special_ids.get(TURN_START, tokenizer.end_of_text)}


def _whole_characters(tokenizer: Tokenizer, tokens: TokenIds) -> str:
    return tokenizer.decode_bytes(tokens).decode(errors="ignore").rstrip("\ufffd")


class Completion:
    """The completion of one prompt. Nothing is generated until `stream`, `complete` or `complete_together` runs."""

    def __init__(self, saved: SavedModel, prompt: TokenIds, sampling: Sampling) -> None:
        tokenizer = saved.tokenizer
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._tokens = prompt[:0]
        self._hidden = list(tokenizer.all_special_ids())
        self._stops = answer_stops(tokenizer)
        constraint = constraints_for(saved, self._stops, prompt)
        self.counts: Counter[str] = Counter()
        self.finished = False
        """Whether the model wrote a stop token before it reached a length limit."""
        self.request = Request(prompt, self._stops, sampling, self._take, constraint, self.counts)
        self._source = generate(saved.model, prompt, self._stops, sampling, constraint, self.counts)

    def _take(self, token: TokenIds) -> bool:
        self.finished = token.flat[0] in self._stops
        if not self.finished:
            self._tokens = np.concatenate([self._tokens, token])
        return not self.finished

    def _grow(self) -> Iterator[None]:
        for token in self._source:
            if not self._take(token):
                return
            yield

    def complete(self) -> "Completion":
        for _ in self._grow():
            pass
        return self

    @property
    def text(self) -> str:
        """The text so far, including any special tokens."""
        return self._tokenizer.decode(self._tokens)

    @property
    def after_reasoning(self) -> str:
        return content_of(self._tokenizer, self._tokens, self._prompt)

    def _parts(self) -> list[TokenIds]:
        """The tokens of the reasoning, if there is any, and of the answer. Special tokens are left out."""
        cuts = np.flatnonzero(token_ids_of(self._tokens) == self._tokenizer.special_ids.get(THINKING_END, -1))[:1]
        return [part[~np.isin(token_ids_of(part), self._hidden)] for part in np.split(self._tokens, cuts)]

    def visible(self, *, growing: bool = False) -> list[str]:
        """The reasoning, if there is any, and the answer, as text. An incomplete last character is left out."""
        tokenizer = self._tokenizer
        if tokenizer.template:
            prompt_end = tokenizer.decode(self._prompt[-PROMPT_END:])
            parts = tokenizer.template.split_reasoning(
                _whole_characters(tokenizer, self._tokens), prompt_end, growing=growing
            )
            return [self._hidden_text.sub("", part) for part in parts]
        parts = [_whole_characters(tokenizer, part) for part in self._parts()]
        return [*parts, ""] if not growing and _leaves_reasoning_open(tokenizer, self._tokens) else parts

    @cached_property
    def _hidden_text(self) -> re.Pattern[str]:
        return any_of(filter(None, (self._tokenizer.decode([index]) for index in self._hidden)))

    @property
    def shown(self) -> str:
        return "\n\n".join(self.visible())

    def stream(self) -> Iterator[str]:
        """Yields the text in pieces. All tokens are decoded each time, since their text can depend on neighbours."""
        shown = 0
        for growing in chain((True for _ in self._grow()), [False]):
            if new := "\n\n".join(self.visible(growing=growing))[shown:]:
                shown += len(new)
                yield new

    @property
    def balanced(self) -> bool:
        before = scan(SyntaxState(), self._tokenizer.decode_bytes(self._prompt)).after
        result = scan(before, self._tokenizer.decode_bytes(self._tokens))
        return not (result.mismatched or result.after.open)


def complete_together(saved: SavedModel, completions: Sequence[Completion]) -> None:
    """Generates these completions in batches. None of them may have been started."""
    generate_together(saved.model, [completion.request for completion in completions])


def summary(completions: Iterable[Completion]) -> dict[str, Any]:
    """Statistics for `metrics.json`: the share of unbalanced texts, the mean forward passes, and accepted drafts."""
    done = list(completions)
    if not done:
        return {}
    counts = sum((completion.counts for completion in done), Counter[str]())
    drafted = counts.pop("drafted", 0)
    accepted = counts.pop("accepted", 0)
    figures = {"unbalanced_share": sum(not completion.balanced for completion in done) / len(done)}
    figures |= {f"mean_{name}": total / len(done) for name, total in counts.items()}
    return figures | ({"draft_acceptance": accepted / drafted} if drafted else {})


def text_prompt(saved: SavedModel, text: str) -> TokenIds:
    """`text` as the start of a document."""
    return np.concatenate([saved.tokenizer.marker(END_OF_TEXT), saved.tokenizer.encode(text)])


def chat_prompt(saved: SavedModel, chat: Chat) -> TokenIds:
    if saved.tokenizer.has_text and not saved.tokenizer.template and TURN_START not in saved.tokenizer.special_ids:
        raise UserError("this model has no chat template. Continue a text with it, or fine-tune it first (sft.init).")
    reasons = bool(saved.training.chat and saved.training.chat.include_reasoning)
    return render_prompt(saved.tokenizer, chat, include_reasoning=reasons)
