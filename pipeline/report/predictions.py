"""The tables on a model's labels or JSON: by label, by field and by confidence, and every prediction."""

from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.report.runs import Run

BREAKDOWNS = ("coverage", "labels", "confusions", "fields")
WITHOUT_TEXT = ("coverage",)
HEADINGS = {"f1": "F1", "threshold": "Confidence from", "coverage": "Share of the chats", "accuracy": "Right"}
SHARES = ("Precision", "Recall", "Share of the chats", "Right")
"""The columns that the page shows as percentages."""


def _rows(runs: Sequence[Run], name: str) -> Iterator[dict[str, Any]]:
    for run in runs:
        for row in run.predictions if name == "predictions" else run.breakdown.get(name, ()):
            cells = {HEADINGS.get(key, key.capitalize()): value for key, value in row.items()}
            yield {"Run": run.name if len(runs) > 1 else None} | cells


def prediction_rows(runs: Sequence[Run], *, include_text: bool) -> dict[str, list[dict[str, Any]]]:
    """By the name of their table. They are those of each run's last model."""
    return {
        name: list(_rows(runs, name)) if include_text or name in WITHOUT_TEXT else []
        for name in (*BREAKDOWNS, "predictions")
    }
