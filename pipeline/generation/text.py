"""From a text or a chat to the text of its completion, whole or streamed."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.config.answers import AnswerFormat
from pipeline.data.answers.spelling import spelled_chat
from pipeline.errors import UserError
from pipeline.generation.batching import generate_together
from pipeline.generation.confidence import confidence
from pipeline.generation.constraints import constraints_for
from pipeline.generation.decoding import stream
from pipeline.generation.grammar import SyntaxState, scan
from pipeline.generation.requests import Request
from pipeline.generation.sampling import LogProbs, Sampling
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
from pipeline.tokenization.chat import Chat, Message, render_prompt
from pipeline.tokenization.grammars import AnswerConstraint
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

    def __init__(
        self,
        saved: SavedModel,
        prompt: TokenIds,
        sampling: Sampling,
        answers: AnswerFormat | None = None,
        log_probs: LogProbs | None = None,
    ) -> None:
        """`answers` is the format that the answer to a chat must have. The `confidence` needs `log_probs`."""
        tokenizer = saved.tokenizer
        self.answers = answers or AnswerFormat()
        self.log_probs = log_probs
        self._model = saved.model
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._generated: list[TokenIds] = []
        self._hidden = list(tokenizer.all_special_ids())
        self._stops = answer_stops(tokenizer)
        constraint = constraints_for(saved, self._stops, prompt, answers)
        self.counts: Counter[str] = Counter()
        self.finished = False
        """Whether the model wrote a stop token before it reached a length limit."""
        self.request = Request(prompt, self._stops, sampling, self.take, constraint, self.counts, log_probs=log_probs)

    def take(self, token: TokenIds) -> bool:
        """Adds the next token, and returns whether the completion goes on."""
        self.finished = token.item(0) in self._stops
        if not self.finished:
            self._generated.append(token)
        return not self.finished

    @property
    def tokens(self) -> TokenIds:
        """The tokens so far, without a stop token."""
        return np.concatenate([self._prompt[:0], *self._generated])

    def close(self) -> None:
        """Called when decoding has ended. It completes a label or JSON that was cut off, so that it is still valid."""
        constraint = self.request.constraint
        if isinstance(constraint, AnswerConstraint) and not self.finished:
            self._generated.append(np.array(constraint.grammar.closing(self.tokens), dtype=np.int64))

    def complete(self) -> "Completion":
        for _ in stream(self._model, self.request):
            pass
        self.close()
        return self

    @property
    def confidence(self) -> float:
        """From 0 to 1. A label or JSON that was cut off has 0."""
        assert self.log_probs, "the completion has recorded its log-probabilities"
        is_cut_off = self.answers.is_structured and not self.finished
        return 0.0 if is_cut_off else confidence(self.log_probs.chosen, self.answers)

    @property
    def text(self) -> str:
        """The text so far, including any special tokens."""
        return self._tokenizer.decode(self.tokens)

    @property
    def after_reasoning(self) -> str:
        return content_of(self._tokenizer, self.tokens, self._prompt)

    def _parts(self) -> list[TokenIds]:
        """The tokens of the reasoning, if there is any, and of the answer. Special tokens are left out."""
        cuts = np.flatnonzero(token_ids_of(self.tokens) == self._tokenizer.special_ids.get(THINKING_END, -1))[:1]
        return [part[~np.isin(token_ids_of(part), self._hidden)] for part in np.split(self.tokens, cuts)]

    def visible(self, *, growing: bool = False) -> list[str]:
        """The reasoning, if there is any, and the answer, as text. An incomplete last character is left out."""
        tokenizer = self._tokenizer
        if tokenizer.template:
            prompt_end = tokenizer.decode(self._prompt[-PROMPT_END:])
            parts = tokenizer.template.split_reasoning(
                _whole_characters(tokenizer, self.tokens), prompt_end, growing=growing
            )
            return [self._hidden_text.sub("", part) for part in parts]
        parts = [_whole_characters(tokenizer, part) for part in self._parts()]
        return [*parts, ""] if not growing and _leaves_reasoning_open(tokenizer, self.tokens) else parts

    @property
    def is_reasoning(self) -> bool:
        """Whether all of the text so far is reasoning."""
        return len(parts := self.visible()) > 1 and not parts[-1]

    @cached_property
    def _hidden_text(self) -> re.Pattern[str]:
        return any_of(filter(None, (self._tokenizer.decode([index]) for index in self._hidden)))

    @property
    def shown(self) -> str:
        return "\n\n".join(self.visible())

    def stream(self) -> Iterator[str]:
        """Yields the text in pieces. All tokens are decoded each time, since their text can depend on neighbours."""
        shown = 0
        for _ in stream(self._model, self.request):
            if new := "\n\n".join(self.visible(growing=True))[shown:]:
                shown += len(new)
                yield new
        self.close()
        if rest := self.shown[shown:]:
            yield rest

    @property
    def balanced(self) -> bool:
        before = scan(SyntaxState(), self._tokenizer.decode_bytes(self._prompt)).after
        result = scan(before, self._tokenizer.decode_bytes(self.tokens))
        return not (result.mismatched or result.after.open)


def complete_together(saved: SavedModel, completions: Sequence[Completion]) -> None:
    """Generates these completions in batches. None of them may have been started."""
    generate_together(saved.model, [completion.request for completion in completions])
    for completion in completions:
        completion.close()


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
    answers = saved.answers
    if answers.system and chat["messages"][0]["role"] != "system":
        chat = {**chat, "messages": [Message(role="system", content=answers.system), *chat["messages"]]}
    return render_prompt(saved.tokenizer, spelled_chat(chat, answers), include_reasoning=reasons)
