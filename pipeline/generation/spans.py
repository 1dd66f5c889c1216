"""Drafts for speculative decoding, by prompt lookup: the tokens that followed the same last tokens earlier on."""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from pipeline.config.generation import SpanInferenceSettings

NGRAM_SIZES = (3, 2)
Token = TypeVar("Token", bound=Hashable)


class SpanBank(Generic[Token]):
    def __init__(self, settings: SpanInferenceSettings) -> None:
        self._settings = settings
        self._indexed = 0
        self._followers: dict[tuple[Token, ...], int] = {}
        """For each n-gram, the position of the token that last followed it. The oldest entry is dropped first."""

    def draft(self, tokens: Sequence[Token]) -> list[Token]:
        """`tokens` are the prompt and the output so far."""
        for place in range(self._indexed, len(tokens)):
            for context in (tuple(tokens[place - order : place]) for order in NGRAM_SIZES if order <= place):
                self._followers.pop(context, None)
                self._followers[context] = place
                if len(self._followers) > self._settings.bank_entries:
                    del self._followers[next(iter(self._followers))]
        self._indexed = len(tokens)
        for order in NGRAM_SIZES:
            if start := self._followers.get(tuple(tokens[-order:])):
                return list(tokens[start : start + self._settings.bank_max_tokens])
        return []
