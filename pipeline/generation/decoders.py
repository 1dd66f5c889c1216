"""The forward passes of the decoding loop: for many sequences in one cache, or for one sequence with drafts.

This is the only code that runs a model in order to generate.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pipeline.generation.requests import SequenceState, Token, as_tokens
from pipeline.generation.spans import SpanBank
from pipeline.models.abilities import SupportsBatchedDecoding
from pipeline.models.base import LanguageModel
from pipeline.models.native.decoding import NativeForward
from pipeline.tokenization.base import TokenIds

ENDED_SHARE = 0.25
"""Dropping the rows of ended sequences copies the cache, so it waits until they are this share of the rows."""
MOST_REPLAYED = 16
"""Drafting pauses for a pass once rejected drafts have left more tokens than this out of the cache."""

Runner = LanguageModel | NativeForward
"""A model, or the native forward pass that stands in for it."""
Group = Sequence[SequenceState]
"""Sequences with the same prompt."""


class NextStates(NamedTuple):
    """What the model predicts the next tokens from."""

    states_BD: Tensor
    last_tokens_B: Tensor
    """The token that each state belongs to, on the host."""
    rows: list[int]
    """The row of each unfinished sequence."""


class Decoder(Protocol):
    sequences: list[SequenceState]
    """Those that have not ended."""

    def forward(self) -> NextStates: ...

    def advance(self) -> None:
        """Called when each of the `sequences` has a new token. Drops those that have ended."""


def left_padded(prompts: Sequence[TokenIds]) -> tuple[Tensor, Tensor]:
    """The prompts as one tensor, and the padding of each. It repeats the first token, which is valid in any model."""
    padding = max(map(len, prompts)) - np.array([len(prompt) for prompt in prompts])
    rows = [np.concatenate([one[:1].repeat(count, 0), one]) for one, count in zip(prompts, padding, strict=True)]
    return torch.from_numpy(np.stack(rows).astype(np.int64)), torch.from_numpy(padding)


class BatchedDecoder:
    """Decodes many sequences in one cache. Those of a group share a row for as long as their tokens agree.

    So sampling several answers from a model that is sure of itself costs little more than sampling one.
    """

    def __init__(self, model: Any, groups: Sequence[Group], prompts_BT: Tensor, cache: Any) -> None:
        self.sequences = [sequence for group in groups for sequence in group]
        self._rows = [row for row, group in enumerate(groups) for _ in group]
        self._model = model
        self._cache = cache
        self._inputs_BT = prompts_BT

    def forward(self) -> NextStates:
        states_BD = self._model.states(self._inputs_BT.to(self._model.device), self._cache)[:, -1]
        return NextStates(states_BD, self._inputs_BT[:, -1], self._rows)

    def advance(self) -> None:
        # A branch is a row of the cache together with a token that follows it.
        branches: dict[tuple[int, Token], int] = {}
        unfinished = []
        branch_of_each = []
        for sequence, row in zip(self.sequences, self._rows, strict=True):
            sequence.request.counts["passes"] += 1
            if sequence.remaining:
                unfinished.append(sequence)
                branch_of_each.append(branches.setdefault((row, sequence.generated[-1]), len(branches)))
        self.sequences = unfinished
        if not unfinished:
            return
        parents = [row for row, _ in branches]
        inputs = [token for _, token in branches]
        row_count = len(self._inputs_BT)
        has_forked = len(set(parents)) < len(parents)
        if has_forked or len(parents) <= (1 - ENDED_SHARE) * row_count:
            self._model.keep_rows(self._cache, torch.tensor(parents, device=self._model.device))
            self._rows = branch_of_each
        else:
            # The cache stays as it is. A row whose sequences have ended is fed any token.
            token_of_row = dict(branches.keys())
            inputs = [token_of_row.get(row, inputs[0]) for row in range(row_count)]
            self._rows = [parents[branch] for branch in branch_of_each]
        self._inputs_BT = torch.from_numpy(np.array(inputs, dtype=np.int64))[:, None]


class SingleDecoder:
    """Decodes one sequence, in any model. With a `SpanBank` it decodes speculatively.

    One forward pass then also scores a draft of the next tokens. Each token is sampled as usual, and while it equals
    the draft's, the state for the token after it is already there. So a seed gives the same text with and without
    drafts: a draft token x is accepted with probability p(x), and a rejection samples from p without x.
    """

    def __init__(
        self, model: Runner, sequence: SequenceState, cache: Any, cached: int, bank: SpanBank[Token] | None
    ) -> None:
        """The `cache` holds the first `cached` tokens of the prompt."""
        self.sequences = [sequence]
        self._model = model
        self._counts = sequence.request.counts
        self._tokens = as_tokens(sequence.request.prompt)
        self._cache = cache
        self._cached = cached
        self._bank = bank
        self._draft: list[Token] = []
        """The draft tokens that have yet to be checked."""
        self._cache_before_draft: Any = None
        self._last_pass: tuple[Tensor, Tensor] | None = None
        """Its states and its inputs, while they still serve."""

    def _run_model(self) -> tuple[Tensor, Tensor]:
        uncached = self._tokens[self._cached :]
        if self._bank and len(uncached) <= MOST_REPLAYED:
            self._draft = self._bank.draft(self._tokens)[: self.sequences[0].remaining - 1]
        self._cache_before_draft = deepcopy(self._cache) if self._draft else None
        self._counts["passes"] += 1
        self._counts["drafted"] += len(self._draft)
        inputs_1T = torch.tensor([uncached + self._draft])
        return self._model.states(inputs_1T.to(self._model.device), self._cache), inputs_1T

    def forward(self) -> NextStates:
        if self._last_pass is None:
            self._last_pass = self._run_model()
        states_1TD, inputs_1T = self._last_pass
        position = -1 - len(self._draft)
        return NextStates(states_1TD[:, position], inputs_1T[:, position], [0])

    def advance(self) -> None:
        [sequence] = self.sequences
        token = sequence.generated[-1]
        if not self._draft:
            self._cached = len(self._tokens)
            self._last_pass = None
        elif token == self._draft[0]:
            self._counts["accepted"] += 1
            del self._draft[0]
        else:
            # The cache holds a wrong token. The next pass replays the accepted ones, along with a new draft.
            self._cache = self._cache_before_draft
            self._draft = []
            self._last_pass = None
        self._tokens.append(token)
        if not sequence.remaining:
            self.sequences = []


def _single_decoders(model: Runner, group: Group, *, as_trained: bool) -> Iterator[SingleDecoder]:
    prompt_1T = torch.from_numpy(group[0].request.prompt.astype(np.int64)).to(model.device)[None]
    figures: dict[str, float] = {}
    if as_trained:
        cache = model.new_cache()
        unread_1T = prompt_1T
    else:
        cache, unread_1T, figures = model.prefill(prompt_1T)
    cached = prompt_1T.shape[1] - unread_1T.shape[1]
    if len(group) > 1 and unread_1T.shape[1] > 1:  # The group reads its prompt once, up to the last token.
        model.states(unread_1T[:, :-1], cache)
        cached = prompt_1T.shape[1] - 1
    spans = model.settings.span_inference
    for sequence in group:
        sequence.request.counts.update(figures)
        bank = SpanBank[Token](spans) if spans.enabled and not as_trained else None
        yield SingleDecoder(model, sequence, cache if sequence is group[-1] else deepcopy(cache), cached, bank)


def decoders_for(model: Runner, groups: Sequence[Group], *, as_trained: bool) -> Iterator[Decoder]:
    """One decoder for all the sequences if the model can batch them, and else one for each in turn.

    Only a sequence that is decoded alone gets drafts and the model's `prefill`, and only if not `as_trained`.
    """
    if sum(map(len, groups)) > 1 and isinstance(model, SupportsBatchedDecoding):
        prompts_BT, padding_B = left_padded([group[0].request.prompt for group in groups])
        cache = model.padded_cache(padding_B.to(model.device))
        if cache is not None:
            yield BatchedDecoder(model, groups, prompts_BT, cache)
            return
    for group in groups:
        yield from _single_decoders(model, group, as_trained=as_trained)
