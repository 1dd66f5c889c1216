"""The runs that the store held when the report was written, beside this one.

They are in no key. A report tells what came before it, so later runs and `prune` leave it as it is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.config.measures import Estimate, estimate
from pipeline.config.training_stages import TRAINING_STAGES
from pipeline.engine.planning.results import SMOKE
from pipeline.engine.planning.run_table import differing_settings
from pipeline.report.runs import Run
from pipeline.report.sharing import shareable_config
from pipeline.store.atomic import read_note
from pipeline.store.entries import RUN_NOTE, Entry, all_entries
from pipeline.store.jobs import Job
from pipeline.store.runs import StoredRun, stored_runs

MOST_LISTED = 8
HELD_OUT_FILES = {"validation": "", "chats": "val", "pairs": "val", "reference": ""}
"""By the edge of a training job: how the files begin that its validation loss is taken on."""


@dataclass(frozen=True)
class Figure:
    value: float
    basis: Any
    """What it was measured on. Figures compare only where this is equal."""
    sample: Any = None
    """Which part of that. Curves on other parts are still drawn together."""
    estimate: Estimate | None = None
    """The value with its error and count, if it is the score of an evaluation."""


Figures = dict[str, Figure]


def _compare(ours: Figures, theirs: Figures, key: str) -> bool:
    return (
        key in ours and key in theirs and (ours[key].basis, ours[key].sample) == (theirs[key].basis, theirs[key].sample)
    )


@dataclass(frozen=True)
class Listed:
    run: StoredRun
    settings: dict[str, Any]
    """Those in which it differs from the others."""
    figures: Figures
    """`loss`, and the scores of a stored evaluation."""


@dataclass(frozen=True)
class EarlierRuns:
    """Of one training stage."""

    this: Listed
    earlier: list[Listed]
    """The newest first."""
    left_out: int

    def compares(self, other: Listed, key: str) -> bool:
        return _compare(self.this.figures, other.figures, key)

    def shares_axis(self, other: Listed) -> bool:
        ours, theirs = self.this.figures.get("loss"), other.figures.get("loss")
        return bool(ours and theirs and ours.basis == theirs.basis)


def _digests(store: Path, job: Job, edge: str, start: str) -> list[str]:
    if edge not in job.inputs:
        return []
    outputs = read_note(Entry.of(store, job.inputs[edge]).manifest_file).get("outputs", {})
    return [digest for name, digest in outputs.items() if name.startswith(start)] or [job.inputs[edge].key]


def _loss(store: Path, run: StoredRun) -> Figures:
    section = run.job.settings[run.job.stage]
    tokens = [_digests(store, run.job, edge, start) for edge, start in HELD_OUT_FILES.items()]
    basis = (tokens, section.get("objective"), section.get("beta"))
    resolved = read_note(run.entry.manifest_file).get("resolved") or read_note(run.entry.work / RUN_NOTE)
    sample = (resolved.get("eval_tokens"), section.get("seq_len"))
    return {} if run.loss is None else {"loss": Figure(run.loss, basis, sample)}


def _evaluations(store: Path) -> list[tuple[Job, dict[str, Any]]]:
    """The newest first."""
    files = {entry: file for entry in all_entries(store, "evaluate") if (file := entry.out / "metrics.json").exists()}
    entries = sorted(files, key=lambda entry: -files[entry].stat().st_mtime)
    return [(job, read_note(files[entry])) for entry in entries if (job := entry.job())]


def _scores(store: Path, run: StoredRun, evaluation: Job, metrics: dict[str, Any]) -> Figures:
    if run.job.ref("model/") not in evaluation.inputs.values():
        return {}
    scores = metrics.get(run.job.stage, {})
    answered = [scores.get(key) for key in ("chats_answered", "chats_answered_out_of")]
    answers = (_digests(store, evaluation, "chats", "val.jsonl"), answered)
    rewarded = [scores.get(key) for key in ("problems", "problems_out_of", "reward_id")]
    bases = {
        "bits_per_byte": [scores.get(key) for key in ("documents", "bytes", "seq_len")],
        "exact_match": answers,
        "token_f1": answers,
        "preference_accuracy": _digests(store, evaluation, "pairs", "val"),
        "reward": (_digests(store, evaluation, "problems", "val"), rewarded),
    }
    shown = (key for key in TRAINING_STAGES[run.job.stage].scores if key in scores)
    return {key: Figure(scores[key], bases[key], estimate=estimate(scores, key)) for key in shown}


def _others(stored: Sequence[StoredRun], runs: Sequence[Run]) -> Iterator[StoredRun]:
    """The newest first. One that was stored again under another key, with the same bytes, counts once."""
    seen = {job[key] for run in runs for job in run.jobs.values() for key in ("key", "content_key")}
    for run in reversed(stored):
        content = read_note(run.entry.manifest_file).get("content_key", run.job.key)
        if not {content, run.job.key} & seen and run.job.run != SMOKE.rstrip("/"):
            seen.add(content)
            yield run


def _closest(known: list[Figures], ours: Figures) -> Figures:
    """Of several evaluations of one model, the first that compares with ours, if any does."""
    return max(known, key=lambda theirs: sum(_compare(ours, theirs, key) for key in ours), default={})


def histories(store: Path, runs: Sequence[Run]) -> dict[str, EarlierRuns]:
    """By stage, beside the first of `runs`. None of them counts as an earlier one."""
    best = runs[0]
    evaluations = _evaluations(store)
    evaluations.sort(key=lambda pair: pair[0].key not in best.jobs)
    found = {}
    for stage, manifest in best.manifests.items():
        stored = stored_runs(store, [stage])
        others = list(_others(stored, runs))
        this = next((run for run in stored if run.job.key == manifest["key"]), None)
        if this is None or not others:
            continue
        shown = [this, *others[:MOST_LISTED]]
        listed: list[Listed] = []
        for run, settings in zip(shown, differing_settings(shown), strict=True):
            known = [scores for pair in evaluations if (scores := _scores(store, run, *pair))]
            scores = _closest(known, listed[0].figures if listed else {})
            listed.append(Listed(run, shareable_config(settings, text=True), _loss(store, run) | scores))
        found[stage] = EarlierRuns(listed[0], listed[1:], len(others[MOST_LISTED:]))
    return found
