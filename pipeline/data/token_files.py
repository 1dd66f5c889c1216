"""Token files: little-endian token ids without a header, with an EOS token after each document."""

import bisect
import logging
import os
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.documents import Document, read_batches
from pipeline.errors import UserError
from pipeline.tokenization.base import END_OF_TEXT, TokenIds, Tokenizer

log = logging.getLogger(__name__)

_BLOCK_TOKENS = 2**21
_MAX_OPEN_SHARDS = 32  # For each source. macOS allows a process 256 files.


def _encode(tokenizer: Tokenizer, batch: list[Document]) -> TokenIds:
    eos = tokenizer.marker(END_OF_TEXT)
    parts = []
    for document in batch:
        parts.append(tokenizer.encode(document.text))
        if document.ends:
            parts.append(eos)
    return np.concatenate(parts, dtype=tokenizer.dtype.base, casting="unsafe")


def write_tokens(documents: Path, tokenizer: Tokenizer, target: Path, threads: int) -> dict[str, int]:
    """Tokenises the documents in order. The tokenizers release the GIL, so threads can share the work."""
    counts = {"tokens": 0, "bytes": 0}
    pending: deque[Future[TokenIds]] = deque()
    with target.open("wb") as file, ThreadPoolExecutor(threads) as pool:

        def drain(to: int) -> None:
            while len(pending) > to:
                tokens = pending.popleft().result()
                counts["tokens"] += len(tokens)
                file.write(tokens.tobytes())

        for batch in read_batches(documents):
            counts["bytes"] += sum(document.size for document in batch)
            pending.append(pool.submit(_encode, tokenizer, batch))
            drain(2 * threads)
        drain(0)
    return counts


def _blocks(path: Path, dtype: np.dtype[Any], count: int) -> Iterator[tuple[int, TokenIds]]:
    """Reads `count` tokens in blocks, each with the index of its first token."""
    with path.open("rb") as file:
        for start in range(0, count, _BLOCK_TOKENS):
            yield start, np.frombuffer(file.read(min(_BLOCK_TOKENS, count - start) * dtype.itemsize), dtype=dtype)


def adopt_tokens(path: Path, tokenizer: Tokenizer, target: Path, stated: int | None = None) -> dict[str, int]:
    """Checks a token file of the user's and copies it. With a link, a later edit would change the stored result."""
    dtype = tokenizer.dtype if tokenizer.dtype.shape else np.dtype("<u2")
    size = path.stat().st_size
    held, odd_bytes = divmod(size, dtype.itemsize)
    if odd_bytes or held < 2:
        raise UserError(f"{path}: has {size} bytes, which is not two or more tokens of {dtype.itemsize} bytes each")
    count = stated or held
    if count > held:
        raise UserError(f"{path}: has {held:,} tokens, and the config.json beside it says {count:,}. It was cut off.")
    with target.open("wb") as file:
        for start, block in _blocks(path, dtype, count):
            if fault := tokenizer.check(block):
                raise UserError(f"{path}: token {start + fault.place} {fault.problem}")
            file.write(block.astype(tokenizer.dtype.base).tobytes())
    if count == held:
        return {"tokens": count}
    log.warning(f"Warning: {path}: has {held - count:,} tokens beyond the {count:,} of config.json. They are left out.")
    return {"tokens": count, "tokens_left_out": held - count}


class TokenStream:
    """Shards read in place as one sequence. Plain reads, unlike a memory map, keep no pages in this process."""

    def __init__(self, paths: Sequence[Path], tokenizer: Tokenizer) -> None:
        self._paths = paths
        self._dtype = tokenizer.dtype
        self._arranged = tokenizer.to_model_order
        self.features: tuple[int, ...] = self._dtype.shape
        self._starts = [0, *accumulate(path.stat().st_size // self._dtype.itemsize for path in paths)]
        self._open: dict[int, int] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def _bytes(self, shard: int, offset: int, count: int) -> bytes:
        if shard not in self._open and len(self._open) < _MAX_OPEN_SHARDS:
            self._open[shard] = os.open(self._paths[shard], os.O_RDONLY)
            weakref.finalize(self, os.close, self._open[shard])
        if shard in self._open:
            return os.pread(self._open[shard], count, offset)
        with self._paths[shard].open("rb") as file:
            return os.pread(file.fileno(), count, offset)

    def read(self, start: int, stop: int) -> TokenIds:
        size = self._dtype.itemsize
        content = bytearray()
        while start < min(stop, len(self)):
            shard = bisect.bisect_right(self._starts, start) - 1
            count = min(stop, self._starts[shard + 1]) - start
            content += self._bytes(shard, (start - self._starts[shard]) * size, count * size)
            start += count
        return self._arranged(np.frombuffer(content, dtype=self._dtype))
