"""Samples a group of answers to each prompt, for reinforcement learning and for pass@k."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.generation.batching import generate_together
from pipeline.generation.requests import Request
from pipeline.generation.sampling import Sampling, draw_uniforms
from pipeline.models.base import LanguageModel
from pipeline.tokenization.base import TokenIds
from pipeline.tokenization.grammars import AnswerConstraint, AnswerGrammar


@dataclass(frozen=True)
class PromptGroup:
    prompt: TokenIds
    max_tokens: int
    seed: int


class SampledAnswer(NamedTuple):
    tokens: TokenIds
    """Including the stop token, if the model wrote one."""
    entropy: float
    """Summed over its tokens."""


def sample_groups(
    model: LanguageModel,
    groups: Sequence[PromptGroup],
    size: int,
    temperature: float,
    stops: Collection[int],
    grammar: AnswerGrammar | None = None,
) -> list[list[SampledAnswer]]:
    """`size` answers to each prompt, from the model's own probabilities. A temperature of 0 is greedy."""
    requests = []
    for group in groups:
        sampling = Sampling(group.max_tokens, temperature)
        uniforms_TA2L = draw_uniforms(group.seed, group.max_tokens, size)
        for uniforms_T2L in uniforms_TA2L.swapaxes(0, 1):
            constraint = AnswerConstraint(grammar) if grammar else None
            requests.append(Request(group.prompt, stops, sampling, constraint=constraint, uniforms_T2L=uniforms_T2L))
    sequences = generate_together(model, requests, rollouts=True)
    answers = [SampledAnswer(sequence.output, sequence.sampler.entropy) for sequence in sequences]
    return [answers[start : start + size] for start in range(0, len(answers), size)]
