"""Stored runs side by side: the settings in which they differ, and `snakelm runs`."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.config.base import flattened
from pipeline.store.entries import Entry
from pipeline.store.hashing import hash_value
from pipeline.store.jobs import Job
from pipeline.store.runs import StoredRun, read_run

# A job has these for itself, or they repeat others.
NOT_SHOWN = ("sources.", "fixed_keys", "base", "backend", "model_changes")
SHARED_SECTIONS = ("data.", "tokenizer.")
# Of a run that starts from another, these are said of that one.
OF_THE_PARENT = ("tokenizer.", "data.text", "data.validation")
MOST_SHOWN = 4


def _preparation(run: StoredRun) -> Iterator[Job]:
    """The jobs that made its data, as far as they are still stored."""
    store = run.entry.folder.parents[1]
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
    for job in _preparation(run):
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
    if "parent" in job.inputs and (parent := read_run(Entry.of(run.entry.folder.parents[1], job.inputs["parent"]))):
        data = {key: value for key, value in _data_settings(run).items() if not key.startswith(OF_THE_PARENT)}
        return data | values | {"parent": parent.id}
    return _data_settings(run) | values | {"parent": None}


def differing_settings(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    """For each run, the keys that it sets and in which the runs of its stage differ. A source's `#` tells its content.

    A key of the model counts only among runs of one preset, and `code` only where nothing else tells two runs apart.
    """
    settings = [_settings(run) for run in runs]

    def preset(values: dict[str, Any]) -> tuple[Any, Any]:
        return values.get("model.arch"), values["model.size"]

    def differs(key: str, own: dict[str, Any], peers: list[dict[str, Any]]) -> bool:
        if key.startswith("model.") and key not in ("model.arch", "model.size"):
            peers = [peer for peer in peers if preset(peer) == preset(own) or own["model.size"] is None]
        # One that another run doesn't have at all follows from a choice that is shown.
        return any(peer.get(key, own[key]) != own[key] for peer in peers)

    found = []
    for run, own in zip(runs, settings, strict=True):
        peers = [values for other, values in zip(runs, settings, strict=True) if other.job.stage == run.job.stage]
        shown = {key: value for key, value in own.items() if value is not None and differs(key, own, peers)}
        if peers.count(own) > 1:
            shown["code"] = hash_value(run.job.code)[:6]
        found.append(shown)
    return found


def as_records(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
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
    if len(words) > MOST_SHOWN + 1:
        words[MOST_SHOWN:] = [f"and {len(words) - MOST_SHOWN} more"]
    return " ".join([f"[{run.job.run}]"] * bool(run.job.run) + words)


def as_lines(runs: Sequence[StoredRun]) -> list[str]:
    rows = [("id", "date", "size", "steps", "loss", "state", "differs in")]
    for run, settings in zip(runs, differing_settings(runs), strict=True):
        planned = "" if run.finished or not run.planned_steps else f"/{run.planned_steps:,}"
        loss = "" if run.loss is None else f"{run.loss:.4f}"
        if run.reward is not None:
            loss = f"reward {run.reward:.3f}"
        state = "finished" if run.finished else "unfinished"
        date = f"{run.date:%Y-%m-%d %H:%M}"
        rows.append(
            (run.id, date, _size(run.parameters), f"{run.steps:,}{planned}", loss, state, _notes(run, settings))
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>><<", widths, strict=True)).rstrip()
        for row in rows
    ]
