"""Finds training text that overlaps the validation set or a benchmark, by word n-grams."""

import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.config.data import OverlapSettings
from pipeline.data.cleaning.ngrams import Words
from pipeline.data.cleaning.prompts import benchmark_records
from pipeline.data.cleaning.verdicts import Verdict
from pipeline.data.documents import Document, Shard, read_batches
from pipeline.data.seeding import Hashes

# A benchmark's text that is shorter than an n-gram must match whole. With fewer words it would match by chance.
SHORTEST_ITEM = 8
# An n-gram that more training texts contain is stock wording, not a copy. GPT-3's decontamination has the same limit.
MOST_COPIES = 10
_FILTER_BITS = np.uint64(26)


class _Index:
    """Sorted n-gram hashes, behind a table that rules out most misses without a search."""

    def __init__(self, hashes: Hashes, owners: NDArray[np.int64]) -> None:
        self.hashes, first = np.unique(hashes, return_index=True)
        self.owners = owners[first]
        self._filter = np.zeros(2 ** int(_FILTER_BITS), dtype=bool)
        self._filter[self.hashes >> (64 - _FILTER_BITS)] = True

    def find(self, hashes: Hashes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Which of `hashes` are in the index, and where."""
        likely = np.flatnonzero(self._filter[hashes >> (64 - _FILTER_BITS)])
        places = np.minimum(np.searchsorted(self.hashes, hashes[likely]), len(self.hashes) - 1)
        hit = self.hashes[places] == hashes[likely]
        return likely[hit], places[hit]

    def distinct(self, texts: NDArray[np.int64], places: NDArray[np.int64]) -> tuple[NDArray[np.int64], ...]:
        """These pairs of a text and a place in the index, each only once."""
        return np.divmod(np.unique(texts * len(self.hashes) + places), max(len(self.hashes), 1))


def _ngrams(texts: Sequence[str], n: int, *, short_texts: bool) -> tuple[Hashes, NDArray[np.int64], NDArray[np.int64]]:
    """The n-grams' hashes, the index of the text that each is from, and each text's number of words."""
    parts = [(start, Words(_composed(texts[start : start + 500]))) for start in range(0, max(len(texts), 1), 500)]
    grams = [(start, *words.ngrams(n, short_texts=short_texts)) for start, words in parts]
    return (
        np.concatenate([hashes for _, hashes, _ in grams]),
        np.concatenate([owners + start for start, _, owners in grams]),
        np.concatenate([words.counts for _, words in parts]),
    )


def _composed(texts: Sequence[str]) -> list[str]:
    return [unicodedata.normalize("NFKC", text) for text in texts]


def benchmark_texts(paths: Iterable[Path]) -> list[str]:
    return list(itertools.chain.from_iterable(benchmark_records(paths)))


class Contamination:
    """Finds the texts that share n-grams with the validation documents or with a benchmark."""

    def __init__(self, validation: Sequence[str], benchmarks: Sequence[str], rules: OverlapSettings) -> None:
        self._rules = rules
        self._validation = self._benchmarks = None
        self._lengths: list[int] = []
        if rules.decontaminate and validation:
            hashes, owners, counts = _ngrams(validation, rules.ngram, short_texts=False)
            self._validation = _Index(hashes, owners)
            self._sizes = np.maximum(counts - rules.ngram + 1, rules.ngram)
        if benchmarks:
            hashes, owners, counts = _ngrams(benchmarks, rules.ngram, short_texts=True)
            lengths = np.minimum(counts, rules.ngram)
            usable = lengths >= min(SHORTEST_ITEM, rules.ngram)
            self._benchmarks = _Index(hashes[usable[owners]], owners[usable[owners]])
            self._lengths = np.unique(lengths[usable]).tolist()

    def ignore_stock_wording(self, batches: Iterable[Sequence[str]]) -> None:
        """From now on, an n-gram of the validation documents doesn't count if many of these training texts have it."""
        if (index := self._validation) is None:
            return
        copies = np.zeros(len(index.hashes), dtype=np.int64)
        for texts in batches:
            hashes, owners = Words(_composed(texts)).ngrams(self._rules.ngram)
            hits, places = index.find(hashes)
            np.add.at(copies, index.distinct(owners[hits], places)[1], 1)
        self._validation = _Index(index.hashes[copies <= MOST_COPIES], index.owners[copies <= MOST_COPIES])

    def _overlapping(self, words: Words, index: _Index) -> NDArray[np.int64]:
        """The texts that overlap a validation document.

        One shared n-gram proves little in formulaic text, so a share of either document must be shared.
        """
        hashes, owners = words.ngrams(self._rules.ngram)
        hits, places = index.find(hashes)
        shared = np.bincount(owners[hits], minlength=len(words.counts))
        mostly_copied = np.flatnonzero(
            (shared > 0) & (shared >= self._rules.overlap * (words.counts - self._rules.ngram + 1))
        )
        texts, ngrams = index.distinct(owners[hits], places)
        pairs, counts = np.unique(texts * len(self._sizes) + index.owners[ngrams], return_counts=True)
        contains_one = pairs[counts >= self._rules.overlap * self._sizes[pairs % len(self._sizes)]] // len(self._sizes)
        return np.union1d(mostly_copied, contains_one)

    def verdicts(self, texts: Sequence[str]) -> NDArray[np.uint8]:
        verdicts = np.zeros(len(texts), dtype=np.uint8)
        if self._validation or self._benchmarks:
            words = Words(_composed(texts))
            if self._validation:
                verdicts[self._overlapping(words, self._validation)] = Verdict.OVERLAPS_VALIDATION
            if self._benchmarks:
                for hashes, owners in map(words.ngrams, self._lengths):
                    verdicts[owners[self._benchmarks.find(hashes)[0]]] = Verdict.OVERLAPS_BENCHMARK
        return verdicts


def training_documents(
    path: Path, shard: Shard, verdicts: NDArray[np.uint8], contamination: Contamination
) -> Iterator[tuple[int, Document]]:
    """The shard's training documents, with their indices. It updates `verdicts` as it finds contaminated ones."""
    start = 0
    for batch in read_batches(path, shard):
        own = verdicts[start : start + len(batch)]
        remaining = np.flatnonzero(own == Verdict.TRAIN)
        own[remaining] = contamination.verdicts([batch[index].text for index in remaining])
        yield from itertools.compress(enumerate(batch, start), own == Verdict.TRAIN)
        start += len(batch)
