"""Where a run's targets and validation scores come from. By default the rows hold the targets; `grpo.py` differs."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pipeline.data.batch import Batch
from pipeline.training.backends.base import Backend


@dataclass(frozen=True)
class BestModelMetric:
    """The validation metric by which the best weights are chosen."""

    key: str
    title: str
    higher_is_better: bool = False
    keeps_last: bool = False
    """Whether it is only shown, and the last weights are kept."""

    def prefers(self, record: Mapping[str, Any], best: Mapping[str, Any]) -> bool:
        if not best or self.keeps_last:
            return True
        gain = record[self.key] - best[self.key]
        # Rewards on a small validation set often tie. The later model then wins, as it has learnt from more.
        return bool(gain >= 0 if self.higher_is_better else gain < 0)


class Supervision:
    """The trainer's hooks for preparing a batch and for validating. These defaults serve every stage but RL.

    All processes call each method together.
    """

    best_model_metric = BestModelMetric("val_loss", "validation loss")

    def prepare_batch(self, backend: Backend, step: int, rows: Batch) -> tuple[Batch, dict[str, float]]:
        """Turns the dataset's rows into the batch of this step, counted from 0. Also returns metrics to log."""
        return rows, {}

    def validate(self, backend: Backend, rows: Iterable[Batch]) -> dict[str, float]:
        scores = backend.evaluate(rows)
        return scores | {"ppl": math.exp(min(scores["loss"], 700))}  # A larger exponent would overflow.


class KeepingLast(Supervision):
    """For labels and JSON. Their accuracy rises to the end, even where the validation loss stalls or rises."""

    best_model_metric = replace(Supervision.best_model_metric, keeps_last=True)
