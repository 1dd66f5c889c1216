"""A variant is one complete config to plan jobs for: the main config, one of its experiments, or its smoke test."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.config.base import Settings, flattened
from pipeline.config.experiments import BASE
from pipeline.config.keys import execution_values
from pipeline.config.loading import RawConfig
from pipeline.config.setup import read_setup
from pipeline.config.training_stages import TRAINING_STAGES
from pipeline.engine.planning.graph import FINDINGS, Graph
from pipeline.store.entries import Entry
from pipeline.store.history import last_keys
from pipeline.store.jobs import STORE, Job, Ref
from pipeline.store.publishing import Part

Planner = Callable[["Variant"], list[Job]]


class PlannedResult(NamedTuple):
    """The stored files that a variant will publish as one result. `Result` describes the other fields."""

    name: str
    concludes: bool
    parts: list[Part]


class Variant:
    """The argument of a stage's `plan`, which reads `config`, gets its inputs from `jobs`, and calls `add`."""

    def __init__(
        self,
        graph: Graph,
        planners: Mapping[str, Planner | None],
        raw: RawConfig,
        name: str = "",
        base: "Variant | None" = None,
        changes: Mapping[str, Any] | None = None,
    ) -> None:
        """An experiment has a `name`, the `base` that it is compared with, and its `changes` to it by dotted key."""
        self.graph = graph
        self.planners = planners
        """The `plan` function of every stage, in the pipeline's order."""
        self.raw = raw
        self.name = name
        self.base = base
        self.changes = dict(changes or {})
        self.setup = read_setup(raw)
        self.config = self.setup.config
        self.results: dict[str, PlannedResult] = {}
        """By the name of the stage that publishes each. It is filled before the report is planned."""
        self.runs = {BASE: self}
        """The variants that this variant's report compares, by name."""
        self.failures: dict[str, str] = {}
        """The names of the `runs` that have no results, each with the reason."""
        self.searches: dict[str, str] = {}
        """For the key of each job that takes `findings`, the key of the job that searches for them."""
        self._jobs: dict[str, list[Job]] = {}

    def jobs(self, stage: str) -> list[Job]:
        """The jobs of a stage. The first call plans them."""
        if stage not in self._jobs:
            plan = self.planners[stage]
            self._jobs[stage] = plan(self) if plan else []
        return self._jobs[stage]

    def job(self, stage: str) -> Job | None:
        """The job of a stage that has at most one."""
        return next(iter(self.jobs(stage)), None)

    @cached_property
    def values(self) -> dict[str, Any]:
        """The resolved config, by dotted key."""
        return flattened(self.config.dump(without={"experiments", "sweep"}))

    @property
    def training(self) -> dict[str, Job]:
        """The job of each training stage that has one, in the order in which they run."""
        return {name: job for name in TRAINING_STAGES if (job := self.job(name))}

    def _compared(self, settings: Settings) -> dict[str, Any]:
        """The unkeyed settings that this experiment changes, such as `device`.

        They enter its jobs' keys. Otherwise it would share the base's jobs, and there would be nothing to compare.
        """
        if self.base is None:
            return {}
        values = execution_values(settings)
        return {key: values[key] for key in values if key in self.changes and values[key] != self.base.values[key]}

    def _findings(self, search: Ref, stage: str, slot: str) -> tuple[dict[str, Path], dict[str, str]]:
        """The path and the digest of the search's file, both under `FINDINGS`. They are empty if it found nothing."""
        entry = Entry.of(STORE, search)
        if entry.manifest_file.exists():
            digest = entry.outputs().get(search.part)
            return ({FINDINGS: entry.out / search.part}, {FINDINGS: digest}) if digest else ({}, {})
        last = self.graph.once("last keys", lambda: last_keys(STORE))
        key = last.get(f"{self.name} {slot}") or last.get(slot)  # A job that it shares has the main config's slot.
        before = Entry(STORE / stage / key).job() if key else None
        if before and FINDINGS in before.files:
            return {FINDINGS: Path(before.paths[FINDINGS])}, {FINDINGS: before.files[FINDINGS]}
        return {}, {}

    def add(
        self,
        stage: str,
        settings: Settings,
        *,
        slot: str | None = None,
        inputs: Mapping[str, Ref] | None = None,
        files: Mapping[str, Path] | None = None,
        modules: Iterable[str] = (),
        extras: Mapping[str, str] | None = None,
        findings: Ref | None = None,
    ) -> Job:
        """Adds one job of `stage` to the graph, and returns it.

        slot: a name that tells the job from the stage's other jobs and survives a change of key. The terminal shows it.
        inputs: the outputs of other jobs that it reads, by the names that `Task.input` takes.
        files: the user's files that it reads, by names that don't depend on where they lie. Their bytes are in the key.
        modules: the modules that it imports dynamically, such as the model family's. Their code is in the key.
        extras: the optional dependency groups that it needs, each with the config key that makes it necessary.
        findings: a file that another job, a search, writes only if it finds something. The job gets it as
            `files[FINDINGS]`. Its bytes are in the key and the search's own key is not, so this job reruns only if
            the findings change. Until the search has run, the last run's findings are assumed: see `Plan.awaited`.
        """
        slot = slot or stage
        found, digests = self._findings(findings, stage, slot) if findings else ({}, {})
        job = self.graph.add(
            stage,
            settings,
            inputs or {},
            {**(files or {}), **found},
            modules,
            self._compared(settings),
            digests,
            run=self.name,
            slot=f"{self.name} {slot}".lstrip(),
            extras=dict(extras or {}),
        )
        if findings and not job.kept:
            self.searches[job.key] = findings.key
        return job
