"""How a run learns how it is doing. By default from targets that are stored with its rows."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.data.batch import Batch
from pipeline.training.backends.base import Backend


@dataclass(frozen=True)
class BestModelMetric:
    """The figure of a validation by which the best weights are chosen."""

    key: str
    title: str
    higher_is_better: bool = False

    def prefers(self, record: Mapping[str, Any], best: Mapping[str, Any]) -> bool:
        if not best:
            return True
        gain = record[self.key] - best[self.key]
        # Few held-out answers often tie in their reward, and the later model has then learnt from more.
        return bool(gain >= 0 if self.higher_is_better else gain < 0)


class Supervision:
    """All processes call each method together."""

    criterion = BestModelMetric("val_loss", "validation loss")

    def prepare_batch(self, backend: Backend, step: int, rows: Batch) -> tuple[Batch, dict[str, float]]:
        """What the update that follows `step` finished ones learns from, and figures to log with it."""
        return rows, {}

    def validate(self, backend: Backend, rows: Iterable[Batch]) -> dict[str, float]:
        scores = backend.evaluate(rows)
        return scores | {"ppl": math.exp(min(scores["loss"], 700))}
