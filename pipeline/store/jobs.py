"""A job is one execution of a stage. Planning writes it to a `job.json`, from which its process reads it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pipeline.store.atomic import read_json, write_readable_json
from pipeline.store.hashing import hash_value

STORE = Path("results/.store")
SCRATCH = Path(".snakemake/snakelm")
"""Planning writes its caches and job files here, so that a dry run leaves `results/` untouched."""
CONVERTED = "converted"
"""The store's cache of text extracted from PDFs and other documents. It belongs to no single job."""
KEY_LENGTH = 16
FIRST_VERSION = "0.1.0"


def portable(path: Path) -> str:
    """The path relative to the working directory if it lies inside it, so that the project can be moved."""
    path = path.absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


@dataclass(frozen=True)
class Ref:
    """Refers to an upstream job's outputs: those whose file names start with `part`."""

    stage: str
    key: str
    part: str = ""


@dataclass(frozen=True)
class Job:
    stage: str
    key: str
    """The hash of `keyed`, `code`, `files` and the keys of `inputs`."""
    recipe: str
    """Like `key`, but without the code. `keep:` uses it to recognise a model that different code trained."""
    settings: dict[str, Any]
    """The resolved settings, except the unkeyed ones."""
    options: dict[str, Any]
    """The unkeyed settings."""
    code: dict[str, str]
    """The hash of each module and template."""
    files: dict[str, str]
    """The SHA-256 of each of the user's files that it reads, under a name that doesn't depend on the file's place."""
    paths: dict[str, str]
    """The current path of each of `files`."""
    inputs: dict[str, Ref]
    """The upstream jobs, by name. Several inputs of one kind are numbered: `shards/0`, `shards/1`."""
    keyed: dict[str, Any] = field(default_factory=dict)
    """The settings that are in the key. Under `compared` are the unkeyed ones that an experiment compares."""
    modules: list[str] = field(default_factory=list)
    """The modules whose imports were followed to find `code`. The first is the stage's own."""
    search_path: list[str] = field(default_factory=list)
    """The folders of the user's own modules."""
    extras: dict[str, str] = field(default_factory=dict)
    """The optional dependency groups that it needs, each with the config key that makes it necessary."""
    run: str = ""
    """The name of the first experiment that planned it. Empty for the main config."""
    slot: str = ""
    """A name such as `pretrain` that survives a change of key, and so links the job to the last run's job."""
    reads_manifests: bool = False
    """It also reads its inputs' manifests, so its result cannot be reused just because the input bytes are equal."""
    kept: bool = False
    """`keep:` has replaced `key` with the key of a stored job that different code ran."""
    resumes: str | None = None
    """The key of an unfinished job that different code ran, whose checkpoints this job takes over."""
    version: str = FIRST_VERSION

    @property
    def entry_name(self) -> str:
        return f"{self.stage}/{self.key}"

    def ref(self, part: str = "") -> Ref:
        return Ref(self.stage, self.key, part)

    def changed_code(self, other: dict[str, str]) -> list[str]:
        """The names of the files whose hashes differ between `code` and `other`."""
        return sorted(name for name in {*other, *self.code} if other.get(name) != self.code.get(name))

    def content_key(self, digests: dict[str, str]) -> str:
        """Like `key`, but of the inputs' bytes instead of their keys. Jobs with equal content keys share a result."""
        history = self.key if self.reads_manifests else None
        return hash_value([self.stage, self.keyed, self.code, self.files, digests, history])[:KEY_LENGTH]

    def write(self, path: Path) -> None:
        write_readable_json(path, asdict(self))

    @classmethod
    def read(cls, path: Path) -> "Job":
        values = read_json(path)
        return cls(**values | {"inputs": {name: Ref(**ref) for name, ref in values["inputs"].items()}})
