"""Truncates tokenised chats to a sequence length, and packs several of them into each row."""

import bisect
import itertools
import json
import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from pipeline.data.batch import Batch
from pipeline.data.seeding import mix
from pipeline.tokenization.chat import TokenizedChat

Array = NDArray[np.int64]
SHARD_TOKENS = 2**23


@dataclass(frozen=True)
class FittedChats:
    """Each chat, truncated after its last trained turn that fits. A length of 0 means that no such turn fits."""

    lengths: Array
    targets: Array


class RenderedRecord(NamedTuple):
    source: int
    origin: str
    """The file and the line."""
    sequences: Sequence[TokenizedChat]


class Spool:
    """Tokenised sequences in a temporary file, with only their lengths in memory.

    Most chats are one sequence. A template that hides earlier reasoning splits a chat into several.
    """

    def __init__(self, path: Path, chats: Iterable[RenderedRecord]) -> None:
        self._path = path
        self._origins_path = path.with_name(f"{path.name}.origins")
        self.features: tuple[int, ...] = ()
        owners, sources, lengths, turn_chats, turn_ends, turn_targets = (array("q") for _ in range(6))
        sequences = ((owner, record, part) for owner, record in enumerate(chats) for part in record.sequences)
        with path.open("wb") as file, self._origins_path.open("w") as origins:
            for number, (owner, record, chat) in enumerate(sequences):
                origins.write(json.dumps(record.origin) + "\n")
                length = chat.ends[-1] if chat.ends else 0  # Tokens after the last trained turn have no loss.
                file.write(np.column_stack([chat.trained[:length], chat.tokens[:length]]).astype("<i4").tobytes())
                self.features = chat.tokens.shape[1:]
                owners.append(owner)
                sources.append(record.source)
                lengths.append(length)
                turn_chats.extend([number] * len(chat.ends))
                turn_ends.extend(chat.ends)
                turn_targets.extend(int(chat.trained[:end].sum()) for end in chat.ends)
        self.sources = np.array(sources)
        self.lengths = np.array(lengths)
        self._owners = np.array(owners)
        self._turns = np.array(turn_chats), np.array(turn_ends), np.array(turn_targets)
        self._starts = np.cumsum([0, *lengths])

    def per_chat(self, lengths: Array, source: int | None = None) -> Array:
        """Sums the lengths of the sequences of each chat, of one source or of all."""
        own = slice(None) if source is None else self.sources == source
        chats = np.unique(self._owners[own], return_inverse=True)[1]
        return np.bincount(chats, lengths[own]).astype(np.int64)

    def origins(self, chosen: NDArray[np.bool_]) -> list[str]:
        """The file and line of the chosen chats. `chosen` has a flag for each chat."""
        firsts = np.unique(self._owners, return_index=True)[1]
        wanted = np.zeros(len(self.lengths), dtype=bool)
        wanted[firsts[chosen]] = True
        with self._origins_path.open() as lines:
            return list(map(json.loads, itertools.compress(lines, wanted)))

    def fit(self, seq_len: int | None) -> FittedChats:
        """A row of `seq_len` positions holds one token more, since the last token is only a target."""
        chats, ends, targets = self._turns
        fitting = ends <= (np.inf if seq_len is None else seq_len + 1)
        fit = FittedChats(np.zeros_like(self.lengths), np.zeros_like(self.lengths))
        np.maximum.at(fit.lengths, chats[fitting], ends[fitting])
        np.maximum.at(fit.targets, chats[fitting], targets[fitting])
        return fit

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
            room = capacity
            row = len(rows)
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


RowLayout = dict[int, list[list[int]]]
"""For each length of row, the sequences in each row of that length."""


@dataclass(frozen=True)
class RowLengths:
    default: int
    """The length of nearly all rows."""
    limit: int
    """No row is longer."""

    def for_sequence(self, tokens: int) -> int:
        """The default length, doubled until a sequence fits. Few lengths mean few shapes to compile."""
        length = self.default
        while length < tokens - 1:
            length *= 2
        return min(length, self.limit)


def arrange(fit: FittedChats, chats: Array, lengths: RowLengths, *, seed: int, pack: bool) -> RowLayout:
    """Shuffles the chats into rows. A chat that exceeds the default length gets a longer row to itself."""
    chats = chats[np.argsort(mix(np.arange(len(chats)), seed))]  # Neighbours in a file shouldn't share a row.
    is_long = fit.lengths[chats] - 1 > lengths.default
    short = chats[~is_long]
    sizes = (fit.lengths[short] - 1).tolist()
    rows = best_fit(sizes, lengths.default) if pack else [[item] for item in range(len(short))]
    layout = {lengths.default: [short[items].tolist() for items in rows]}
    for chat in chats[is_long].tolist():
        layout.setdefault(lengths.for_sequence(fit.lengths[chat]), []).append([chat])
    return layout


def write_rows(spool: Spool, fit: FittedChats, layout: RowLayout, default: int, stem: Path) -> None:
    """Rows of the default length go to `<stem>.safetensors`, and longer ones to `<stem>-long<length>.safetensors`."""
    for length, rows in layout.items():
        _write_shards(spool, fit, rows, length, stem if length == default else Path(f"{stem}-long{length}"))


def _write_shards(spool: Spool, fit: FittedChats, rows: Sequence[Sequence[int]], seq_len: int, stem: Path) -> None:
    """Writes `<stem>.safetensors`, or numbered shards if the rows are many."""
    per_shard = max(1, SHARD_TOKENS // (seq_len * math.prod(spool.features)))
    for shard, first in enumerate(range(0, len(rows), per_shard)):
        own = rows[first : first + per_shard]
        documents = np.zeros((len(own), seq_len), dtype=np.int32)  # 0 is padding.
        batch = Batch.blank(len(own), seq_len, spool.features, documents=False)
        for row, items in enumerate(own):
            start = 0
            for number, chat in enumerate(items, 1):
                end = batch.put(row, start, *spool.read(chat, int(fit.lengths[chat])))
                documents[row, start:end] = number
                start = end
        tensors = {
            "inputs": batch.inputs.astype(np.int32),
            "targets": batch.targets.astype(np.int32),
            "documents": documents,
        }
        suffix = f"-{shard:05d}" if len(rows) > per_shard else ""
        save_file(tensors, stem.with_name(f"{stem.name}{suffix}.safetensors"))
