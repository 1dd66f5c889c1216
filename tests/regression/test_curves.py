import json

import pytest

from pipeline.config.families import FAMILIES
from tests.regression import curves


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case != "qwen3")) for case in curves.CASES]
)
def test_the_losses_are_those_that_were_recorded(tmp_path, case):
    """CPUs round differently, and a ternary weight that rounds the other way moves Chimera's loss further."""
    recorded = json.loads(curves.RECORDED.read_text())[case]
    tolerance = 1e-3 if case == "chimera" else 1e-4
    expected = {name: pytest.approx(values, abs=tolerance) for name, values in recorded.items()}
    assert curves.losses(curves.train(tmp_path, case)) == expected


def test_every_family_has_a_curve():
    assert set(curves.FAMILIES) == set(FAMILIES)
