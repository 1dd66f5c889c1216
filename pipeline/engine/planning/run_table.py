"""Compares the stored runs for `snakelm runs` and the report: their scores, and the settings in which they differ."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.config.base import flattened
from pipeline.config.metrics import METRICS, TOKEN_LOSSES, Metric
from pipeline.config.scores import Score, StoredScores, headline_scores
from pipeline.engine.terminal import table_lines
from pipeline.store.atomic import read_json_or_empty
from pipeline.store.entries import Entry, all_entries
from pipeline.store.hashing import hash_value
from pipeline.store.jobs import Job
from pipeline.store.runs import StoredRun, read_run

# These settings are internal to a job, or repeat others.
NOT_SHOWN = ("sources.", "fixed_keys", "base", "backend", "model_changes")
SHARED_SECTIONS = ("data.", "tokenizer.")
# For a run that starts from another run's model, these are shown only with that parent.
PARENT_KEYS = ("tokenizer.", "data.text", "data.validation")
MAX_SHOWN = 4
VALIDATION_LOSS = Metric("val_loss", "loss", TOKEN_LOSSES, None, higher_is_better=False, format=".4f")
"""The loss that a stage logs while it trains."""


class StoredEvaluation(NamedTuple):
    job: Job
    models: dict[str, StoredScores]
    """Its `metrics.json`."""

    def of(self, run: StoredRun) -> StoredScores:
        """The scores of that run's model. They are empty if this evaluation was of other models."""
        return self.models.get(run.job.stage, {}) if run.job.ref("model/") in self.job.inputs.values() else {}


def stored_evaluations(store: Path) -> list[StoredEvaluation]:
    """The newest first."""
    files = {entry: file for entry in all_entries(store) if (file := entry.out / "metrics.json").exists()}
    entries = sorted(files, key=lambda entry: -files[entry].stat().st_mtime)
    return [StoredEvaluation(job, read_json_or_empty(files[entry])) for entry in entries if (job := entry.job())]


def _store_of(run: StoredRun) -> Path:
    return run.entry.folder.parents[1]


def _data_jobs(run: StoredRun) -> Iterator[Job]:
    """The jobs that made the run's data, as far as they are still stored."""
    store = _store_of(run)
    pending = [ref for name, ref in run.job.inputs.items() if name != "parent"]
    seen = set()
    while pending:
        entry = Entry.of(store, pending.pop(0))
        if entry.folder not in seen and not read_run(entry) and (job := entry.job()):
            seen.add(entry.folder)
            pending += job.inputs.values()
            yield job


def _data_settings(run: StoredRun) -> dict[str, Any]:
    values: dict[str, Any] = {}
    sources: dict[str, dict[str, list[Job]]] = {}
    for job in _data_jobs(run):
        found = flattened(job.settings) | flattened(job.settings.get("learned_with") or {}, "tokenizer.")
        values |= {key: value for key, value in found.items() if key.startswith((*SHARED_SECTIONS, run.job.stage))}
        if "source" in job.settings and "label" in job.options:
            key, _, name = job.options["label"].partition(": ")
            sources.setdefault(f"data.{key}", {}).setdefault(name, []).append(job)
    for key, named in sources.items():
        contents = hash_value([sorted(job.files.values()) for jobs in named.values() for job in jobs])
        values[key] = f"{', '.join(named)} #{contents[:4]}"
        for index, jobs in enumerate(named.values()):
            values |= flattened(jobs[0].settings["source"], f"{key}.{index}." if len(named) > 1 else f"{key}.")
    return values


def _settings(run: StoredRun) -> dict[str, Any]:
    job = run.job
    own = flattened(job.settings) | flattened(job.settings.get("model_changes") or {}, "model.")
    values = {key: value for key, value in own.items() if not key.startswith(NOT_SHOWN)} | job.keyed.get("compared", {})
    values["model.size"] = (job.options.get("model") or {}).get("size")
    values["init"] = (job.options.get(job.stage) or {}).get("init")
    if "parent" in job.inputs and (parent := read_run(Entry.of(_store_of(run), job.inputs["parent"]))):
        data = {key: value for key, value in _data_settings(run).items() if not key.startswith(PARENT_KEYS)}
        return data | values | {"parent": parent.id}
    return _data_settings(run) | values | {"parent": None}


