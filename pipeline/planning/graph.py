"""The graph of keyed jobs that a plan is built in."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.planning.code import CodeIndex
from pipeline.store.hashing import HashCache, hash_value
from pipeline.store.jobs import KEY_LENGTH, Job, Ref


class Graph:
    """Jobs by key, each after its inputs. Equal jobs are one job, whichever variant asks for them."""

    def __init__(self, store: Path) -> None:
        self.store = store
        self.hashes = HashCache(store)
        self.code = CodeIndex(store)
        self.jobs: dict[str, Job] = {}
        self.slots: dict[str, Job] = {}
        """Jobs by their place in the workflow, such as `pretrain`, which outlasts a change of key."""
        self.pins: dict[str, str] = {}
        """Recipe to the key of a stored job of older code that stands in for it."""
        self.waits: dict[str, list[Job]] = {}
        """Job key to jobs that should come first although they are no inputs."""
        self.costs: dict[str, Any] = {}
        """Job key to the model and the stage's settings, for estimating what a job needs."""
        self.notices: list[str] = []

    def add(
        self,
        stage: str,
        slot: str,
        settings: dict[str, Any],
        *,
        inputs: Mapping[str, Ref] | None = None,
        files: Mapping[str, Path] | None = None,
        members: Iterable[str] = (),
        options: dict[str, Any] | None = None,
        reads_manifests: bool = False,
    ) -> Job:
        """`members` are the modules of registry members, which a stage imports by name."""
        inputs, files = dict(inputs or {}), files or {}
        first = next(iter(files.values()), None)
        if first and first.resolve().is_relative_to(self.store.parent.resolve()):
            raise UserError(
                f"{first.parent}: is among the results that this run replaces, so it cannot be an input too. "
                f"Copy it first (cp -r {first.parent} start), and name the copy."
            )
        digests = {name: self.hashes.hash(path) for name, path in files.items()}
        code = self.code.hashes([f"pipeline.stages.{stage}", *members])
        keys = [(name, ref.key, ref.part) for name, ref in inputs.items()]
        recipes = [(name, self.jobs[ref.key].recipe, ref.part) for name, ref in inputs.items()]
        recipe = hash_value([stage, settings, digests, recipes])[:KEY_LENGTH]
        key = self.pins.get(recipe) or hash_value([stage, settings, digests, keys, code])[:KEY_LENGTH]
        paths = {name: str(path) for name, path in files.items()}
        job = Job(stage, key, recipe, settings, code, digests, inputs, paths, options or {}, reads_manifests)
        self.slots[slot] = self.jobs.setdefault(key, job)
        return self.jobs[key]

    def ancestors(self, job: Job) -> dict[str, Job]:
        """The job and all that it is made from."""
        found, pending = {}, [job]
        while pending:
            job = pending.pop()
            if job.key not in found:
                found[job.key] = job
                pending += [self.jobs[ref.key] for ref in job.inputs.values()]
        return found

    def save_caches(self) -> None:
        self.hashes.save()
        self.code.save()
