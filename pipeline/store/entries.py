"""An entry of the store: the folder `results/.store/<stage>/<key>/`."""

from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from pipeline.store.atomic import remove
from pipeline.store.hashing import hash_file, hash_value
from pipeline.store.jobs import Job, Ref
from pipeline.store.manifests import read_versioned

STATE = "state"
RUN_NOTE = "run.json"


def is_sound(checkpoint: Path) -> bool:
    """Its name ends in the start of its checksum."""
    return hash_file(checkpoint).startswith(checkpoint.stem.rpartition("-")[2])


def run_note(checkpoint: Path) -> Path:
    """That of the run which wrote it. A kept state has its own, as it passes from run to run."""
    folder = checkpoint.parent
    return (folder if folder.name == STATE else folder.parent) / RUN_NOTE


class Entry:
    """`manifest.json` says that `out/` was finished, and `done` tells Snakemake so."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.out = folder / "out"
        self.work = folder / "work"
        self.state = folder / STATE
        """What a job left in `work/state` for later runs. It is no output, so freeing it changes no result."""
        self.done = folder / "done"
        self.job_file = folder / "job.json"
        self.manifest_file = folder / "manifest.json"
        self.log = folder / "stage.log"
        self.error_file = folder / "error.txt"
        self.no_retry = folder / "no-retry"
        """Says that another attempt would end with the same error."""
        self.usage_file = folder / "usage.json"
        """Time and memory. They stand apart so that equal results have equal manifests."""

    @classmethod
    def of(cls, store: Path, job: Job | Ref) -> "Entry":
        return cls(store / job.stage / job.key)

    @cached_property
    def lock(self) -> FileLock:
        """Held by the process that works on the entry. The kernel drops a dead owner's lock."""
        return FileLock(self.folder / "lock")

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
        remove(self.state)
        remove(self.out)

    @property
    def checkpoints(self) -> list[Path]:
        """Those of an unfinished run, the oldest first."""
        return sorted(self.work.glob("checkpoints/step-*"))

    @property
    def kept_state(self) -> Path | None:
        """The checkpoint from before the decay of the learning rate."""
        return max([*self.state.glob("step-*"), *(self.work / STATE).glob("step-*")], default=None)

    def job(self) -> Job | None:
        """None where the entry was pruned, is damaged, or comes from a newer snakelm."""
        try:
            return Job.read(self.job_file)
        except (OSError, ValueError, TypeError, KeyError):
            return None


def all_entries(store: Path, stage: str = "*") -> list[Entry]:
    return [Entry(path.parent) for path in sorted(store.glob(f"{stage}/*/job.json"))]
