"""The data that models are scored on."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from pipeline.data.documents import Document, read_documents
from pipeline.data.token_files import TokenStream
from pipeline.evaluation.uncertainty import seeded_sample
from pipeline.tokenization.base import TokenIds, Tokenizer, token_ids_of
from pipeline.tokenization.chat import Chat

BLOCK_TOKENS = 2**20
"""Token files often have no separators. Their text then counts as documents of this length."""

Item = TypeVar("Item")


def evenly_spaced(length: int, most: int) -> list[int]:
    count = min(length, most)
    return [index * length // count for index in range(count)]


def _sampled(read: Callable[[], Iterable[Item]], most: int | None) -> Iterable[Item]:
    """It reads the items twice, so as not to hold them all."""
    if most is None:
        return read()
    chosen = set(seeded_sample(sum(1 for _ in read()), most))
    return (item for index, item in enumerate(read()) if index in chosen)


def held_out_chats(folder: Path) -> list[Chat]:
    return list(map(json.loads, (folder / "val.jsonl").read_bytes().splitlines()))


def _token_documents(path: Path, tokenizer: Tokenizer) -> Iterator[TokenIds]:
    stream = TokenStream([path], tokenizer)
    start = 0
    while start < len(stream):
        tokens = stream.read(start, start + BLOCK_TOKENS)
        pieces = np.split(tokens, np.flatnonzero(token_ids_of(tokens[1:]) == tokenizer.end_of_text) + 1)
        if len(pieces) > 1 and start + len(tokens) < len(stream):
            pieces.pop()  # It goes on beyond this block, and so opens the next.
        start += sum(map(len, pieces))
        documents = (piece[token_ids_of(piece) != tokenizer.end_of_text] for piece in pieces)
        yield from filter(len, documents)


@dataclass(frozen=True)
class HeldOut:
    """Any of them may be absent."""

    documents: Path | None
    tokens: Path | None
    """Stands in for the documents where the user gave only token files."""
    chats: Path | None
    pairs: Path | None = None
    reference: Path | None = None
    problems: Path | None = None

    def _all_documents(self) -> Iterable[Document]:
        return read_documents(self.documents) if self.documents else ()

    def _all_tokens(self, tokenizer: Tokenizer) -> Iterable[TokenIds]:
        return _token_documents(self.tokens, tokenizer) if self.tokens and not self.documents else ()

    def document_count(self, tokenizer: Tokenizer) -> int:
        return sum(1 for _ in self._all_documents()) + sum(1 for _ in self._all_tokens(tokenizer))

    def texts(self, tokenizer: Tokenizer, most: int | None) -> Iterator[bytes]:
        """All documents, or a seeded sample of `most`."""
        yield from (one.text.encode() for one in _sampled(self._all_documents, most))
        yield from map(tokenizer.decode_bytes, _sampled(lambda: self._all_tokens(tokenizer), most))

    def encoded(self, tokenizer: Tokenizer, most: int | None) -> Iterator[tuple[TokenIds, int]]:
        """The same documents, as their tokens and their sizes in bytes."""
        for one in _sampled(self._all_documents, most):
            yield tokenizer.encode(one.text), one.size
        for tokens in _sampled(lambda: self._all_tokens(tokenizer), most):
            yield tokens, len(tokenizer.decode_bytes(tokens))
