"""Span inference's bank: guesses the next tokens from what followed the same last tokens before."""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from pipeline.config.generation import SpanInferenceSettings

ORDERS = (3, 2)
Token = TypeVar("Token", bound=Hashable)


class SpanBank(Generic[Token]):
    def __init__(self, settings: SpanInferenceSettings) -> None:
        self._settings, self._read = settings, 0
        self._followers: dict[tuple[Token, ...], int] = {}
        """From a context to the place of the token that last followed it. The oldest entry goes first."""

    def draft(self, tokens: Sequence[Token]) -> list[Token]:
        """`tokens` are the prompt and the output so far."""
        for place in range(self._read, len(tokens)):
            for context in (tuple(tokens[place - order : place]) for order in ORDERS if order <= place):
                self._followers.pop(context, None)
                self._followers[context] = place
                if len(self._followers) > self._settings.bank_entries:
                    del self._followers[next(iter(self._followers))]
        self._read = len(tokens)
        for order in ORDERS:
            if start := self._followers.get(tuple(tokens[-order:])):
                return list(tokens[start : start + self._settings.bank_max_tokens])
        return []
