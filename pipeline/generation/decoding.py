"""The one decoding loop. Chat, `generate`, evaluation and the rollouts of reinforcement learning all run it."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.generation.decoders import Decoder, Group, NextStates, Runner, decoders_for
from pipeline.generation.requests import Request, SequenceState, Token, as_tokens
from pipeline.generation.sampling import Constraint, Sampler, Sampling, sample
from pipeline.models.abilities import Looped
from pipeline.models.base import Chooser, LanguageModel
from pipeline.models.native.decoding import NativeForward, native_forward
from pipeline.tokenization.base import TokenIds


def decode(model: LanguageModel, groups: Sequence[Group], *, rollouts: bool = False) -> Iterator[None]:
    """Extends the sequences to their ends, and yields after each token.

    `rollouts` samples from the model exactly as it is trained, and records each sampler's entropy.
    """
    runner = native_forward(model) or model
    if isinstance(runner, NativeForward):
        runner.follow_weights()
    parts = _by_loops(model, runner, groups) if isinstance(model, Looped) and not rollouts else [(runner, groups)]
    for own_runner, own_groups in parts:
        for decoder in decoders_for(own_runner, own_groups, as_trained=rollouts):
            yield from run_decoder(own_runner, decoder, entropy=rollouts)


def _by_loops(model: Looped, runner: Any, groups: Sequence[Group]) -> list[tuple[Runner, Sequence[Group]]]:
    """Lets the model choose its number of loops for each prompt. Those with the same number decode together."""

    def next_logits(prompt: TokenIds, loops: int) -> Tensor:
        own = runner.with_loops(loops)
        prompt_1T = torch.from_numpy(prompt.astype(np.int64)).to(own.device)[None]
        return own.state_logits(own.states(prompt_1T, own.new_cache())[:, -1])

    chosen: dict[int, list[Group]] = {}
    for group in groups:
        loops = model.loops_for_prompt(partial(next_logits, group[0].request.prompt))
        chosen.setdefault(loops, []).append(group)
        for sequence in group:
            sequence.request.counts["loops"] += loops
    return [(runner.with_loops(loops), own) for loops, own in chosen.items()]


def run_decoder(runner: Runner, decoder: Decoder, *, entropy: bool = False) -> Iterator[None]:
    while decoder.sequences:
        states = decoder.forward()
        samplers = [sequence.sampler for sequence in decoder.sequences]
        tokens = _next_tokens(runner, states, samplers, entropy=entropy)
        for sequence, token in zip(decoder.sequences, tokens, strict=True):
            sequence.append(token)
        decoder.advance()
        yield


def _next_tokens(model: Runner, states: NextStates, samplers: list[Sampler], *, entropy: bool) -> Sequence[Token]:
    """A family that overrides `next_tokens` builds each token from several choices, which the sampler makes for it."""
    states_BD, last_tokens_B, rows = states
    if isinstance(model, NativeForward) or type(model).next_tokens is LanguageModel.next_tokens:
        return sample(model.state_logits(states_BD), rows, samplers, entropy=entropy)

    def chooser(sampler: Sampler) -> Chooser:
        def choose(logits_V: Tensor, *, ids: bool = True) -> int:
            return sample(logits_V[None], [0], [sampler], ids=ids, entropy=entropy)[0]

        return choose

    return as_tokens(model.next_tokens(states_BD[rows], last_tokens_B[rows], list(map(chooser, samplers))).numpy())


@torch.inference_mode()
def stream(model: LanguageModel, request: Request) -> Iterator[TokenIds]:
    """Yields the tokens of one request as they come, including a stop token."""
    sequence = SequenceState(request, model.settings.max_seq_len)
    if not sequence.remaining:
        return
    shown = 0
    for _ in decode(model, [[sequence]]):
        yield from (np.array([token]) for token in sequence.generated[shown:])
        shown = len(sequence.generated)


def generate(
    model: LanguageModel,
    prompt: TokenIds,
    stops: Collection[int],
    sampling: Sampling,
    constraint: Constraint | None = None,
    counts: Counter[str] | None = None,
) -> Iterator[TokenIds]:
    """Streams the continuation of one prompt, a token at a time, including a stop token. See `Request`."""
    request = Request(prompt, stops, sampling, constraint=constraint, counts=Counter() if counts is None else counts)
    return stream(model, request)
