"""Fits L = E + A / N^α + B / D^β (Hoffmann et al., 2022) to runs of N parameters and D tokens."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import UserError

MIN_POINTS = 7
MIN_PER_AXIS = 3
LAW_PARAMETERS = 5
EXPONENTS = (0.02, 2.0)
RESAMPLES = 200
Floats = NDArray[np.float64]


class Point(NamedTuple):
    parameters: float
    tokens: float
    loss: float
    flops: float


class Law(NamedTuple):
    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def __call__(self, parameters: Any, tokens: Any) -> Any:
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta

    def best_size(self, product: float) -> float:
        """The N that minimises L where N·D is fixed."""
        ratio = self.alpha * max(self.A, 1e-30) / (self.beta * max(self.B, 1e-30))
        logarithm = (np.log(ratio) + self.beta * np.log(product)) / (self.alpha + self.beta)
        return float(np.exp(np.clip(logarithm, 0, np.log(product))))


@dataclass(frozen=True)
class ScalingFit:
    points: list[Point]
    law: Law
    resampled: list[Law]
    """Bootstrap fits to the same runs, with resampled residuals."""
    error: float
    """The residuals' standard deviation."""

    def interval(self, of: Any) -> tuple[float, float]:
        """The middle 90% of a function of the law."""
        low, high = np.quantile([of(law) for law in self.resampled], [0.05, 0.95])
        return float(low), float(high)

    def advice(self, flops: float) -> dict[str, float]:
        """The compute-optimal model size for a budget, with its 90% interval, its tokens and its expected loss."""
        product = flops / float(np.median([point.flops / point.parameters / point.tokens for point in self.points]))
        size = self.law.best_size(product)
        low, high = self.interval(lambda law: law.best_size(product))
        tokens = product / size
        loss = float(self.law(size, tokens))
        return {"flops": flops, "parameters": size, "low": low, "high": high, "tokens": tokens, "loss": loss}


def _solve(sizes: Floats, tokens: Floats, losses: Floats, starts: Sequence[Sequence[float]]) -> Law:
    """For fixed exponents the law is linear in E, A and B, so only two numbers need a search."""
    from scipy.optimize import least_squares, nnls

    def terms(exponents: Sequence[float]) -> Floats:
        scaled = (sizes / sizes.min()) ** -exponents[0], (tokens / tokens.min()) ** -exponents[1]
        return np.stack([np.ones_like(losses), *scaled], axis=1)

    def residuals(exponents: Sequence[float]) -> Floats:
        return terms(exponents) @ nnls(terms(exponents), losses)[0] - losses

    start = min(starts, key=lambda exponents: float(np.square(residuals(exponents)).sum()))
    alpha, beta = least_squares(residuals, start, bounds=EXPONENTS, gtol=1e-12).x.tolist()
    floor, by_size, by_tokens = nnls(terms((alpha, beta)), losses)[0].tolist()
    return Law(floor, by_size * float(sizes.min()) ** alpha, by_tokens * float(tokens.min()) ** beta, alpha, beta)


def fit(points: Sequence[Point]) -> ScalingFit:
    sizes, tokens, losses = (np.array([point[column] for point in points], dtype=np.float64) for column in range(3))
    counts = len({point[:2] for point in points}), len(set(sizes)), len(set(tokens))
    if counts[0] < MIN_POINTS or min(counts[1:]) < MIN_PER_AXIS:
        raise UserError(
            f"A scaling law has {LAW_PARAMETERS} parameters, so a fit needs at least {MIN_POINTS} runs, over "
            f"{MIN_PER_AXIS} sizes and {MIN_PER_AXIS} token budgets. There are {counts[0]} runs, over "
            f"{counts[1]} sizes and {counts[2]} budgets."
        )
    grid = list(itertools.product(np.geomspace(0.03, 1.9, 12).tolist(), repeat=2))
    law = _solve(sizes, tokens, losses, grid)
    fitted = law(sizes, tokens)
    # A fit's residuals understate the noise, so they are scaled up by its degrees of freedom.
    residuals = (losses - fitted) * np.sqrt(len(points) / (len(points) - LAW_PARAMETERS))
    random = np.random.default_rng(0)
    resampled = [
        _solve(sizes, tokens, fitted + random.choice(residuals, len(points)), [law[3:]]) for _ in range(RESAMPLES)
    ]
    return ScalingFit(list(points), law, resampled, float(np.sqrt(np.square(residuals).mean())))
