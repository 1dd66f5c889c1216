"""Tells the user which setting, file or module makes a stage run again."""

from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.config.base import flattened
from pipeline.config.training import STAGES
from pipeline.planning.plan import Plan
from pipeline.store.atomic import read_note, write_json
from pipeline.store.entries import Entry
from pipeline.store.jobs import Job

LAST_RUN = "last-run.json"
SHOWN = 4


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [key for key in {**new, **old} if old.get(key) != new.get(key)]


def _causes(before: Mapping[str, Any], job: Job) -> list[str]:
    old, new = flattened(before["settings"]), flattened(job.settings)
    causes = [f"{key} changed from {old.get(key)} to {new.get(key)}" for key in _differences(old, new)]
    for name in _differences(before["files"], job.files):
        event = "was added" if name not in before["files"] else "changed" if name in job.files else "was removed"
        causes.append(f"{job.paths.get(name, name)} {event}")
    return causes + [f"the code in {name} changed" for name in _differences(before["code"], job.code)]


def explain(plan: Plan) -> list[str]:
    """One line per cause. A stage that only follows another gets a line if it trains."""
    last = read_note(plan.store / LAST_RUN)
    stages: dict[str, dict[str, None]] = {}
    warnings = []
    for slot, job in plan.slots.items():
        before = last.get(slot)
        if before is None:
            if last and job.stage in ("ingest", "download") and job.key in plan.pending:
                stages.setdefault(f"{job.options['label']} is new", {})[job.stage] = None
            continue
        trains = job.stage in STAGES
        if before["key"] == job.key:
            continue
        if job.key not in plan.pending:
            if trains:
                warnings.append(f"{slot}: the store holds the model of these settings, so it is restored")
            continue
        causes = _causes(before, job) if job.stage != "report" or before["code"] != job.code else []
        more = f" and {len(causes) - SHOWN} more" if len(causes) > SHOWN else ""
        if causes:
            stages.setdefault("; ".join(causes[:SHOWN]) + more, {})[job.stage] = None
        earlier = Entry(plan.store / job.stage / before["key"])
        if trains and (earlier.done.exists() or any(earlier.work.glob("checkpoints/step-*"))):
            warnings.append(_restart_warning(slot, job, earlier, before, certain=bool(causes)))
    return [f"{', '.join(names)}: out of date because {cause}" for cause, names in stages.items()] + warnings


def _restart_warning(slot: str, job: Job, earlier: Entry, before: Mapping[str, Any], *, certain: bool) -> str:
    condition = "" if certain else " if the bytes of its inputs turn out to differ"
    warning = f"{slot}: will restart from step 0{condition}. "
    if not earlier.done.exists():
        return warning + (
            "The unfinished run keeps its checkpoints: undo the change to finish it. "
            f"Its model can then be the {job.stage}.init of other settings."
        )
    if slot != job.stage:  # An experiment's.
        return warning + "The finished model stays in the store."
    if before["recipe"] == job.recipe:
        warning += f"Only code has changed: `--config keep={slot}` keeps the finished model. "
    return warning + (
        f"The finished model stays in the store. To go on from its weights, copy results/{slot}/model and set "
        f"{slot}.init."
    )


def remember(plan: Plan, starting: Iterable[str]) -> None:
    """Record the jobs that are finished or about to start, for the next run to compare with."""
    starting = set(starting)
    last = read_note(plan.store / LAST_RUN)
    for slot, job in plan.slots.items():
        if job.key in starting or job.key not in plan.pending:
            last[slot] = {name: getattr(job, name) for name in ("key", "recipe", "settings", "files", "code")}
    write_json(plan.store / LAST_RUN, last)
