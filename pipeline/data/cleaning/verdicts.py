"""Judges the documents of all shards together: length, exact duplicates and near duplicates.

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
    counts = np.bincount(verdicts, minlength=len(Verdict))
    return {
        verdict.reason: int(counts[verdict]) for verdict in Verdict if verdict > Verdict.VALIDATION and counts[verdict]
    }


class _Judge:
    def __init__(self, shards: Sequence[Fingerprints], work: Path) -> None:
        self.shards, self._work = shards, work
        self.starts = np.cumsum([0, *map(len, shards)])
        self.verdicts = np.zeros(self.starts[-1], dtype=np.uint8)

    def collisions(self, keys_of: Callable[[Fingerprints], Hashes]) -> Iterator[tuple[Indices, Indices]]:
        """Each remaining document that shares a key with an earlier one, and the earliest with that key."""
        count = len(self.verdicts) // BUCKET_ROWS + 1
        with ExitStack() as stack:
            buckets = [stack.enter_context(tempfile.TemporaryFile(dir=self._work)) for _ in range(count)]
            for start, shard in zip(self.starts, self.shards, strict=False):
                rows = np.empty(len(shard), dtype=_KEYED)
                rows["key"], rows["document"] = keys_of(shard), np.arange(start, start + len(shard))
                rows = rows[self.verdicts[start : start + len(shard)] <= Verdict.VALIDATION]
                homes = rows["key"] % count
                for index, bucket in enumerate(buckets):
                    bucket.write(rows[homes == index].tobytes())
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
                    documents, rivals = later[at : at + 100_000], earlier[at : at + 100_000]
                    alike = (self.signatures(documents) == self.signatures(rivals)).mean(axis=1) >= similarity
                    self.verdicts[documents[alike]] = Verdict.NEAR_DUPLICATE


def judge(
    shards: Sequence[Fingerprints],
    protected: Sequence[Fingerprints],
    rules: DuplicateSettings,
    work: Path,
    *,
    ranked: bool = False,
) -> list[NDArray[np.uint8]]:
    """The verdicts of each shard. `protected` documents come before all others, and are never dropped.

    Where runs are `ranked` on those, their copies are dropped whatever the rules say.
    """
    court = _Judge([*protected, *shards], work)
    court.verdicts[: court.starts[len(protected)]] = Verdict.VALIDATION
    verdicts = np.split(court.verdicts, court.starts[1:-1])[len(protected) :]
    for shard, own in zip(shards, verdicts, strict=True):
        chars = shard.facts()["chars"]
        own[chars < rules.min_chars] = Verdict.TOO_SHORT
        own[chars > (rules.max_chars or np.inf)] = Verdict.TOO_LONG
    if rules.exact_duplicates:
        for later, _ in court.collisions(lambda shard: shard.facts()["hash"]):
            court.verdicts[later] = Verdict.EXACT_DUPLICATE
    elif ranked:
        for later, earlier in court.collisions(lambda shard: shard.facts()["hash"]):
            court.verdicts[later[court.verdicts[earlier] == Verdict.VALIDATION]] = Verdict.EXACT_DUPLICATE
    if rules.near_duplicates:
        court.drop_near_duplicates(rules.similarity)
    return verdicts
