"""A batch as one flat list of tokens: without padding, and with each shared prefix only once.

Sequences that begin alike, as chats with one system prompt do, form a tree. Its tokens are listed depth first, so the
tokens that attend to one are those from itself up to its `end`:

    sequences   S S a a   S S b b b
    tokens      S S a a b b b
    ends        7 7 4 4 7 7 7
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.int64]


def ranges(starts: Array, lengths: Array) -> Array:
    """The ranges of these lengths from these starts, one after another."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


class Sequences(NamedTuple):
    """The sequences in a batch. A token's place is its index in the batch's rows, laid end to end."""

    starts: Array
    lengths: Array
    shared: Array
    """How many of its first tokens each has in common with the one before it."""

    @classmethod
    def sorted_by_prefix(cls, tokens_BT: Array, starts: Array, lengths: Array, shareable: Array) -> "Sequences":
        """Puts sequences that begin alike side by side. Each may share so many of its first tokens."""
        if not shareable.any():
            return cls(starts, lengths, shareable)
        tokens = tokens_BT.reshape(-1)
        prefixes = [tokens[start : start + count] for start, count in zip(starts, shareable, strict=True)]
        order = sorted(range(len(prefixes)), key=lambda index: prefixes[index].tobytes())
        shared = np.zeros_like(lengths)
        for rank in range(1, len(order)):
            before = prefixes[order[rank - 1]]
            own = prefixes[order[rank]][: len(before)]
            shared[rank] = np.append(own != before[: len(own)], True).argmax()
        return cls(starts[order], lengths[order], shared)

    @classmethod
    def with_targets(
        cls, tokens_BT: Array, documents_BT: Array | None, is_target_BT: NDArray[np.bool_], *, share: bool
    ) -> "Sequences":
        """Each document up to its last target. With `share`, the tokens before its first target may be shared."""
        begins_BT = np.zeros(is_target_BT.shape, dtype=bool)
        begins_BT[:, :1] = True
        if documents_BT is not None:
            begins_BT[:, 1:] = documents_BT[:, 1:] != documents_BT[:, :-1]
        bounds = np.append(np.flatnonzero(begins_BT), begins_BT.size)
        targets = np.flatnonzero(is_target_BT)
        targets_before = targets.searchsorted(bounds)
        kept = np.flatnonzero(np.diff(targets_before))
        starts = bounds[kept]
        lengths = targets[targets_before[kept + 1] - 1] + 1 - starts
        return cls.sorted_by_prefix(tokens_BT, starts, lengths, (targets[targets_before[kept]] - starts) * share)

    @property
    def token_count(self) -> int:
        """With each shared prefix counted once."""
        return int((self.lengths - self.shared).sum())

    def in_tiles(self, most_tokens: int) -> tuple["Sequences", list[int]]:
        """Groups them into tiles, which share no token with each other. Also returns each tile's number of tokens.

        A tile is larger than `most_tokens` if one sequence is, or if a long prefix would else be computed again.
        """
        shared = self.shared.copy()
        sizes: list[int] = []
        for index, (length, common) in enumerate(zip(self.lengths.tolist(), self.shared.tolist(), strict=True)):
            if sizes and sizes[-1] + length - common <= max(most_tokens, 2 * common):
                sizes[-1] += length - common
            else:
                shared[index] = 0
                sizes.append(length)
        return self._replace(shared=shared), sizes


@dataclass(frozen=True)
class FlatBatch:
    """Each array but `indices` has an entry for each token of the flat list."""

    sequences: Sequences
    batch_size: int
    """The number of places in the batch."""

    @cached_property
    def _own_lengths(self) -> Array:
        return self.sequences.lengths - self.sequences.shared

    @cached_property
    def places(self) -> Array:
        return ranges(self.sequences.starts + self.sequences.shared, self._own_lengths)

    @cached_property
    def positions(self) -> Array:
        return ranges(self.sequences.shared, self._own_lengths)

    @cached_property
    def indices(self) -> Array:
        """For each place in the batch, the index of its token in the flat list. It is 0 for padding."""
        starts, _, shared = self.sequences
        indices = np.zeros(self.batch_size, dtype=np.int64)
        indices[self.places] = np.arange(len(self.places))
        for index in np.flatnonzero(shared):
            indices[starts[index] :][: shared[index]] = indices[starts[index - 1] :][: shared[index]]
        return indices

    @cached_property
    def parents(self) -> Array:
        """The index of the token before this one in its sequence, or −1."""
        return np.where(self.positions > 0, self.indices[self.places - 1], -1)

    @cached_property
    def ends(self) -> Array:
        """The index after the last token that attends to this one."""
        starts, _, shared = self.sequences
        sequence_ends = self._own_lengths.cumsum()
        ends = sequence_ends.repeat(self._own_lengths)
        for index in np.flatnonzero(shared):
            ends[self.indices[starts[index] :][: shared[index]]] = sequence_ends[index]
        return ends
