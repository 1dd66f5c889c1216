"""The one type of batch: token ids, targets and any named extras, as NumPy arrays on the host."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.tokenization.base import TokenIds, token_ids_of

IGNORE = -100
Array = NDArray[np.int64]


@dataclass(frozen=True)
class Batch:
    inputs: Array
    targets: Array
    """The token after each input, or `IGNORE`."""
    documents: Array | None = None
    """A position attends only to those with the same document id. None lets it attend to the whole row."""
    extras: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """What the objective needs besides, by name. Each is [rows], or [rows, positions, …]. Padding is 0."""
    rows_per_example: int = 1
    """2 for preference pairs, whose chosen and rejected answers are neighbouring rows and stay together."""

    @classmethod
    def blank(cls, rows: int, length: int, features: Sequence[int], *, documents: bool) -> "Batch":
        """`features` is the shape of one token: empty for a token id."""
        shape = (rows, length, *features)
        document_ids = np.zeros((rows, length), dtype=np.int64) if documents else None
        return cls(np.zeros(shape, dtype=np.int64), np.full(shape, IGNORE, dtype=np.int64), document_ids)

    def put(self, row: int, start: int, tokens: TokenIds, trained: NDArray[np.bool_] | None = None) -> int:
        """Writes a sequence into a row, and returns where it ends. This is the one place where targets are shifted.

        `trained` is the loss mask: it marks the tokens to train on. By default that is all of them.
        """
        end = start + len(tokens) - 1
        self.inputs[row, start:end] = tokens[:-1]
        self.targets[row, start:end] = tokens[1:]
        if trained is not None:
            self.targets[row, start:end][~trained[1:]] = IGNORE
        return end

    def with_extras(self, **extras: NDArray[Any]) -> "Batch":
        return replace(self, extras={**self.extras, **extras})

    def with_soft_targets(self, count: int) -> "Batch":
        """Adds the extras `soft_ids` and `soft_probabilities`: a distribution over so many token ids for each target.

        At first each has all its probability on the target. An id may occur several times, which then add up.
        """
        ids = np.zeros((*self.targets.shape, count), np.int64)
        probabilities = np.zeros(ids.shape, np.float32)
        ids[..., 0] = self.targets.clip(0)
        probabilities[..., 0] = self.targets != IGNORE
        return self.with_extras(soft_ids=ids, soft_probabilities=probabilities)

    def arrays(self) -> dict[str, NDArray[Any]]:
        """All arrays of the batch, by name."""
        documents = {} if self.documents is None else {"documents": self.documents}
        return {"inputs": self.inputs, "targets": self.targets, **documents, **self.extras}

    def _mapped(self, change: Callable[[NDArray[Any], int], NDArray[Any]]) -> "Batch":
        """`change` is given each array, and the value that pads it."""
        return Batch(
            change(self.inputs, 0),
            change(self.targets, IGNORE),
            None if self.documents is None else change(self.documents, 0),
            {name: change(array, 0) for name, array in self.extras.items()},
            self.rows_per_example,
        )

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice | list[int]) -> "Batch":
        return self._mapped(lambda array, _: array[rows])

    def padded(self, rows: int) -> "Batch":
        """Padded to this many rows. The new rows have no targets."""
        return self._mapped(lambda array, padding: _padded(array, 0, rows, padding))

    def widened(self, length: int) -> "Batch":
        """Padded to rows of this length. The new positions have no targets."""
        return self._mapped(lambda array, padding: _padded(array, 1, length, padding) if array.ndim > 1 else array)

    def first_columns(self, count: int) -> "Batch":
        return self._mapped(lambda array, _: array[:, :count] if array.ndim > 1 else array)

    def cut(self, length: int) -> "Batch":
        """The same tokens in more and shorter rows."""
        return self._mapped(lambda array, _: array.reshape(-1, length, *array.shape[2:]))

    @property
    def unpadded_lengths(self) -> Array:
        """The length of each row up to its last target. What follows cannot affect the loss."""
        is_target = token_ids_of(self.targets, 2) != IGNORE
        return (is_target.shape[1] - is_target[:, ::-1].argmax(1)) * is_target.any(1)

    def trimmed(self) -> "Batch":
        """Without the last rows and columns that have no target."""
        lengths = self.unpadded_lengths
        rows = int(np.flatnonzero(lengths).max(initial=0)) + 1
        rows += -rows % self.rows_per_example
        return self[:rows].first_columns(max(1, int(lengths.max())))

    def split(self, tokens: int) -> list["Batch"]:
        """Micro-batches of at most so many tokens, but of at least one example."""
        examples = max(1, tokens // (self.rows_per_example * self.inputs.shape[1]))
        rows = examples * self.rows_per_example
        return [self[start : start + rows] for start in range(0, len(self), rows)]

    @property
    def target_count(self) -> int:
        return int((token_ids_of(self.targets, 2) != IGNORE).sum())

    @property
    def count(self) -> int:
        """The denominator of the mean loss: the number of target tokens, or in DPO the number of pairs."""
        if self.rows_per_example == 1:
            return self.target_count
        return int((token_ids_of(self.targets[:: self.rows_per_example], 2) != IGNORE).any(1).sum())


def _padded(array: NDArray[Any], axis: int, size: int, padding: int) -> NDArray[Any]:
    widths = [(0, size - array.shape[axis] if index == axis else 0) for index in range(array.ndim)]
    return np.pad(array, widths, constant_values=padding)
