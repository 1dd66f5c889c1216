import itertools

import numpy as np
import pytest

from pipeline.errors import UserError
from pipeline.report import scaling
from pipeline.report.scaling import Point, fit


def chinchilla(noise=0.0, sizes=(1e6, 4e6, 2e7, 1e8), budgets=(2e7, 1e8, 5e8, 3e9), seed=0):
    random = np.random.default_rng(seed)
    return [
        Point(n, d, 1.69 + 406.4 / n**0.34 + 410.7 / d**0.28 + noise * random.standard_normal(), 6 * n * d)
        for n, d in itertools.product(sizes, budgets)
    ]


def test_the_fit_recovers_known_exponents_and_the_best_size(monkeypatch):
    monkeypatch.setattr(scaling, "RESAMPLES", 40)
    exact = fit(chinchilla())
    assert exact.law == pytest.approx((1.69, 406.4, 410.7, 0.34, 0.28), rel=1e-3)
    sizes = np.geomspace(1e6, 1e10, 20_000)
    searched = sizes[np.argmin(406.4 / sizes**0.34 + 410.7 / (1e19 / 6 / sizes) ** 0.28)]
    assert exact.advice(1e19)["parameters"] == pytest.approx(searched, rel=0.01)
    noisy = [fit(chinchilla(0.01, seed=seed)) for seed in range(8)]
    intervals = [one.interval(lambda law: law.alpha) for one in noisy]
    assert all(high - low < 0.05 for low, high in intervals)
    assert sum(low < 0.34 < high for low, high in intervals) >= 6
    assert sum(one.advice(1e19)["low"] < searched < one.advice(1e19)["high"] for one in noisy) >= 6


@pytest.mark.parametrize("points", [chinchilla()[::3], chinchilla(sizes=(1e6, 1e7)), chinchilla(budgets=(1e8, 1e9))])
def test_too_few_points_are_refused(points):
    with pytest.raises(UserError, match="needs at least 7 runs, over 3 sizes and 3 token budgets"):
        fit(points)
