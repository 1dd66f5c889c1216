"""Decides what `snakelm prune` may free, by planning the current config."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.config.loading import read_config
from pipeline.engine.planning.declarations import Pipeline
from pipeline.engine.planning.plan import Plan
from pipeline.errors import UserError
from pipeline.store.atomic import read_note
from pipeline.store.bases import base_places
from pipeline.store.history import last_invocation
from pipeline.store.jobs import STORE
from pipeline.store.pruning import Prunable, find_prunable, prune
from pipeline.store.publishing import Publication, publish, published
from pipeline.store.runs import continued_job


def last_plan(pipeline: Pipeline, configfiles: Sequence[Path]) -> Plan:
    """Of these files, or else of the last run's command."""
    last = last_invocation(STORE)
    if not last:
        raise UserError(f"{Path.cwd()}: holds no results of snakelm")
    if "kept_in" in last and not configfiles:
        last = read_note(Path(last["kept_in"]))
        if not last:
            raise UserError("the last run's settings were kept under .snakemake/, which is gone. Repeat that run.")
    files = list(map(str, configfiles)) or last["configfiles"]
    return Plan(pipeline, read_config(list(map(Path, files)), {} if configfiles else last["overrides"]), files)


def _bases(plan: Plan) -> Iterator[str]:
    """The entries without which a LoRA snapshot that `init` names would not load."""
    for variant in plan.variants.values():
        folder = variant.setup.start and variant.setup.start.folder
        while folder and (places := base_places(folder)):
            folder = Path(places[-1])
            if folder.is_relative_to(STORE):
                yield Path(*folder.relative_to(STORE).parts[:2]).as_posix()


def prunable(plan: Plan, *, documents: bool = False, states: bool = False) -> list[Prunable]:
    jobs = plan.graph.jobs.values()
    needed = {job.entry_name for job in jobs} | {f"{job.stage}/{job.resumes}" for job in jobs if job.resumes}
    needed |= set(_bases(plan))
    continued = {job.key: earlier.entry_name for job in jobs if (earlier := continued_job(STORE, job))}
    needed |= set(continued.values())
    # Documents may go only once every job that reads them has finished.
    readers = [job for job in jobs if job.key in plan.pending and not job.reads_manifests]
    awaited = plan.pending | {ref.key for job in readers for ref in job.inputs.values()}
    spent = [job for job in jobs if plan.pipeline.stages[job.stage].intermediate and job.key not in awaited]
    to_continue = {name for key, name in continued.items() if key in plan.pending}
    intermediate = {job.entry_name for job in spent} if documents else set()
    return find_prunable(STORE, needed, intermediate, to_continue, states=states)


def prune_all(items: Sequence[Prunable]) -> int:
    """Returns the bytes freed. Results that linked freed files are published again, without them."""
    gone = [item for item in items if prune(item)]
    names = {item.entry.folder.relative_to(STORE).as_posix() for item in gone if item.frees_result}
    for record in published(STORE).values():
        if names & set(record["entries"]):
            publish(Publication.from_values(record["publication"]), STORE)
    return sum(item.size for item in gone)