def differing_settings(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    """For each run, its values of the settings in which the runs of its stage differ.

    A source is followed by `#` and a hash of its content. A key under `model:` is compared only between runs of the
    same preset. `code` is a hash of the source code, shown only where nothing else tells two runs apart.
    """
    settings = [_settings(run) for run in runs]

    def preset(values: dict[str, Any]) -> tuple[Any, Any]:
        return values.get("model.arch"), values["model.size"]

    def differs(key: str, own: dict[str, Any], peers: list[dict[str, Any]]) -> bool:
        if key.startswith("model.") and key not in ("model.arch", "model.size"):
            peers = [peer for peer in peers if preset(peer) == preset(own) or own["model.size"] is None]
        # If another run lacks the key altogether, that follows from some other setting, which is shown.
        return any(peer.get(key, own[key]) != own[key] for peer in peers)

    found = []
    for run, own in zip(runs, settings, strict=True):
        peers = [values for other, values in zip(runs, settings, strict=True) if other.job.stage == run.job.stage]
        shown = {key: value for key, value in own.items() if value is not None and differs(key, own, peers)}
        if peers.count(own) > 1:
            shown["code"] = hash_value(run.job.code)[:6]
        found.append(shown)
    return found


def _newest_scores(run: StoredRun, evaluations: Sequence[StoredEvaluation]) -> dict[str, float]:
    stored = next(filter(None, (evaluation.of(run) for evaluation in evaluations)), None) or {}
    return {score.metric.name: score.value for score in headline_scores(stored, run.job.stage)}


def as_records(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    """What `snakelm runs --json` prints."""
    evaluations = stored_evaluations(_store_of(runs[0])) if runs else []
    return [
        {
            "id": run.id,
            "stage": run.job.stage,
            "experiment": run.job.run or None,
            "date": run.date.isoformat(timespec="seconds"),
            "finished": run.finished,
            "steps": run.steps,
            "planned_steps": run.planned_steps,
            "parameters": run.parameters,
            "loss": run.loss,
            "reward": run.reward,
            "scores": _newest_scores(run, evaluations),
            "can_continue": run.can_continue,
            "settings": settings,
            "path": str(run.entry.folder),
        }
        for run, settings in zip(runs, differing_settings(runs), strict=True)
    ]


def _size(parameters: int | None) -> str:
    if parameters is None:
        return "?"
    return f"{parameters / 1e9:.3g}B" if parameters >= 999.5e6 else f"{parameters / 1e6:.3g}M"


def _notes(run: StoredRun, settings: dict[str, Any]) -> str:
    words = [
        f"{key.removeprefix(run.job.stage + '.')}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in settings.items()
        if key != f"{run.job.stage}.steps"
    ]
    if len(words) > MAX_SHOWN + 1:
        words[MAX_SHOWN:] = [f"and {len(words) - MAX_SHOWN} more"]
    return " ".join([f"[{run.job.run}]"] * bool(run.job.run) + words)


def _best_validation(run: StoredRun) -> str:
    """The figure that chose the run's best step. It is named unless it is the loss."""
    if run.reward is not None:
        return Score(METRICS["reward"], run.reward).described
    return "" if run.loss is None else VALIDATION_LOSS.formatted(run.loss)


def as_lines(runs: Sequence[StoredRun]) -> list[str]:
    """What `snakelm runs` prints."""
    rows = []
    for run, settings in zip(runs, differing_settings(runs), strict=True):
        date = f"{run.date:%Y-%m-%d %H:%M}"
        steps = f"{run.steps:,}" + ("" if run.finished or not run.planned_steps else f"/{run.planned_steps:,}")
        state = "finished" if run.finished else "unfinished"
        rows.append((run.id, date, _size(run.parameters), steps, _best_validation(run), state, _notes(run, settings)))
    header = ("id", "date", "size", "steps", "loss", "state", "differs in")
    return table_lines(header, rows, right_aligned=("size", "steps", "loss"))
