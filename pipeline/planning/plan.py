"""The plan of a working directory: the config's jobs, compared with what the store holds."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.config.loading import RawConfig
from pipeline.errors import UserError
from pipeline.planning.graph import Graph
from pipeline.planning.variant import Variant, plan_variant
from pipeline.store.atomic import read_note, remove
from pipeline.store.entries import Entry
from pipeline.store.jobs import STORE, Job
from pipeline.store.publishing import Publication, published

RESULTS = ("data", "tokenizer", "tokens", "chats", "pretrain", "sft", "eval", "report")
SMOKE_RESULTS = RESULTS[4:]

_TWO_STEPS = {"steps": 2, "grad_accum": 1, "warmup": 0, "eval_tokens": 1024, "snapshots": [], "compile": False}
SMOKE = {"pretrain": _TWO_STEPS, "sft": _TWO_STEPS, "eval": {"max_documents": 2, "max_chats": 2, "max_tokens": 8}}


def _publication(prefix: str, name: str) -> Publication:
    if name == "report":
        return Publication(prefix or ".", [], ".report.manifest.json")
    return Publication(prefix + name, [])


class Plan:
    def __init__(self, raw: RawConfig, configfiles: Sequence[str] = (), store: Path = STORE) -> None:
        self.config = raw.validate()
        self.store = store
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
        smoke = raw.merged(
            RawConfig(SMOKE | ({"model": {"size": None}} if self.config.model.size == "auto" else {}), {})
        )
        self.smoke = plan_variant(self.graph, smoke, "smoke ")
        self.graph.save_caches()
        self.publications = self._publications(self.main, "", RESULTS, configfiles)
        self.publications |= self._publications(self.smoke, "smoke/", SMOKE_RESULTS, ())

    def entry(self, job: Job) -> Entry:
        return Entry.of(self.store, job)

    def _pin(self, stage: str) -> bool:
        """Let a stored model of the same recipe, and all that it was made from, stand in for the new jobs."""
        job = self.main.models.get(stage)
        if job is None:
            raise UserError(f"keep: this config has no {stage} stage")
        if self.entry(job).done.exists():
            return False
        shown = {entry for record in published(self.store).values() for entry in record["entries"]}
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

    def _publications(
        self, variant: Variant, prefix: str, names: Sequence[str], configfiles: Sequence[str]
    ) -> dict[str, Publication]:
        publications = {}
        for name in (name for name in names if name in variant.results):
            parts = variant.results[name]
            kept = self._kept_despite([part.key for part in parts])
            absent = [_publication(prefix, other).name for other in names if other not in variant.results]
            publications[prefix + name] = replace(
                _publication(prefix, name),
                parts=parts,
                notes={"kept_despite_changes_in": kept} if kept else {},
                withdraws=absent if name == "eval" else [],
                configfiles=list(configfiles),
            )
        return publications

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
