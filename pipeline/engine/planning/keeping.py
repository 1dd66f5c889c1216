"""Matches planned jobs with stored jobs that had the same settings and data but different code.

`keep:` uses such a job's result instead of training again, and an upgrade resumes from its checkpoints.
"""

from pydantic import ValidationError

from pipeline.config.base import Settings
from pipeline.config.keys import execution_values, keyed_values
from pipeline.engine.planning.graph import FINDINGS, Graph, main_inputs
from pipeline.store.entries import Entry, all_entries
from pipeline.store.jobs import STORE, Job
from pipeline.store.publishing import published
from pipeline.store.runs import continued_job
from pipeline.version import VERSION


def stored_settings(graph: Graph, stored: Job, planned: Job) -> Settings | None:
    """The stored job's settings in today's settings class, or None if they don't fit it."""
    try:
        values = graph.upgrade_settings(stored, planned)
        return graph.job_types[stored.stage].settings.model_validate(values)
    except (ValidationError, KeyError):
        return None


def _has_same_settings(graph: Graph, planned: Job, stored: Job) -> bool:
    settings = stored_settings(graph, stored, planned)
    if settings is None:
        return False
    found = keyed_values(settings)
    if compared := planned.keyed.get("compared"):
        found["compared"] = {key: execution_values(settings).get(key) for key in compared}
    elif stored.version == VERSION and "compared" in stored.keyed:
        return False
    return found == planned.keyed


def _user_files(job: Job) -> dict[str, str]:
    return {name: digest for name, digest in job.files.items() if name != FINDINGS}


def is_same_work(graph: Graph, planned: Job, entry: Entry) -> bool:
    """Whether the stored job and all jobs upstream of it had the settings and files of the planned ones.

    Code and findings are not compared. A setting that the stored job's release didn't have counts as its default.
    """

    def compare() -> bool:
        stored = entry.job()
        if stored is None or stored.stage != planned.stage:
            return False
        if stored.version == VERSION and stored.recipe == planned.recipe:
            return True
        side_edges = graph.job_types[planned.stage].side_edges
        ours = main_inputs(planned.inputs, side_edges)
        theirs = main_inputs(stored.inputs, side_edges)
        return (
            _user_files(stored) == _user_files(planned)
            and {name: ref.part for name, ref in ours.items()} == {name: ref.part for name, ref in theirs.items()}
            and _has_same_settings(graph, planned, stored)
            and all(is_same_work(graph, graph.jobs[ours[name].key], Entry.of(STORE, theirs[name])) for name in ours)
        )

    return graph.once(("same work", planned.recipe, entry.folder), compare)


def _entries(graph: Graph, stage: str) -> list[Entry]:
    return graph.once(("entries", stage), lambda: all_entries(STORE, stage))


def _best_match(graph: Graph, job: Job) -> Entry | None:
    """Of the matching entries, prefers a finished one, then one of today's code, the published one, and the newest."""
    published_entries = graph.once(
        "published entries", lambda: {name for one in published(STORE).values() for name in one["entries"]}
    )

    def rank(entry: Entry) -> tuple[bool, bool, bool, float]:
        key = entry.folder.name
        return (
            entry.manifest_file.exists(),
            key == job.key,
            f"{job.stage}/{key}" in published_entries,
            entry.job_file.stat().st_mtime,
        )

    usable = (entry for entry in _entries(graph, job.stage) if entry.manifest_file.exists() or entry.checkpoints)
    return max((entry for entry in usable if is_same_work(graph, job, entry)), key=rank, default=None)


def _keep_lineage(graph: Graph, job: Job, entry: Entry, kept_keys: dict[str, str]) -> None:
    stored = entry.job()
    if stored is None or job.recipe in kept_keys:
        return
    if entry.manifest_file.exists():
        kept_keys[job.recipe] = stored.key
    matched = main_inputs(job.inputs, graph.job_types[job.stage].side_edges)
    for name in job.inputs.keys() & stored.inputs.keys():
        planned = graph.jobs[job.inputs[name].key]
        earlier = Entry.of(STORE, stored.inputs[name])
        # A side edge, such as to the holdout, may lead to other benchmarks or problems by now. Those must not be kept.
        if name in matched or is_same_work(graph, planned, earlier):
            _keep_lineage(graph, planned, earlier, kept_keys)


def keep(graph: Graph, training: list[Job], kept_keys: dict[str, str]) -> Job | None:
    """Finds the last of these training jobs that has a match in the store, and returns it.

    The match and all jobs upstream of it are added to `kept_keys`. For a job that will continue a stored run
    (`continue_from`), the inputs of that run are added.
    """
    for job in reversed(training):
        if entry := _best_match(graph, job):
            _keep_lineage(graph, job, entry, kept_keys)
            return job
        if earlier := continued_job(STORE, job):
            for name in job.inputs.keys() & earlier.inputs.keys():
                planned, entry = graph.jobs[job.inputs[name].key], Entry.of(STORE, earlier.inputs[name])
                if is_same_work(graph, planned, entry):
                    _keep_lineage(graph, planned, entry, kept_keys)
    return None


def unfinished_match(graph: Graph, job: Job, *, any_code: bool) -> str | None:
    """The key of an unfinished stored job whose checkpoints `job` can resume from, if there is one.

    A job of another release qualifies. A job of this release with edited code qualifies only if `any_code` is set.
    """
    if Entry.of(STORE, job).checkpoints:
        return None
    for entry in _entries(graph, job.stage):
        stored = entry.job() if entry.checkpoints else None
        if stored and (any_code or stored.version != VERSION) and is_same_work(graph, job, entry):
            return stored.key
    return None
