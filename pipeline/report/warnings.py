"""The warnings at the top of the report."""

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.config.metrics import PERCENT
from pipeline.config.scores import Score
from pipeline.report import caveats
from pipeline.report.ranking import Ranking
from pipeline.report.runs import UNEQUAL_BUDGET, Run

OVERFIT = 0.05
"""A rise of the validation loss, in nats."""
MANY_DROPPED = 0.2
NEARLY_ALL_EQUAL = 0.95
SPIKE_WINDOW = 8
HELD_OUT_ELSEWHERE = "prompt held out elsewhere"  # In the manifests of RL before 0.3.0.
MIN_BASELINE_HITS = 3
"""A baseline that gets fewer items right is not worth beating. The answers are then free text, which rarely matches."""


def spikes(records: Sequence[dict[str, Any]]) -> list[int]:
    """The steps whose loss is far above that of the records just before."""
    found = []
    for index in range(SPIKE_WINDOW + 1, len(records)):
        before = [record["loss"] for record in records[index - SPIKE_WINDOW : index]]
        usual = statistics.median(before)
        noise = statistics.median(abs(loss - usual) for loss in before)
        if records[index]["loss"] > max(*before, usual + max(0.5, 0.2 * usual, 10 * noise)):
            found.append(records[index]["step"])
    return found


def harmful_spikes(records: Sequence[dict[str, Any]]) -> list[int]:
    """The spikes across which the validation loss rose too. Any other was a hard batch, or did no lasting harm."""
    validated = itertools.pairwise(record for record in records if "val_loss" in record)
    rises = [(old["step"], new["step"]) for old, new in validated if new["val_loss"] > old["val_loss"] + OVERFIT]
    return [step for step in spikes(records) if any(start < step <= end for start, end in rises)]


def _against_chance(tasks: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """For free-text answers chance is 0, so any right answer beats it."""
    known = {name: own for name, own in tasks.items() if own["chance"] is not None}
    if guessed := [name for name, own in known.items() if own["score"] <= own["chance"]]:
        yield f"The score is no better than chance on: {', '.join(guessed)}."
    unclear = [
        name
        for name, own in known.items()
        if 0 < own["chance"] < own["score"] <= own["chance"] + 2 * (own["stderr"] or 0)
    ]
    if unclear:
        yield f"The score is within two standard errors of chance on: {', '.join(unclear)}."


def no_better_than_baselines(run: Run) -> Iterator[str]:
    for score in run.headline_scores:
        for baseline, value in score.baselines.items():
            is_trivial = score.metric.format == PERCENT and round(value * (score.count or 0)) < MIN_BASELINE_HITS
            if (
                baseline.warning
                and not baseline.is_rival
                and not is_trivial
                and not score.metric.is_better(score.value, value)
            ):
                yield baseline.warning


def _reward_warnings(run: Run, stage: str) -> Iterator[str]:
    title = run.title(stage)
    manifest = run.manifests[stage]
    if manifest["best_step"] == 0:
        yield f"{title} never improved the held-out reward, so it kept the weights that it started from."
    equal = statistics.fmean(record["equal_groups"] for record in run.records[stage])
    if equal >= NEARLY_ALL_EQUAL:
        yield f"{title}: in {equal:.0%} of the groups all answers got the same reward, which gives no gradient."
    # Leaving out held-out prompts is intended, so it is no warning.
    unfit = {reason: count for reason, count in manifest["dropped"].items() if reason != HELD_OUT_ELSEWHERE}
    if dropped := ", ".join(f"{count:,} {reason}" for reason, count in unfit.items()):
        yield f"{title} left out problems: {dropped}."


def _run_warnings(run: Run) -> Iterator[str]:
    for stage, manifest in run.manifests.items():
        if "best_val_reward" in manifest:
            yield from _reward_warnings(run, stage)
            continue
        title = run.title(stage)
        if manifest["best_step"] == 0:
            yield f"{title} never improved the validation loss, so it kept the weights that it started from."
        elif run.records[stage][-1]["val_loss"] > manifest["best_val_loss"] + OVERFIT:
            yield (
                f"{title} overfitted: validation loss rose after step {manifest['best_step']:,}, whose weights "
                "were kept. More data or a shorter run would help."
            )
        if steps := harmful_spikes(run.records[stage]):
            more = f" and {len(steps) - 1} more times" if len(steps) > 1 else ""
            yield (
                f"{title}: the loss spiked at step {steps[0]:,}{more}, and the validation loss rose with it. "
                f"A lower {stage}.lr may be better."
            )
    for source, counts in run.sources.items():
        if (lost := sum(counts["dropped"].values())) > MANY_DROPPED * counts["read"]:
            reason = max(counts["dropped"], key=counts["dropped"].get)
            yield f"{lost:,} of {counts['read']:,} records were dropped from {source}. The main reason: {reason}."
        for part, count in counts.get("left_out", {}).items():
            yield f"The model's chat template leaves out {part} in {count:,} records of {source}."
    for stage in run.tuned:
        for caveat in caveats.of_tuning(stage, run.scores[stage], has_init=run.has_init):
            yield f"{run.title(stage)}: {caveat}"
    yield from no_better_than_baselines(run)
    yield from caveats.of_benchmarks(run.final)
    yield from _against_chance(run.final.get("tasks", {}))


def _budget_warnings(runs: Sequence[Run]) -> Iterator[str]:
    budgets: dict[str, list[float | None]] = {
        "bytes of text": [run.bytes_seen for run in runs],
        "FLOPs": [run.flops for run in runs],
    }
    gaps = {}
    for unit, amounts in budgets.items():
        known = [amount for amount in amounts if amount]
        if known and (ratio := max(known) / min(known)) > UNEQUAL_BUDGET:
            gaps[unit] = f"{ratio:.1f} times in {unit}"
    if gaps:
        meaning = "not compared at equal cost" if "FLOPs" in gaps else "compared at equal FLOPs, but not on equal text"
        yield f"The budgets differ by up to {' and '.join(gaps.values())}, so the runs are {meaning}."


def _comparability_warnings(ranking: Ranking) -> Iterator[str]:
    """For the scores in the table of runs."""
    by_metric: dict[str, list[Score]] = {}
    for run in ranking.runs:
        for score in run.headline_scores:
            by_metric.setdefault(score.metric.title, []).append(score)
    by_metric[ranking.metric.title] = [score for group in ranking.groups for score in group.scores]
    if titles := [title for title, (first, *rest) in by_metric.items() if not all(map(first.compares_with, rest))]:
        yield (
            f"These scores cannot be compared between the runs: {', '.join(titles)}. They were measured on different "
            "held-out data, or with different tokenizers or settings."
        )


def all_warnings(runs: Sequence[Run], ranking: Ranking) -> list[str]:
    """A warning that several runs share is given once, with their names unless it is about all of them."""
    names_by_warning: dict[str, list[str]] = {}
    for run in ranking.runs:
        for warning in _run_warnings(run):
            names_by_warning.setdefault(warning, []).append(run.name)
    of_runs = [
        warning if len(names) == len(ranking.runs) else f"{', '.join(names)}: {warning}"
        for warning, names in names_by_warning.items()
    ]
    failures = [f"{run.name} {run.failure}" for run in runs if run.failure]
    return [*failures, *_budget_warnings(ranking.runs), *_comparability_warnings(ranking), *of_runs]
