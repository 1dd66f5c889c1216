"""The one sampler: from a batch of logits to a token id for each sequence.

Each sequence has random numbers of its own, which are drawn before decoding starts. So what it samples doesn't depend
on the other sequences in its batch, nor on the device's random generator.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pipeline.errors import UserError
from pipeline.tokenization.base import TokenIds, token_ids_of

GREEDY_BELOW = 1e-5
"""Lower temperatures count as 0. Dividing the logits by them could overflow."""
BLOCK = 32
LEVELS = 4
"""A token is drawn in up to this many choices, each among `BLOCK` entries."""
Uniforms = NDArray[np.float32]


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 128
    temperature: float = 0.0
    """0 is greedy."""
    seed: int = 0
    top_k: int = 0
    """Sample only from this many of the likeliest tokens. 0 takes all."""
    top_p: float = 1.0
    """Sample only from the likeliest tokens that together have this probability."""
    repetition_penalty: float = 1.0
    """Divides the positive logits of the tokens so far, and multiplies their negative ones (Keskar et al.)."""

    def __post_init__(self) -> None:
        for name, expected, holds in (
            ("max_tokens", "at least 0", self.max_tokens >= 0),
            ("temperature", "at least 0", 0 <= self.temperature < torch.inf),
            ("seed", "from 0 to 2^63", 0 <= self.seed < 2**63),
            ("top_k", "at least 0", self.top_k >= 0),
            ("top_p", "above 0 and at most 1", 0 < self.top_p <= 1),
            ("repetition_penalty", "above 0", 0 < self.repetition_penalty < torch.inf),
        ):
            if not holds:
                raise UserError(f"{name}: expected a number {expected}, found {getattr(self, name)}")


class Constraint(Protocol):
    """Restricts what one sequence may say. `constraints_for` chooses one, and the sampler applies it."""

    def logit_bias(self, remaining: int) -> NDArray[np.float32]:
        """A value to add to each token's logit: -inf forbids the token. `remaining` includes the next token."""

    def advance(self, tokens: TokenIds) -> None:
        """Takes note of the tokens that were chosen."""

    def forced_ending(self) -> Sequence[int]:
        """The remaining token ids up to the stop token, if no choice is left. Otherwise none."""
        return ()


@dataclass
class LogProbs:
    """Sampling records here the log-probability of each token that it chose, among those that were allowed."""

    alternatives: int = 0
    """How many of the likeliest tokens to record too."""
    chosen: list[float] = field(default_factory=list)
    likeliest: list[list[tuple[int, float]]] = field(default_factory=list)
    """For each position, their token ids and log-probabilities."""

    def add_certain(self, token_id: int) -> None:
        self.chosen.append(0.0)
        if self.alternatives:
            self.likeliest.append([(token_id, 0.0)])


def draw_uniforms(seed: int, tokens: int, sequences: int = 1) -> Uniforms:
    """The random numbers of some sequences, as [tokens, sequences, 2, LEVELS]. They are above 0 and at most 1.

    A token's first set chooses its id. The second is for a model whose tokens have further features to choose.
    """
    return 1 - np.random.default_rng(seed).random((tokens, sequences, 2, LEVELS), dtype=np.float32)


