"""The plan of a working directory: the config's jobs, compared with what the store holds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pipeline.config.experiments import BASE, Experiment, expand
from pipeline.config.loading import RawConfig
from pipeline.config.training import STAGES
from pipeline.errors import UserError
from pipeline.planning.data import part_of
from pipeline.planning.graph import Graph
from pipeline.planning.reporting import plan_report
from pipeline.planning.variant import Variant, plan_variant
from pipeline.store.atomic import read_note, remove
from pipeline.store.entries import Entry
from pipeline.store.jobs import STORE, Job
from pipeline.store.publishing import Publication, published

EXPERIMENTS = "experiments"
MODEL_RESULTS = (*STAGES, "eval")
RESULTS = ("data", "start", "tokenizer", "tokens", "chats", "preferences", *MODEL_RESULTS)

_TWO_STEPS = {"steps": 2, "grad_accum": 1, "warmup": 0, "eval_tokens": 1024, "snapshots": [], "compile": False}
_TWO_STEPS |= {"must_improve": False}
_FEW_SCORES = {"max_documents": 2, "max_chats": 2, "max_tokens": 8, "models": [], "task_limit": 2}
SMOKE = dict.fromkeys(STAGES, _TWO_STEPS) | {"eval": _FEW_SCORES}


def _publication(prefix: str, name: str) -> Publication:
    if name == "report":
        return Publication(prefix or ".", [], ".report.manifest.json")
    return Publication(prefix + name, [])


class Plan:
    def __init__(self, raw: RawConfig, configfiles: Sequence[str] = (), store: Path = STORE) -> None:
        self.config, self.raw = raw.validate(), raw
        self.store, self._configfiles = store, list(configfiles)
        self.pending: set[str] = set()
        """The keys of the jobs that have to run."""
        self.resting: set[str] = set()
        """The keys of the jobs whose files were pruned and aren't needed."""
        self.graph = Graph(store)
        self.main = plan_variant(self.graph, raw)
        if self.config.keep and self._pin(self.config.keep):
            self.graph.jobs, self.graph.slots = {}, {}
            self.main = plan_variant(self.graph, raw)
        self.slots = dict(self.graph.slots)
        self.publications: dict[str, Publication] = {}
        self.before: dict[str, list[str]] = {}
        """Publishing a result also publishes these."""
        self._publish(self.main, "", RESULTS)
        self.runs = {} if self.config.sweep else {BASE: self.main}
        """What the report compares."""
        for experiment in expand(raw):
            self._add_experiment(experiment)
        self.publications["report"] = self.report(self.runs, {})
        self.before["report"] = ["eval" if name == BASE else f"{EXPERIMENTS}/{name}/eval" for name in self.runs]
        self.slots["report"] = self.graph.slots["report"]
        self._add_smoke()
        self.graph.save_caches()

    def _add_experiment(self, experiment: Experiment) -> None:
        name, known, self.graph.slots = experiment.name, set(self.graph.jobs), {}
        try:
            self.runs[name] = plan_variant(self.graph, experiment.raw, name, self.main)
        except UserError as error:
            raise UserError(f"in the experiment {name}: {error}") from None
        self.runs[name].changes = experiment.changes
        self.slots |= {f"{name} {slot}": job for slot, job in self.graph.slots.items() if job.key not in known}
        self._publish(self.runs[name], f"{EXPERIMENTS}/{name}/", MODEL_RESULTS)

    def _add_smoke(self) -> None:
        size = {"model": {"size": None}} if self.config.model.size == "auto" else {}
        raw = self.raw.merged(RawConfig(SMOKE | size, {}))
        self.smoke = plan_variant(self.graph, raw)
        self._publish(self.smoke, "smoke/", MODEL_RESULTS)
        report = plan_report(self.graph, raw, {BASE: self.smoke}, {}, self._configfiles)
        self.publications["smoke/report"] = replace(_publication("smoke/", "report"), parts=[part_of(report)])
        self.before["smoke/report"] = ["smoke/eval"]

    @property
    def variants(self) -> list[Variant]:
        return [self.main, self.smoke, *self.runs.values()]

    def report(self, runs: Mapping[str, Variant], failures: Mapping[str, str]) -> Publication:
        """It also takes away the results of experiments that the config no longer has."""
        job = plan_report(self.graph, self.raw, runs, failures, self._configfiles)
        current, kept = {publication.name for publication in self.publications.values()}, self._kept_despite([job.key])
        return replace(
            _publication("", "report"),
            parts=[part_of(job)],
            notes={"kept_despite_changes_in": kept} if kept else {},
            withdraws=[name for name in self._shown if name.startswith(f"{EXPERIMENTS}-") and name not in current],
            configfiles=self._configfiles,
        )

    @cached_property
    def _shown(self) -> dict[str, list[str]]:
        """The entries behind each result that is published now."""
        return {name: record["entries"] for name, record in published(self.store).items()}

    def entry(self, job: Job) -> Entry:
        return Entry.of(self.store, job)

    def _pin(self, stage: str) -> bool:
        """Let a stored model of the same recipe, and all that it was made from, stand in for the new jobs."""
        job = self.main.models.get(stage)
        if job is None:
            raise UserError(f"keep: this config has no {stage} stage")
        if self.entry(job).done.exists():
            return False
        shown = {entry for entries in self._shown.values() for entry in entries}
        stored = [Entry(path.parent) for path in self.store.glob(f"{stage}/*/done")]
        stored = [entry for entry in stored if entry.manifest()["recipe"] == job.recipe]
        if not stored:
            self.graph.notices.append(
                f"keep: the store has no {stage} model of these settings and data, so it is trained"
            )
            return False
        pending = [max(stored, key=lambda entry: (f"{stage}/{entry.folder.name}" in shown, entry.done.stat().st_mtime))]
        while pending:
            manifest = read_note(pending.pop().manifest_file)
            if manifest and manifest["recipe"] not in self.graph.pins:
                self.graph.pins[manifest["recipe"]] = manifest["key"]
                pending += [Entry(self.store / link["stage"] / link["key"]) for link in manifest["inputs"].values()]
        return True

    def _kept_despite(self, keys: list[str]) -> list[str]:
        """The code that has changed since the kept jobs among these and their ancestors ran."""
        changed = set()
        for key in keys if self.graph.pins else ():
            for job in self.graph.ancestors(self.graph.jobs[key]).values():
                if job.recipe in self.graph.pins:
                    stored = self.entry(job).manifest()["code"]
                    changed |= {name for name in {*stored, *job.code} if stored.get(name) != job.code.get(name)}
        return sorted(changed)

    def _publish(self, variant: Variant, prefix: str, names: Sequence[str]) -> None:
        present = [name for name in names if name in variant.results]
        last_model, export = list(variant.models)[-1], _publication(prefix, "export").name
        absent = [_publication(prefix, name).name for name in names if name not in present]
        exported = [part.entry for part in variant.results.get("export", [])]
        # An export is made only when asked for, and must not outlive the model that it was made from.
        withdrawn = {"eval": absent, last_model: [export] if self._shown.get(export, exported) != exported else []}
        order = list(zip(present, [None, *present], strict=False)) + ([("export", last_model)] if exported else [])
        for name, before in order:
            parts = variant.results[name]
            kept = self._kept_despite([part.key for part in parts])
            self.before[prefix + name] = [prefix + before] if before else []
            self.publications[prefix + name] = replace(
                _publication(prefix, name),
                parts=parts,
                notes={"kept_despite_changes_in": kept} if kept else {},
                withdraws=withdrawn.get(name, []),
                configfiles=[] if prefix == "smoke/" else self._configfiles,
            )

    def withdraw_doubtful(self) -> None:
        """Take `done` from each job whose inputs may no longer be the bytes that it read.

        A key fixes how an input is made, not its bytes: a download or a GPU run can differ when it
        is repeated. A job without `done` runs again, and reuses its result if the bytes are the same.
        """
        doubtful: set[str] = set()
        for job in self.graph.jobs.values():
            entry = self.entry(job)
            if not entry.manifest_file.exists():
                doubtful.add(job.key)
                remove(entry.done)
            elif entry.freed:
                remove(entry.done)
            elif not entry.done.exists():
                doubtful.add(job.key)
                continue  # A running job may be about to write it.
            if job.key not in doubtful and job.recipe not in self.graph.pins:
                read = entry.manifest()["inputs"]
                if any(
                    ref.key in doubtful or Entry.of(self.store, ref).digest(ref.part) != read[name]["sha256"]
                    for name, ref in job.inputs.items()
                ):
                    doubtful.add(job.key)
                    remove(entry.done)
        # A pruned job runs again only for a job that has to read its files.
        self.pending = set(doubtful)
        freed = {key for key, job in self.graph.jobs.items() if self.entry(job).freed}
        for job in reversed(self.graph.jobs.values()):
            if job.key in self.pending and not job.reads_manifests:
                self.pending |= {ref.key for ref in job.inputs.values()} & freed
        self.resting = freed - self.pending
