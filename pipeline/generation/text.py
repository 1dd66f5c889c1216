"""From a text or a chat to its continuation, whole or as it comes."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from pipeline.errors import UserError
from pipeline.generation.batching import Request, generate_together
from pipeline.generation.constraints import constraints_for
from pipeline.generation.grammar import Syntax, read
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
"""The last tokens of a prompt, which show whether it has opened the reasoning."""


def _after_last(tokenizer: Tokenizer, tokens: TokenIds, marker: str) -> int:
    """Where the tokens go on after the marker, or 0 without it."""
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
    return {*tokenizer.stop_ids(chat=True), tokenizer.special_ids.get(TURN_START, tokenizer.end_of_text)}


def _whole_characters(tokenizer: Tokenizer, tokens: TokenIds) -> str:
    return tokenizer.decode_bytes(tokens).decode(errors="ignore").rstrip("\ufffd")


class Completion:
    """Nothing is generated until it is read."""

    def __init__(self, saved: SavedModel, prompt: TokenIds, sampling: Sampling) -> None:
        tokenizer = saved.tokenizer
        self._tokenizer, self._prompt, self._tokens = tokenizer, prompt, prompt[:0]
        self._hidden = list(tokenizer.all_special_ids())
        self._stops = answer_stops(tokenizer)
        constraints = constraints_for(saved, self._stops, prompt)
        self.counts: Counter[str] = Counter()
        self.finished = False
        """The model ended it, before any limit did."""
        self.request = Request(prompt, self._stops, sampling, self._take, constraints, self.counts)
        self._source = self.request.alone(saved.model)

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
        """So far, with the markers inside it spelled out."""
        return self._tokenizer.decode(self._tokens)

    @property
    def after_reasoning(self) -> str:
        return content_of(self._tokenizer, self._tokens, self._prompt)

    def _parts(self) -> list[TokenIds]:
        """Without markers: the reasoning, if there is any, and the answer."""
        cuts = np.flatnonzero(token_ids_of(self._tokens) == self._tokenizer.special_ids.get(THINKING_END, -1))[:1]
        return [part[~np.isin(token_ids_of(part), self._hidden)] for part in np.split(self._tokens, cuts)]

    def visible(self, *, growing: bool = False) -> list[str]:
        """Those parts as whole characters only."""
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
        """All is decoded anew each time, because some tokenizers spell a token by its neighbours."""
        shown = 0
        for growing in chain((True for _ in self._grow()), [False]):
            if new := "\n\n".join(self.visible(growing=growing))[shown:]:
                shown += len(new)
                yield new

    @property
    def balanced(self) -> bool:
        before = read(Syntax(), self._tokenizer.decode_bytes(self._prompt)).after
        reading = read(before, self._tokenizer.decode_bytes(self._tokens))
        return not (reading.wrong or reading.after.open)


def complete_together(saved: SavedModel, completions: Sequence[Completion]) -> None:
    """None of them may have been read yet."""
    generate_together(saved.model, [completion.request for completion in completions])


def summary(completions: Iterable[Completion]) -> dict[str, Any]:
    """What the aids to generation did."""
    done = list(completions)
    if not done:
        return {}
    counts = sum((completion.counts for completion in done), Counter[str]())
    drafted, accepted = counts.pop("drafted", 0), counts.pop("accepted", 0)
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
