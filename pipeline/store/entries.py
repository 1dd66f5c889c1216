"""An entry of the store: the folder `results/.store/<stage>/<key>/`, which holds everything about one job."""

from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from pipeline.errors import UserError
from pipeline.store.atomic import remove
from pipeline.store.hashing import hash_file, hash_value
from pipeline.store.jobs import Job, Ref
from pipeline.store.manifests import read_versioned

STATE = "state"
RUN_NOTE = "run.json"


def has_valid_checksum(checkpoint: Path) -> bool:
    """Whether the checkpoint matches its checksum, whose first digits end its file name."""
    return hash_file(checkpoint).startswith(checkpoint.stem.rpartition("-")[2])


def run_note(checkpoint: Path) -> Path:
    """The `run.json` of the run that wrote the checkpoint. `state/` has its own, since it is passed between runs."""
    folder = checkpoint.parent
    return (folder if folder.name == STATE else folder.parent) / RUN_NOTE


def damaged_file_error(path: Path) -> UserError:
    return UserError(f"{path}: is damaged or missing. Run `snakelm verify --repair`, then repeat the command.")


class Entry:
    """A job has finished once `manifest.json` exists. The file `done` is the output that Snakemake waits for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.out = folder / "out"
        self.work = folder / "work"
        self.state = folder / STATE
        """The checkpoint for `continue_from`, saved from `work/state`. It is not an output, so it can be pruned."""
        self.done = folder / "done"
        self.job_file = folder / "job.json"
        self.manifest_file = folder / "manifest.json"
        self.log = folder / "stage.log"
        self.error_file = folder / "error.txt"
        self.no_retry = folder / "no-retry"
        """Exists if the job failed with an error that a retry would only repeat."""
        self.usage_file = folder / "usage.json"
        """The job's time and memory. They are not in the manifest, so that equal results have equal manifests."""

    @classmethod
    def of(cls, store: Path, job: Job | Ref) -> "Entry":
        return cls(store / job.stage / job.key)

    @property
    def store(self) -> Path:
        return self.folder.parents[1]

    def sibling(self, key: str) -> "Entry":
        """Another entry of the same stage."""
        return Entry(self.folder.with_name(key))

    def content_index(self, content_key: str) -> Path:
        """The file that names the entry of this stage which last ran a job with this content key."""
        return self.folder.parent / "by-content" / f"{content_key}.json"

    @cached_property
    def lock(self) -> FileLock:
        """Held by the process that runs the job. The kernel releases it if that process dies."""
        return FileLock(self.folder / "lock")

    def manifest(self) -> dict[str, Any]:
        return read_versioned(self.manifest_file)

    def outputs(self, part: str = "") -> dict[str, str]:
        return {name: digest for name, digest in self.manifest()["outputs"].items() if name.startswith(part)}

    def digest(self, part: str = "") -> str:
        return hash_value(self.outputs(part))

    @property
    def freed(self) -> bool:
        """Whether the outputs were pruned. The manifest stays, so later stages can still check what they read."""
        return self.manifest_file.exists() and not self.out.exists()

    def free(self) -> None:
        remove(self.done)
        remove(self.out)

    def discard(self) -> None:
        """Deletes the result, so that the next run computes it again."""
        remove(self.done)
        remove(self.manifest_file)
        remove(self.state)
        remove(self.out)

    @property
    def checkpoints(self) -> list[Path]:
        """The checkpoints of an unfinished run, the oldest first."""
        return sorted(self.work.glob("checkpoints/step-*"))

    @property
    def kept_state(self) -> Path | None:
        """The checkpoint from just before the learning rate began to decay."""
        return max([*self.state.glob("step-*"), *(self.work / STATE).glob("step-*")], default=None)

    def job(self) -> Job | None:
        """None where the entry was pruned, is damaged, or comes from a newer snakelm."""
        try:
            return Job.read(self.job_file)
        except (OSError, ValueError, TypeError, KeyError):
            return None


def all_entries(store: Path, stage: str = "*") -> list[Entry]:
    return [Entry(path.parent) for path in sorted(store.glob(f"{stage}/*/job.json"))]
