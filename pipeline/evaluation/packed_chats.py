"""Reads single chats back from the packed rows that training uses."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.batch import IGNORE
from pipeline.data.batches import PackedChats
from pipeline.tokenization.base import TokenIds, token_ids_of


class UnpackedChat(NamedTuple):
    token_ids: TokenIds
    trained: NDArray[np.bool_]
    """Whether each token is a target."""

    def runs(self) -> list[tuple[TokenIds, bool]]:
        """Its tokens, split wherever trained and untrained ones meet. Each run comes with whether it is trained."""
        cuts = np.flatnonzero(np.diff(self.trained)) + 1
        starts = [0, *cuts]
        return [(run, bool(self.trained[at])) for at, run in zip(starts, np.split(self.token_ids, cuts), strict=True)]


def chats_in_row(rows: PackedChats, index: int) -> Iterator[UnpackedChat]:
    row = rows.fetch([index], [0], 1)
    assert row.documents is not None, "packed chats always have document ids"
    for number in range(1, row.documents.max() + 1):  # 0 is padding.
        positions = row.documents[0] == number
        inputs = row.inputs[0, positions]
        targets = row.targets[0, positions]
        yield UnpackedChat(np.concatenate([inputs, targets[-1:]]), np.append(False, token_ids_of(targets) != IGNORE))


def validation_digests(folder: Path, *, with_prompts: bool) -> list[str]:
    """A hash of each held-out chat's tokens, or of only its trained ones. It doesn't depend on how they were packed."""
    rows = PackedChats.of(folder, "val")
    chats = (chat for index in range(len(rows)) for chat in chats_in_row(rows, index))
    sequences = (chat.token_ids if with_prompts else chat.token_ids[chat.trained] for chat in chats)
    return sorted(hashlib.sha256(token_ids.tobytes()).hexdigest() for token_ids in sequences)
