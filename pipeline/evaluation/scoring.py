"""Applies the table of metrics to a model's outputs on held-out data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, Generic, TypeVar

from pipeline.config.metrics import METRICS, OutputKind
from pipeline.config.scores import TOTAL_SUFFIX, store_score
from pipeline.store.hashing import hash_value

HASH_DIGITS = 16

Item = TypeVar("Item")


@dataclass(frozen=True)
class Outputs(Generic[Item]):
    """What a model produced on one held-out set. The metrics are computed from `items`."""

    items: Sequence[Item]
    measured_on: str
    """From `identify`. Two scores compare only if this is equal."""
    count: int
    total: int | None = None
    """The size of the whole set, if that can exceed `count`."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Further entries for `metrics.json`, such as the `seq_len`."""


OutputsByKind = dict[OutputKind, Outputs[Any]]


def identify(*facts: Any) -> str:
    """Hashes what a score is measured on: the items, and each setting that changes what the score means."""
    return hash_value(facts)[:HASH_DIGITS]


def compute_scores(outputs_by_kind: OutputsByKind) -> dict[str, Any]:
    """Every metric that these outputs allow, in the form of `metrics.json`."""
    stored: dict[str, Any] = {}
    for metric in METRICS.values():
        outputs = outputs_by_kind.get(metric.outputs)
        if outputs is None or metric.compute is None:
            continue
        result = resolve_name(metric.compute)(outputs.items)
        estimates = result if isinstance(result, dict) else {None: result}
        for part, estimate in estimates.items():
            if estimate is not None:
                store_score(stored, metric, part, estimate.value, estimate.standard_error, outputs.measured_on)
    for kind, outputs in outputs_by_kind.items():
        stored[kind.count_key] = outputs.count
        if outputs.total and outputs.total > outputs.count:
            stored[kind.count_key + TOTAL_SUFFIX] = outputs.total
        stored |= outputs.details
    return stored
