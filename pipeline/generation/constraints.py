"""Constrained decoding. `grammar.mode: balanced` makes a model close the brackets, quotes and fences that are open."""

import re
from collections.abc import Collection
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from pipeline.config.answers import AnswerFormat
from pipeline.config.generation import DebtLedgerSettings
from pipeline.generation.copying import CopyingConstraint
from pipeline.generation.grammar import SYNTAX, SyntaxState, scan
from pipeline.generation.sampling import Constraint
from pipeline.models.folders import SavedModel
from pipeline.tokenization.base import TokenIds, Tokenizer
from pipeline.tokenization.grammars import AnswerConstraint, grammar_for

_ORDINARY_TEXT = re.compile(b"[^" + re.escape(SYNTAX) + b"]+")


@lru_cache(maxsize=2)
def _patterns(tokenizer: Tokenizer) -> tuple[list[bytes], NDArray[np.int64]]:
    """The distinct patterns of the vocabulary, and the index of each token's pattern.

    A pattern is a token with each run of ordinary text replaced by `x`. Tokens with the same pattern are constrained
    alike, so only a few hundred have to be scanned at each step.
    """
    special_ids = tokenizer.all_special_ids()
    indices: dict[bytes, int] = {}
    pieces = (b"x" if id_ in special_ids else tokenizer.piece(id_) for id_ in range(tokenizer.vocab_size))
    pattern_of_token = [indices.setdefault(_ORDINARY_TEXT.sub(b"x", piece), len(indices)) for piece in pieces]
    return list(indices), np.array(pattern_of_token)


class BalancedBrackets(Constraint):
    """Forbids a token that closes the wrong bracket. Under `debt_ledger`, the text also cannot end with one open."""

    def __init__(
        self, tokenizer: Tokenizer, settings: DebtLedgerSettings, stops: Collection[int], prompt: TokenIds
    ) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._stops = list(stops)
        self._state = SyntaxState()
        self.advance(prompt)

    def advance(self, tokens: TokenIds) -> None:
        self._state = scan(self._state, self._tokenizer.decode_bytes(tokens)).after

    def _bias(self, pattern: bytes, remaining: int) -> float:
        state = self._state
        result = scan(state, pattern)
        if result.mismatched:
            return -np.inf
        if not self._settings.enabled:
            return 0.0
        too_deep = result.max_depth > max(self._settings.max_outstanding, len(state.open))
        # If the prompt left more open than the remaining tokens can close, each token must still close something.
        too_late = result.after.tokens_to_close >= max(remaining, state.tokens_to_close)
        if too_deep or too_late:
            return -np.inf
        return self._settings.pressure_weight * len(state.open) * result.closed_innermost

    def logit_bias(self, remaining: int) -> NDArray[np.float32]:
        patterns, pattern_V = _patterns(self._tokenizer)
        bias_V: NDArray[np.float32] = np.array([self._bias(one, remaining) for one in patterns], np.float32)[pattern_V]
        if self._settings.enabled and self._state.open:
            bias_V[self._stops] = -np.inf
        return bias_V


def constraints_for(
    saved: SavedModel, stops: Collection[int], prompt: TokenIds, answers: AnswerFormat | None
) -> Constraint | None:
    """The constraint that a model folder asks for, if any. `answers` is None for a text that is no chat's answer."""
    if answers and answers.is_structured:
        grammar = grammar_for(saved.tokenizer, answers)
        if answers.copied_keys:
            return CopyingConstraint(grammar, saved.tokenizer, prompt, answers.copied_keys)
        return AnswerConstraint(grammar)
    settings = saved.model.settings
    if settings.grammar.enabled and settings.grammar.mode == "balanced":
        return BalancedBrackets(saved.tokenizer, settings.debt_ledger, stops, prompt)
    return None
