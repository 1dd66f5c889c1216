"""Chooses one token from logits."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.errors import UserError


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 128
    temperature: float = 0.0
    """0 is greedy."""
    seed: int = 0
    top_k: int = 0
    """Draw only from so many of the likeliest tokens. 0 takes all."""
    top_p: float = 1.0
    """Draw only from the likeliest tokens that together have this probability."""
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


class Sampler:
    def __init__(self, sampling: Sampling, seen: Iterable[int], unpenalised: Iterable[int] = ()) -> None:
        """A chat's prompt is full of end tokens, and a penalty on those would keep an answer from ending."""
        self._sampling, self._generator = sampling, torch.Generator().manual_seed(sampling.seed)
        self._seen, self._unpenalised = set(seen), set(unpenalised)
        self.shifts_V: Tensor | None = None
        """Added to the logits of ids."""

    def _adjusted(self, logits_V: Tensor) -> Tensor:
        if (penalty := self._sampling.repetition_penalty) != 1:
            seen = torch.tensor(sorted(self._seen - self._unpenalised), dtype=torch.long)
            scores = logits_V[seen]
            logits_V = logits_V.index_put((seen,), torch.where(scores > 0, scores / penalty, scores * penalty))
        return logits_V if self.shifts_V is None else logits_V[: len(self.shifts_V)] + self.shifts_V

    def _draw(self, logits_V: Tensor) -> int:
        sampling = self._sampling
        scaled = (logits_V - logits_V.max()).double() / sampling.temperature
        if 0 < sampling.top_k < len(scaled):
            scaled = scaled.masked_fill(scaled < scaled.topk(sampling.top_k).values[-1], -torch.inf)
        chances = scaled.softmax(-1)
        if sampling.top_p < 1:
            ranked, order = chances.sort(descending=True, stable=True)
            chances[order[ranked.cumsum(0) - ranked >= sampling.top_p]] = 0
        return int(torch.multinomial(chances, 1, generator=self._generator))

    def __call__(self, logits_V: Tensor, *, ids: bool = True) -> int:
        logits_V = self._adjusted(logits_V.cpu()) if ids else logits_V.cpu()
        choice = self._draw(logits_V) if self._sampling.temperature else int(logits_V.numpy().argmax())
        if ids:
            self._seen.add(choice)
        return choice
