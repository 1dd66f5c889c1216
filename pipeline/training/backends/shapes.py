"""Gives micro-batches one of a few shapes, for a device or a compiler to which each new shape costs something."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pipeline.data.batch import IGNORE, Array, Batch

MOST_SHAPES = 8
ALIGNMENT = 8


def _aligned(count: float) -> int:
    return ALIGNMENT * math.ceil(count / ALIGNMENT)


def best_sizes(needed: Sequence[int], count: int) -> list[int]:
    """At most `count` sizes, such that rounding each of `needed` up to the next one adds the least."""
    values, repeats = np.unique(needed, return_counts=True)
    covered = np.cumsum([0, *repeats])
    # Entry i is the best way to cover the i smallest values: its cost, and its sizes.
    best: list[tuple[float, list[int]]] = [(0, []), *[(math.inf, [])] * len(values)]
    for _ in range(count):
        best[1:] = [
            min(
                (cost + size * (covered[end] - covered[at]), [*sizes, size])
                for at, (cost, sizes) in enumerate(best[:end])
            )
            for end, size in enumerate(values.tolist(), 1)
        ]
    return best[-1][1]


def _first_fit(lengths: Array, rows: int, length: int) -> Array | None:
    """Where each sequence starts, counted through all rows. The longest are placed first."""
    filled = np.zeros(rows, dtype=np.int64)
    starts = np.zeros_like(lengths)
    for index in np.argsort(-lengths, kind="stable"):
        (fitting,) = np.nonzero(filled + lengths[index] <= length)
        if not len(fitting):
            return None
        starts[index] = fitting[0] * length + filled[fitting[0]]
        filled[fitting[0]] += lengths[index]
    return starts


def _packed(batch: Batch, rows: int, length: int) -> Batch | None:
    """The extra `places` has the place that each token went to, and one past the end for padding."""
    lengths_B = batch.unpadded_lengths
    starts_B = _first_fit(lengths_B, rows, length)
    if starts_B is None:
        return None
    columns_T = np.arange(batch.inputs.shape[1])
    real_BT = columns_T < lengths_B[:, None]
    places_BT = np.where(real_BT, starts_B[:, None] + columns_T, rows * length)

    def moved(values: Array, filling: int) -> Array:
        flat = np.full((rows * length, *values.shape[1:]), filling)
        flat[places_BT[real_BT]] = values
        return flat.reshape(rows, length, *values.shape[1:])

    documents = moved(1 + np.nonzero(real_BT)[0], 0)
    inputs = moved(batch.inputs[real_BT], 0)
    targets = moved(batch.targets[real_BT], IGNORE)
    return Batch(inputs, targets, documents, {**batch.extras, "places": places_BT})


@dataclass(frozen=True)
class Shapes:
    """Reshapes a micro-batch, in one of four ways.

    `trimmed` removes all padding, and so gives any shape. `whole` changes nothing. `cut` shortens the rows to one of
    `sizes`. `packed` puts several sequences into each row.
    """

    kind: Literal["trimmed", "whole", "cut", "packed"] = "trimmed"
    sizes: Sequence[int] = ()
    """The row lengths to cut to, or the token counts to pack into. A batch that fits none of them stays whole."""
    longest_row: int = 0
    flat: Literal["shared", "unshared"] | None = None
    """Whether the model then runs on a flat list of the tokens, and whether that has each prefix only once."""

    @classmethod
    def to_cut(cls, samples: Sequence[Batch]) -> "Shapes":
        return cls("cut", best_sizes([_aligned(batch.unpadded_lengths.max()) for batch in samples], MOST_SHAPES - 1))

    @classmethod
    def to_pack(cls, samples: Sequence[Batch], longest_row: int) -> "Shapes":
        needed = [_tokens_to_hold(batch, longest_row) for batch in samples]
        # The last size is for batches that are larger than any of the samples, which would otherwise stay unpacked.
        return cls("packed", [*best_sizes(needed, MOST_SHAPES - 2), _aligned(1.25 * max(needed))], longest_row)

    def __call__(self, batch: Batch) -> Batch:
        if self.kind == "trimmed":
            return batch.trimmed()
        if self.kind == "cut":
            at = bisect.bisect_left(self.sizes, batch.unpadded_lengths.max())
            return batch.first_columns(self.sizes[at]) if at < len(self.sizes) else batch
        if self.kind == "packed":
            for size in self.sizes[bisect.bisect_left(self.sizes, batch.unpadded_lengths.sum()) :]:
                if found := _packed(batch, *_rows_for(size, self.longest_row)):
                    return found
        return batch


def _rows_for(tokens: int, longest_row: int) -> tuple[int, int]:
    rows = math.ceil(tokens / longest_row)
    return rows, min(longest_row, _aligned(tokens / rows))


def _tokens_to_hold(batch: Batch, longest_row: int) -> int:
    tokens = _aligned(batch.unpadded_lengths.sum())
    while _first_fit(batch.unpadded_lengths, *_rows_for(tokens, longest_row)) is None:
        tokens = _aligned(1.02 * tokens)
    return tokens
