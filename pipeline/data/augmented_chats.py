"""Packed chats whose prompts vary from epoch to epoch. A row depends only on the seed, the epoch and its index."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from random import Random

import numpy as np

from pipeline.config.answers import AnswerKind
from pipeline.data.answers.variation import VARIATIONS, Example
from pipeline.data.batch import IGNORE, Batch
from pipeline.data.batches import PackedChats, RowDataset
from pipeline.data.seeding import stream_seed
from pipeline.tokenization.base import TokenIds, Tokenizer
from pipeline.tokenization.chat import Chat, TokenizedChat, render_parts

ROOM = 1.25
"""A varied chat may be longer than the original, so the rows grow by this factor."""


def _example(chat: Chat) -> Example:
    return Example(*(message["content"] for message in chat["messages"][-2:]))


def _is_one_request(chat: Chat) -> bool:
    return [message["role"] for message in chat["messages"]] in (["user", "assistant"], ["system", "user", "assistant"])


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


class AugmentedChats(RowDataset):
    is_augmented = True

    def __init__(
        self,
        packed: PackedChats,
        chats: Sequence[Chat],
        kind: AnswerKind,
        tokenizer: Tokenizer,
        context: int,
        seed: int,
    ) -> None:
        """`chats` are those of the rows, as text. One that was truncated, or has several turns, stays as it is."""
        self._packed = packed
        self._tokenizer = tokenizer
        self._context = context
        self._seed = seed
        self.length = self._with_room(packed.length)
        requests = list(filter(_is_one_request, chats))
        self._chats = {_key(self._rendered(chat).tokens): chat for chat in requests}
        self._vary = VARIATIONS[kind](list(map(_example, requests)))

    def __len__(self) -> int:
        return len(self._packed)

    def _with_room(self, length: int) -> int:
        return max(length, min(round(ROOM * length), self._context))

    @property
    def lengths(self) -> list[int]:
        return sorted(set(map(self._with_room, self._packed.lengths)))

    def width(self, indices: Sequence[int]) -> int:
        return self._with_room(self._packed.width(indices))

    def _rendered(self, chat: Chat) -> TokenizedChat:
        """Up to its last trained token."""
        [whole] = render_parts(self._tokenizer, chat)
        end = np.flatnonzero(whole.trained)[-1] + 1
        return TokenizedChat(whole.tokens[:end], whole.trained[:end], [])

    def _varied(self, original: TokenizedChat, random: Random) -> TokenizedChat:
        chat = self._chats.get(_key(original.tokens))
        if chat is None:
            return original
        *system, request, answer = chat["messages"]
        varied = self._vary(_example(chat), random)
        messages = [*system, request | {"content": varied.prompt}, answer | {"content": varied.answer}]
        return self._rendered({**chat, "messages": messages})

    def fetch(self, indices: Sequence[int], epochs: Sequence[int], rows: int) -> Batch:
        batch = Batch.blank(rows, self.width(indices), (), documents=True)
        assert batch.documents is not None
        for row, (index, epoch) in enumerate(zip(indices, epochs, strict=True)):
            random = Random(stream_seed(self._seed, "augmentation", epoch, index))
            originals = list(_sequences(self._packed.fetch([index], [epoch], 1)))
            spare = self.width([index]) - sum(len(original.tokens) - 1 for original in originals)
            end = 0
            for number, original in enumerate(originals):
                chat = self._varied(original, random)
                if len(chat.tokens) - len(original.tokens) > spare:
                    chat = original
                spare -= len(chat.tokens) - len(original.tokens)
                batch.documents[row, end:] = number
                end = batch.put(row, end, chat.tokens, chat.trained)
        return batch
