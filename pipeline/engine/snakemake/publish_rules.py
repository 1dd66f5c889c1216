"""The functions that `rules/publish.smk` calls.

Each result has two rules. Snakemake deletes a job's outputs before the job starts, so `publish_NAME_aside` first saves
the user's edits and added files. Then `publish_NAME` copies the result from the store.
"""

import os
import re
import shlex
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from snakemake.io import ancient

from pipeline.engine.planning.results import Target, targets
from pipeline.engine.snakemake.adapter import (
    SnakemakeAdapter,
    ancient_if_newer,
    fail,
    mtime_of,
    plain_errors,
    request_file,
)
from pipeline.store.atomic import remove, write_json
from pipeline.store.entries import Entry
from pipeline.store.jobs import SCRATCH, STORE
from pipeline.store.publishing import Publication, published


class ResultRule:
    """The inputs, outputs and commands of the two rules that publish one target."""

    def __init__(
        self, adapter: SnakemakeAdapter, target: Target, name: str, records: Callable[[], dict[str, Any]]
    ) -> None:
        self.name = name
        self.target = target
        self.setup = adapter.setups[target.prefix]
        self.folders = target.folders(self.setup)
        self.manifest = target.path(target.manifest)
        self.log = str(SCRATCH / "logs" / f"{name}.log")
        self.aside = str(SCRATCH / "aside" / name)
        """The output of the `_aside` rule."""
        self.aside_log = str(SCRATCH / "logs" / f"{name}_aside.log")
        self._adapter = adapter
        self._records = records
        self._requests: dict[tuple[str, ...], tuple[str, bool]] = {}

    def files(self, report: Callable[..., Any]) -> list[Any]:
        """The output files. Those with a caption are wrapped in Snakemake's `report()`."""
        files = self.target.files(self.setup)
        return [report(file, **options) if (options := self.target.caption(file)) else file for file in files]

    @property
    def _date(self) -> float:
        """The date of the oldest output, which is what Snakemake compares with the inputs' dates."""
        dates = [mtime_of(f"{folder}/.snakemake_timestamp") or mtime_of(folder) for folder in self.folders]
        return min(filter(None, [*dates, *map(mtime_of, self.target.files(self.setup))]), default=0)

    @property
    def _publication(self) -> Publication:
        self._adapter.await_sources()
        if self.target.name not in self._adapter.plan.publications:
            fail(f"{self.target.path('')} {self.target.result.needs}")
        return self._adapter.plan.publications[self.target.name]

    @property
    def _checkpoints(self) -> list[str]:
        """The outputs of the checkpoint `replan` that this result waits for."""
        keys = [part.key for part in self._publication.parts]
        plan = self._adapter.plan
        return self._adapter.replanning.outputs_for(plan, plan.variants[self.target.prefix], keys)

    def _decision(self) -> tuple[str, bool]:
        """The request file, and whether the result is current. It is decided anew only after such a checkpoint."""
        checkpoints = tuple(self._checkpoints)
        if checkpoints not in self._requests:
            unfinished = any(part.key in self._adapter.plan.pending for part in self._publication.parts)
            is_current = not unfinished and self._publication.is_current(STORE, self._records())
            self._requests[checkpoints] = (self._write_request(is_current=is_current), is_current)
        return self._requests[checkpoints]

    def _write_request(self, *, is_current: bool) -> str:
        publication = self._publication
        jobs = self._adapter.plan.graph.ancestors(part.key for part in publication.parts).values()
        content = {
            "publication": asdict(publication),
            "folders": self.folders,
            "slots": {job.slot: job.key for job in jobs},
        }
        with plain_errors():
            path = request_file(content)
            if self._adapter.placement.executes:
                remove(Path(self.aside))  # A killed run may have left it.
            if is_current:
                return ancient(str(path))
            # Snakemake runs a job for an input that has new content and is newer than its oldest output.
            write_json(path, content | {"asked": time.time_ns()})
            if mtime_of(path) <= self._date:
                os.utime(path, (self._date + 1, self._date + 1))
        return str(path)

    def _inputs(self, paths: list[Any]) -> list[str]:
        _, is_current = self._decision()
        return ancient_if_newer(self._date if is_current else float("inf"), paths)

    def request(self, wildcards: Any) -> str:
        self._adapter.asked_results[self.target.name] = self.target
        request, _ = self._decision()
        return request

    def stored(self, wildcards: Any) -> list[str]:
        """The `done` files of the jobs whose outputs are published."""
        parts = [part for part in self._publication.parts if part.key not in self._adapter.plan.pruned]
        return [*self._inputs([Entry(STORE / part.entry).done for part in parts]), *self._checkpoints]

    def made_from(self, wildcards: Any) -> list[str]:
        """The manifests of the upstream results, which are published first."""
        self._adapter.await_sources()
        earlier = self._adapter.plan.publications.made_from.get(self.target.name, [])
        return self._inputs([target.path(target.manifest) for target in earlier])

    def just_before(self, wildcards: Any) -> list[str]:
        """The inputs of the `_aside` rule, which waits for the same jobs but must not rerun because of their dates."""
        return [ancient(str(path)) for path in [*self.stored(wildcards), *self.made_from(wildcards)]]

    def command(self, wildcards: Any, threads: int) -> str:
        invocation = self._adapter.invocation_file
        python = self._adapter.python("")
        request, _ = self._decision()
        return f"{python} pipeline.engine.jobs.publish {request} --invocation {invocation}"

    def aside_command(self, wildcards: Any, threads: int) -> str:
        """In a first run there is nothing to save. The shell checks that, which is faster than starting Python."""
        paths = [self.manifest, *self.folders, *self.target.files(self.setup)]
        nothing_there = " && ".join(f"test ! -e {shlex.quote(path)}" for path in paths)
        return f"if {nothing_there}; then exit; fi; {self.command(wildcards, threads)}"


