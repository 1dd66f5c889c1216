from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.augmentation.made_up_words import SHARE, WithMadeUpWords
from pipeline.data.batch import IGNORE, Batch
from pipeline.data.batches import RowDataset

VOCABULARY = 40
COMMON = 10


class NumberedRows(RowDataset):
    """Each position is a document of its own, so that `documents` tells where a new position came from."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return 1000

    def fetch(self, indices, epochs, rows):
        batch = Batch.blank(rows, self.length, (), documents=True)
        for row, index in enumerate(indices):
            batch.put(row, 0, np.random.default_rng(index).integers(VOCABULARY, size=self.length + 1 - index % 2))
        batch.documents[:] = np.arange(self.length)
        return batch


def with_words(length, seed=0):
    return WithMadeUpWords(NumberedRows(length), (np.arange(VOCABULARY) >= COMMON).astype(np.float32), seed)


def spelled(batch, row):
    """For each old position but the last, which may be cut short: its new inputs and targets."""
    places = batch.documents[row]
    return [
        (batch.inputs[row, places == at].tolist(), batch.targets[row, places == at].tolist())
        for at in range(places[-1])
    ]


@given(st.integers(2, 120), st.lists(st.integers(0, 999), max_size=4, unique=True), st.integers(0, 9))
def test_a_word_is_spelled_alike_throughout_its_row_and_trained_on_after_its_first_time(length, indices, seed):
    epochs = [seed] * len(indices)
    plain = NumberedRows(length).fetch(indices, epochs, 5)
    batch = with_words(length, seed).fetch(indices, epochs, 5)
    assert batch.inputs.shape == batch.targets.shape == (5, length)
    assert batch[len(indices) :].target_count == 0
    for row, index in enumerate(indices):
        counts = Counter(plain.inputs[row, plain.targets[row] != IGNORE].tolist())
        known = {}
        for at, (word, targets) in enumerate(spelled(batch, row)):
            assert (word[0], targets[-1]) == (plain.inputs[row, at], plain.targets[row, at])
            assert targets[:-1] == (word[1:] if word[0] in known else [IGNORE] * len(word[1:]))
            assert known.setdefault(word[0], word) == word
            assert len(word) == 1 or (word[0] >= COMMON and counts[word[0]] > 1 and max(word) < VOCABULARY)
        alone = with_words(length, seed).fetch([index], [seed], 1)
        assert spelled(alone, 0) == spelled(batch, row)


def test_a_share_of_the_rare_tokens_become_words_and_other_ones_in_each_epoch():
    first, second = (with_words(400).fetch(range(100), [epoch] * 100, 100) for epoch in (0, 1))
    lengths = Counter(len(word) for row in range(100) for word, _ in spelled(first, row) if word[0] >= COMMON)
    shares = [lengths[length] / lengths.total() for length in (1, 2, 3)]
    np.testing.assert_allclose(shares, [1 - SHARE, SHARE / 2, SHARE / 2], atol=0.02)
    assert (first.inputs != second.inputs).any(axis=1).all()
