"""Tells the user which setting, file or module makes a stage run again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.config.base import flattened
from pipeline.config.keys import keyed_values, split_values
from pipeline.config.training import LENGTH_KEYS
from pipeline.engine.planning.graph import FINDINGS
from pipeline.engine.planning.keeping import is_same_work, stored_settings
from pipeline.engine.planning.plan import Plan
from pipeline.store.atomic import read_note
from pipeline.store.entries import Entry
from pipeline.store.history import last_keys
from pipeline.store.jobs import STORE, Job
from pipeline.store.opened_files import changed_files
from pipeline.store.runs import continued_id, read_run, run_id
from pipeline.version import VERSION

SHOWN = 4


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [key for key in {**new, **old} if old.get(key) != new.get(key)]


def _changed_settings(plan: Plan, before: Job, job: Job) -> list[str]:
    """Only those that change the key: a setting that was added since is none."""
    settings = stored_settings(plan.graph, before, job)
    if settings is None:
        return []
    old_keyed = keyed_values(settings) | {key: before.keyed[key] for key in before.keyed.keys() & {"compared"}}
    old_values = split_values(settings)[0]
    old = flattened(old_keyed) | flattened(old_values)
    new = flattened(job.keyed) | flattened(job.settings)
    keyed = flattened(old_keyed) | flattened(job.keyed)
    return [f"{key} changed from {old.get(key)} to {new.get(key)}" for key in _differences(old, new) if key in keyed]


def _causes(plan: Plan, before: Job, job: Job) -> list[str]:
    # The settings of a stage that compares describe the runs, and are not the user's.
    causes = [] if job.reads_manifests else _changed_settings(plan, before, job)
    for name in _differences(before.files, job.files):
        if name == FINDINGS:
            causes.append("other held-out examples were found in its input")
            continue
        event = "was added" if name not in before.files else "changed" if name in job.files else "was removed"
        causes.append(f"{job.paths.get(name, name)} {event}")
    if before.version != VERSION and before.code != job.code:
        return [*causes, f"snakelm {before.version} made its result, and this is {VERSION}"]
    # A setting that picks other modules is the cause, and those modules are not.
    changed = [name for name in job.changed_code(before.code) if not causes or name in job.code.keys() & before.code]
    return causes + [f"the code in {name} changed" for name in changed]


def _start(job: Job) -> str:
    return f"start from the stored state of {continued_id(job)}" if continued_id(job) else "restart from step 0"


def _offer_to_continue(job: Job, before: Job, earlier: Entry) -> str | None:
    """Where only the length has changed."""
    run = read_run(earlier)
    lengths = {f"{job.stage}.{key}" for key in (*LENGTH_KEYS, "replans")}
    changed = set(_differences(flattened(before.settings), flattened(job.settings)))
    if not (run and run.can_continue and changed and changed <= lengths and before.files == job.files):
        return None
    steps = job.settings[job.stage]["steps"]
    if before.inputs.get("parent") != job.inputs.get("parent") or (steps and steps <= run.steps):
        return None
    return (
        f"{job.slot}: will {_start(job)}. To build on the {run.steps:,} steps of the last run instead, "
        f"set {job.stage}.continue_from: {run.id}"
    )


def _restart_warning(plan: Plan, job: Job, earlier: Entry, *, certain: bool) -> str:
    if job.resumes:
        warning = f"{job.slot}: will resume the unfinished run of earlier code"
        if any(ref.key in plan.pending for ref in job.inputs.values()):
            warning += f", if its inputs turn out the same. `--config keep={job.stage}` keeps those that it had"
        return f"{warning}."
    condition = "" if certain else " if the bytes of its inputs turn out to differ"
    warning = f"{job.slot}: will {_start(job)}{condition}. "
    finished = earlier.manifest_file.exists()
    if is_same_work(plan.graph, job, earlier):
        saves = "keeps the finished model, and those before it" if finished else "resumes the unfinished run"
        warning += f"Its settings and data are the same, so `--config keep={job.stage}` {saves}. "
    if not finished:
        return f"{warning}The unfinished run keeps its checkpoints: undo the change to finish it."
    return f"{warning}The finished model stays in the store, and `snakelm runs` lists it."


def explain(plan: Plan) -> list[str]:
    """One line per cause. A stage that only follows another gets a line if it trains."""
    last = last_keys(STORE)
    stages: dict[str, dict[str, None]] = {}
    warnings = []
    read = {ref.key for job in plan.slots.values() for ref in job.inputs.values()}
    for slot, job in plan.slots.items():
        key = job.key
        stage = plan.pipeline.stages[job.stage]
        if slot not in last:
            is_source = (stage.local or not stage.reads) and not job.inputs and key in read
            if last and is_source and key in plan.pending:
                stages.setdefault(f"{slot.removeprefix(stage.name + ' ')} is new", {})[stage.name] = None
            continue
        earlier = Entry(STORE / stage.name / last[slot])
        before = earlier.job()
        paths = [Path(path) for name, path in job.paths.items() if name != FINDINGS]
        takes_stored_files = paths and all(path.is_relative_to(STORE) for path in paths)
        if before and before.key == key and not job.kept:
            for name in changed_files(read_note(earlier.manifest_file).get("opened", {}), plan.graph.hashes):
                stages.setdefault(f"{name} changed", {})[stage.name] = None
        if before is None or before.key == key or (takes_stored_files and not stage.trains):
            continue
        if key not in plan.pending:
            if stage.trains:
                warnings.append(f"{slot}: the store holds the model of these settings, so it is restored")
            continue
        causes = _causes(plan, before, job)
        if causes:
            more = f" and {len(causes) - SHOWN} more" if len(causes) > SHOWN else ""
            stages.setdefault("; ".join(causes[:SHOWN]) + more, {})[stage.name] = None
        if stage.trains and (earlier.manifest_file.exists() or earlier.checkpoints):
            if offer := _offer_to_continue(job, before, earlier):
                warnings.append(offer)
            elif continued_id(job) != run_id(before):
                warnings.append(_restart_warning(plan, job, earlier, certain=bool(causes)))
    return [f"{', '.join(names)}: out of date because {cause}" for cause, names in stages.items()] + warnings
