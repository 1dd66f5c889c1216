"""Constrains the values of some JSON keys to spans of the prompt, so that a name is never misspelt or made up."""

import json
import re
from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache
from itertools import accumulate

import numpy as np

from pipeline.data.answers.copied_values import pieces_of
from pipeline.tokenization.base import TokenIds, Tokenizer
from pipeline.tokenization.grammars import AnswerConstraint, AnswerGrammar, Bias

_TEXT = rb'(?:[^"\\]|\\.)*'
_OPEN_VALUE = re.compile(rb'(?:{|, )"(?P<key>%b)": (?:\[(?:"%b", )*)?"(?P<value>%b\\?)\Z' % ((_TEXT,) * 3))
"""The end of an answer that is within a key's string, or within one of its list of strings."""


@lru_cache(maxsize=2**14)
def _escaped(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False)[1:-1].encode()


class _Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.pieces = tokenizer.pieces
        self.prefixes = {piece[:end] for piece in self.pieces for end in range(len(piece) + 1)}
        self.by_bytes: dict[bytes, list[int]] = defaultdict(list)
        self.closing: dict[bytes, list[int]] = defaultdict(list)
        """The tokens that end a string, by what they add to it first."""
        for token_id, piece in enumerate(self.pieces):
            self.by_bytes[piece].append(token_id)
            if b'"' in piece:
                self.closing[piece.partition(b'"')[0]].append(token_id)


_vocabulary = lru_cache(maxsize=2)(_Vocabulary)


class CopyingConstraint(AnswerConstraint):
    """A span never begins or ends within a word, or with a space. Where the schema allows none, it alone holds."""

    def __init__(self, grammar: AnswerGrammar, tokenizer: Tokenizer, prompt: TokenIds, keys: Collection[str]) -> None:
        super().__init__(grammar)
        self._vocabulary = _vocabulary(tokenizer)
        self._keys = set(map(_escaped, keys))
        pieces = pieces_of(tokenizer.decode(prompt).rstrip())
        self._source = b"".join(map(_escaped, pieces))
        edges = list(accumulate((len(_escaped(piece)) for piece in pieces), initial=0))
        visible = [index for index, piece in enumerate(pieces) if not piece.isspace()]
        self._starts = {edges[index] for index in visible}
        self._ends = {edges[index + 1] for index in visible}
        self._answer = b""

    def advance(self, tokens: TokenIds) -> None:
        super().advance(tokens)
        self._answer += b"".join(self._vocabulary.pieces[token_id] for token_id in tokens.tolist())

    def _open_value(self) -> bytes | None:
        """What has been written of a value that must be copied, if the answer is within one."""
        found = _OPEN_VALUE.search(self._answer)
        return found["value"] if found and found["key"] in self._keys else None

    def _continuations(self, value: bytes) -> list[int]:
        vocabulary = self._vocabulary
        token_ids: list[int] = []
        for start in (edge + len(value) for edge in self._starts if self._source.startswith(value, edge)):
            for end in range(start, len(self._source) + 1):
                if (piece := self._source[start:end]) not in vocabulary.prefixes:
                    break
                token_ids += vocabulary.by_bytes.get(piece, ())
                if end in self._ends or not (value or piece):
                    token_ids += vocabulary.closing.get(piece, ())
        return token_ids

    def logit_bias(self, remaining: int) -> Bias:
        bias_V = super().logit_bias(remaining)
        if (value := self._open_value()) is None:
            return bias_V
        token_ids = self._continuations(value)
        copying_V = np.full_like(bias_V, -np.inf)
        copying_V[token_ids] = bias_V[token_ids]
        return copying_V if copying_V.max() == 0 else bias_V
