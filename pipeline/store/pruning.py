"""Frees what the current config doesn't need."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from pipeline.store.atomic import files_under, remove
from pipeline.store.entries import Entry, all_entries
from pipeline.store.jobs import CONVERTED
from pipeline.store.publishing import published
from pipeline.store.runs import continued_job


@dataclass(frozen=True)
class Prunable:
    entry: Entry
    reason: str
    folder: Path
    """The entry's own, or a part of it. The manifest then stays."""
    size: int

    @property
    def frees_result(self) -> bool:
        return self.folder != self.entry.state


def _with_lineage(store: Path, names: set[str]) -> set[str]:
    """`keep`, resuming and `continue_from` know a job by the jobs that it was made from."""
    found = set(names)
    pending = list(names)
    while pending:
        if job := Entry(store / pending.pop()).job():
            sources = filter(None, [*job.inputs.values(), continued_job(store, job)])
            parents = {f"{source.stage}/{source.key}" for source in sources} - found
            found |= parents
            pending += parents
    return found


def find_prunable(
    store: Path, needed: set[str], spent: set[str], continued: set[str], *, states: bool
) -> list[Prunable]:
    """`needed` are the current config's entries, and `spent` those of them whose documents may go.

    With `states`, their states may go too, but for those of `continued`, which a job has yet to go on from.
    """
    shown = {entry for record in published(store).values() for entry in record["entries"]}
    needed = _with_lineage(store, needed | shown)
    chosen = []
    for entry in all_entries(store):
        name = entry.folder.relative_to(store).as_posix()
        if name in spent and entry.out.exists():
            chosen.append((entry, "intermediate documents", entry.out))
        elif name not in needed:
            finished = entry.manifest_file.exists()
            chosen.append((entry, f"{'result' if finished else 'unfinished run'} of other settings", entry.folder))
        elif states and name not in continued and entry.state.exists():
            chosen.append((entry, "state for continue_from", entry.state))
    if spent and (converted := Entry(store / CONVERTED)).out.exists():
        chosen.append((converted, "texts of converted documents", converted.folder))
    # A file that an entry which stays also links frees nothing.
    leaving = {folder for _, _, folder in chosen}
    staying = [entry for entry in all_entries(store) if entry.folder not in leaving]
    parts = [part for entry in staying for part in (entry.out, entry.state, entry.work) if part not in leaving]
    seen = Counter(path.stat().st_ino for part in parts for path in files_under(part).values())
    prunable = []
    for entry, reason, folder in chosen:
        statuses = [path.stat() for path in files_under(folder).values()]
        prunable.append(Prunable(entry, reason, folder, sum(s.st_size for s in statuses if not seen[s.st_ino])))
        seen.update(status.st_ino for status in statuses)
    return prunable


def prune(item: Prunable) -> bool:
    """False if a running job owns the entry."""
    try:
        with item.entry.lock.acquire(blocking=False):
            if item.frees_result:
                item.entry.free()
            remove(item.folder)
    except Timeout:
        return False
    return True
