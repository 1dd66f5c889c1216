"""Estimates with their standard errors, for metrics to return. Also the seeded sample that a cap on the items takes."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from pipeline.data.seeding import shuffled, stream_seed

SAMPLE_SEED = stream_seed("scored sample")
"""It is not the run's seed, so that all runs and models are scored on the same sample."""
BOOTSTRAP_RESAMPLES = 200
"""Enough to know a standard error within about 5%."""

Item = TypeVar("Item")


class Estimate(NamedTuple):
    value: float
    standard_error: float | None
    """None for fewer than two items."""


def ratio(totals: ArrayLike, sizes: ArrayLike) -> Estimate:
    """sum(totals) / sum(sizes), with its standard error by the delta method.

    An item is a document or a chat, with its total loss and its size. Its tokens are not independent of each other, so
    an error over tokens would be too small.
    """
    totals_N = np.asarray(totals, dtype=np.float64)
    sizes_N = np.asarray(sizes, dtype=np.float64)
    value = float(totals_N.sum() / (sizes_N.sum() or 1))
    if len(totals_N) < 2 or not sizes_N.any():
        return Estimate(value, None)
    residuals_N = totals_N - value * sizes_N
    return Estimate(value, float(residuals_N.std(ddof=1) / math.sqrt(len(totals_N)) / sizes_N.mean()))


def mean(values: Iterable[float]) -> Estimate:
    values_N = np.fromiter(values, dtype=np.float64)
    return ratio(values_N, np.ones_like(values_N))


def bootstrap(statistic: Callable[[Sequence[Item]], float], items: Sequence[Item]) -> Estimate:
    """Any statistic of the whole set, such as a median or a macro F1, with its standard error from resampling."""
    value = float(statistic(items))
    if len(items) < 2:
        return Estimate(value, None)
    random = np.random.default_rng(SAMPLE_SEED)
    resamples = (random.integers(len(items), size=len(items)) for _ in range(BOOTSTRAP_RESAMPLES))
    values = [statistic([items[index] for index in resample]) for resample in resamples]
    return Estimate(value, float(np.std(values, ddof=1)))


def seeded_sample(length: int, limit: int | None) -> list[int]:
    """At most `limit` indices below `length`, in ascending order. A larger sample contains every smaller one."""
    if limit is None or limit >= length:
        return list(range(length))
    return sorted(shuffled(np.arange(limit), length, SAMPLE_SEED).tolist())
