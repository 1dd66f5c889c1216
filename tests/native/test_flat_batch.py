"""A flat batch against the sequences that it stands for."""

import numpy as np
import pytest
import torch

from pipeline.models.base import PLAIN
from pipeline.models.flat_batch import FlatBatch, Sequences
from pipeline.models.flat_packing import FlatPacking, runs_flat
from tests.models.families import tiny
from tests.native.models import KINDS, autograd, gradients, random_model, random_rows, worst_error


def test_each_token_attends_to_its_own_sequence_and_no_prefix_of_a_prompt_stands_twice():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        shape = (rng.integers(1, 5), rng.integers(1, 30))
        tokens = rng.integers(2, size=shape)
        documents = (rng.random(shape) < 0.15).cumsum(1)
        is_target = rng.random(shape) < 0.25
        sequences = Sequences.with_targets(tokens, documents, is_target, share=True)
        prompts = set()
        unshared = 0
        for row in range(shape[0]):
            for document in np.unique(documents[row, is_target[row]]):
                first, last = np.flatnonzero(is_target[row, documents[row] == document])[[0, -1]]
                prompts |= {tuple(tokens[row, documents[row] == document][: end + 1]) for end in range(first)}
                unshared += last + 1 - first
        assert sequences.token_count == len(prompts) + unshared

        sequences, sizes = sequences.in_tiles(int(rng.choice([1, 10, 1000])))
        flat = FlatBatch(sequences, tokens.size)
        tiles = np.repeat(np.arange(len(sizes)), sizes)
        assert sorted(flat.places[is_target.flat[flat.places]]) == list(np.flatnonzero(is_target))
        for index, place in enumerate(flat.places):
            row, column = divmod(place, shape[1])
            own = tokens[row, : column + 1][documents[row, : column + 1] == documents[row, column]]
            seen = np.flatnonzero(flat.ends[: index + 1] > index)
            assert list(tokens.flat[flat.places[seen]]) == list(own)
            assert list(flat.positions[seen]) == list(range(len(own)))
            assert set(tiles[seen]) == {tiles[index]}


@pytest.mark.parametrize("kind", [*KINDS, "lfm2"])
def test_pytorch_has_the_same_losses_and_gradients_on_a_flat_batch(kind):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        model = random_model(rng, kind)
        assert runs_flat(model, share=True)
        tokens, documents, targets = rows = random_rows(rng, model)
        losses, expected = autograd(model, rows, 1)
        flat = FlatBatch(Sequences.with_targets(tokens, documents, targets != -100, share=True), tokens.size)
        found = FlatPacking(flat, model.device).run(model, torch.tensor(tokens), torch.tensor(targets), PLAIN)
        found.total.backward()
        np.testing.assert_allclose(found.nll_BT.detach(), losses, atol=1e-4)
        assert worst_error(gradients(model), expected) < 1e-4, seed


def test_no_prefix_is_shared_in_a_model_whose_tokens_meet_outside_attention_or_that_has_dropout():
    with_n_grams = tiny("moth", engram_boundaries="documents")[0].eval()
    assert runs_flat(with_n_grams, share=False) and not runs_flat(with_n_grams, share=True)
    assert not runs_flat(random_model(np.random.default_rng(0), dropout=0.1).train(), share=True)
