"""Works out what a config publishes under `results/`: the paths that are targets, and the stored files behind them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from pipeline.config.experiments import BASE
from pipeline.config.setup import Setup
from pipeline.engine.planning.declarations import Pipeline, Result, Stage
from pipeline.engine.planning.variant import Variant
from pipeline.store.entries import Entry
from pipeline.store.jobs import STORE
from pipeline.store.publishing import Part, Publication, record_name

SMOKE = "smoke/"
EXPERIMENTS = "experiments/"


def experiment_prefix(name: str) -> str:
    return f"{EXPERIMENTS}{name}/"


@dataclass(frozen=True)
class Target:
    """One stage's result in one variant. Its paths follow from the config alone, before any job is planned."""

    prefix: str
    """The variant's folder below `results/`: "", "smoke/" or "experiments/NAME/"."""
    stage: Stage
    result: Result

    @property
    def name(self) -> str:
        return self.prefix + self.result.name

    @property
    def folder(self) -> str:
        """Below `results/`."""
        return (self.prefix or ".") if self.stage.compares else self.name

    @property
    def manifest(self) -> str:
        return f".{self.result.name}.manifest.json" if self.stage.compares else "manifest.json"

    def path(self, name: str) -> str:
        return str(STORE.parent / self.folder / name)

    def _names(self, setup: Setup) -> list[str]:
        return list(self.result.files(setup) if callable(self.result.files) else self.result.files)

    def folders(self, setup: Setup) -> list[str]:
        return [self.path(name) for name in self._names(setup) if name.endswith("/")]

    def files(self, setup: Setup) -> list[str]:
        return [self.path(name) for name in [*self._names(setup), self.manifest] if not name.endswith("/")]

    def caption(self, file: str) -> dict[str, object]:
        """The options of Snakemake's `report()` for a file, if it belongs there."""
        name = PurePosixPath(file).name
        if name not in self.result.captions:
            return {}
        category, caption = self.result.captions[name]
        labels = {"run": PurePosixPath(self.prefix).name or BASE, "result": self.result.name, "file": name}
        return {"caption": f"captions/{caption}.rst", "category": category, "labels": labels}


def targets(pipeline: Pipeline, prefix: str) -> Iterator[Target]:
    for stage in pipeline.stages.values():
        result = stage.publishes
        if result and (not prefix or result.per_experiment or (stage.compares and prefix == SMOKE)):
            yield Target(prefix, stage, result)


def published_parts(stage: Stage, variant: Variant) -> list[Part]:
    """Plans the stage's jobs, and returns the stored files that it publishes."""
    jobs = variant.jobs(stage.name)
    if stage.publishes is None or not jobs:
        return []
    if stage.publishes.parts:
        return stage.publishes.parts(variant)
    return [Part(job.entry_name) for job in jobs]


class Publications(dict[str, Publication]):
    """What to publish for each target that has jobs, by the target's name."""

    def __init__(self, pipeline: Pipeline, variants: Mapping[str, Variant], configfiles: Sequence[str]) -> None:
        self._variants = variants
        self._configfiles = list(configfiles)
        self._graph = variants[""].graph
        self._targets = {prefix: list(targets(pipeline, prefix)) for prefix in variants}
        self._lineage: dict[str, set[str]] = {}
        self.made_from: dict[str, list[Target]] = {}
        """For each target, the upstream targets that are published before it."""
        everything = [target for own in self._targets.values() for target in own]
        for target in sorted(everything, key=lambda target: target.stage.compares):
            self._add(target)
        for target in everything:
            if target.name in self:
                self[target.name] = replace(self[target.name], expects=self._expected(target))

    def _add(self, target: Target) -> None:
        variant = self._variants[target.prefix]
        parts = published_parts(target.stage, variant)
        if not parts:
            return
        jobs = self._graph.ancestors(part.key for part in parts)
        stale_code = (job.changed_code(Entry.of(STORE, job).manifest()["code"]) for job in jobs.values() if job.kept)
        kept = sorted({name for names in stale_code for name in names})
        # Under a sweep the base is no run. Its model is there only if it was asked for by name.
        beside_sweep = not target.prefix and target.result.per_experiment and variant.config.sweep
        self._lineage[target.name] = set(jobs)
        self.made_from[target.name] = self._sources_of(target, variant)
        self[target.name] = Publication(
            target.folder,
            parts,
            target.manifest,
            notes={"kept_despite_changes_in": kept} if kept else {},
            configfiles=[] if target.prefix == SMOKE else self._configfiles,
            marks=["beside a sweep"] if beside_sweep else [],
        )

    def _covered(self, target: Target, variant: Variant) -> Iterator[list[Target]]:
        """The targets of each variant that `target` covers: all compared runs for the report, else its own variant."""
        runs = list(variant.runs.values()) if target.stage.compares else [variant]
        return (self._targets[prefix] for prefix, run in self._variants.items() if run in runs)

    def _sources_of(self, target: Target, variant: Variant) -> list[Target]:
        """The targets that are directly upstream of `target`."""

        def is_made_from(later: Target, earlier: Target) -> bool:
            return later != earlier and {part.key for part in self[earlier.name].parts} <= self._lineage[later.name]

        nearest = []
        for own in self._covered(target, variant):
            sources = [other for other in own if other.name in self and is_made_from(target, other)]
            nearest += [one for one in sources if not any(is_made_from(other, one) for other in sources)]
        return nearest

    def _expected(self, target: Target) -> dict[str, list[str]]:
        """Its `Publication.expects`: the other results that publishing it removes if they are not as planned."""
        own = self._targets[target.prefix]
        expected: dict[str, list[str]] = {}
        is_final = target.stage.compares and not target.prefix
        checked = [other for other in own if other.result.on_request and target in self.made_from.get(other.name, [])]
        if target.result.concludes:
            checked += [other for other in own if other.name not in self]
        if self._variants[""].config.sweep and (is_final or target.prefix.startswith(EXPERIMENTS)):
            checked += [other for other in self._targets[""] if not other.stage.compares]
        if is_final:
            expected[record_name(EXPERIMENTS + "*", "*")] = []
            checked += [
                other for prefix, theirs in self._targets.items() if prefix.startswith(EXPERIMENTS) for other in theirs
            ]
        for other in checked:
            expected[record_name(other.folder, other.manifest)] = (
                self[other.name].identity if other.name in self else []
            )
        return expected
