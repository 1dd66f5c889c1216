"""Decides what `snakelm prune` may free, by planning the current config."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.config.loading import read_config
from pipeline.errors import UserError
from pipeline.planning.plan import Plan
from pipeline.planning.wiring import COMMAND
from pipeline.store.atomic import read_note
from pipeline.store.pruning import DOCUMENT_STAGES, Prunable, find_prunable, prune
from pipeline.store.publishing import Publication, publish, published


def last_plan(configfiles: Sequence[Path]) -> Plan:
    """Of these files, or else of the last run's command."""
    last = read_note(COMMAND)
    if not last:
        raise UserError(f"{Path.cwd()}: holds no results of snakelm")
    files = list(map(str, configfiles)) or last["configfiles"]
    plan = Plan(read_config(list(map(Path, files)), {} if configfiles else last["overrides"]), files)
    plan.withdraw_doubtful()
    return plan


def prunable(configfiles: Sequence[Path], *, documents: bool) -> tuple[Plan, list[Prunable]]:
    plan = last_plan(configfiles)
    jobs = plan.graph.jobs.values()
    # Documents may go only once every job that reads them has finished.
    awaited = {
        ref.key for job in jobs if job.key in plan.pending and not job.reads_manifests for ref in job.inputs.values()
    }
    spent = [
        job for job in jobs if documents and job.stage in DOCUMENT_STAGES and job.key not in awaited | plan.pending
    ]
    names = {job.key: f"{job.stage}/{job.key}" for job in jobs}
    return plan, find_prunable(plan.store, set(names.values()), {names[job.key] for job in spent})


def prune_all(plan: Plan, items: Sequence[Prunable]) -> int:
    """Returns the bytes freed. Results that linked freed files are published again, without them."""
    gone = [item for item in items if prune(item)]
    names = {item.entry.folder.relative_to(plan.store).as_posix() for item in gone}
    for record in published(plan.store).values():
        if names & set(record["entries"]):
            publish(Publication.from_values(record["publication"]), plan.store)
    return sum(item.size for item in gone)