class PublishRules:
    """The rules of all targets, and the functions of the rules `publish_file` and `publish_nothing`."""

    def __init__(self, adapter: SnakemakeAdapter) -> None:
        self.results: list[ResultRule] = []
        self._adapter = adapter
        self._refusals: dict[str, str] = {}
        taken: Counter[str] = Counter()
        records = cache(lambda: published(STORE))
        for prefix, setup in adapter.setups.items():
            for target in targets(adapter.pipeline, prefix):
                name = "publish_" + re.sub(r"\W", "_", target.name)
                # Experiments whose names differ only in punctuation are told apart by a number.
                rule = ResultRule(adapter, target, f"{name}_{taken[name]}" if taken[name] else name, records)
                taken[name] += 1
                self.results.append(rule)
                self._refusals |= {target.path(file): needs for file, needs in target.result.lacks(setup).items()}
                if not target.stage.compares and target.path("") not in rule.folders:
                    self._refusals[target.path("")] = (
                        f"has no rule of its own. Name a file in it, such as {rule.manifest}"
                    )
        self._with_further_files = {rule: pattern for rule in self.results if (pattern := self._further_files(rule))}

    @staticmethod
    def _further_files(rule: ResultRule) -> str | None:
        pattern = rule.target.result.further_files
        return pattern and re.escape(rule.target.path("") + "/") + f"(?:{pattern})"

    @property
    def further_files(self) -> str:
        """A regular expression for the published files whose names depend on the data."""
        return "|".join(self._with_further_files.values())

    def _owner(self, path: str) -> ResultRule:
        return next(rule for rule, pattern in self._with_further_files.items() if re.fullmatch(pattern, path))

    def manifest_of_file(self, wildcards: Any) -> list[str]:
        return [self._owner(wildcards.path).manifest, *self._adapter.await_sources()]

    def command_for_file(self, wildcards: Any, threads: int) -> str:
        return self._owner(wildcards.path).command(wildcards, threads)

    @property
    def refused(self) -> str:
        """A regular expression for the paths that a user might ask for, but that this config doesn't produce."""
        return "|".join(map(re.escape, self._refusals))

    def refuse(self, wildcards: Any) -> list[str]:
        fail(f"{wildcards.path} {self._refusals[wildcards.path]}")
