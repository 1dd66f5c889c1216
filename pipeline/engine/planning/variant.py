"""One run of a config: the config itself, an experiment, or the smoke test. A stage's `plan` is given one."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.config.base import Settings, flattened
from pipeline.config.experiments import BASE
from pipeline.config.keys import execution_values
from pipeline.config.loading import RawConfig
from pipeline.config.setup import read_setup
from pipeline.engine.planning.graph import Graph
from pipeline.store.jobs import Job, Ref
from pipeline.store.publishing import Part


class Variant:
    def __init__(
        self,
        graph: Graph,
        raw: RawConfig,
        name: str = "",
        base: "Variant | None" = None,
        changes: Mapping[str, Any] | None = None,
    ) -> None:
        """An experiment has a `name`, a `base` that it is compared with, and its own `changes` by dotted key."""
        self.graph = graph
        self.raw = raw
        self.name = name
        self.base = base
        self.changes = dict(changes or {})
        self.setup = read_setup(raw)
        self.config = self.setup.config
        self.results: dict[str, list[Part]] = {}
        """By the stage that publishes each."""
        self.runs = {BASE: self}
        """For a stage that compares: the runs to cover."""
        self.failures: dict[str, str] = {}
        """Those of them that have no results, and what became of each."""
        self.configfiles: list[str] = []
        self._jobs: dict[str, list[Job]] = {}

    def jobs(self, stage: str) -> list[Job]:
        """A stage is planned when it is first asked for."""
        if stage not in self._jobs:
            plan = self.graph.pipeline.stages[stage].plan
            self._jobs[stage] = plan(self) if plan else []
        return self._jobs[stage]

    def job(self, stage: str) -> Job | None:
        """Of a stage that has at most one."""
        return next(iter(self.jobs(stage)), None)

    @cached_property
    def values(self) -> dict[str, Any]:
        """The resolved config, by dotted key."""
        return flattened(self.config.dump(without={"experiments", "sweep"}))

    @property
    def training(self) -> dict[str, Job]:
        """The training jobs, in order."""
        names = [name for name, stage in self.graph.pipeline.stages.items() if stage.trains]
        return {name: job for name in names if (job := self.job(name))}

    def plan(self) -> None:
        """Every stage but those that compare, which need all runs first."""
        for stage in self.graph.pipeline.stages.values():
            if not stage.compares and (parts := self.parts(stage.name)):
                self.results[stage.name] = parts

    def parts(self, stage: str) -> list[Part]:
        result = self.graph.pipeline.stages[stage].publishes
        jobs = self.jobs(stage)
        if result is None or not jobs:
            return []
        return result.parts(self) if result.parts else [Part(job.entry_name) for job in jobs]

    def _compared(self, settings: Settings) -> dict[str, Any]:
        """Without these in its key, an experiment with another device would be shown the base's run."""
        if self.base is None:
            return {}
        values = execution_values(settings)
        return {key: values[key] for key in values if key in self.changes and values[key] != self.base.values[key]}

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
    ) -> Job:
        """`files` are the user's. `modules` are those that the stage imports by name, such as the family's."""
        slot = " ".join(filter(None, (self.name, slot or stage)))
        declaration = self.graph.pipeline.stages[stage]
        further = {"run": self.name, "slot": slot, "extras": dict(extras or {})}
        return self.graph.add(
            declaration, settings, inputs or {}, files or {}, modules, self._compared(settings), **further
        )
