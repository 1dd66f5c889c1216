"""Continuous batching (Yu et al., 2022): a new sequence joins a running batch at its next step.

It needs the native cache, whose rows may have any lengths.
"""

import torch

from pipeline.generation.batching import CPU_CACHE_BYTES, NATIVE_BATCH_SIZE
from pipeline.generation.decoders import BatchedDecoder, NextStates, left_padded
from pipeline.generation.requests import SequenceState
from pipeline.models.abilities import Looped
from pipeline.models.base import LanguageModel
from pipeline.models.native.cache import NativeCache
from pipeline.models.native.decoding import NativeForward, native_forward

MOST_CACHE_BYTES = 2 * CPU_CACHE_BYTES
"""If every sequence ran to its limit, which few do. The cache frees nothing, so a batch takes no more after this."""


def continuous_forward(model: LanguageModel) -> NativeForward | None:
    """None if the model cannot be batched in this way."""
    return None if model.settings.span_inference.enabled or isinstance(model, Looped) else native_forward(model)


class ContinuousDecoder(BatchedDecoder):
    _model: NativeForward
    _cache: NativeCache

    def __init__(self, model: NativeForward) -> None:
        super().__init__(model, [], torch.empty(0, 1, dtype=torch.int64), model.new_cache())
        self._joining: list[SequenceState] = []
        self._reserved = 0

    def admit(self, sequence: SequenceState) -> bool:
        """Adds the sequence, if there is room for it. Returns whether there was."""
        needed = len(sequence.request.prompt) + sequence.remaining
        cache_bytes = (self._cache.slots.count + self._reserved + needed) * self._model.cache_bytes_per_token
        if self.sequences and (len(self.sequences) >= NATIVE_BATCH_SIZE or cache_bytes > MOST_CACHE_BYTES):
            return False
        self._reserved += needed
        self.sequences.append(sequence)
        self._joining.append(sequence)
        return True

    def forward(self) -> NextStates:
        if not self._joining:
            return super().forward()
        states = [super().forward().states_BD] if self._rows else []
        prompts_BT, padding_B = left_padded([sequence.request.prompt for sequence in self._joining])
        joining = NativeCache(self._cache.slots, padding_B.numpy())
        states.append(self._model.states(prompts_BT, joining)[:, -1])
        self._cache.add_rows(joining)
        self._joining = []
        self._rows += range(len(self._inputs_BT), len(self._inputs_BT) + len(prompts_BT))
        self._inputs_BT = torch.cat([self._inputs_BT, prompts_BT[:, -1:]])
        return NextStates(torch.cat(states), self._inputs_BT[:, -1], self._rows)

    def advance(self) -> None:
        super().advance()
        self._reserved = sum(sequence.remaining for sequence in self.sequences)
