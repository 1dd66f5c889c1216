"""Decodes many requests, in batches that fit the device's memory. Each gets the tokens that it would get alone."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch

from pipeline.devices.runtime import free_memory
from pipeline.generation.decoders import Group
from pipeline.generation.decoding import decode
from pipeline.generation.requests import Request, SequenceState
from pipeline.generation.sampling import Sampling
from pipeline.models.base import LanguageModel
from pipeline.models.native.decoding import native_forward
from pipeline.models.sizes import vocab_size_of
from pipeline.tokenization.base import TokenIds

CPU_BATCH_SIZE = 64
NATIVE_BATCH_SIZE = 128
ACCELERATOR_BATCH_SIZE = 256
ROLLOUT_BATCH_SIZE = 512
"""It is larger because the rollouts of one prompt often share a row."""
CPU_CACHE_BYTES = 2**29
FREE_MEMORY_SHARE = 0.4
"""The share of an accelerator's free memory that a batch is planned for. A cache may reserve twice what it holds."""


def _prefill_bytes(model: LanguageModel) -> int:
    """Per token, while the prompts are read: one block's activations, and the logits if the model holds them all."""
    return 64 * model.settings.width + (8 * vocab_size_of(model) if model.holds_logits else 0)


def batch_limits(model: LanguageModel) -> tuple[int, int]:
    """The most sequences in one batch, and the most tokens in its key-value cache."""
    if native := native_forward(model):
        return NATIVE_BATCH_SIZE, CPU_CACHE_BYTES // native.cache_bytes_per_token
    cache_bytes = 8 * model.settings.layers * model.settings.width
    free = free_memory(model.device)
    if free is None:
        return CPU_BATCH_SIZE, CPU_CACHE_BYTES // cache_bytes
    return ACCELERATOR_BATCH_SIZE, int(FREE_MEMORY_SHARE * free) // (cache_bytes + _prefill_bytes(model))


def _batches(groups: Sequence[Group], most_sequences: int, most_tokens: int) -> Iterator[list[Group]]:
    """Prompts of similar length share a batch. A group is never split."""
    batch: list[Group] = []
    sequences = 0
    new_tokens = 0
    for group in sorted(groups, key=lambda group: len(group[0].request.prompt)):
        own_new_tokens = max(sequence.remaining for sequence in group)
        sequences += len(group)
        new_tokens = max(new_tokens, own_new_tokens)
        cache_tokens = sequences * (len(group[0].request.prompt) + new_tokens)
        if batch and (sequences > most_sequences or cache_tokens > most_tokens):
            yield batch
            batch = []
            sequences = len(group)
            new_tokens = own_new_tokens
        batch.append(group)
    if batch:
        yield batch


def decode_in_batches(
    model: LanguageModel, sequences: Sequence[SequenceState], *, rollouts: bool = False
) -> Iterator[None]:
    """Extends the sequences to their ends, and yields after each step. `decode` explains `rollouts`."""
    unfinished = (sequence for sequence in sequences if sequence.remaining)
    groups = [list(group) for _, group in groupby(unfinished, key=lambda sequence: id(sequence.request.prompt))]
    most_sequences, most_tokens = batch_limits(model)
    most_sequences = ROLLOUT_BATCH_SIZE if rollouts else most_sequences
    native = native_forward(model)
    if native and native.cache_bytes_per_row:
        most_sequences = min(most_sequences, CPU_CACHE_BYTES // native.cache_bytes_per_row)
    for batch in _batches(groups, most_sequences, most_tokens):
        yield from decode(model, batch, rollouts=rollouts)


def generate_together(
    model: LanguageModel, requests: Sequence[Request], *, rollouts: bool = False
) -> list[SequenceState]:
    """Runs the requests to their ends, and returns their sequences in the same order."""
    sequences = [SequenceState(request, model.settings.max_seq_len) for request in requests]
    # Training follows rollouts, and it could not use a tensor that the model had cached in inference mode.
    with torch.no_grad() if rollouts else torch.inference_mode():
        for _ in decode_in_batches(model, sequences, rollouts=rollouts):
            pass
    return sequences


def continuations(model: LanguageModel, prompts: Sequence[TokenIds], sampling: Sampling) -> list[TokenIds]:
    """The new tokens of each prompt. No token stops a sequence."""
    requests = [Request(prompt, (), sampling) for prompt in prompts]
    return [sequence.output for sequence in generate_together(model, requests)]
