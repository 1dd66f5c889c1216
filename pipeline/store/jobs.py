"""A job: one run of a stage, as its job file describes it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pipeline.store.atomic import read_json, write_readable_json
from pipeline.store.hashing import hash_value

STORE = Path("results/.store")
SCRATCH = Path(".snakemake/snakelm")
"""What planning writes: caches, and requests for jobs. So a dry run leaves `results/` alone."""
CONVERTED = "converted"
"""The entry of the store that belongs to no job. It keeps the texts of PDFs and other documents."""
KEY_LENGTH = 16
FIRST_VERSION = "0.1.0"


def portable(path: Path) -> str:
    """The path relative to the working directory if it lies inside it, so that the project can be moved."""
    path = path.absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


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
    """The hash of `keyed`, `code`, `files` and the keys of `inputs`."""
    recipe: str
    """The same hash with all code left out, by which `keep` finds a model of other code."""
    settings: dict[str, Any]
    """The resolved settings, but for the unkeyed ones."""
    options: dict[str, Any]
    """The unkeyed settings."""
    code: dict[str, str]
    """The hash of each module and template."""
    files: dict[str, str]
    """The user's files: portable name to SHA-256."""
    paths: dict[str, str]
    """Where `files` are now."""
    inputs: dict[str, Ref]
    """By the name of the edge, which may be followed by a slash and a number."""
    keyed: dict[str, Any] = field(default_factory=dict)
    """The settings that are in the key. Under `compared` are the unkeyed ones that an experiment compares."""
    modules: list[str] = field(default_factory=list)
    """Where `code` begins. The first is the stage's own module."""
    search_path: list[str] = field(default_factory=list)
    """The folders of the user's own modules."""
    extras: dict[str, str] = field(default_factory=dict)
    """The extras that it needs, and the key that asks for each."""
    run: str = ""
    """The experiment that first asked for it."""
    slot: str = ""
    """Its place in the workflow, such as `pretrain`, which outlasts a change of key."""
    reads_manifests: bool = False
    """Its result also depends on how its inputs were made, so equal input bytes are not enough to reuse it."""
    kept: bool = False
    """`key` is that of a stored job of other code, which stands in for this one."""
    resumes: str | None = None
    """The key of an unfinished job of other code, whose checkpoints it takes over."""
    version: str = FIRST_VERSION

    @property
    def entry_name(self) -> str:
        return f"{self.stage}/{self.key}"

    def ref(self, part: str = "") -> Ref:
        return Ref(self.stage, self.key, part)

    def changed_code(self, other: dict[str, str]) -> list[str]:
        """The files in which other code differs from its own."""
        return sorted(name for name in {*other, *self.code} if other.get(name) != self.code.get(name))

    def content_key(self, digests: dict[str, str]) -> str:
        """The key again, over the real bytes of the inputs instead of their keys."""
        history = self.key if self.reads_manifests else None
        return hash_value([self.stage, self.keyed, self.code, self.files, digests, history])[:KEY_LENGTH]

    def write(self, path: Path) -> None:
        write_readable_json(path, asdict(self))

    @classmethod
    def read(cls, path: Path) -> "Job":
        values = read_json(path)
        return cls(**values | {"inputs": {name: Ref(**ref) for name, ref in values["inputs"].items()}})
