"""Standard errors of scores, and the seeded sample that a cap takes."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from pipeline.config.measures import ERROR_SUFFIX
from pipeline.data.seeding import shuffled, stream_seed

SAMPLE_SEED = stream_seed("scored sample")
"""It is not the run's seed, so that all runs and models are scored on the same sample."""


def seeded_sample(length: int, most: int | None) -> list[int]:
    """At most `most` indices below `length`, in rising order. A larger sample holds every smaller one."""
    if most is None or most >= length:
        return list(range(length))
    return sorted(shuffled(np.arange(most), length, SAMPLE_SEED).tolist())


def ratio_error(totals: ArrayLike, sizes: ArrayLike) -> float | None:
    """The standard error of sum(totals) / sum(sizes), by the delta method. None for fewer than two items.

    An item is a document or a chat, with its total loss and its size. Its tokens are not independent of each other, so
    an error over tokens would be too small.
    """
    totals_N = np.asarray(totals, dtype=np.float64)
    sizes_N = np.asarray(sizes, dtype=np.float64)
    if len(totals_N) < 2 or not sizes_N.any():
        return None
    residuals_N = totals_N - totals_N.sum() / sizes_N.sum() * sizes_N
    return float(residuals_N.std(ddof=1) / math.sqrt(len(totals_N)) / sizes_N.mean())


def mean_with_error(name: str, values: Iterable[float]) -> dict[str, float | None]:
    """The two entries of `metrics.json`."""
    values_N = np.fromiter(values, dtype=np.float64)
    return {name: float(values_N.mean()), name + ERROR_SUFFIX: ratio_error(values_N, np.ones_like(values_N))}
