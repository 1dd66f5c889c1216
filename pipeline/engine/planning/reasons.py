"""Tells the user which setting, file or module makes a stage run again."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline.config.base import flattened
from pipeline.config.keys import keyed_values, split_values
from pipeline.config.training import LENGTH_KEYS
from pipeline.engine.planning.graph import FINDINGS
from pipeline.engine.planning.keeping import is_same_work, stored_settings
from pipeline.engine.planning.plan import Plan
from pipeline.store.atomic import read_json_or_empty
from pipeline.store.entries import Entry
from pipeline.store.history import last_keys
from pipeline.store.jobs import STORE, Job
from pipeline.store.opened_files import changed_files
from pipeline.store.runs import continued_id, read_run, run_id
from pipeline.version import VERSION

MAX_LISTED = 4
MAX_SIMILAR_NOTICES = 3


def _first_few(items: list[str], separator: str) -> str:
    more = f" and {len(items) - MAX_LISTED} more" if len(items) > MAX_LISTED else ""
    return separator.join(items[:MAX_LISTED]) + more


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [key for key in {**new, **old} if old.get(key) != new.get(key)]


def _changed_settings(plan: Plan, before: Job, job: Job) -> list[str]:
    """The changed settings that are in the key. One that was added since the last run counts as its default."""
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
    # The report's settings are derived from the runs, so the user would not recognise them.
    causes = [] if job.reads_manifests else _changed_settings(plan, before, job)
    for name in _differences(before.files, job.files):
        if name == FINDINGS:
            causes.append("other held-out examples were found in its input")
            continue
        event = "was added" if name not in before.files else "changed" if name in job.files else "was removed"
        causes.append(f"{job.paths.get(name, name)} {event}")
    if before.version != VERSION and before.code != job.code:
        return [*causes, f"snakelm changed from {before.version} to {VERSION}"]
    # If a setting selected other modules, only the setting is reported.
    changed = [name for name in job.changed_code(before.code) if not causes or name in job.code.keys() & before.code]
    if changed:
        causes.append(f"the code in {_first_few(changed, ', ')} changed")
    return causes


def _start(job: Job) -> str:
    return f"start from the stored state of {continued_id(job)}" if continued_id(job) else "restart from step 0"


def _offer_to_continue(job: Job, before: Job, earlier: Entry) -> str | None:
    """Suggests `continue_from` if only the length of training has changed."""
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


def _restart_notice(plan: Plan, job: Job, earlier: Entry, *, certain: bool) -> str:
    if job.resumes:
        notice = f"{job.slot}: will resume the unfinished run that earlier code started"
        if any(ref.key in plan.pending for ref in job.inputs.values()):
            notice += f", unless its rebuilt inputs differ. `--config keep={job.stage}` keeps the old inputs"
        return f"{notice}."
    condition = "" if certain else " if its rebuilt inputs differ from the old ones"
    notice = f"{job.slot}: will {_start(job)}{condition}. "
    finished = earlier.manifest_file.exists()
    if is_same_work(plan.graph, job, earlier):
        saves = "keeps the finished model and the stages before it" if finished else "resumes the unfinished run"
        notice += f"Its settings and data are the same, so `--config keep={job.stage}` {saves}. "
    if not finished:
        return f"{notice}The unfinished run keeps its checkpoints: undo the change to finish it."
    return f"{notice}The finished model stays in the store, and `snakelm runs` lists it."


def _is_new_source(plan: Plan, job: Job, upstream_keys: set[str]) -> bool:
    stage = plan.pipeline.stages[job.stage]
    is_source = (stage.local or not stage.reads) and not job.inputs and job.key in upstream_keys
    return is_source and job.key in plan.pending


def _reads_only_stored_files(job: Job) -> bool:
    """Its files are an upstream job's outputs, such as downloads, so a change in them is reported for that job."""
    paths = [Path(path) for name, path in job.paths.items() if name != FINDINGS]
    return bool(paths) and all(path.is_relative_to(STORE) for path in paths)


def _compare(plan: Plan, job: Job, earlier: Entry) -> tuple[list[str], str | None]:
    """Compares a job with the last run's job in its slot. Returns why it reruns, and what happens to its model."""
    before = earlier.job()
    trains = plan.pipeline.stages[job.stage].trains
    if before is None:
        return [], None
    if before.key == job.key:
        opened = {} if job.kept else read_json_or_empty(earlier.manifest_file).get("opened", {})
        return [f"{name} changed" for name in changed_files(opened, plan.graph.hashes)], None
    if _reads_only_stored_files(job) and not trains:
        return [], None
    if job.key not in plan.pending:
        restored = f"{job.slot}: a model with these settings is already in the store, so it is restored"
        return [], restored if trains else None
    causes = _causes(plan, before, job)
    notice = None
    if trains and (earlier.manifest_file.exists() or earlier.checkpoints):
        notice = _offer_to_continue(job, before, earlier)
        if notice is None and continued_id(job) != run_id(before):
            notice = _restart_notice(plan, job, earlier, certain=bool(causes))
    return [_first_few(causes, "; ")] if causes else [], notice


def explain(plan: Plan) -> list[str]:
    """One line for each cause of reruns, naming its stages. Then one for each model that is retrained or restored."""
    last = last_keys(STORE)
    upstream_keys = {ref.key for job in plan.slots.values() for ref in job.inputs.values()}
    stages_by_cause: dict[str, dict[str, None]] = {}
    notices = []
    for slot, job in plan.slots.items():
        causes: list[str] = []
        if slot in last:
            causes, notice = _compare(plan, job, Entry(STORE / job.stage / last[slot]))
            if notice:
                notices.append(notice)
        elif last and _is_new_source(plan, job, upstream_keys):
            causes = [f"{slot.removeprefix(job.stage + ' ')} is new"]
        for cause in causes:
            stages_by_cause.setdefault(cause, {})[job.stage] = None
    lines = [f"{', '.join(stages)}: out of date because {cause}" for cause, stages in stages_by_cause.items()]
    return lines + notices


def merge_similar(notices: Iterable[str]) -> Iterator[str]:
    """Merges many notices that differ only before their colon, as a sweep's do, into "a and 29 more: ..."."""
    subjects: dict[str, list[str]] = {}
    for notice in dict.fromkeys(notices):
        subject, colon, rest = notice.partition(": ")
        subjects.setdefault(colon + rest, []).append(subject)
    for rest, names in subjects.items():
        if rest and len(names) > MAX_SIMILAR_NOTICES:
            yield f"{names[0]} and {len(names) - 1} more{rest}"
        else:
            yield from (name + rest for name in names)
