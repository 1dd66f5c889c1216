"""An entry of the store: the folder `results/.store/<stage>/<key>/`."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.store.atomic import remove
from pipeline.store.hashing import hash_value
from pipeline.store.jobs import Job, Ref
from pipeline.store.manifests import read_versioned


class Entry:
    """`manifest.json` says that `out/` was finished, and `done` tells Snakemake so."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.out = folder / "out"
        self.work = folder / "work"
        self.done = folder / "done"
        self.job_file = folder / "job.json"
        self.manifest_file = folder / "manifest.json"
        self.error_file = folder / "error.txt"
        self.hopeless = folder / "hopeless"
        """Marks an error that another attempt would only repeat."""
        self.usage_file = folder / "usage.json"
        """Time and memory. They stand apart so that equal results have equal manifests."""

    @classmethod
    def of(cls, store: Path, job: Job | Ref) -> "Entry":
        return cls(store / job.stage / job.key)

    def manifest(self) -> dict[str, Any]:
        return read_versioned(self.manifest_file)

    def outputs(self, part: str = "") -> dict[str, str]:
        return {name: digest for name, digest in self.manifest()["outputs"].items() if name.startswith(part)}

    def digest(self, part: str = "") -> str:
        return hash_value(self.outputs(part))

    @property
    def freed(self) -> bool:
        """Its files were pruned. The manifest stays, so that later stages still know what they read."""
        return self.manifest_file.exists() and not self.out.exists()

    def free(self) -> None:
        remove(self.done)
        remove(self.out)

    def discard(self) -> None:
        """Forget the result, so that the next run computes it again."""
        remove(self.done)
        remove(self.manifest_file)
        remove(self.out)

    @contextmanager
    def lock(self, *, wait: bool) -> Iterator[bool]:
        """Yields whether this process now owns the entry. The kernel drops a dead owner's lock."""
        with (self.folder / "lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                owned = True
            except BlockingIOError:
                owned = False
            except OSError:
                owned = True  # A file system without locks leaves only Snakemake's own.
            yield owned


def all_entries(store: Path) -> list[Entry]:
    return [Entry(path.parent) for path in sorted(store.glob("*/*/job.json"))]
