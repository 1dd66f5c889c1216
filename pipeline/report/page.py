"""Renders the report. Autoescaping keeps the text of users and models text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from pipeline.report.charts import loss_curve

STAGE_TITLES = {"start": "Starting model", "pretrain": "Pretraining", "sft": "Fine-tuning"}


@dataclass(frozen=True)
class Run:
    counts: dict[str, dict[str, Any]]
    """Of each data result, such as `tokens`."""
    sources: dict[str, dict[str, Any]]
    manifests: dict[str, dict[str, Any]]
    """Of each training stage."""
    records: dict[str, list[dict[str, Any]]]
    scores: dict[str, dict[str, Any]]
    samples: dict[str, dict[str, Any]]


def _warnings(run: Run) -> list[str]:
    warnings = []
    for stage, manifest in run.manifests.items():
        title, last = STAGE_TITLES[stage], run.records[stage][-1]
        if manifest["best_step"] == 0:
            warnings.append(
                f"{title} never beat step 0 in validation loss, so its model is the one that it started from."
            )
        elif last["val_loss"] > manifest["best_val_loss"] + 0.05:
            warnings.append(
                f"{title} overfitted: validation loss rose after step {manifest['best_step']:,}, whose weights "
                "were kept."
            )
    for source, counts in run.sources.items():
        if (lost := sum(counts["dropped"].values())) > 0.2 * counts["read"]:
            warnings.append(f"{lost:,} of {counts['read']:,} records were dropped from {source}.")
    return warnings


def render(run: Run) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["number"] = lambda value: f"{value:,.0f}"
    template = environment.from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8"))
    curves = {stage: loss_curve(records) for stage, records in run.records.items()}
    return template.render(run=run, curves=curves, titles=STAGE_TITLES, warnings=_warnings(run))
