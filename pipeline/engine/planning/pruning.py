"""`snakelm prune`: plans the current config, and deletes from the store what that config doesn't need."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import Timeout

from pipeline.config.loading import read_config
from pipeline.engine.planning.declarations import Pipeline
from pipeline.engine.planning.plan import Plan
from pipeline.errors import UserError
from pipeline.store.atomic import files_under, read_json_or_empty, remove
from pipeline.store.bases import base_places
from pipeline.store.entries import Entry, all_entries
from pipeline.store.history import last_invocation
from pipeline.store.jobs import CONVERTED, STORE
from pipeline.store.publishing import Publication, publish, published
from pipeline.store.runs import continued_job


def last_plan(pipeline: Pipeline, configfiles: Sequence[Path]) -> Plan:
    """The plan of these config files or, without any, of the last run's command line."""
    last = last_invocation(STORE)
    if not last:
        raise UserError(f"{Path.cwd()}: holds no results of snakelm")
    if "kept_in" in last and not configfiles:  # The command held a password, so the store has only a pointer to it.
        last = read_json_or_empty(Path(last["kept_in"]))
        if not last:
            raise UserError("the last run's settings were kept under .snakemake/, which is gone. Repeat that run.")
    files = list(map(str, configfiles)) or last["configfiles"]
    return Plan(pipeline, read_config(list(map(Path, files)), {} if configfiles else last["overrides"]), files)


@dataclass(frozen=True)
class Prunable:
    entry: Entry
    reason: str
    folder: Path
    """What to delete: the whole entry, or only its `out/` or its `state/`."""
    size: int = 0

    @property
    def frees_result(self) -> bool:
        return self.folder != self.entry.state


def _lora_bases(plan: Plan) -> Iterator[str]:
    """The entries that hold the base model of a LoRA snapshot that `init` names."""
    for variant in plan.variants.values():
        folder = variant.setup.start and variant.setup.start.folder
        while folder and (places := base_places(folder)):
            folder = Path(places[-1])
            if folder.is_relative_to(STORE):
                yield Path(*folder.relative_to(STORE).parts[:2]).as_posix()


def _needed_entries(plan: Plan) -> set[str]:
    """The planned and the published entries, and all upstream of them, which `keep` and `continue_from` compare."""
    jobs = plan.graph.jobs.values()
    needed = {job.entry_name for job in jobs}
    needed |= {f"{job.stage}/{job.resumes}" for job in jobs if job.resumes}
    needed |= {earlier.entry_name for job in jobs if (earlier := continued_job(STORE, job))}
    needed |= set(_lora_bases(plan))
    needed |= {entry for record in published(STORE).values() for entry in record["entries"]}
    unvisited = list(needed)
    while unvisited:
        if job := Entry(STORE / unvisited.pop()).job():
            sources = filter(None, [*job.inputs.values(), continued_job(STORE, job)])
            parents = {f"{source.stage}/{source.key}" for source in sources} - needed
            needed |= parents
            unvisited += parents
    return needed


def _spent_documents(plan: Plan) -> set[str]:
    """The entries of intermediate stages whose outputs no pending job reads."""
    jobs = plan.graph.jobs.values()
    readers = [job for job in jobs if job.key in plan.pending and not job.reads_manifests]
    awaited = plan.pending | {ref.key for job in readers for ref in job.inputs.values()}
    return {job.entry_name for job in jobs if plan.pipeline.stages[job.stage].intermediate and job.key not in awaited}


def _with_sizes(items: list[Prunable]) -> list[Prunable]:
    """A hard-linked file counts once, and not at all if an entry that stays also links it."""
    leaving = {item.folder for item in items}
    staying = [entry for entry in all_entries(STORE) if entry.folder not in leaving]
    folders = [folder for entry in staying for folder in (entry.out, entry.state, entry.work) if folder not in leaving]
    counted = {path.stat().st_ino for folder in folders for path in files_under(folder).values()}
    sized = []
    for item in items:
        statuses = [path.stat() for path in files_under(item.folder).values()]
        sized.append(replace(item, size=sum(status.st_size for status in statuses if status.st_ino not in counted)))
        counted.update(status.st_ino for status in statuses)
    return sized


def prunable(plan: Plan, *, documents: bool = False, states: bool = False) -> list[Prunable]:
    """The entries that the config doesn't need. The flags add its intermediate documents and `continue_from` states."""
    needed = _needed_entries(plan)
    spent = _spent_documents(plan) if documents else set()
    pending = (plan.graph.jobs[key] for key in plan.pending)
    to_continue = {earlier.entry_name for job in pending if (earlier := continued_job(STORE, job))}
    items = []
    for entry in all_entries(STORE):
        name = entry.folder.relative_to(STORE).as_posix()
        if name in spent and entry.out.exists():
            items.append(Prunable(entry, "intermediate documents", entry.out))
        elif name not in needed:
            kind = "result" if entry.manifest_file.exists() else "unfinished run"
            items.append(Prunable(entry, f"{kind} of other settings", entry.folder))
        elif states and name not in to_continue and entry.state.exists():
            items.append(Prunable(entry, "state for continue_from", entry.state))
    converted = Entry(STORE / CONVERTED)
    if spent and converted.out.exists():
        items.append(Prunable(converted, "texts of converted documents", converted.folder))
    return _with_sizes(items)


def _delete(item: Prunable) -> bool:
    """Returns False, and deletes nothing, if a running job holds the entry's lock."""
    try:
        with item.entry.lock.acquire(blocking=False):
            if item.frees_result:
                item.entry.free()
            remove(item.folder)
    except Timeout:
        return False
    return True


def prune_all(items: Sequence[Prunable]) -> int:
    """Returns the bytes freed. Results that included deleted files are published again without them."""
    deleted = [item for item in items if _delete(item)]
    names = {item.entry.folder.relative_to(STORE).as_posix() for item in deleted if item.frees_result}
    for record in published(STORE).values():
        if names & set(record["entries"]):
            publish(Publication.from_values(record["publication"]), STORE)
    return sum(item.size for item in deleted)
