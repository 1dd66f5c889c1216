"""How a stage declares itself: `Stage`, the `Result` that it publishes, and the `Task` that its `run` receives.

A stage has two halves. Its `plan` runs while Snakemake builds the graph, and turns the config into jobs. Its `run`
executes one such job, later and in a process of its own. docs/development.md shows a whole example.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from pipeline.config.base import Settings
from pipeline.config.setup import Setup
from pipeline.engine.planning.graph import JobType, SettingsUpgrade
from pipeline.engine.planning.variant import Planner, Variant
from pipeline.store.atomic import read_json_or_empty
from pipeline.store.entries import Entry
from pipeline.store.jobs import Job
from pipeline.store.publishing import Part

S = TypeVar("S", bound=Settings, covariant=True)


@dataclass(frozen=True)
class Task(Generic[S]):
    """The argument of a stage's `run`: the job's settings, and the folders that it reads and writes."""

    job: Job
    settings: S
    store: Path
    """The folder `results/.store/`."""
    out: Path
    """An empty folder, into which `run` writes its output files."""
    work: Path
    """A folder for checkpoints and temporary files. It survives a failure, and is removed when the job succeeds."""
    threads: int

    @property
    def files(self) -> dict[str, Path]:
        """The user's files that the job reads, under the names that `plan` gave them."""
        return {name: Path(path) for name, path in self.job.paths.items()}

    def input(self, name: str) -> Path:
        """The output folder of the job that `plan` passed as `inputs[name]`."""
        return self._entry(name).out

    def inputs(self, edge: str) -> list[Path]:
        """The output folders of the numbered inputs `edge/0`, `edge/1` and so on, in order."""
        return [self.input(name) for name in self.job.inputs if name.startswith(f"{edge}/")]

    def input_files(self, edge: str, name: str) -> list[Path]:
        """The file called `name` in each folder of `inputs(edge)`."""
        return [folder / name for folder in self.inputs(edge)]

    def model(self, name: str) -> Path:
        """The model folder of the input `name`. If the job has no such input, the folder that `init` names."""
        if name in self.job.inputs:
            return self.input(name) / self.job.inputs[name].part
        return self.files["config.json"].parent

    def manifest(self, name: str) -> dict[str, Any]:
        """The manifest of the input `name`, which includes what that job's `run` returned."""
        return self._entry(name).manifest()

    def usage(self, name: str) -> dict[str, Any]:
        """The time and memory that the job behind the input `name` took."""
        return read_json_or_empty(self._entry(name).usage_file)

    def _entry(self, name: str) -> Entry:
        return Entry.of(self.store, self.job.inputs[name])


class Resources(NamedTuple):
    """The memory and time that a job requests on a cluster, per node."""

    megabytes: float
    minutes: float


@dataclass(frozen=True)
class Result:
    """The files that a stage publishes in `results/<name>/`, where users and their rules read them."""

    name: str
    files: tuple[str, ...] | Callable[[Setup], Iterable[str]] = ()
    """The files whose names are known from the config. Each becomes a Snakemake target. A folder ends in a slash."""
    further_files: str | None = None
    """A regular expression that matches the files whose names depend on the data, such as shards."""
    lacks: Callable[[Setup], Mapping[str, str]] = lambda _: {}
    """Returns the files that the stage can write but won't with this config, each with the error for asking for it."""
    needs: str = "has no job in this config"
    """The error for asking for the result when the config gives the stage no job: "needs data.chats in the config"."""
    parts: Callable[[Variant], list[Part]] | None = None
    """Selects the stored files to publish. By default, all output files of the stage's jobs are published."""
    captions: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """The files to show in `snakemake --report`, each with its category and its caption's name in `rules/captions/`."""
    per_experiment: bool = False
    """Each experiment publishes its own copy, under `results/experiments/<experiment>/`."""
    concludes: bool = False
    """This is a run's final result. Publishing it removes the results of stages that the config no longer has."""
    on_request: bool = False
    """The result is built only if it is a target, and is removed when the result that it was made from changes."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Each module of `pipeline/stages/` declares one, as `STAGE`."""

    name: str
    """The name of the stage's module, of its rule, and of its folder in the store."""
    title: str
    """What the terminal and the report call the stage."""
    settings: type[Settings]
    """The class of `Task.settings`, which is all that `run` sees of the config.

    A change to a field reruns the job, unless the field's type is `Unkeyed[...]`.
    """
    run: Callable[[Task[Any]], dict[str, Any]]
    """Executes one job. The dictionary that it returns is added to the job's manifest."""
    plan: Planner | None = None
    """Creates the stage's jobs with `Variant.add` and returns them. None if other stages' `plan` create them."""
    reads: tuple[str, ...] = ()
    """The stages whose jobs may be inputs of this one. Its rule must list the same stages as `stored(...)`."""
    side_edges: tuple[str, ...] = ()
    """The inputs that `keep:` ignores when it matches a stored job with a planned one. They are still in the key."""
    publishes: Result | None = None
    """None if the stage's files are read only by other stages."""
    preflight_for: str | None = None
    """Makes this stage an early check for a later one. If the later stage is going to run, training waits for it.

    For example, `exportable` confirms that a model can be exported before hours are spent on training it.
    """
    programs: Callable[[Job], Mapping[str, str]] = lambda job: {}
    """Returns the programs that a job needs on the PATH, each with the config key that makes it necessary."""
    check: Callable[[Variant, Job], None] = lambda variant, job: None
    """Called for each job that has to run, before any job starts. It raises `UserError` if the job cannot succeed."""
    warm_up: Callable[[Job], None] = lambda job: None
    """Called as a run starts, for each job that is going to run on this machine. It may fill a cache in a thread."""
    trains: bool = False
    """The stage trains a model, and can resume from checkpoints."""
    gpu: bool = False
    """The stage runs on the config's `device`, and is given a GPU if that is one."""
    local: bool = False
    """The stage runs on Snakemake's own machine, never on a cluster's compute nodes, which may have no network."""
    threads: int | Callable[[Job], int | None] | None = 1
    """The threads of each job. None takes all cores."""
    estimate: Callable[[Job, Variant, bool], Resources] = lambda job, variant, on_gpu: Resources(2000, 10)
    """Estimates what a job should request on a cluster."""
    intermediate: bool = False
    """The outputs can be rebuilt from the sources, so `snakelm prune --documents` deletes them."""
    compares: bool = False
    """The stage has one job, which compares all experiments by their manifests. It publishes in `results/` itself."""


class Pipeline:
    """All stages."""

    def __init__(self, modules: Mapping[str, Stage], upgrade_settings: SettingsUpgrade) -> None:
        """`modules` maps the name of each stage's module to its `STAGE`."""
        by_name = {stage.name: stage for stage in modules.values()}
        reads = {name: [other for other in by_name[name].reads if other != name] for name in sorted(by_name)}
        self.stages = {name: by_name[name] for name in TopologicalSorter(reads).static_order()}
        """Ordered so that each stage follows the stages that it reads."""
        self.planners = {name: stage.plan for name, stage in self.stages.items()}
        self.job_types = {
            stage.name: JobType(module, stage.settings, stage.reads, stage.side_edges, stage.compares)
            for module, stage in modules.items()
        }
        self.upgrade_settings = upgrade_settings
