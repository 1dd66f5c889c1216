"""The other runs in the store, for the report's section "Earlier runs".

They are not part of the report's key. A report shows what came before it, so later runs and `prune` don't change it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.config.metrics import METRICS
from pipeline.config.scores import Score, StoredScores, shown_scores
from pipeline.config.training_stages import TRAINING_STAGES
from pipeline.engine.planning.results import SMOKE
from pipeline.engine.planning.run_table import VALIDATION_LOSS, differing_settings, stored_evaluations
from pipeline.report.runs import Run
from pipeline.report.sharing import shareable_config
from pipeline.store.atomic import read_json_or_empty
from pipeline.store.entries import RUN_NOTE, Entry
from pipeline.store.hashing import hash_value
from pipeline.store.runs import StoredRun, stored_runs

MAX_LISTED = 8
WHOLE_INPUTS = ("validation", "reference")
"""The validation loss depends on all files of these inputs of a training job. Of others, on the files `val*`."""

Scores = dict[str, Score]


@dataclass(frozen=True)
class ListedRun:
    run: StoredRun
    settings: dict[str, Any]
    """The settings in which it differs from the others."""
    scores: Scores
    """Its lowest validation loss, and the scores of a stored evaluation."""
    validation_id: str
    """A hash of its validation data and objective. Curves with the same one are drawn in one chart."""


@dataclass(frozen=True)
class EarlierRuns:
    """The runs of one training stage."""

    this: ListedRun
    earlier: list[ListedRun]
    """The newest first."""
    left_out: int

    def not_comparable(self, other: ListedRun) -> list[Score]:
        """The scores of `other` that cannot be compared with this run's."""
        if other is self.this:
            return []
        return [score for score in other.scores.values() if not _has_comparable(self.this.scores, score)]


def _has_comparable(scores: Scores, score: Score) -> bool:
    return score.metric.name in scores and score.compares_with(scores[score.metric.name])


def _validation_id(store: Path, run: StoredRun) -> str:
    files = {}
    for edge, ref in run.job.inputs.items():
        outputs = read_json_or_empty(Entry.of(store, ref).manifest_file).get("outputs", {})
        if edge in WHOLE_INPUTS:
            files[edge] = list(outputs.values()) or [ref.key]
        elif digests := [digest for name, digest in outputs.items() if name.startswith("val")]:
            files[edge] = digests
    section = run.job.settings[run.job.stage]
    return hash_value([files, section.get("objective"), section.get("beta")])


def _validation_loss(run: StoredRun, validation_id: str) -> Scores:
    """It is measured on a sample of the validation data, which `eval_tokens` and `seq_len` decide."""
    if run.loss is None:
        return {}
    resolved = read_json_or_empty(run.entry.manifest_file).get("resolved") or read_json_or_empty(
        run.entry.work / RUN_NOTE
    )
    sample = [resolved.get("eval_tokens"), run.job.settings[run.job.stage].get("seq_len")]
    return {VALIDATION_LOSS.name: Score(VALIDATION_LOSS, run.loss, measured_on=hash_value([validation_id, sample]))}


def _stage_scores(stored: StoredScores, stage: str) -> Scores:
    """The stage's main metric, and the headline scores on the same data."""
    main = METRICS[TRAINING_STAGES[stage].main_metric]
    return {
        score.metric.name: score
        for score in shown_scores(stored)
        if score.metric == main or (score.metric.headline and score.metric.outputs.role == main.outputs.role)
    }


def _others(stored: Sequence[StoredRun], runs: Sequence[Run]) -> Iterator[StoredRun]:
    """The newest first. A run that was stored again under another key, with the same content, counts once."""
    seen = {job[key] for run in runs for job in run.jobs.values() for key in ("key", "content_key")}
    for run in reversed(stored):
        content = read_json_or_empty(run.entry.manifest_file).get("content_key", run.job.key)
        if not {content, run.job.key} & seen and run.job.run != SMOKE.rstrip("/"):
            seen.add(content)
            yield run


def _most_comparable(candidates: list[Scores], ours: Scores) -> Scores:
    """Of several evaluations of one model, the first that has the most scores comparable with ours."""
    return max(candidates, key=lambda theirs: sum(_has_comparable(ours, one) for one in theirs.values()), default={})


def histories(store: Path, runs: Sequence[Run]) -> dict[str, EarlierRuns]:
    """For each stage, the stored runs beside the first of `runs`. None of `runs` counts as an earlier one."""
    best = runs[0]
    evaluations = sorted(stored_evaluations(store), key=lambda evaluation: evaluation.job.key not in best.jobs)
    found = {}
    for stage, manifest in best.manifests.items():
        stored = stored_runs(store, [stage])
        others = list(_others(stored, runs))
        this = next((run for run in stored if run.job.key == manifest["key"]), None)
        if this is None or not others:
            continue
        shown = [this, *others[:MAX_LISTED]]
        listed: list[ListedRun] = []
        for run, settings in zip(shown, differing_settings(shown), strict=True):
            candidates = [scores for evaluation in evaluations if (scores := _stage_scores(evaluation.of(run), stage))]
            validation_id = _validation_id(store, run)
            scores = _validation_loss(run, validation_id)
            scores |= _most_comparable(candidates, listed[0].scores if listed else {})
            listed.append(ListedRun(run, shareable_config(settings, text=True), scores, validation_id))
        found[stage] = EarlierRuns(listed[0], listed[1:], len(others[MAX_LISTED:]))
    return found
