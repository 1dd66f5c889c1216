"""The datasets that the trainer reads, and `Batches`, which takes the place of a data loader.

`Batches.batch(step)` is a pure function of the seed and the step, so resuming needs no saved state.
"""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from pipeline.config.training import SHORT_ROW
from pipeline.data.batch import Batch
from pipeline.data.seeding import shuffled, stream_seed
from pipeline.data.token_files import TokenStream
from pipeline.tokenization.base import TokenIds, token_ids_of

ORDER_BLOCK = 1024
SORTED_BATCHES = 32


class RowDataset(ABC):
    """A dataset whose rows of tokens are fetched by index."""

    length: int
    """The tokens in a usual row. The few chats that exceed it have longer rows of their own."""
    rows_per_example = 1
    """How many rows `fetch` returns for each index: 2 for a preference pair, and a group's answers in RL."""
    is_augmented = False
    """Whether each epoch has other variants of the rows, so that many epochs pay."""

    @abstractmethod
    def __len__(self) -> int:
        """Rows per epoch."""

    @abstractmethod
    def fetch(self, indices: Sequence[int], epochs: Sequence[int], rows: int) -> Batch:
        """A batch of `rows` rows, as wide as the longest. Those beyond `indices` have no targets."""

    @property
    def lengths(self) -> list[int]:
        """Every length that a row has, in rising order."""
        return [self.length]

    @property
    def longest(self) -> int:
        return self.lengths[-1]

    def width(self, indices: Sequence[int]) -> int:
        """The row length of a batch of these rows."""
        return self.length


