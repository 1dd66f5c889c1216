"""Gives each document a verdict, train or drop, by its length and by exact and near duplicates across all shards.

Of two duplicates the earlier stays. Memory holds one byte per document and one bucket of keys;
the keys themselves are spilled to disk.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from enum import IntEnum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.config.data import DuplicateSettings
from pipeline.data.cleaning.fingerprints import PERMUTATIONS, Fingerprints
from pipeline.data.seeding import Hashes, mix

Indices = NDArray[np.int64]

# 16 bands of 8 values make a pair at similarity 0.8 a candidate 95% of the time, and one at 0.9 almost surely.
BAND = 8
BUCKET_ROWS = 2_000_000
_KEYED = np.dtype([("key", "<u8"), ("document", "<i8")])


class Verdict(IntEnum):
    """What becomes of a document or a record. All but the first two are reasons to drop it."""

    TRAIN = 0
    VALIDATION = 1
    TOO_SHORT = 2
    TOO_LONG = 3
    EXACT_DUPLICATE = 4
    NEAR_DUPLICATE = 5
    OVERLAPS_VALIDATION = 6
    OVERLAPS_BENCHMARK = 7
    PROMPT_HELD_OUT = 8
    BENCHMARK_PROMPT = 9
    IN_VALIDATION_TEXT = 10

    @property
    def reason(self) -> str:
        return self.name.lower().replace("_", " ")


def dropped(verdicts: NDArray[np.uint8]) -> dict[str, int]:
    """The number of dropped documents for each reason."""
    counts = np.bincount(verdicts, minlength=len(Verdict))
    return {
        verdict.reason: int(counts[verdict]) for verdict in Verdict if verdict > Verdict.VALIDATION and counts[verdict]
    }


class _DuplicateFinder:
    def __init__(self, shards: Sequence[Fingerprints], work: Path) -> None:
        self.shards = shards
        self._work = work
        self.starts = np.cumsum([0, *map(len, shards)])
        self.verdicts = np.zeros(self.starts[-1], dtype=np.uint8)

    def collisions(self, keys_of: Callable[[Fingerprints], Hashes]) -> Iterator[tuple[Indices, Indices]]:
        """Each remaining document that shares a key with an earlier one, and the earliest with that key."""
        count = len(self.verdicts) // BUCKET_ROWS + 1
        with ExitStack() as stack:
            buckets = [stack.enter_context(tempfile.TemporaryFile(dir=self._work)) for _ in range(count)]
            for start, shard in zip(self.starts, self.shards, strict=False):
                rows = np.empty(len(shard), dtype=_KEYED)
                rows["key"] = keys_of(shard)
                rows["document"] = np.arange(start, start + len(shard))
                rows = rows[self.verdicts[start : start + len(shard)] <= Verdict.VALIDATION]
                bucket_of_row = rows["key"] % count
                for index, bucket in enumerate(buckets):
                    bucket.write(rows[bucket_of_row == index].tobytes())
            for bucket in buckets:
                bucket.seek(0)
                rows = np.frombuffer(bucket.read(), dtype=_KEYED)
                _, first, group = np.unique(rows["key"], return_index=True, return_inverse=True)
                earliest = rows["document"][first[group]]
                later = (earliest != rows["document"]) & (self.verdicts[rows["document"]] == Verdict.TRAIN)
                yield rows["document"][later], earliest[later]

    def signatures(self, documents: Indices) -> NDArray[np.uint16]:
        found = np.empty((len(documents), PERMUTATIONS), dtype=np.uint16)
        owners = np.searchsorted(self.starts, documents, side="right") - 1
        for index in np.unique(owners):
            found[owners == index] = self.shards[index].signatures()[documents[owners == index] - self.starts[index]]
        return found

    def drop_near_duplicates(self, similarity: float) -> None:
        for start in range(0, PERMUTATIONS, BAND):

            def band(shard: Fingerprints, start: int = start) -> Hashes:
                halves = np.ascontiguousarray(shard.signatures()[:, start : start + BAND]).view("<u8")
                return mix(mix(halves[:, 0]) + halves[:, 1])

            for later, earlier in self.collisions(band):
                for at in range(0, len(later), 100_000):
                    documents = later[at : at + 100_000]
                    originals = earlier[at : at + 100_000]
                    alike = (self.signatures(documents) == self.signatures(originals)).mean(axis=1) >= similarity
                    self.verdicts[documents[alike]] = Verdict.NEAR_DUPLICATE


def deduplicate(
    shards: Sequence[Fingerprints],
    protected: Sequence[Fingerprints],
    rules: DuplicateSettings,
    work: Path,
    *,
    ranked: bool = False,
) -> list[NDArray[np.uint8]]:
    """The verdicts of each shard. `protected` documents come before all others, and are never dropped.

    With `ranked`, experiments are compared on those, so their copies are dropped even if duplicates are allowed.
    """
    finder = _DuplicateFinder([*protected, *shards], work)
    finder.verdicts[: finder.starts[len(protected)]] = Verdict.VALIDATION
    verdicts = np.split(finder.verdicts, finder.starts[1:-1])[len(protected) :]
    for shard, own in zip(shards, verdicts, strict=True):
        chars = shard.facts()["chars"]
        own[chars < rules.min_chars] = Verdict.TOO_SHORT
        own[chars > (rules.max_chars or np.inf)] = Verdict.TOO_LONG
    if rules.exact_duplicates:
        for later, _ in finder.collisions(lambda shard: shard.facts()["hash"]):
            finder.verdicts[later] = Verdict.EXACT_DUPLICATE
    elif ranked:
        for later, earlier in finder.collisions(lambda shard: shard.facts()["hash"]):
            finder.verdicts[later[finder.verdicts[earlier] == Verdict.VALIDATION]] = Verdict.EXACT_DUPLICATE
    if rules.near_duplicates:
        finder.drop_near_duplicates(rules.similarity)
    return verdicts
