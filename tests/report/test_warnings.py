import re

import numpy as np
import pytest

from pipeline.report.runs import Run
from pipeline.report.warnings import harmful_spikes, no_better_than_baselines, spikes


def test_a_spike_is_told_from_noise():
    losses = 4 + 2 * np.exp(-np.arange(60) / 10) + 0.1 * np.random.default_rng(0).standard_normal(60)
    assert spikes([{"step": step, "loss": loss} for step, loss in enumerate(losses)]) == []
    assert spikes([{"step": step, "loss": loss + 2 * (step == 40)} for step, loss in enumerate(losses)]) == [40]


@pytest.mark.parametrize(("loss_after", "expected"), [(3.9, []), (4.5, [40])])
def test_a_spike_is_a_warning_only_if_the_validation_loss_rose_with_it(loss_after, expected):
    records = [{"step": step, "loss": 4.0 + 2 * (step == 40)} for step in range(60)]
    for step, loss in ((0, 6.0), (30, 4.0), (50, loss_after), (59, 3.8)):
        records[step]["val_loss"] = loss
    assert harmful_spikes(records) == expected


@pytest.mark.parametrize(
    ("bits", "exact", "commonest", "expected"),
    [(2.5, 0.6, 0.5, ["xz"]), (1.5, 0.5, 0.5, ["commonest"]), (1.5, 0.0, 0.0, []), (1.5, 0.0, 0.02, [])],
)
def test_a_score_that_a_baseline_reaches_is_a_warning(bits, exact, commonest, expected):
    tuned = {"bits_per_byte": 3.0, "exact_match": exact, "baselines": {"xz": 2.0, "commonest_answer": commonest}}
    tuned["chats_answered"] = 50
    run = Run("base", {}, scores={"pretrain": {"bits_per_byte": bits, "baselines": tuned["baselines"]}, "sft": tuned})
    assert re.findall("xz|commonest", " ".join(no_better_than_baselines(run))) == expected
