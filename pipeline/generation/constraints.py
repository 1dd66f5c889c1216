"""Steers generation by the grammar's machine: its mask, and the debt ledger of its open items."""

import re
from collections.abc import Collection
from functools import lru_cache

import torch
from torch import Tensor

from pipeline.config.generation import DebtLedgerSettings
from pipeline.generation.grammar import SYNTAX, Syntax, read
from pipeline.models.folders import SavedModel
from pipeline.tokenization.base import TokenIds, Tokenizer

_ORDINARY = re.compile(b"[^" + re.escape(SYNTAX) + b"]+")


@lru_cache(maxsize=2)
def _patterns(tokenizer: Tokenizer) -> tuple[list[bytes], Tensor]:
    """Tokens that differ only in their ordinary text act alike, so a few hundred patterns stand for all."""
    hidden, found = tokenizer.all_special_ids(), dict[bytes, int]()
    spelled = (b"x" if id_ in hidden else tokenizer.piece(id_) for id_ in range(tokenizer.vocab_size))
    places = [found.setdefault(_ORDINARY.sub(b"x", piece), len(found)) for piece in spelled]
    return list(found), torch.tensor(places)


class Constraints:
    def __init__(
        self, tokenizer: Tokenizer, ledger: DebtLedgerSettings, stops: Collection[int], prompt: TokenIds
    ) -> None:
        self._tokenizer, self._ledger, self._stops = tokenizer, ledger, list(stops)
        self.syntax = Syntax()
        self.take(prompt)

    def take(self, tokens: TokenIds) -> None:
        self.syntax = read(self.syntax, self._tokenizer.decode_bytes(tokens)).after

    def _shift(self, pattern: bytes, remaining: int) -> float:
        now, ledger, reading = self.syntax, self._ledger, read(self.syntax, pattern)
        if reading.wrong:
            return -torch.inf
        if not ledger.enabled:
            return 0.0
        too_deep = reading.deepest > max(ledger.max_outstanding, len(now.open))
        # Where the prompt left more open than the budget can close, every token still has to close some.
        if too_deep or reading.after.owed >= max(remaining, now.owed):
            return -torch.inf
        return ledger.pressure_weight * len(now.open) * reading.closed_top

    def shifts(self, remaining: int) -> Tensor:
        """To add to the logits. `remaining` counts the token that is about to be chosen."""
        patterns, places_V = _patterns(self._tokenizer)
        shifts_V = torch.tensor([self._shift(pattern, remaining) for pattern in patterns])[places_V]
        if self._ledger.enabled and self.syntax.open:
            shifts_V[self._stops] = -torch.inf
        return shifts_V


def constraints_for(saved: SavedModel, stops: Collection[int], prompt: TokenIds) -> Constraints | None:
    """None unless the model's settings ask for steering."""
    settings = saved.model.settings
    steers = settings.grammar.enabled and settings.grammar.mode == "balanced"
    return Constraints(saved.tokenizer, settings.debt_ledger, stops, prompt) if steers else None
