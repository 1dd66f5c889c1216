"""The metrics of a model whose answers are labels, and those of any confidence."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.evaluation.answers import Answer
from pipeline.evaluation.uncertainty import Estimate, bootstrap, mean

CALIBRATION_BINS = 10
THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)
CONFUSIONS_SHOWN = 10


def _pairs(answers: Sequence[Answer]) -> list[tuple[str, str]]:
    """Each reference with its prediction. It is empty unless the answers are labels."""
    return [(answer.reference.strip(), answer.text.strip()) for answer in answers if answer.kind == "label"]


def counted_f1(right: int, expected: int, predicted: int) -> dict[str, Any]:
    return {
        "count": expected,
        "precision": right / predicted if predicted else None,
        "recall": right / expected if expected else None,
        "f1": 2 * right / (expected + predicted),
    }


def _per_label(pairs: Sequence[tuple[str, str]]) -> dict[str, dict[str, Any]]:
    expected = Counter(reference for reference, _ in pairs)
    predicted = Counter(text for _, text in pairs)
    right = Counter(text for reference, text in pairs if text == reference)
    return {label: counted_f1(right[label], expected[label], predicted[label]) for label in expected | predicted}


def accuracy(answers: Sequence[Answer]) -> Estimate | None:
    pairs = _pairs(answers)
    return mean(reference == text for reference, text in pairs) if pairs else None


def macro_f1(answers: Sequence[Answer]) -> Estimate | None:
    """The mean F1 of the labels that occur as a reference or a prediction, as in scikit-learn."""

    def of(pairs: Sequence[tuple[str, str]]) -> float:
        return float(np.mean([row["f1"] for row in _per_label(pairs).values()]))

    return bootstrap(of, pairs) if (pairs := _pairs(answers)) else None


def calibration_error(answers: Sequence[Answer]) -> Estimate | None:
    """Expected calibration error (Guo et al., 2017): how far confidence is from accuracy, in bins of one width."""

    def of(outcomes: Sequence[tuple[float, bool]]) -> float:
        confidence_N, is_right_N = np.array(outcomes).T
        bins_N = np.minimum(confidence_N * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
        return float(np.abs(np.bincount(bins_N, confidence_N - is_right_N)).sum() / len(outcomes))

    outcomes = [(answer.confidence, answer.is_exact) for answer in answers if answer.kind != "text"]
    return bootstrap(of, outcomes) if outcomes else None


def label_table(answers: Sequence[Answer]) -> list[dict[str, Any]]:
    """The worst label comes first."""
    rows = [{"label": label} | row for label, row in _per_label(_pairs(answers)).items()]
    return sorted(rows, key=lambda row: (row["f1"], row["label"]))


def confusions(answers: Sequence[Answer]) -> list[dict[str, Any]]:
    mistakes = Counter(pair for pair in _pairs(answers) if pair[0] != pair[1]).most_common(CONFUSIONS_SHOWN)
    return [{"reference": reference, "prediction": text, "count": count} for (reference, text), count in mistakes]


def coverage(answers: Sequence[Answer]) -> list[dict[str, Any]]:
    """For rising thresholds of confidence: the share of the answers that reach it, and how many of those are right."""
    rows = []
    for threshold in THRESHOLDS:
        if kept := [answer.is_exact for answer in answers if answer.confidence >= threshold]:
            rows.append({"threshold": threshold, "coverage": len(kept) / len(answers), "accuracy": mean(kept).value})
    return rows
