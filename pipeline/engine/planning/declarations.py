"""What a stage says of itself. docs/development.md shows how to add one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from pipeline.config.base import Settings
from pipeline.store.atomic import read_note
from pipeline.store.entries import Entry
from pipeline.store.jobs import Job
from pipeline.store.publishing import Part

if TYPE_CHECKING:
    from pipeline.config.setup import Setup
    from pipeline.engine.planning.variant import Variant

S = TypeVar("S", bound=Settings, covariant=True)


@dataclass(frozen=True)
class Task(Generic[S]):
    """What a stage's `run` is given. It fills `out`, and returns what its manifest should record."""

    job: Job
    settings: S
    store: Path
    out: Path
    work: Path
    """Survives a failure, for checkpoints. Removed when the job has finished."""
    threads: int

    @property
    def files(self) -> dict[str, Path]:
        """The user's files, by their portable names."""
        return {name: Path(path) for name, path in self.job.paths.items()}

    def input(self, name: str) -> Path:
        return Entry.of(self.store, self.job.inputs[name]).out

    def inputs(self, edge: str) -> list[Path]:
        """The inputs named `edge/…`, in order."""
        return [self.input(name) for name in self.job.inputs if name.startswith(f"{edge}/")]

    def input_files(self, edge: str, name: str) -> list[Path]:
        """The file of this name in each of them."""
        return [folder / name for folder in self.inputs(edge)]

    def model(self, name: str) -> Path:
        """The model folder that is this input. Without such an input, the one that the user named as `init`."""
        if name in self.job.inputs:
            return self.input(name) / self.job.inputs[name].part
        return self.files["config.json"].parent

    def manifest(self, name: str) -> dict[str, Any]:
        return Entry.of(self.store, self.job.inputs[name]).manifest()

    def usage(self, name: str) -> dict[str, Any]:
        return read_note(Entry.of(self.store, self.job.inputs[name]).usage_file)


class Needs(NamedTuple):
    """Of a job on a cluster, per node."""

    megabytes: float
    minutes: float


@dataclass(frozen=True)
class Result:
    """What a stage publishes, in `results/<name>/`."""

    name: str
    files: tuple[str, ...] | Callable[["Setup"], Iterable[str]] = ()
    """Those that it always has, and its folders, which end in a slash. Other rules can read each."""
    further_files: str | None = None
    """A regular expression for the files whose names depend on the data, such as shards."""
    lacks: Callable[["Setup"], Mapping[str, str]] = lambda _: {}
    """The usual files that this config doesn't give it, and what each needs."""
    needs: str = "has no job in this config"
    """What to say when the stage has no job."""
    parts: Callable[["Variant"], list[Part]] | None = None
    """By default all files of the stage's jobs."""
    captions: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """For `snakemake --report`: a file's category, and its caption in `rules/captions/`."""
    per_experiment: bool = False
    """Every experiment has one of its own."""
    concludes: bool = False
    """It ends a run. Publishing it withdraws the results that the run no longer has."""
    on_request: bool = False
    """It is made only when asked for, and is withdrawn when the result that it was made from changes."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    """That of its module in `pipeline/stages/`, and of its rule."""
    title: str
    settings: type[Settings]
    """All that `run` learns of the config. They are in the key unless they are marked `Unkeyed`."""
    run: Callable[[Task[Any]], dict[str, Any]]
    plan: Callable[["Variant"], list[Job]] | None = None
    """Adds its jobs for one config. None where the stages that read its jobs add them."""
    reads: tuple[str, ...] = ()
    """The stages that it may take inputs from. Its rule names the same."""
    side_edges: tuple[str, ...] = ()
    """Edges that don't say which work a job is, as they only guard it or follow from the others. `keep` skips them."""
    publishes: Result | None = None
    preflight_for: str | None = None
    """The later stage whose failure it foresees. If that stage is wanted or configured, training waits for this one."""
    programs: Callable[[Job], Mapping[str, str]] = lambda job: {}
    """Those that a job needs on the PATH, and the setting that asks for each."""
    check: Callable[["Variant", Job], None] = lambda variant, job: None
    """Refuses, before any job starts, one that has to run and that the store cannot serve."""
    trains: bool = False
    gpu: bool = False
    """It runs on the setting `device`."""
    local: bool = False
    """It must run where Snakemake does: compute nodes may have no network."""
    threads: int | Callable[[Job], int | None] | None = 1
    """None takes all cores."""
    estimate: Callable[[Job, "Variant", bool], Needs] = lambda job, variant, on_gpu: Needs(2000, 10)
    intermediate: bool = False
    """Its files can be made again from the sources, so `prune --documents` frees them."""
    compares: bool = False
    """Its one job covers all runs of a config. It reads their manifests, and its result lies in `results/` itself."""


class Pipeline:
    def __init__(self, modules: Mapping[str, Stage], stored_values: Callable[[Job, Job], dict[str, Any]]) -> None:
        """`stored_values` gives the settings of a stored job, of any version, in the form of a planned one."""
        self.modules = {stage.name: module for module, stage in modules.items()}
        """The module that declares and runs each stage."""
        by_name = {stage.name: stage for stage in modules.values()}
        reads = {name: [other for other in by_name[name].reads if other != name] for name in sorted(by_name)}
        self.stages = {name: by_name[name] for name in TopologicalSorter(reads).static_order()}
        """Each after those that it reads."""
        self.stored_values = stored_values
