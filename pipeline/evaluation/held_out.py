"""The held-out data that models are scored on."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from pipeline.data.documents import Document, read_documents
from pipeline.data.token_files import TokenStream
from pipeline.evaluation.uncertainty import seeded_sample
from pipeline.tokenization.base import TokenIds, Tokenizer, token_ids_of
from pipeline.tokenization.chat import Chat

BLOCK_TOKENS = 2**20
"""Token files often have no separators. Their text then counts as documents of this length."""

Item = TypeVar("Item")


class EncodedDocument(NamedTuple):
    token_ids: TokenIds
    text: bytes


def evenly_spaced(length: int, limit: int) -> list[int]:
    """At most `limit` indices below `length`."""
    count = min(length, limit)
    return [index * length // count for index in range(count)]


def _sampled(read: Callable[[], Iterable[Item]], limit: int | None) -> Iterable[Item]:
    """A seeded sample of the items. They are read twice, so that they need not all fit in memory."""
    if limit is None:
        return read()
    chosen = set(seeded_sample(sum(1 for _ in read()), limit))
    return (item for index, item in enumerate(read()) if index in chosen)


def _token_documents(path: Path, tokenizer: Tokenizer) -> Iterator[TokenIds]:
    """Splits a token file at its end-of-text tokens."""
    stream = TokenStream([path], tokenizer)
    start = 0
    while start < len(stream):
        tokens = stream.read(start, start + BLOCK_TOKENS)
        pieces = np.split(tokens, np.flatnonzero(token_ids_of(tokens[1:]) == tokenizer.end_of_text) + 1)
        if len(pieces) > 1 and start + len(tokens) < len(stream):
            pieces.pop()  # The last document may continue, so the next block starts with it.
        start += sum(map(len, pieces))
        documents = (piece[token_ids_of(piece) != tokenizer.end_of_text] for piece in pieces)
        yield from filter(len, documents)


@dataclass(frozen=True)
class HeldOut:
    """Where each held-out set is. A run may lack any of them."""

    documents: Path | None = None
    tokens: Path | None = None
    """A token file, which takes the place of the documents where the user gave only tokens."""
    chats: Path | None = None
    pairs: Path | None = None
    reference: Path | None = None
    """The log-probabilities that DPO's reference model gives the pairs."""
    problems: Path | None = None
    tests: Path | None = None
    """The documents of `data.chat_test`."""

    def test_chats(self) -> list[Chat]:
        return [json.loads(document.text) for document in read_documents(self.tests)] if self.tests else []

    @property
    def has_text(self) -> bool:
        return bool(self.documents or self.tokens)

    def _all_documents(self) -> Iterable[Document]:
        return read_documents(self.documents) if self.documents else ()

    def _all_tokens(self, tokenizer: Tokenizer) -> Iterable[TokenIds]:
        return _token_documents(self.tokens, tokenizer) if self.tokens and not self.documents else ()

    def document_count(self, tokenizer: Tokenizer) -> int:
        return sum(1 for _ in self._all_documents()) + sum(1 for _ in self._all_tokens(tokenizer))

    def texts(self, tokenizer: Tokenizer, limit: int | None) -> Iterator[bytes]:
        """All documents, or a seeded sample of `limit` of them."""
        yield from (document.text.encode() for document in _sampled(self._all_documents, limit))
        yield from map(tokenizer.decode_bytes, _sampled(lambda: self._all_tokens(tokenizer), limit))

    def encoded(self, tokenizer: Tokenizer, limit: int | None) -> Iterator[EncodedDocument]:
        """The same documents as `texts`, with their token ids."""
        for document in _sampled(self._all_documents, limit):
            yield EncodedDocument(tokenizer.encode(document.text), document.text.encode())
        for token_ids in _sampled(lambda: self._all_tokens(tokenizer), limit):
            yield EncodedDocument(token_ids, tokenizer.decode_bytes(token_ids))
