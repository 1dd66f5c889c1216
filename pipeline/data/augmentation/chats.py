"""Packed chats whose prompts vary from epoch to epoch. A row depends only on the seed, the epoch and its index."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from random import Random
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from pipeline.data.batch import IGNORE, Batch
from pipeline.data.batches import PackedChats, RowDataset
from pipeline.data.seeding import stream_seed
from pipeline.tokenization.base import TokenIds, Tokenizer
from pipeline.tokenization.chat import Chat, TokenizedChat, render_parts

ROOM = 1.25
"""A varied chat may be longer than the original, so the rows grow by this factor."""

Note = TypeVar("Note")


class Example(NamedTuple):
    prompt: str
    answer: str


class Variant(NamedTuple, Generic[Note]):
    example: Example
    note: Note
    """What else its `Augmentation` knows of it, and will make targets of."""


class Placed(NamedTuple, Generic[Note]):
    """A variant, and where its tokens start in a batch."""

    variant: Variant[Note]
    chat: TokenizedChat
    row: int
    start: int


class Augmentation(Protocol[Note]):
    def vary(self, examples: Sequence[Example], randoms: Sequence[Random]) -> list[Variant[Note]]:
        """A variant of each example, which depends only on that example's random generator."""

    def with_targets(self, batch: Batch, placed: Sequence[Placed[Note]]) -> Batch:
        """Adds what the model is to learn besides the answers' tokens."""


def _is_one_request(chat: Chat) -> bool:
    return [message["role"] for message in chat["messages"]] in (["user", "assistant"], ["system", "user", "assistant"])


def _example(chat: Chat) -> Example:
    return Example(*(message["content"] for message in chat["messages"][-2:]))


def examples_of(chats: Sequence[Chat]) -> list[Example]:
    """Of the chats that are one request with its answer. No others are varied."""
    return [_example(chat) for chat in chats if _is_one_request(chat)]


def rendered(tokenizer: Tokenizer, chat: Chat) -> TokenizedChat:
    """Up to its last trained token."""
    [whole] = render_parts(tokenizer, chat)
    end = whole.trained.nonzero()[0][-1] + 1
    return TokenizedChat(whole.tokens[:end], whole.trained[:end], [])


def _sequences(row: Batch) -> Iterator[TokenizedChat]:
    """The chats that a batch of one row holds."""
    assert row.documents is not None
    edges = [0, *(np.flatnonzero(np.diff(row.documents[0])) + 1), None]
    for start, end in pairwise(edges):
        is_target = row.targets[0, start:end] != IGNORE
        if is_target.any():
            length = np.flatnonzero(is_target)[-1] + 1
            tokens = np.append(row.inputs[0, start : start + length], row.targets[0, start + length - 1])
            yield TokenizedChat(tokens, np.append(False, is_target[:length]), [])


def _key(tokens: TokenIds) -> bytes:
    return tokens.astype(np.int64).tobytes()


class _Original(NamedTuple):
    tokenized: TokenizedChat
    chat: Chat | None
    """None if it stays as it is, because it was truncated or has several turns."""


class AugmentedChats(RowDataset):
    is_augmented = True

    def __init__(
        self,
        packed: PackedChats,
        chats: Sequence[Chat],
        augmentation: Augmentation[Any],
        tokenizer: Tokenizer,
        context: int,
        seed: int,
    ) -> None:
        """`chats` are those of the rows, as text."""
        self._packed = packed
        self._augmentation = augmentation
        self._tokenizer = tokenizer
        self._context = context
        self._seed = seed
        self.length = self._with_room(packed.length)
        known = {_key(rendered(tokenizer, chat).tokens): chat for chat in chats if _is_one_request(chat)}
        self._rows = [
            [_Original(one, known.get(_key(one.tokens))) for one in _sequences(packed.fetch([index], [0], 1))]
            for index in range(len(packed))
        ]

    def __len__(self) -> int:
        return len(self._packed)

    def _with_room(self, length: int) -> int:
        return max(length, min(round(ROOM * length), self._context))

    @property
    def lengths(self) -> list[int]:
        return sorted(set(map(self._with_room, self._packed.lengths)))

    def width(self, indices: Sequence[int]) -> int:
        return self._with_room(self._packed.width(indices))

    def _variants(self, indices: Sequence[int], epochs: Sequence[int]) -> list[Variant[Any]]:
        """Of all the chats in these rows that vary, in their order."""
        examples: list[Example] = []
        randoms: list[Random] = []
        for index, epoch in zip(indices, epochs, strict=True):
            own = [_example(original.chat) for original in self._rows[index] if original.chat]
            examples += own
            randoms += [Random(stream_seed(self._seed, "augmentation", epoch, index))] * len(own)
        return self._augmentation.vary(examples, randoms) if examples else []

    def _rendered(self, chat: Chat, example: Example) -> TokenizedChat:
        *system, request, answer = chat["messages"]
        messages = [*system, request | {"content": example.prompt}, answer | {"content": example.answer}]
        return rendered(self._tokenizer, {**chat, "messages": messages})

    def fetch(self, indices: Sequence[int], epochs: Sequence[int], rows: int) -> Batch:
        batch = Batch.blank(rows, self.width(indices), (), documents=True)
        assert batch.documents is not None
        variants = iter(self._variants(indices, epochs))
        placed = []
        for row, index in enumerate(indices):
            spare = self.width([index]) - sum(len(original.tokenized.tokens) - 1 for original in self._rows[index])
            end = 0
            for number, original in enumerate(self._rows[index]):
                tokenized = original.tokenized
                if original.chat:
                    variant = next(variants)
                    varied = self._rendered(original.chat, variant.example)
                    if (growth := len(varied.tokens) - len(tokenized.tokens)) <= spare:
                        placed.append(Placed(variant, varied, row, end))
                        spare -= growth
                        tokenized = varied
                batch.documents[row, end:] = number
                end = batch.put(row, end, tokenized.tokens, tokenized.trained)
        return self._augmentation.with_targets(batch, placed)
