"""Plans the jobs of a config, and compares them with the store to find those that must run. It writes no results."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from pipeline.config.experiments import BASE, expand, smoke
from pipeline.config.keys import unused_keys
from pipeline.config.loading import RawConfig
from pipeline.engine.planning import keeping
from pipeline.engine.planning.declarations import Pipeline
from pipeline.engine.planning.graph import Graph
from pipeline.engine.planning.results import SMOKE, Publications, experiment_prefix, published_parts
from pipeline.engine.planning.variant import PlannedResult, Variant
from pipeline.errors import UserError
from pipeline.store.code import CodeIndex
from pipeline.store.entries import Entry
from pipeline.store.hashing import HashCache
from pipeline.store.jobs import SCRATCH, STORE, Job
from pipeline.store.opened_files import changed_files
from pipeline.store.runs import continued_id


@contextmanager
def in_experiment(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"in the experiment {name}: {error}") from None


class Plan:
    """The jobs of the main config, of its experiments and of its smoke test, and what each of them publishes."""

    def __init__(self, pipeline: Pipeline, raw: RawConfig, configfiles: Sequence[str] = ()) -> None:
        self.pipeline = pipeline
        hashes = HashCache(SCRATCH)
        code = CodeIndex()
        new_graph = partial(Graph, pipeline.job_types, pipeline.upgrade_settings, hashes, code)
        self._plan_variants(new_graph({}), raw)
        self.config = self.main.config
        if self.config.keep:
            kept_keys: dict[str, str] = {}
            applied = 0
            notices = self._keep(self.config.keep, kept_keys)
            # Keeping a job changes the keys downstream of it, and can reveal further matches. Plan until none is new.
            while len(kept_keys) > applied:
                applied = len(kept_keys)
                self._plan_variants(new_graph(dict(kept_keys)), raw)
                notices = self._keep(self.config.keep, kept_keys)
            self.graph.notices += notices
        hashes.save()
        code.save()
        self.pending: set[str] = set()
        """The keys of the jobs that have to run."""
        self.pruned: set[str] = set()
        """The keys of the jobs whose files were pruned, and which no pending job reads."""
        self.compare_with_store()
        self._find_checkpoints()
        self.publications = Publications(pipeline, self.variants, configfiles)

    def _plan_variants(self, graph: Graph, raw: RawConfig) -> None:
        self.graph = graph
        planners = self.pipeline.planners
        self.main = Variant(graph, planners, raw)
        self.variants = {"": self.main}
        """By the folder below `results/` that each is published in."""
        self._plan_results(self.main)
        self.runs = {} if self.main.config.sweep else {BASE: self.main}
        """The variants that the report compares, by name. With a sweep, the main config is not one of them."""
        for experiment in expand(raw):
            with in_experiment(experiment.name):
                variant = Variant(graph, planners, experiment.raw, experiment.name, self.main, experiment.changes)
                self._plan_results(variant)
            self.runs[experiment.name] = variant
            self.variants[experiment_prefix(experiment.name)] = variant
        self.main.runs = self.runs
        for stage in planners:
            self.main.jobs(stage)
        # A job that several variants share has the slot of the first.
        self._slot_keys = {job.slot: key for key, job in graph.jobs.items()}
        self.variants[SMOKE] = Variant(graph, planners, smoke(raw), SMOKE.rstrip("/"))
        self._plan_results(self.variants[SMOKE])
        for stage in planners:
            self.variants[SMOKE].jobs(stage)

    def _plan_results(self, variant: Variant) -> None:
        """Plans every stage except the report, which needs all variants to be planned first."""
        for stage in self.pipeline.stages.values():
            if stage.compares:
                continue
            parts = published_parts(stage, variant)
            if parts and (result := stage.publishes):
                variant.results[stage.name] = PlannedResult(result.name, result.concludes, parts)

    def _kept_training(self, variant: Variant) -> list[Job]:
        names = [name for name, stage in self.pipeline.stages.items() if stage.trains]
        wanted = names[: names.index(self.config.keep) + 1] if self.config.keep else []
        return [job for name, job in variant.training.items() if name in wanted]

    def _keep(self, stage: str, kept_keys: dict[str, str]) -> list[str]:
        """Adds the stored jobs that `keep: stage` retains to `kept_keys`. Returns a notice for each missing model."""
        variants = dict.fromkeys([self.main, *self.runs.values()])
        if not any(stage in variant.training for variant in variants):
            raise UserError(f"keep: this config has no {stage} stage")
        notices = []
        for variant in variants:
            training = self._kept_training(variant)
            found = keeping.keep(self.graph, training, kept_keys)
            if training and found is not training[-1] and not training[-1].kept and variant in self.runs.values():
                notices.append(
                    f"keep: no stored {training[-1].slot} model has these settings and data, so it is trained"
                )
        return notices

    def _find_checkpoints(self) -> None:
        for variant in dict.fromkeys([self.main, *self.runs.values()]):
            for job in variant.training.values():
                if job.key in self.pending:
                    earlier = keeping.unfinished_match(self.graph, job, any_code=job in self._kept_training(variant))
                    self.graph.jobs[job.key] = replace(job, resumes=earlier)

    def _is_outdated(self, job: Job, outdated: set[str]) -> bool:
        """Whether a job must run, given the keys of the upstream jobs that must.

        A finished job is also compared by its inputs' bytes, since a repeated download or GPU run has the same key as
        before but may give different bytes.
        """
        entry = Entry.of(STORE, job)
        if not entry.manifest_file.exists() or not (entry.done.exists() or entry.freed):
            return True
        if job.kept:
            return False
        manifest = entry.manifest()
        if manifest["code"] != job.code or changed_files(manifest.get("opened", {}), self.graph.hashes):
            return True
        return any(
            ref.key in outdated or Entry.of(STORE, ref).digest(ref.part) != manifest["inputs"][name]["sha256"]
            for name, ref in job.inputs.items()
        )

    def compare_with_store(self) -> None:
        jobs = self.graph.jobs
        self.pending = set()
        for job in jobs.values():
            if self._is_outdated(job, self.pending):
                self.pending.add(job.key)
        # A pruned job runs again only for a job that has to read its files.
        freed = {key for key, job in jobs.items() if Entry.of(STORE, job).freed}
        for job in reversed(jobs.values()):
            if job.key in self.pending and not job.reads_manifests:
                self.pending |= {ref.key for ref in job.inputs.values()} & freed
        self.pruned = freed - self.pending

    def _downstream(self, keys: frozenset[str]) -> set[str]:
        """These keys, and those of all jobs that are made from them."""
        found = set(keys)
        for job in self.graph.jobs.values():
            if any(ref.key in found for ref in job.inputs.values()):
                found.add(job.key)
        return found

    def awaited(self, variant: Variant, keys: Iterable[str]) -> list[tuple[str, ...]]:
        """The keys of the pending searches on whose findings these jobs depend, grouped by run.

        Until those have run, the jobs' keys rest on assumed findings. Run the searches first, and then plan again.
        """
        jobs = [self.graph.jobs[key] for key in keys]
        runs = variant.runs.values() if any(job.reads_manifests for job in jobs) else [variant]
        groups = []
        for run in runs:
            searches = {reader: search for reader, search in run.searches.items() if search in self.pending}
            if not searches:
                continue
            readers = frozenset(searches)
            assumed = self.graph.once(("downstream", readers), partial(self._downstream, readers))
            if any(job.key in assumed for job in jobs):
                groups.append(tuple(searches.values()))
        return list(dict.fromkeys(groups))

    @property
    def slots(self) -> dict[str, Job]:
        """The jobs of the main config and its experiments, by `Job.slot`."""
        return {slot: self.graph.jobs[key] for slot, key in self._slot_keys.items()}

    def variant_of(self, job: Job) -> Variant:
        return self.variants.get(experiment_prefix(job.run)) or self.variants[SMOKE if job.run else ""]

    def check(self, job: Job) -> None:
        self.pipeline.stages[job.stage].check(self.variant_of(job), job)

    def warnings(self) -> list[str]:
        """Warnings about settings that are probably mistakes. Earlier releases accepted them, so they still run."""
        unused: dict[str, str] = {}
        used = set()  # A key of the main config is fine if any one experiment uses it.
        for variant in self.runs.values():
            conditions = dict(unused_keys(variant.config))
            for key in variant.raw.given_keys:
                where = f"{variant.raw.place(key)}: {key}"
                if key in conditions:
                    unused[where] = conditions[key]
                else:
                    used.add(where)
        warnings = [f"warning: {where} does nothing {when}" for where, when in unused.items() if where not in used]
        warnings += [f"warning: {text}" for variant in self.runs.values() for text in variant.config.warnings()]
        if any("seed" in run.changes and any(map(continued_id, run.training.values())) for run in self.runs.values()):
            warnings.append(
                "warning: a continued run has the weights and the data order of the stored one, so its seed changes "
                "only dropout and sampling. The spread over such seeds understates the noise."
            )
        first_with: dict[tuple[str, ...], str] = {}
        for name, variant in self.runs.items():
            keys = tuple(part.key for result in variant.results.values() for part in result.parts)
            first = first_with.setdefault(keys, name)
            if first != name:
                warnings.append(
                    f"warning: the runs {first} and {name} are identical, as the settings that differ have no effect"
                )
        return warnings
