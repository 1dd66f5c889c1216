"""Made-up words in pretraining rows, which a model can only get right by copying them from earlier in the row.

A model that sees its text several times learns the names in it by heart, and so has no reason to copy. New text has
new names. Here some rare tokens that recur in a row get one or two random tokens appended, the same ones each time.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.data.batch import IGNORE, Batch
from pipeline.data.batches import RowDataset
from pipeline.data.seeding import mix, stream_seed

SHARE = 0.15
"""Of the rare tokens that recur in a row."""
LONGEST = 3


class WithMadeUpWords(RowDataset):
    """The added tokens push as many out at the row's end. A word's first occurrence is not trained on."""

    def __init__(self, rows: RowDataset, rarity_V: NDArray[np.float32], seed: int) -> None:
        """`rarity_V` is near 1 for a rare token id, and near 0 for a common one."""
        self.length = rows.length
        self._rows = rows
        self._chances_V = SHARE * rarity_V**2
        self._seed = stream_seed(seed, "made-up words")

    def __len__(self) -> int:
        return len(self._rows)

    def fetch(self, indices: Sequence[int], epochs: Sequence[int], rows: int) -> Batch:
        batch = self._rows.fetch(indices, epochs, rows)
        vocab_size = len(self._chances_V)
        places = np.zeros((rows, 1), np.int64)
        places[: len(indices), 0] = np.array(epochs) * len(self) + indices
        keys = np.where(batch.targets == IGNORE, -1, places * vocab_size + batch.inputs)
        words, first, word_of, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)

        # A word's draws depend only on its row and its id, so they are the same in any batch or process.
        draws = mix(words[:, None] * (LONGEST + 1) + np.arange(LONGEST + 1), self._seed) / 2.0**64
        is_chosen = (words >= 0) & (counts > 1) & (draws[:, 0] < self._chances_V[words % vocab_size])
        lengths_BT = np.where(is_chosen, 2 + (draws[:, 1] * (LONGEST - 1)).astype(int), 1)[word_of]
        suffixes = (draws[:, 2:] * vocab_size).astype(np.int64)

        # Each new position comes from an old one, `source`, and is token number `piece` of its word.
        source = np.repeat(np.arange(keys.size), lengths_BT.ravel())
        starts = lengths_BT.cumsum() - lengths_BT.ravel()
        kept_BT = starts[:: self.length, None] + np.arange(self.length)
        source_BT = source[kept_BT]
        piece_BT = kept_BT - starts[source_BT]
        word_BT = word_of.take(source_BT)
        inputs = np.where(piece_BT == 0, batch.inputs.take(source_BT), suffixes[word_BT, piece_BT - 1])
        to_copy = np.where(source_BT == first[word_BT], IGNORE, suffixes[word_BT, piece_BT % (LONGEST - 1)])
        targets = np.where(piece_BT == lengths_BT.take(source_BT) - 1, batch.targets.take(source_BT), to_copy)
        return Batch(inputs, targets, None if batch.documents is None else batch.documents.take(source_BT))