class Sampler:
    """All that sampling knows of one sequence. `sample` chooses for many of them at once."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: TokenIds,
        max_tokens: int,
        stop_ids: Collection[int] = (),
        constraint: Constraint | None = None,
        uniforms_T2L: Uniforms | None = None,
        log_probs: LogProbs | None = None,
    ) -> None:
        """Without `uniforms_T2L`, the random numbers come from `sampling.seed`."""
        is_greedy = sampling.temperature < GREEDY_BELOW
        self.distribution = None if is_greedy else (sampling.temperature, sampling.top_k, sampling.top_p)
        """What turns logits into probabilities. Sequences that agree in it are sampled in one operation."""
        self.adjusts_logits = constraint is not None or sampling.repetition_penalty != 1
        self.entropy = 0.0
        """The sum of the entropies of the distributions that it sampled from, where `sample` was asked for them."""
        self.log_probs = log_probs
        self._penalty = sampling.repetition_penalty
        self._constraint = constraint
        self._max_tokens = max_tokens
        self._position = 0
        # A chat's prompt is full of stop tokens, and a penalty on those would keep the answer from ending.
        self._penalised = set(token_ids_of(prompt).tolist()) - set(stop_ids) if self._penalty != 1 else set()
        if uniforms_T2L is None:
            uniforms_T2L = draw_uniforms(sampling.seed, 0 if is_greedy else max_tokens)[:, 0]
        self._uniforms_T2L = uniforms_T2L

    def adjust(self, logits_V: NDArray[np.float32]) -> None:
        """Applies the repetition penalty and the constraint, in place."""
        if self._penalised:
            seen = list(self._penalised)
            scores = logits_V[seen]
            logits_V[seen] = np.where(scores > 0, scores / self._penalty, scores * self._penalty)
        if self._constraint:
            bias = self._constraint.logit_bias(self._max_tokens - self._position)
            logits_V[: len(bias)] += bias
            logits_V[len(bias) :] = -np.inf  # A model may have more logits than its tokenizer has tokens.

    def uniforms(self, *, ids: bool) -> Uniforms:
        """The random numbers for the next choice."""
        uniforms_L: Uniforms = self._uniforms_T2L[self._position, 0 if ids else 1]
        return uniforms_L

    def advance(self, token: int | tuple[int, ...]) -> None:
        """Moves on to the next token, after this one was chosen and did not end the sequence."""
        self._position += 1
        if self._penalty != 1:
            self._penalised.add(token if isinstance(token, int) else token[0])
        if self._constraint:
            self._constraint.advance(np.array([token]))

    def forced_ending(self) -> Iterator[int]:
        """Yields the tokens with which the constraint makes the sequence end. The model need not run for them."""
        if not self._constraint:
            return
        for token_id in self._constraint.forced_ending():
            if self.log_probs:
                self.log_probs.add_certain(token_id)
            yield token_id


def _probabilities(logits_BV: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """After `top_p` they sum to less than 1."""
    scaled_BV = logits_BV / min(temperature, torch.finfo(logits_BV.dtype).max)
    if 0 < top_k < scaled_BV.shape[1]:
        scaled_BV.masked_fill_(scaled_BV < scaled_BV.topk(top_k).values[:, -1:], -torch.inf)
    probabilities_BV = scaled_BV.softmax(1)
    if top_p < 1:
        ranked_BV, order_BV = probabilities_BV.sort(descending=True, stable=True)
        ranked_BV.masked_fill_(ranked_BV.cumsum(1) - ranked_BV >= top_p, 0)
        probabilities_BV.scatter_(1, order_BV, ranked_BV)
    return probabilities_BV


def _inverse_cdf(weights_GN: Tensor, uniforms_G1: Tensor) -> Tensor:
    """In each row, the index at which the cumulative weight passes the share that the row's uniform number gives."""
    sums_GN = weights_GN.cumsum(1)
    # The threshold is above 0 and at most the total, so an entry with weight 0 is never found.
    return torch.searchsorted(sums_GN, uniforms_G1 * sums_GN[:, -1:])[:, 0].clamp_(max=sums_GN.shape[1] - 1)


def _draw(weights_BN: Tensor, rows_G: Tensor, uniforms_GL: Tensor) -> Tensor:
    """For each of the rows, an index with a chance in proportion to its weight: first a block, then an entry in it.

    One inverse CDF over the whole vocabulary would do, but for rounding. That shifts thousands of boundaries at once,
    and would give SmolLM2-135M another token in a batch than alone once in 450 tokens. Here a few dozen can shift.
    """
    count = weights_BN.shape[1]
    if count <= BLOCK or uniforms_GL.shape[1] == 1:
        return _inverse_cdf(weights_BN[rows_G], uniforms_GL[:, :1])
    if count % BLOCK:
        weights_BN = F.pad(weights_BN, (0, -count % BLOCK))
    blocks_BKN = weights_BN.view(len(weights_BN), -1, BLOCK)
    block_G = _draw(blocks_BKN.sum(2), rows_G, uniforms_GL[:, 1:])
    return _inverse_cdf(blocks_BKN[rows_G, block_G], uniforms_GL[:, :1]).add_(block_G, alpha=BLOCK)


