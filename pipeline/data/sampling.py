"""The seeded, capped sample of the training text that a tokenizer learns from."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from pipeline.data.documents import read_batches, total_bytes
from pipeline.data.seeding import stream_seed
from pipeline.tokenization.base import Corpus


def corpus_of(shards: Sequence[Path], seed: int, threads: int) -> Corpus:
    size = sum(map(total_bytes, shards))

    def sample(limit: int) -> Iterator[list[str]]:
        # A document's own hash decides, so the sample doesn't depend on how the text is sharded.
        threshold = 2**64 * limit / max(size, 1)
        salt = stream_seed(seed, "tokenizer sample")
        for shard in shards:
            for batch in read_batches(shard):
                yield [
                    document.text
                    for document in batch
                    if xxhash.xxh3_64_intdigest(document.text.encode(), salt) < threshold
                ]

    return Corpus(size, sample, threads)
