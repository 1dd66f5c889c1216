"""One choice of a response while it is decoded: its text in pieces, its stop strings and its log-probabilities."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pipeline.generation.text import Completion
from pipeline.server.scheduler import Job
from pipeline.tokenization.base import TokenIds, Tokenizer


class ScoredToken(NamedTuple):
    piece: bytes
    log_prob: float
    likeliest: Sequence["ScoredToken"] = ()


@dataclass(frozen=True)
class Delta:
    """What is new in a choice."""

    index: int
    text: str = ""
    reasoning: str = ""
    tokens: list[ScoredToken] = field(default_factory=list)
    finish_reason: str | None = None
    confidence: float | None = None


Deltas = asyncio.Queue[Delta | Exception]


class Choice:
    """The scheduler's thread drives it, and it hands each `Delta` to the event loop."""

    def __init__(
        self,
        index: int,
        completion: Completion,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        deltas: Deltas,
        *,
        streams: bool,
    ) -> None:
        self.completion = completion
        self.is_abandoned = False
        self._index = index
        self._tokenizer = tokenizer
        self._stops = [] if completion.answers.is_structured else stops  # Cutting it would make it invalid.
        self._deltas = deltas
        self._streams = streams
        self._loop = asyncio.get_running_loop()
        self._sent = {"reasoning": 0, "text": 0, "tokens": 0}
        self._has_stop = False
        self._scored: list[ScoredToken] = []
        self.job = Job(replace(completion.request, on_token=self._on_token), self._on_end, lambda: self.is_abandoned)

    def _texts(self, *, growing: bool) -> tuple[str, str]:
        """The reasoning, and the answer before any stop string. While it grows, what may begin one is held back."""
        *reasoning, text = self.completion.visible(growing=growing)
        if growing and not reasoning and self.completion.is_reasoning:
            return text, ""
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._has_stop = True
            text = text[: min(found)]
        elif growing and self._stops:
            text = text[: max(0, len(text) - max(map(len, self._stops)) + 1)]
        return "".join(reasoning), text

    def _delta(self, reasoning: str, text: str) -> Delta:
        sent = self._sent
        self._sent = {"reasoning": len(reasoning), "text": max(len(text), sent["text"]), "tokens": len(self._scored)}
        return Delta(self._index, text[sent["text"] :], reasoning[sent["reasoning"] :], self._scored[sent["tokens"] :])

    def _send(self, item: Delta | Exception) -> None:
        if not self.is_abandoned:
            self._loop.call_soon_threadsafe(self._deltas.put_nowait, item)

    def _score(self, token: TokenIds) -> None:
        record = self.completion.log_probs
        if record:
            pairs = record.likeliest[-1] if record.alternatives else ()
            likeliest = [ScoredToken(self._tokenizer.piece(token_id), value) for token_id, value in pairs]
            piece = self._tokenizer.piece(token.item()) if token.size == 1 else self._tokenizer.decode_bytes(token)
            self._scored.append(ScoredToken(piece, record.chosen[-1], likeliest))

    def _on_token(self, token: TokenIds) -> bool:
        if self.is_abandoned or not self.completion.take(token):
            return False
        self._score(token)
        if self._streams or self._stops:
            texts = self._texts(growing=True)
            if self._streams and (delta := self._delta(*texts)) != Delta(self._index):
                self._send(delta)
        return not self._has_stop

    def _on_end(self, failure: Exception | None) -> None:
        if failure or self.is_abandoned:
            self._send(failure or Delta(self._index))
            return
        completion = self.completion
        completion.close()
        delta = self._delta(*self._texts(growing=False))
        reason = "stop" if completion.finished or self._has_stop else "length"
        confidence = round(completion.confidence, 4) if completion.log_probs else None
        self._send(replace(delta, finish_reason=reason, confidence=confidence))