def _sample_alike(
    logits_BV: Tensor, rows: list[int], samplers: Sequence[Sampler], *, ids: bool, entropy: bool
) -> list[int]:
    """For samplers that all have the same `distribution`."""
    distribution = samplers[0].distribution
    if distribution is None:
        # NumPy's argmax is several times as fast as PyTorch's on a CPU.
        best = (logits_BV.numpy() if logits_BV.is_cpu else logits_BV).argmax(1).tolist()
        return [best[row] for row in rows]
    probabilities_BV = _probabilities(logits_BV, *distribution)
    if entropy:
        entropies = torch.special.entr(probabilities_BV).sum(1).tolist()
        for row, sampler in zip(rows, samplers, strict=True):
            sampler.entropy += entropies[row]
    uniforms_GL = torch.from_numpy(np.array([sampler.uniforms(ids=ids) for sampler in samplers]))
    rows_G = torch.tensor(rows, device=logits_BV.device)
    choices: list[int] = _draw(probabilities_BV, rows_G, uniforms_GL.to(logits_BV.device)).tolist()
    # Only logits that are not finite, as in a model that has diverged, can lead into the padding.
    return [min(choice, logits_BV.shape[1] - 1) for choice in choices]


def _record_log_probs(
    logits_BV: Tensor, rows: list[int], samplers: Sequence[Sampler], choices: list[int], *, ids: bool
) -> None:
    log_probs_BV = logits_BV.log_softmax(1)
    chosen = log_probs_BV[rows, choices].tolist()
    for row, sampler, value in zip(rows, samplers, chosen, strict=True):
        record = sampler.log_probs
        if record is None:
            continue
        if not ids:  # A further feature of the token whose id was chosen just before.
            record.chosen[-1] += value
            continue
        record.chosen.append(value)
        if record.alternatives:
            values, token_ids = log_probs_BV[row].topk(min(record.alternatives, logits_BV.shape[1]))
            pairs = zip(token_ids.tolist(), values.tolist(), strict=True)
            record.likeliest.append([pair for pair in pairs if pair[1] > -np.inf])


def _choose(logits_BV: Tensor, rows: list[int], samplers: Sequence[Sampler], *, ids: bool, entropy: bool) -> list[int]:
    distributions = {sampler.distribution for sampler in samplers}
    if len(distributions) == 1:
        return _sample_alike(logits_BV, rows, samplers, ids=ids, entropy=entropy)
    choices: dict[int, int] = {}
    for distribution in distributions:
        alike = [index for index, sampler in enumerate(samplers) if sampler.distribution == distribution]
        own_logits = logits_BV[[rows[index] for index in alike]]
        own_samplers = [samplers[index] for index in alike]
        own_choices = _sample_alike(own_logits, list(range(len(alike))), own_samplers, ids=ids, entropy=entropy)
        choices.update(zip(alike, own_choices, strict=True))
    return [choices[index] for index in range(len(samplers))]


def sample(
    logits_BV: Tensor, rows: list[int], samplers: Sequence[Sampler], *, ids: bool = True, entropy: bool = False
) -> list[int]:
    """A choice for each sampler, from the row of the logits that `rows` gives it. Several may share a row.

    `ids` is false for a choice among anything but token ids, to which no penalty or constraint applies.
    """
    logits_BV = logits_BV.float()
    if ids and any(sampler.adjusts_logits for sampler in samplers):
        logits_BV = logits_BV[rows].cpu()  # A copy, with a row for each sampler.
        rows = list(range(len(samplers)))
        for logits_V, sampler in zip(logits_BV.numpy(), samplers, strict=True):
            sampler.adjust(logits_V)
    choices = _choose(logits_BV, rows, samplers, ids=ids, entropy=entropy)
    if any(sampler.log_probs for sampler in samplers):
        _record_log_probs(logits_BV, rows, samplers, choices, ids=ids)
    return choices
