"""A job: one run of a stage, as its job file describes it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pipeline.store.atomic import read_json, write_json
from pipeline.store.hashing import hash_value

STORE = Path("results/.store")
KEY_LENGTH = 16
# Set for a job that the Slurm profile submitted without the executor's own srun.
OWN_STEP_VARIABLE = "SNAKELM_OWN_STEP"


@dataclass(frozen=True)
class Ref:
    """The outputs of an earlier job whose names start with `part`."""

    stage: str
    key: str
    part: str = ""


@dataclass(frozen=True)
class Job:
    stage: str
    key: str
    """The hash of `settings`, `code`, `files` and the keys of `inputs`."""
    recipe: str
    """The same hash with all code left out, by which `keep` finds a model of older code."""
    settings: dict[str, Any]
    code: dict[str, str]
    """Module or template to the hash of its syntax tree or text."""
    files: dict[str, str] = field(default_factory=dict)
    """The user's files: portable name to SHA-256."""
    inputs: dict[str, Ref] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)
    """Where `files` are now."""
    options: dict[str, Any] = field(default_factory=dict)
    """How the job is carried out. These don't change its result."""
    reads_manifests: bool = False
    """Its result also depends on how its inputs were made, so equal input bytes are not enough to reuse it."""

    def ref(self, part: str = "") -> Ref:
        return Ref(self.stage, self.key, part)

    def content_key(self, digests: dict[str, str]) -> str:
        """The key again, over the real bytes of the inputs instead of their keys."""
        history = self.key if self.reads_manifests else None
        return hash_value([self.stage, self.settings, self.code, self.files, digests, history])[:KEY_LENGTH]

    def write(self, path: Path) -> None:
        write_json(path, asdict(self))

    @classmethod
    def read(cls, path: Path) -> "Job":
        values = read_json(path)
        return cls(**values | {"inputs": {name: Ref(**ref) for name, ref in values["inputs"].items()}})
