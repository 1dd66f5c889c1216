"""The data that models are scored on."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.data.documents import read_documents
from pipeline.data.token_files import TokenStream
from pipeline.tokenization.base import Ids, Tokenizer, ids_of
from pipeline.tokenization.chat import Chat

# Ready-made validation files can be huge, and often have no separators.
MOST_READY_TOKENS = 2**20


def evenly_spaced(length: int, most: int) -> list[int]:
    count = min(length, most)
    return [index * length // count for index in range(count)]


def held_out_chats(folder: Path, most: int) -> list[Chat]:
    lines = (folder / "val.jsonl").read_bytes().splitlines()
    return [json.loads(lines[index]) for index in evenly_spaced(len(lines), most)]


def _token_documents(path: Path, tokenizer: Tokenizer) -> Iterator[Ids]:
    tokens = TokenStream([path], tokenizer).read(0, MOST_READY_TOKENS)
    for piece in np.split(tokens, np.flatnonzero(ids_of(tokens) == tokenizer.end_of_text)):
        document = piece[ids_of(piece) != tokenizer.end_of_text]
        if len(document):
            yield document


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

    def texts(self, tokenizer: Tokenizer, most: int | None) -> Iterator[bytes]:
        if self.documents:
            yield from (one.text.encode() for one in itertools.islice(read_documents(self.documents), most))
        elif self.tokens:
            yield from map(tokenizer.decode_bytes, itertools.islice(_token_documents(self.tokens, tokenizer), most))

    def encoded(self, tokenizer: Tokenizer, most: int | None) -> Iterator[tuple[Ids, int]]:
        """The same documents, as their tokens and their sizes in bytes."""
        if self.documents:
            for one in itertools.islice(read_documents(self.documents), most):
                yield tokenizer.encode(one.text), one.size
        elif self.tokens:
            for tokens in itertools.islice(_token_documents(self.tokens, tokenizer), most):
                yield tokens, len(tokenizer.decode_bytes(tokens))
