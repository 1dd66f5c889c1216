"""Hashes of the word n-grams of many texts at once, with no Python loop over words.

Letter case, punctuation and spacing don't count. A polynomial hash of the words' bytes modulo 2^64
makes any n-gram's hash a difference of two prefix sums.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from pipeline.data.seeding import Hashes, mix

_BASE = 0x9E3779B97F4A7C15
_IN_WORD = np.array([byte >= 0x80 or chr(byte).isalnum() for byte in range(256)])
_BYTE_VALUES = mix(np.arange(1, 257))


@cache
def _powers(bits: int) -> tuple[Hashes, Hashes]:
    """The first 2**bits powers of the base, and those of its inverse."""
    up, down = (
        np.cumprod(np.full(2**bits, base, dtype=np.uint64), dtype=np.uint64) for base in (_BASE, pow(_BASE, -1, 2**64))
    )
    return up, down


class Words:
    """The words of a batch of texts."""

    def __init__(self, texts: Sequence[str]) -> None:
        encoded = [text.lower().encode() for text in texts]
        data = np.frombuffer(b" " + b" ".join(encoded) + b"   ", dtype=np.uint8)
        inside = _IN_WORD.take(data)
        punctuation = np.flatnonzero((data[:-1] == 0xE2) & (data[1:] == 0x80))  # Curly quotes, dashes and the like.
        inside[np.add.outer(punctuation, np.arange(3))] = False
        inside[np.add.outer(np.flatnonzero((data[:-1] == 0xC2) & (data[1:] == 0xA0)), np.arange(2))] = False
        # Chinese and Japanese have no spaces, so each of their characters is a word.
        first = inside & (~np.roll(inside, 1) | ((data >= 0xE3) & (data <= 0xE9)))
        letters = data[inside]
        up, self._down = _powers(len(letters).bit_length())
        sums = np.zeros(len(letters) + 1, dtype=np.uint64)
        np.cumsum(_BYTE_VALUES.take(letters) * up[: len(letters)], out=sums[1:])
        self._edges = np.append(np.flatnonzero(first[inside]), len(letters))
        self._sums = sums[self._edges]
        starts = np.cumsum([0, *(len(text) + 1 for text in encoded)])
        self._first_word = np.searchsorted(np.flatnonzero(first), starts, side="right")
        self.counts: NDArray[np.int64] = np.diff(self._first_word)
        """The number of words in each text."""

    def ngrams(self, n: int, *, short_texts: bool = False) -> tuple[Hashes, NDArray[np.int64]]:
        """The hashes and the text that each is from. With `short_texts`, a shorter text is one n-gram."""
        grams = np.maximum(self.counts - n + 1, np.minimum(self.counts, 1) if short_texts else 0)
        owners = np.repeat(np.arange(len(grams)), grams)
        begin = np.arange(len(owners)) + np.repeat(self._first_word[:-1] - (np.cumsum(grams) - grams), grams)
        end = begin + np.minimum(self.counts, n)[owners]
        return mix((self._sums[end] - self._sums[begin]) * self._down[self._edges[begin]]), owners
