"""Fits rendered chats to a row length, and packs them into rows."""

import bisect
import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from pipeline.data.batches import Batch
from pipeline.data.seeding import mix
from pipeline.tokenization.chat import Rendered

Array = NDArray[np.int64]
SHARD_TOKENS = 2**23


@dataclass(frozen=True)
class Fit:
    """Each chat cut after its last trained turn that fits. Length 0 means that none does."""

    lengths: Array
    targets: Array


class Spool:
    """Rendered sequences in a file, with only their sizes in memory. Most chats are one sequence."""

    def __init__(self, path: Path, chats: Iterable[tuple[int, Sequence[Rendered]]]) -> None:
        self._path = path
        self.features: tuple[int, ...] = ()
        owners, sources, lengths, turn_chats, turn_ends, turn_targets = (array("q") for _ in range(6))
        sequences = ((owner, source, part) for owner, (source, parts) in enumerate(chats) for part in parts)
        with path.open("wb") as file:
            for number, (owner, source, chat) in enumerate(sequences):
                length = chat.ends[-1] if chat.ends else 0  # What follows the last trained turn teaches nothing.
                file.write(np.column_stack([chat.trained[:length], chat.tokens[:length]]).astype("<i4").tobytes())
                self.features = chat.tokens.shape[1:]
                owners.append(owner)
                sources.append(source)
                lengths.append(length)
                turn_chats.extend([number] * len(chat.ends))
                turn_ends.extend(chat.ends)
                turn_targets.extend(int(chat.trained[:end].sum()) for end in chat.ends)
        self.sources, self.lengths = np.array(sources), np.array(lengths)
        self._owners = np.array(owners)
        self._turns = np.array(turn_chats), np.array(turn_ends), np.array(turn_targets)
        self._starts = np.cumsum([0, *lengths])

    def per_chat(self, lengths: Array, source: int | None = None) -> Array:
        """Added up over the sequences of each chat."""
        own = slice(None) if source is None else self.sources == source
        chats = np.unique(self._owners[own], return_inverse=True)[1]
        return np.bincount(chats, lengths[own]).astype(np.int64)

    def fit(self, seq_len: int | None) -> Fit:
        """A row of `seq_len` positions holds one token more, since the last token is only a target."""
        chats, ends, targets = self._turns
        fitting = ends <= (np.inf if seq_len is None else seq_len + 1)
        fit = Fit(np.zeros_like(self.lengths), np.zeros_like(self.lengths))
        np.maximum.at(fit.lengths, chats[fitting], ends[fitting])
        np.maximum.at(fit.targets, chats[fitting], targets[fitting])
        return fit

    def length_that_keeps(self, share: float) -> int:
        """The shortest row that keeps this share of the trained tokens."""
        wanted = share * self.fit(None).targets.sum()
        return bisect.bisect_left(
            range(int(self.lengths.max())), wanted, key=lambda length: self.fit(length).targets.sum()
        )

    def read(self, chat: int, length: int) -> tuple[Array, NDArray[np.bool_]]:
        row = np.dtype(("<i4", (1 + math.prod(self.features),)))
        rows = np.fromfile(self._path, dtype=row, count=length, offset=row.itemsize * int(self._starts[chat]))
        return rows[:, 1:].reshape(length, *self.features).astype(np.int64), rows[:, 0].astype(bool)


def best_fit(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Best-fit decreasing: each item, longest first, goes into the fullest row that has room for it."""
    rows: list[list[int]] = []
    rooms: list[int] = []
    with_room: dict[int, list[int]] = {}
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        at = bisect.bisect_left(rooms, sizes[item])
        if at == len(rooms):
            room, row = capacity, len(rows)
            rows.append([])
        else:
            room = rooms[at]
            row = with_room[room].pop()
            if not with_room[room]:
                del with_room[room], rooms[at]
        rows[row].append(item)
        left = room - sizes[item]
        if left not in with_room:
            bisect.insort(rooms, left)
        with_room.setdefault(left, []).append(row)
    return rows


def arrange(fit: Fit, chats: Array, seq_len: int, *, seed: int, pack: bool) -> list[list[int]]:
    """The chats of each row."""
    chats = chats[np.argsort(mix(np.arange(len(chats)), seed))]  # Neighbours in a file shouldn't share a row.
    rows = best_fit((fit.lengths[chats] - 1).tolist(), seq_len) if pack else [[item] for item in range(len(chats))]
    return [chats[items].tolist() for items in rows]


def write_rows(spool: Spool, fit: Fit, rows: Sequence[Sequence[int]], seq_len: int, stem: Path) -> None:
    """To `<stem>.safetensors`, or to numbered shards."""
    per_shard = max(1, SHARD_TOKENS // (seq_len * math.prod(spool.features)))
    for shard, first in enumerate(range(0, len(rows), per_shard)):
        own = rows[first : first + per_shard]
        documents = np.zeros((len(own), seq_len), dtype=np.int32)  # 0 is padding.
        batch = Batch.blank(len(own), seq_len, spool.features, documents=False)
        for row, items in enumerate(own):
            start = 0
            for number, chat in enumerate(items, 1):
                end = batch.put(row, start, *spool.read(chat, int(fit.lengths[chat])))
                documents[row, start:end], start = number, end
        tensors = {
            "inputs": batch.inputs.astype(np.int32),
            "targets": batch.targets.astype(np.int32),
            "documents": documents,
        }
        suffix = f"-{shard:05d}" if len(rows) > per_shard else ""
        save_file(tensors, stem.with_name(f"{stem.name}{suffix}.safetensors"))
