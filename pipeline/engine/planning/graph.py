"""The keyed jobs of a config."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pipeline.config.base import Settings
from pipeline.config.keys import keyed_values, split_values
from pipeline.engine.planning.declarations import Pipeline, Stage
from pipeline.errors import UserError
from pipeline.store.code import ROOT, CodeIndex, is_installed, root_of
from pipeline.store.hashing import HashCache, hash_value
from pipeline.store.jobs import KEY_LENGTH, STORE, Job, Ref
from pipeline.store.publishing import published
from pipeline.version import VERSION

T = TypeVar("T")


def portable(path: Path) -> str:
    """Relative to the working directory if it lies there, so that the folder can move."""
    path = path.absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def main_inputs(stage: Stage, inputs: Mapping[str, Ref]) -> dict[str, Ref]:
    return {name: ref for name, ref in inputs.items() if name.partition("/")[0] not in stage.side_edges}


def _search_path(modules: Iterable[str]) -> list[str]:
    roots = {root_of(module) for module in modules}
    return sorted(portable(root) for root in roots if root and root != ROOT and not is_installed(root))


class Graph:
    """Jobs by key, each after its inputs. Equal jobs are one job, whichever variant asks for them."""

    def __init__(self, pipeline: Pipeline, hashes: HashCache, code: CodeIndex, kept_keys: Mapping[str, str]) -> None:
        """`kept_keys` has, by recipe, the keys of stored jobs that stand in for planned ones."""
        self.pipeline = pipeline
        self.hashes = hashes
        self.code = code
        self.jobs: dict[str, Job] = {}
        self.notices: list[str] = []
        self._kept_keys = kept_keys
        self._shared: dict[Hashable, Any] = {}

    def once(self, name: Hashable, make: Callable[[], T]) -> T:
        """For work that many variants would repeat, such as listing a folder."""
        if name not in self._shared:
            self._shared[name] = make()
        return self._shared[name]

    def _refuse_results(self, path: Path) -> None:
        """A file of the user's own may lie under `results/`."""
        results = STORE.parent.resolve()
        if not path.resolve().is_relative_to(results):
            return
        ours = self.once("published", lambda: {name for one in published(STORE).values() for name in one["files"]})
        if path.resolve().relative_to(results).as_posix() in ours:
            raise UserError(
                f"{path.parent}: is among the results that this run replaces, so it cannot be an input too. "
                f"Copy it first (cp -r {path.parent} start), and name the copy."
            )

    def add(
        self,
        stage: Stage,
        settings: Settings,
        inputs: Mapping[str, Ref],
        files: Mapping[str, Path],
        modules: Iterable[str],
        compared: Mapping[str, Any],
        **further: Any,
    ) -> Job:
        """`further` are fields of the job that its key leaves out."""
        undeclared = {ref.stage for ref in inputs.values()} - set(stage.reads)
        assert stage.compares or not undeclared, f"{stage.name} doesn't declare that it reads {undeclared}"
        if files:
            self._refuse_results(next(iter(files.values())))
        modules = list(dict.fromkeys([self.pipeline.modules[stage.name], *modules]))
        code = self.code.hashes(modules)
        digests = {name: self.hashes.hash(path) for name, path in files.items()}
        keyed = keyed_values(settings) | ({"compared": dict(compared)} if compared else {})
        keys = [(name, ref.key, ref.part) for name, ref in inputs.items()]
        recipes = [(name, self.jobs[ref.key].recipe, ref.part) for name, ref in main_inputs(stage, inputs).items()]
        resolved, options = split_values(settings)
        job = Job(
            stage=stage.name,
            key=hash_value([stage.name, keyed, digests, keys, code])[:KEY_LENGTH],
            recipe=hash_value([stage.name, keyed, digests, recipes])[:KEY_LENGTH],
            settings=resolved,
            options=options,
            code=code,
            files=digests,
            paths={name: str(path) for name, path in files.items()},
            inputs=dict(inputs),
            keyed=keyed,
            modules=modules,
            search_path=self.once(tuple(modules), lambda: _search_path(modules)),
            reads_manifests=stage.compares,
            version=VERSION,
            **further,
        )
        if self._kept_keys.get(job.recipe, job.key) != job.key:
            kept_inputs = {name: ref for name, ref in inputs.items() if self.jobs[ref.key].recipe in self._kept_keys}
            job = replace(job, key=self._kept_keys[job.recipe], kept=True, inputs=kept_inputs)
        return self.jobs.setdefault(job.key, job)

    def ancestors(self, keys: Iterable[str]) -> dict[str, Job]:
        """These jobs and all that they are made from."""
        found: dict[str, Job] = {}
        pending = list(keys)
        while pending:
            key = pending.pop()
            if key not in found:
                found[key] = self.jobs[key]
                pending += [ref.key for ref in found[key].inputs.values()]
        return found
