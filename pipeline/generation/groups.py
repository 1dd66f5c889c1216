"""Samples several answers to each prompt. Those that agree so far share one row of the batch and of the cache.

A model that is sure of itself thus costs little more than one answer per prompt. Each answer has random numbers of its
own, so what it draws doesn't depend on the others. The aids to generation are left out: these are the model's chances.
"""

from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.generation.batching import ENDED_SHARE, batch_limits, padded
from pipeline.models.abilities import SupportsBatchedDecoding
from pipeline.models.base import LanguageModel
from pipeline.tokenization.base import TokenIds

MOST_ROWS = 512
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class PromptGroup:
    prompt: TokenIds
    max_tokens: int
    seed: int


class Answer(NamedTuple):
    tokens: TokenIds
    """With the stop token, if it came."""
    entropy: float
    """Of the choices, summed over its tokens."""


class _Answers:
    """As they grow. A is the axis of the answers, G of those that go on, and B of the rows."""

    def __init__(self, groups: Sequence[PromptGroup], size: int, temperature: float, stops: Collection[int]) -> None:
        self._temperature = temperature
        self._stops = list(stops)
        self._limits_A = np.repeat([group.max_tokens for group in groups], size)
        shape = (len(self._limits_A), int(self._limits_A.max()))
        self._tokens_AT = np.zeros(shape + groups[0].prompt.shape[1:], dtype=np.int64)
        self._lengths_A = np.zeros(shape[0], dtype=np.intp)
        self._entropies_A = np.zeros(shape[0])
        # A token with several features takes a second number.
        draws = [np.random.default_rng(group.seed).random((shape[1], size, 2)) for group in groups]
        self._draws_TA2 = np.concatenate(draws, axis=1)

    def _choose(self, logits_BV: Tensor, rows_G: Indices, going_G: Indices, *, ids: bool = True) -> Tensor:
        """By the inverse of each row's distribution function."""
        rows = torch.from_numpy(rows_G).to(logits_BV.device)
        if not self._temperature:
            return logits_BV.argmax(1)[rows].cpu()
        chances_BV = (logits_BV.float() / self._temperature).softmax(1)
        self._entropies_A[going_G] += torch.special.entr(chances_BV).sum(1)[rows].cpu().numpy()
        sums_GV = chances_BV.cumsum(1)[rows]
        draws_G = self._draws_TA2[self._lengths_A[going_G], going_G, int(not ids)]
        # Above 0 and at most the total, so that a token without a chance is never found.
        heights_G1 = torch.from_numpy(1 - draws_G).to(sums_GV)[:, None] * sums_GV[:, -1:]
        return torch.searchsorted(sums_GV, heights_G1)[:, 0].clamp(max=sums_GV.shape[1] - 1).cpu()

    def _chooser(self, answer: int) -> Any:
        return lambda logits_V, ids=True: int(self._choose(logits_V[None], np.array([0]), np.array([answer]), ids=ids))

    def _next_tokens(
        self, model: LanguageModel, states_BD: Tensor, last_B: Tensor, rows_G: Indices, going_G: Indices
    ) -> Tensor:
        if type(model).next_tokens is LanguageModel.next_tokens:
            return self._choose(model.state_logits(states_BD), rows_G, going_G)
        return model.next_tokens(states_BD[rows_G], last_B[rows_G], list(map(self._chooser, going_G)))

    def _take(self, going_G: Indices, tokens_G: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Returns which go on."""
        self._tokens_AT[going_G, self._lengths_A[going_G]] = tokens_G
        self._lengths_A[going_G] += 1
        has_stopped = np.isin(tokens_G.reshape(len(going_G), -1)[:, 0], self._stops)
        return ~has_stopped & (self._lengths_A[going_G] < self._limits_A[going_G])

    def grow(self, model: Any, cache: Any, fed_BT: Tensor, going_G: Indices, rows_G: Indices) -> None:
        """To their ends. `fed_BT` is what the cache has yet to take."""
        while True:
            states_BD = model.states(fed_BT.to(model.device), cache)[:, -1]
            tokens_G = self._next_tokens(model, states_BD, fed_BT[:, -1], rows_G, going_G).numpy()
            goes_on = self._take(going_G, tokens_G)
            if not goes_on.any():
                return
            going_G, rows_G, tokens_G = going_G[goes_on], rows_G[goes_on], tokens_G[goes_on]
            branches: dict[tuple[int, bytes], int] = {}
            keys = zip(rows_G.tolist(), map(np.ndarray.tobytes, tokens_G[:, None]), strict=True)
            branch_G = np.array([branches.setdefault(key, len(branches)) for key in keys])
            parents = [row for row, _ in branches]
            count = len(fed_BT)
            if len(set(parents)) < len(parents) or len(parents) <= (1 - ENDED_SHARE) * count:
                model.keep_rows(cache, torch.tensor(parents, device=model.device))
                rows_G = branch_G
                count = len(parents)
            fed_B = np.repeat(tokens_G[:1], count, axis=0)
            fed_B[rows_G] = tokens_G
            fed_BT = torch.from_numpy(fed_B)[:, None]

    def finished(self) -> list[Answer]:
        ends = zip(self._tokens_AT, self._lengths_A, self._entropies_A.tolist(), strict=True)
        return [Answer(tokens[:length], entropy) for tokens, length, entropy in ends]


def _sample(model: LanguageModel, groups: Sequence[PromptGroup], size: int, answers: _Answers) -> None:
    every_A = np.arange(len(groups) * size)
    fed_BT, padding_B = padded([group.prompt for group in groups])
    cache = model.padded_cache(padding_B.to(model.device)) if isinstance(model, SupportsBatchedDecoding) else None
    if cache is not None:
        answers.grow(model, cache, fed_BT, every_A, every_A // size)
        return
    for group, own in zip(groups, every_A.reshape(-1, size, 1), strict=True):
        # Not through `prefill`, where a model may choose another depth than it is trained at.
        cache = model.new_cache()
        unread_1T = torch.from_numpy(group.prompt.astype(np.int64)).to(model.device)[None]
        if size > 1 and unread_1T.shape[1] > 1:
            model.states(unread_1T[:, :-1], cache)
            unread_1T = unread_1T[:, -1:]
        for answer in own:
            answers.grow(model, deepcopy(cache), unread_1T.cpu(), answer, np.array([0]))


def _batches(model: LanguageModel, groups: Sequence[PromptGroup], size: int) -> Iterator[list[int]]:
    """Prompts of like length share one, as far as the cache has room for all their answers."""
    _, most_tokens = batch_limits(model)
    most_new = max(group.max_tokens for group in groups)
    batch: list[int] = []
    for index in sorted(range(len(groups)), key=lambda index: len(groups[index].prompt)):
        rows = (len(batch) + 1) * size
        if batch and (rows > MOST_ROWS or rows * (len(groups[index].prompt) + most_new) > most_tokens):
            yield batch
            batch = []
        batch.append(index)
    yield batch


@torch.no_grad()
def sample_groups(
    model: LanguageModel, groups: Sequence[PromptGroup], size: int, temperature: float, stops: Collection[int]
) -> list[list[Answer]]:
    """`size` answers to each prompt. A temperature of 0 is greedy."""
    found: dict[int, list[Answer]] = {}
    for batch in _batches(model, groups, size) if groups else []:
        chosen = [groups[index] for index in batch]
        answers = _Answers(chosen, size, temperature, stops)
        _sample(model, chosen, size, answers)
        finished = answers.finished()
        found |= {index: finished[at * size : (at + 1) * size] for at, index in enumerate(batch)}
    return [found[index] for index in range(len(groups))]
