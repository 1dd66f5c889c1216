"""Sequences that join a running batch."""

from random import Random

import numpy as np
import pytest
import torch

from pipeline.generation import continuous
from pipeline.generation.continuous import ContinuousDecoder, continuous_forward
from pipeline.generation.decoding import generate, run_decoder
from pipeline.generation.requests import Request, SequenceState
from pipeline.generation.sampling import Sampling
from tests.models.families import smallest


def sequence_of(length, max_tokens, seed=0):
    prompt = np.random.default_rng(seed % 5).integers(100, size=length)
    return SequenceState(Request(prompt, (), Sampling(max_tokens, seed % 2, seed)), 64)


@pytest.mark.parametrize("arch", ["qwen3", "hub"])
@torch.inference_mode()
def test_a_sequence_gets_the_tokens_that_it_gets_alone_whenever_it_joins(arch):
    model = smallest(arch)[0].eval()
    forward = continuous_forward(model)
    decoder = ContinuousDecoder(forward)
    steps = run_decoder(forward, decoder)
    random = Random(0)
    sequences = [sequence_of(3, 30)]
    assert decoder.admit(sequences[0])
    for _ in range(25):
        next(steps)
        for _ in range(random.choice([0, 0, 1, 4])):
            sequences.append(sequence_of(random.randint(1, 12), random.randint(1, 9), len(sequences)))
            assert decoder.admit(sequences[-1])
    list(steps)
    for sequence in sequences:
        alone = generate(model, sequence.request.prompt, (), sequence.request.sampling)
        assert sequence.generated == [token.item() for token in alone]


def test_a_batch_takes_no_more_than_its_cache_may_hold_but_always_one(monkeypatch):
    forward = continuous_forward(smallest("qwen3")[0].eval())
    monkeypatch.setattr(continuous, "MOST_CACHE_BYTES", 25 * forward.cache_bytes_per_token)
    decoder = ContinuousDecoder(forward)
    assert [decoder.admit(sequence_of(4, 6)) for _ in range(3)] == [True, True, False]
    assert ContinuousDecoder(forward).admit(sequence_of(20, 20))
