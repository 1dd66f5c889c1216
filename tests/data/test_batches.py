from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.batch import Batch
from pipeline.data.batch_prefetcher import Prefetcher
from pipeline.data.batches import Batches, DataParallelShard, RowDataset, TokenWindows, validation_batches
from pipeline.data.documents import Document, write_documents
from pipeline.data.seeding import shuffled
from pipeline.data.token_files import TokenStream, write_tokens
from tests.projects import wait_for


@pytest.fixture
def stream(tmp_path, tokenizer):
    def make(first, last):
        """The ids first..last, in three shards of which one is empty."""
        paths = [tmp_path / f"{first}-{part}" for part in range(3)]
        for path, part in zip(paths, np.split(np.arange(first, last + 1), [7, 7]), strict=True):
            part.astype("<u2").tofile(path)
        return TokenStream(paths, tokenizer)

    return make


@given(st.integers(1, 3000), st.integers(0, 2**62))
def test_a_shuffle_is_a_permutation(size, seed):
    assert sorted(shuffled(np.arange(size), size, seed).tolist()) == list(range(size))


def test_each_epoch_makes_every_token_a_target_once_in_a_new_order(stream):
    batches = Batches(TokenWindows([stream(0, 101)], [1], 4), size=4, seed=0, limit=3 * 26)
    rows = [batches.batch(step) for step in range(20)]
    inputs, targets = np.concatenate([row.inputs for row in rows]), np.concatenate([row.targets for row in rows])
    assert ((targets == inputs + 1) | (targets == -100)).all()
    epochs = [targets[start : start + 26] for start in (0, 26, 52)]
    for epoch in epochs:
        assert sorted(epoch[epoch != -100].tolist()) == list(range(1, 102))
    assert len({epoch.tobytes() for epoch in epochs}) == 3
    assert (targets[78:] == -100).all()
    assert np.array_equal(batches.batch(7).inputs, rows[7].inputs)
    assert not np.array_equal(Batches(batches.rows, 4, seed=1).batch(0).inputs, rows[0].inputs)


def test_a_weight_multiplies_the_share_and_a_fraction_takes_turns(stream):
    windows = TokenWindows([stream(0, 40), stream(1000, 1040)], [3, 0.5], 4)
    targets = Counter(Batches(windows, size=70, seed=0).batch(0).targets.ravel().tolist())
    assert targets == dict.fromkeys(range(1, 41), 6) | dict.fromkeys(range(1001, 1041), 1)


def test_later_epochs_cut_at_new_places_and_keep_every_target_and_document_apart(stream):
    for seed in range(40):
        last, length = (int(number) for number in np.random.default_rng(seed).integers((1, 2), (90, 20)))
        windows = TokenWindows([stream(0, last)], [1], length, seed, separator=999)
        cuts = set()
        for epoch in range(12):
            batch = windows.fetch(range(len(windows)), [epoch] * len(windows), len(windows))
            real = batch.targets != -100
            assert sorted(batch.targets[real]) == list(range(1, last + 1))
            assert (batch.targets == batch.inputs + 1)[real].all()
            seams = (np.diff(batch.inputs) != 1) & real[:, 1:]
            assert np.diff(batch.documents)[seams].all() and (batch.documents[:, -1] > 0).sum() <= 1
            cuts.add(tuple(batch.inputs[:, 0]))
        assert len(cuts) > 1 or last <= length


def test_a_separator_starts_a_new_document(stream):
    assert TokenWindows([stream(0, 20)], [1], 6, separator=3).fetch([0], [0], 1).documents.tolist() == [
        [0, 0, 0, 1, 1, 1]
    ]


@pytest.mark.parametrize("threads", [1, 3])
def test_an_end_token_follows_each_document_but_no_inner_piece(tmp_path, tokenizer, threads):
    documents = [Document(f"text {number} ", "", 2**19, number % 2 == 1) for number in range(20)]
    write_documents(tmp_path / "documents", documents)
    write_tokens(tmp_path / "documents", tokenizer, tmp_path / "tokens", threads)
    expected = "".join(f"text {number} text {number + 1} <|endoftext|>" for number in range(0, 20, 2))
    assert tokenizer.decode(np.fromfile(tmp_path / "tokens", "<u2")) == expected


class Numbered(RowDataset):
    length = 1

    def __init__(self, count):
        self.count, self.read = count, []

    def __len__(self):
        return self.count

    def fetch(self, indices, epochs, rows):
        self.read += indices
        return Batch(*np.array([indices, indices], dtype=np.int64).reshape(2, -1, 1)).padded(rows)


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 4), st.integers(0, 5))
def test_each_process_reads_only_its_own_rows_and_together_they_are_the_batch(count, size, processes, step):
    whole = Numbered(count)
    Batches(whole, size, 0).batch(step)
    list(validation_batches(whole, count, size))
    shares = [Numbered(count) for _ in range(processes)]
    shapes = set()
    for rank, rows in enumerate(shares):
        share = DataParallelShard(rank, processes)
        batches = [Batches(rows, size, 0, shard=share).batch(step), *validation_batches(rows, count, size, share)]
        shapes.add(tuple(map(len, batches)))
    assert sorted(index for rows in shares for index in rows.read) == sorted(whole.read)
    assert len(shapes) == 1


def test_the_next_batch_is_read_before_it_is_asked_for_and_cut_only_then():
    rows, short = Numbered(9), []
    with closing(Prefetcher(Batches(rows, 3, 0, is_short=short.append))) as reader:
        first = reader.batch(0)
        wait_for(lambda: len(rows.read) == 6)
        assert short == [0]
        assert [*first.inputs[:, 0], *reader.batch(1).inputs[:, 0]] == rows.read[:6]