class TokenWindows(RowDataset):
    """Pretraining rows: windows that overlap by one token, so that each token but a source's first is a target once.

    A source with weight w contributes w times its number of windows to an epoch. If that is not a whole pass over it,
    the next epoch takes the windows that this one left out. Each later pass shifts the borders between the windows.
    """

    def __init__(
        self,
        streams: Sequence[TokenStream],
        weights: Sequence[float],
        length: int,
        seed: int = 0,
        separator: int | None = None,
    ) -> None:
        """With a `separator`, each such token starts a new document id."""
        self.length = length
        self._streams = streams
        self._seed = seed
        self._separator = separator
        self._windows = [max(0, -(-(len(stream) - 1) // length)) for stream in streams]
        self._places = [
            max(min(1, count), round(count * weight)) for count, weight in zip(self._windows, weights, strict=True)
        ]
        self._starts = np.cumsum([0, *self._places]).tolist()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def fetch(self, indices: Sequence[int], epochs: Sequence[int], rows: int) -> Batch:
        batch = Batch.blank(rows, self.length, self._streams[0].features, documents=self._separator is not None)
        for row, (index, epoch) in enumerate(zip(indices, epochs, strict=True)):
            end = 0
            for number, piece in enumerate(self._pieces(index, epoch)):
                start = end
                end = batch.put(row, start, piece)
                if batch.documents is not None:
                    batch.documents[row, start:] = number
        if batch.documents is not None:
            batch.documents[:] += np.cumsum(token_ids_of(batch.inputs, 2) == self._separator, axis=1)
        return batch

    def _pieces(self, index: int, epoch: int) -> list[TokenIds]:
        """A window's tokens. In a shifted pass, the first window has two pieces: the source's start and its end."""
        source = bisect.bisect_right(self._starts, index) - 1
        stream = self._streams[source]
        count = self._windows[source]
        places = self._places[source]
        passes, window = divmod(epoch * places + index - self._starts[source], count)
        if places % count:
            window = int(shuffled(np.array([window]), count, stream_seed(self._seed, "mixing", source))[0])
        shift = stream_seed(self._seed, "cuts", source, passes) % self.length if passes else 0
        starts = [window * self.length - shift]
        if shift and not window:
            starts.append(count * self.length - shift)
        pieces = (stream.read(max(0, start), start + self.length + 1) for start in starts)
        return [piece for piece in pieces if len(piece) > 1]


class PackedChats(RowDataset):
    """The rows that a data stage has packed into safetensors files, one file for each row length."""

    def __init__(self, paths: Sequence[Path]) -> None:
        files = (safe_open(path, "np") for path in paths)
        self._files = sorted(files, key=lambda file: file.get_slice("inputs").get_shape()[1])
        shapes = [file.get_slice("inputs").get_shape() for file in self._files]
        self._shard_lengths: list[int] = [shape[1] for shape in shapes]
        self.length = self._shard_lengths[0]
        self._features = shapes[0][2:]
        self._starts = np.cumsum([0, *(shape[0] for shape in shapes)]).tolist()

    @classmethod
    def of(cls, folder: Path, split: str) -> "PackedChats":
        """The rows of the split `train` or `val` in a data stage's output folder."""
        return cls(sorted(folder.glob(f"{split}*.safetensors")))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _shard(self, index: int) -> int:
        return bisect.bisect_right(self._starts, index) - 1

    @property
    def lengths(self) -> list[int]:
        return sorted(set(self._shard_lengths))

    def width(self, indices: Sequence[int]) -> int:
        return self._shard_lengths[self._shard(max(indices, default=0))]  # The longer rows come last.

    def fetch(self, indices: Sequence[int], epochs: Sequence[int], rows: int) -> Batch:
        batch = Batch.blank(rows, self.width(indices), self._features, documents=True)
        for row, index in enumerate(indices):
            shard = self._shard(index)
            at = index - self._starts[shard]
            for name in ("inputs", "targets", "documents"):
                stored = self._files[shard].get_slice(name)[at : at + 1][0]
                getattr(batch, name)[row, : len(stored)] = stored
        return batch


class PreferencePairs(RowDataset):
    """Each index gives the chosen answer's row, and then the rejected one's."""

    rows_per_example = 2

    def __init__(self, rows: RowDataset, reference: NDArray[np.float32]) -> None:
        """`reference` has each row's log-probability under the reference model."""
        self.length = rows.length
        self._rows = rows
        self._reference = reference

    def __len__(self) -> int:
        return len(self._rows) // 2

    @property
    def lengths(self) -> list[int]:
        return self._rows.lengths

    def width(self, indices: Sequence[int]) -> int:
        return self._rows.width([2 * index for index in indices])

    def fetch(self, indices: Sequence[int], epochs: Sequence[int], rows: int) -> Batch:
        both = [2 * index + side for index in indices for side in (0, 1)]
        batch = self._rows.fetch(both, [0] * len(both), len(both))
        pairs = Batch(batch.inputs, batch.targets, None, {"reference": self._reference[both]}, self.rows_per_example)
        return pairs.padded(2 * rows)


@lru_cache(maxsize=4)
def _order(seed: int, epoch: int, count: int, block: int) -> list[int]:
    """The row indices in one block of an epoch's shuffled order. A block costs hardly more than a single index."""
    places = np.arange(block * ORDER_BLOCK, min(count, (block + 1) * ORDER_BLOCK))
    order: list[int] = shuffled(places, count, stream_seed(seed, "order", epoch)).tolist()
    return order


class DataParallelShard(NamedTuple):
    """This process's part of each global batch. All take equally many neighbouring rows, and read no others."""

    rank: int = 0
    processes: int = 1

    def fetch(self, rows: RowDataset, indices: Sequence[int], epochs: Sequence[int], size: int) -> Batch:
        """Reads this process's rows of a global batch of `size` rows."""
        local_size = math.ceil(size / self.processes)
        local = slice(self.rank * local_size, (self.rank + 1) * local_size)
        batch = rows.fetch(indices[local], epochs[local], local_size)
        # All processes must split their shards into equally many micro-batches, even if only one has a long row.
        return batch.widened(rows.width(indices)) if rows.longest > rows.length else batch


UNSHARDED = DataParallelShard()


@lru_cache(maxsize=4)
def _by_length(rows: RowDataset, indices: tuple[int, ...], size: int, seed: int) -> list[int]:
    """The same rows as batches of like length, in a shuffled order."""
    lengths = [rows.fetch([index], [0], 1).unpadded_lengths.max() for index in indices]
    batches = np.array(indices)[np.argsort(lengths, kind="stable")].reshape(-1, size)
    order: list[int] = batches[shuffled(np.arange(len(batches)), len(batches), seed)].ravel().tolist()
    return order


class StartingPoint(NamedTuple):
    """Where a continued run starts: the steps, the rows of this dataset and the tokens of the earlier runs."""

    step: int = 0
    position: int = 0
    tokens: int = 0


START = StartingPoint()


@dataclass(frozen=True)
class Batches:
    """The batch of each step. Each epoch visits every row once, in its own order. A batch may span two epochs."""

    rows: RowDataset
    size: int
    """The global batch size, in rows."""
    seed: int
    limit: int | None = None
    """The rows of the whole run, where its length is given in epochs. The last batch is then short."""
    is_short: Callable[[int], bool] | None = None
    """Which steps have the same tokens cut into short rows, whose attention is cheap."""
    shard: DataParallelShard = UNSHARDED
    by_length: bool = False
    """Whether rows of similar length share a batch, so that little of it is padding."""
    origin: StartingPoint = START

    def _shuffled_index(self, epoch: int, offset: int) -> int:
        """The index of the row that comes at this offset in the epoch's order."""
        return _order(self.seed, epoch, len(self.rows), offset // ORDER_BLOCK)[offset % ORDER_BLOCK]

    def _indices(self, places: Sequence[tuple[int, int]]) -> list[int]:
        """The row indices of one global batch. Each place is an epoch, and an offset in that epoch's order."""
        epoch, offset = places[0] if places else (0, 0)
        if not self.by_length or len(places) < self.size or places[-1][0] != epoch:
            return [self._shuffled_index(*place) for place in places]
        # Length grouping: the rows of up to `SORTED_BATCHES` full batches of one epoch are sorted together.
        batch_in_group = (offset // self.size) % SORTED_BATCHES
        group_start = offset - batch_in_group * self.size
        batch_count = min(SORTED_BATCHES, (len(self.rows) - group_start) // self.size)
        if self.limit:
            batch_count = min(batch_count, (self.limit - epoch * len(self.rows) - group_start) // self.size)
        offsets = range(group_start, group_start + batch_count * self.size)
        group = tuple(self._shuffled_index(epoch, at) for at in offsets)
        order = _by_length(self.rows, group, self.size, stream_seed(self.seed, "lengths", epoch, group_start))
        return order[batch_in_group * self.size : (batch_in_group + 1) * self.size]

    def read(self, step: int) -> Batch:
        """The part of `batch` that reads files. It may run ahead, in another thread."""
        positions = range(self._position(step), self._position(step + 1))
        places = [divmod(position, len(self.rows)) for position in positions]
        return self.shard.fetch(self.rows, self._indices(places), [epoch for epoch, _ in places], self.size)

    def batch(self, step: int, read: Batch | None = None) -> Batch:
        """This process's shard of the batch of this step, counted from 0. `read` is `read(step)`, if prefetched."""
        batch = self.read(step) if read is None else read
        return batch.cut(SHORT_ROW) if self.is_short and self.is_short(step) else batch

    def _position(self, step: int) -> int:
        """How many rows the run has read before this step, over all epochs."""
        position = self.origin.position + (step - self.origin.step) * self.size
        return min(position, self.limit or position)

    def epoch(self, step: int) -> float:
        return self._position(step) / len(self.rows)

    def tokens(self, step: int) -> int:
        examples = self._position(step) - self.origin.position
        return self.origin.tokens + examples * self.rows.rows_per_example * self.rows.length


def validation_batches(
    rows: RowDataset, count: int, size: int, shard: DataParallelShard = UNSHARDED
) -> Iterator[Batch]:
    """Batches with `count` evenly spread rows in all, the same at each call. A process gets `size` rows at a time."""
    indices = [index * len(rows) // count for index in range(count)]
    global_size = size * shard.processes
    for start in range(0, count, global_size):
        chosen = indices[start : start + global_size]
        yield shard.fetch(rows, chosen, [0] * len(chosen), global_size)
