"""Token files: headerless little-endian ids, each document followed by the end-of-text token."""

import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.documents import Document, read_batches
from pipeline.errors import UserError
from pipeline.tokenization.base import END_OF_TEXT, Ids, Tokenizer

_BLOCK_TOKENS = 2**24


def _encode(tokenizer: Tokenizer, batch: list[Document]) -> Ids:
    end, parts = tokenizer.marker(END_OF_TEXT), []
    for document in batch:
        parts += [tokenizer.encode(document.text), end] if document.ends else [tokenizer.encode(document.text)]
    return np.concatenate(parts, dtype=tokenizer.dtype, casting="unsafe")


def write_tokens(documents: Path, tokenizer: Tokenizer, target: Path, threads: int) -> dict[str, int]:
    """The encoders release the interpreter lock, so threads share the work. The order stays the file's."""
    counts = {"tokens": 0, "bytes": 0}
    pending: deque[Future[Ids]] = deque()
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


def _blocks(path: Path, dtype: np.dtype[Any]) -> Iterator[Ids]:
    with path.open("rb") as file:
        while block := file.read(_BLOCK_TOKENS * dtype.itemsize):
            yield np.frombuffer(block, dtype=dtype)


def adopt_tokens(path: Path, tokenizer: Tokenizer, target: Path) -> dict[str, int]:
    """Check a user's uint16 file and copy it. A link would let an edit reach the store."""
    size, seen = path.stat().st_size, 0
    if size % 2 or size < 4:
        raise UserError(f"{path}: has {size} bytes, which is not a sequence of at least two uint16 ids")
    for block in _blocks(path, np.dtype("<u2")):
        if int(block.max()) >= tokenizer.vocab_size:
            at = int(np.argmax(block >= tokenizer.vocab_size))
            raise UserError(
                f"{path}: token {seen + at} has id {block[at]}, but the tokenizer has {tokenizer.vocab_size} ids. "
                "Name the tokenizer that made the file."
            )
        seen += len(block)
    if tokenizer.dtype.itemsize == 2:
        shutil.copyfile(path, target)
    else:
        with target.open("wb") as file:
            file.writelines(block.astype(tokenizer.dtype).tobytes() for block in _blocks(path, np.dtype("<u2")))
    return {"tokens": seen}


class TokenStream:
    """Shards read in place as one sequence. Plain reads, unlike a memory map, keep no pages in this process."""

    def __init__(self, paths: Sequence[Path], tokenizer: Tokenizer) -> None:
        self._paths, self._dtype = paths, tokenizer.dtype
        self._starts = np.cumsum([0, *(path.stat().st_size // self._dtype.itemsize for path in paths)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, start: int, stop: int) -> Ids:
        parts = [np.empty(0, dtype=self._dtype)]
        while start < min(stop, len(self)):
            shard = int(np.searchsorted(self._starts, start, side="right")) - 1
            count = min(stop, int(self._starts[shard + 1])) - start
            offset = (start - int(self._starts[shard])) * self._dtype.itemsize
            parts.append(np.fromfile(self._paths[shard], dtype=self._dtype, count=count, offset=offset))
            start += count
        return np.concatenate(parts)
