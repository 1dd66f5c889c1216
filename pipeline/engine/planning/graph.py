"""The graph of jobs, and the hashes that identify them in the store.

A job's key is the hash of its settings, files, inputs and code. Its recipe leaves out the code and the side edges, so
`keep:` can match a stored job by it after the code has changed.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pipeline.config.base import Settings
from pipeline.config.keys import keyed_values, split_values
from pipeline.errors import UserError
from pipeline.store.code import ROOT, CodeIndex, is_installed, root_of
from pipeline.store.hashing import HashCache, hash_value
from pipeline.store.jobs import KEY_LENGTH, STORE, Job, Ref, portable
from pipeline.store.publishing import published
from pipeline.version import VERSION

T = TypeVar("T")
FINDINGS = "findings"
"""The name, among a job's files, of what a search found for it. `Variant.add` explains it."""
SettingsUpgrade = Callable[[Job, Job], dict[str, Any]]
"""Given a stored job of any release and a planned job, returns the stored job's settings in today's form."""


@dataclass(frozen=True)
class JobType:
    """The part of a stage's declaration that decides its jobs' keys. `Stage` describes the fields."""

    module: str
    settings: type[Settings]
    reads: tuple[str, ...]
    side_edges: tuple[str, ...]
    compares: bool


def main_inputs(job_inputs: Mapping[str, Ref], side_edges: tuple[str, ...]) -> dict[str, Ref]:
    return {name: ref for name, ref in job_inputs.items() if name.partition("/")[0] not in side_edges}


def _search_path(modules: Iterable[str]) -> list[str]:
    """The folders from which the user's own modules are imported."""
    roots = {root_of(module) for module in modules}
    return sorted(portable(root) for root in roots if root and root != ROOT and not is_installed(root))


class Graph:
    """The jobs of all variants. Jobs with the same key are one job, so experiments share their common stages."""

    def __init__(
        self,
        job_types: Mapping[str, JobType],
        upgrade_settings: SettingsUpgrade,
        hashes: HashCache,
        code: CodeIndex,
        kept_keys: Mapping[str, str],
    ) -> None:
        """`kept_keys` maps a planned job's recipe to the key of the stored job that `keep:` uses in its place."""
        self.job_types = job_types
        self.upgrade_settings = upgrade_settings
        self.hashes = hashes
        self.code = code
        self.jobs: dict[str, Job] = {}
        """By key. Each job follows its inputs."""
        self.notices: list[str] = []
        """Warnings for the user, which a stage's `plan` may add to."""
        self._kept_keys = kept_keys
        self._cache: dict[Hashable, Any] = {}

    def once(self, name: Hashable, make: Callable[[], T]) -> T:
        """Caches `make()` under `name`, for work that many variants would repeat, such as listing a folder."""
        if name not in self._cache:
            self._cache[name] = make()
        return self._cache[name]

    def _refuse_published_file(self, path: Path) -> None:
        """A published result cannot be an input, as the run replaces it. The user's own files in `results/` can."""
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
        stage: str,
        settings: Settings,
        inputs: Mapping[str, Ref],
        files: Mapping[str, Path],
        modules: Iterable[str],
        compared: Mapping[str, Any],
        known_digests: Mapping[str, str],
        **unkeyed_fields: Any,
    ) -> Job:
        """Computes a job's key and adds the job. Stages call this through `Variant.add`, which explains the rest."""
        job_type = self.job_types[stage]
        undeclared = {ref.stage for ref in inputs.values()} - set(job_type.reads)
        assert job_type.compares or not undeclared, f"{stage} doesn't declare that it reads {undeclared}"
        if files:
            self._refuse_published_file(next(iter(files.values())))
        modules = list(dict.fromkeys([job_type.module, *modules]))
        code = self.code.hashes(modules)
        digests = {name: known_digests.get(name) or self.hashes.hash(path) for name, path in files.items()}
        keyed = keyed_values(settings) | ({"compared": dict(compared)} if compared else {})
        input_keys = [(name, ref.key, ref.part) for name, ref in inputs.items()]
        input_recipes = [
            (name, self.jobs[ref.key].recipe, ref.part)
            for name, ref in main_inputs(inputs, job_type.side_edges).items()
        ]
        resolved, options = split_values(settings)
        job = Job(
            stage=stage,
            key=hash_value([stage, keyed, digests, input_keys, code])[:KEY_LENGTH],
            recipe=hash_value([stage, keyed, digests, input_recipes])[:KEY_LENGTH],
            settings=resolved,
            options=options,
            code=code,
            files=digests,
            paths={name: str(path) for name, path in files.items()},
            inputs=dict(inputs),
            keyed=keyed,
            modules=modules,
            search_path=self.once(tuple(modules), lambda: _search_path(modules)),
            reads_manifests=job_type.compares,
            version=VERSION,
            **unkeyed_fields,
        )
        if self._kept_keys.get(job.recipe, job.key) != job.key:
            kept_inputs = {name: ref for name, ref in inputs.items() if self.jobs[ref.key].recipe in self._kept_keys}
            job = replace(job, key=self._kept_keys[job.recipe], kept=True, inputs=kept_inputs)
        return self.jobs.setdefault(job.key, job)

    def ancestors(self, keys: Iterable[str]) -> dict[str, Job]:
        """The jobs with these keys and all jobs upstream of them, by key."""
        found: dict[str, Job] = {}
        pending = list(keys)
        while pending:
            key = pending.pop()
            if key not in found:
                found[key] = self.jobs[key]
                pending += [ref.key for ref in found[key].inputs.values()]
        return found
