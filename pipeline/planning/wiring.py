"""What the Snakefile and the rules ask of the plan.

A job that is up to date shows Snakemake no inputs, so no file's date can make it run again. `ancient()` would
not do: Snakemake never looks at a job behind one that must run, unless a plain input leads there.
"""

import os
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.config.loading import read_config
from pipeline.errors import UserError
from pipeline.planning import reasons
from pipeline.planning.code import ROOT
from pipeline.planning.plan import Plan
from pipeline.planning.processes import Ownership, forward_signals
from pipeline.store.atomic import read_note, remove, write_json, write_text
from pipeline.store.entries import Entry
from pipeline.store.jobs import STORE, Job
from pipeline.store.publishing import published

DEFAULT_CONFIG = Path("config/config.yaml")
# These draw or force the whole graph. At worst, its extra edges rerun a job that then reuses its result.
WHOLE_GRAPH_FLAGS = {"-F", "-nF", "--forceall", "-R", "--forcerun", "--dag", "--rulegraph", "--filegraph", "--report"}
COMMAND = STORE / "command.json"

# The paths that users ask for, and so the declared outputs of the publish rules.
FOLDER_TARGETS = {"pretrain": ["model"], "sft": ["model"]}
FILE_TARGETS = {
    "pretrain": ["metrics.jsonl"],
    "sft": ["metrics.jsonl"],
    "eval": ["metrics.json"],
    "report": ["report.html"],
}


def say(message: str) -> None:
    print(f"snakelm: {message}", file=sys.stderr)


def _portable(path: Path) -> str:
    path = path.absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def default_config(basedir: Path) -> Path:
    """The working directory's own `config/config.yaml`, or else the demo."""
    return DEFAULT_CONFIG if DEFAULT_CONFIG.exists() else basedir / DEFAULT_CONFIG


def _refuse_to_replace(default: Path) -> None:
    for record in published(STORE).values():
        files = record["configfiles"]
        if files and [Path(file).resolve() for file in files] != [default.resolve()]:
            program = os.environ.get("SNAKELM_COMMAND") or shlex.join(["snakemake", *sys.argv[1:]])
            raise UserError(
                f"results/ was made with --configfile {shlex.join(files)}, and this run has none. To go on with "
                "it, run:\n"
                f"  {program} --configfile {shlex.join(str(Path(file).absolute()) for file in files)}\n"
                f"To replace it on purpose, pass --configfile {shlex.quote(str(default))}."
            )


class Wiring:
    """Ends the process with a plain message on a user's mistake: Snakemake would add a traceback."""

    def __init__(self, basedir: str, configfiles: Sequence[Path], overrides: Mapping[str, Any], *, main: bool) -> None:
        files = [_portable(Path(file)) for file in dict.fromkeys(configfiles)]
        default = default_config(Path(basedir))
        self._command = {"configfiles": files or [_portable(default)], "overrides": dict(overrides)}
        self._started: list[Job] = []
        runs = main and not {"--unlock", "--lint"} & set(sys.argv)
        self._all_edges = not runs or bool(WHOLE_GRAPH_FLAGS & set(sys.argv))
        try:
            if runs and not files:
                _refuse_to_replace(default)
            self.plan = Plan(read_config([Path(file) for file in files] or [default], overrides), files)
            self._stale: set[str] = set()
            if runs:
                self._prepare()
        except UserError as error:
            sys.exit(f"snakelm: error: {error}")
        except OSError as error:
            sys.exit(f"snakelm: error: {error}. Mend that, then repeat the command.")

    def _prepare(self) -> None:
        plan = self.plan
        self._ownership = Ownership()
        unlock = ["snakemake", "--unlock", "-s", str(workflow_folder() / "Snakefile"), "-d", os.getcwd()]
        lock = self._ownership.claim(shlex.join(unlock))
        plan.withdraw_doubtful()
        for notice in [*dict.fromkeys(plan.graph.notices), *reasons.explain(plan), *([lock] if lock else [])]:
            say(notice)
        for name, publication in plan.publications.items():
            unfinished = any(part.key in plan.pending for part in publication.parts)
            if unfinished or not publication.is_current(STORE) or self._before(name) in self._stale:
                self._stale.add(name)
                self._want(name)

    def _want(self, name: str) -> None:
        """Snakemake runs a job for an input that is newer than its outputs and has new content."""
        write_text(
            self._wanted(name), f"{[part.entry for part in self.plan.publications[name].parts]} {time.time_ns()}\n"
        )
        written = self._wanted(name).stat().st_mtime
        for output in [*self.files(name), *self.folders(name)]:
            for path in (Path(output), Path(output) / ".snakemake_timestamp"):
                with suppress(OSError):
                    if path.stat().st_mtime >= written:  # A clock that was ahead must not hide a stale result.
                        os.utime(path, (written - 1, written - 1))

    def _wanted(self, name: str) -> Path:
        return STORE / "wanted" / self.plan.publications[name].name

    def _before(self, name: str) -> str | None:
        """Publishing a result also publishes those before it."""
        names = [other for other in self.plan.publications if other.rpartition("/")[0] == name.rpartition("/")[0]]
        return names[names.index(name) - 1] if names.index(name) else None

    # Stage rules

    def run(self, stage: str, *, conda: bool) -> Callable[[Any], str]:
        """A function, because Snakemake would take braces in a plain string for wildcards."""
        python = "python" if conda else shlex.quote(sys.executable)
        # OpenMP's threads spin for milliseconds by default, which starves their partners on a busy machine.
        spin = f"GOMP_SPINCOUNT={shlex.quote(os.environ.get('GOMP_SPINCOUNT', '10000'))}"
        return lambda wildcards: (
            f"{spin} PYTHONPATH={shlex.quote(str(ROOT))} exec {python} -P -m pipeline.stages.{stage}"
        )

    def _done(self, entries: Iterable[Entry]) -> list[str]:
        return list(dict.fromkeys(str(entry.done) for entry in entries))

    def inputs(self, wildcards: Any) -> list[str]:
        job = self.plan.graph.jobs[wildcards.key]
        if job.key not in self.plan.pending and not self._all_edges:
            return []
        entries = [Entry.of(STORE, ref) for ref in job.inputs.values() if ref.key not in self.plan.resting]
        waits = self.plan.main.waits | self.plan.smoke.waits
        awaited = [waits[job.key]] if job.key in waits and job.key in self.plan.pending else []
        return self._done([*entries, *map(self.plan.entry, awaited)])

    def training_memory(self, wildcards: Any) -> int:
        """Megabytes: weights, gradients, optimiser state and the best weights, and the activations."""
        config = self.plan.config
        stage = config.sft if self.plan.graph.jobs[wildcards.key].stage == "sft" else config.pretrain
        model = config.model
        tokens = stage.batch_size * (stage.seq_len if isinstance(stage.seq_len, int) else 512)
        return 1500 + int((24 * model.parameters(32_768) + 140 * tokens * model.width * model.layers) / 1e6)

    # Publish rules

    def publish_rule(self, name: str) -> str:
        return f"publish_{name.replace('/', '_')}"

    def folders(self, name: str) -> list[str]:
        folder = STORE.parent / self.plan.publications[name].folder
        return [str(folder / target) for target in FOLDER_TARGETS.get(name.rpartition("/")[2], [])]

    def files(self, name: str) -> list[str]:
        publication = self.plan.publications[name]
        targets = [*FILE_TARGETS.get(name.rpartition("/")[2], []), publication.manifest]
        return [str(STORE.parent / publication.folder / target) for target in targets]

    def publish_inputs(self, name: str) -> list[str]:
        if name not in self._stale and not self._all_edges:
            return []
        parts = [part for part in self.plan.publications[name].parts if part.key not in self.plan.resting]
        before, wanted = self._before(name), [str(self._wanted(name))] if name in self._stale else []
        return self._done(Entry(STORE / part.entry) for part in parts) + (self.files(before) if before else []) + wanted

    def publish_job(self, name: str) -> str:
        return str(STORE / "publish" / f"{self.plan.publications[name].name}.json")

    def absent_results(self) -> dict[str, str]:
        """The models that this config doesn't train, and what each would need."""
        needs = {"pretrain": "data.text, and no sft.init,", "sft": "data.chats"}
        return {name: key for name, key in needs.items() if name not in self.plan.publications}

    def missing(self, result: str, key: str) -> Callable[[Any], list[str]]:
        """An input function for a result that this config doesn't have."""
        return lambda wildcards: sys.exit(f"snakelm: error: results/{result}/model needs {key} in the config")

    # Handlers

    def start(self, jobs: Iterable[Any]) -> None:
        """Write the job files of what is about to run."""
        keys = [job.wildcards.get("key") for job in jobs]
        self._started = [self.plan.graph.jobs[key] for key in keys if key]
        try:
            for job in self._started:
                job.write(self.plan.entry(job).job_file)
                remove(self.plan.entry(job).error_file)
            for name, publication in self.plan.publications.items():
                publication.write(Path(self.publish_job(name)))
            reasons.remember(self.plan, (job.key for job in self._started))
            if read_note(COMMAND) != self._command:
                write_json(COMMAND, self._command)
        except OSError as error:
            sys.exit(f"snakelm: error: {error}. Mend that, then repeat the command.")
        forward_signals()

    def repeat_errors(self) -> None:
        """Snakemake's own lines about the failure have pushed the message up the screen."""
        files = [self.plan.entry(job).error_file for job in self._started]
        for message in dict.fromkeys(file.read_text(encoding="utf-8") for file in files if file.exists()):
            say(f"error: {message}")
        for job in self._started:
            entry = self.plan.entry(job)
            log = entry.folder / "stage.log"
            ran = log.exists() and log.stat().st_mtime >= entry.job_file.stat().st_mtime
            if job in self.plan.main.models.values() and ran and entry.work.exists() and not entry.error_file.exists():
                say(f"{job.stage} was killed. If memory ran out, halve its batch_size and double its grad_accum.")


def workflow_folder() -> Path:
    """The folder of the Snakefile: the checkout, or its copy inside an installed package."""
    packaged = ROOT / "pipeline" / "workflow"
    return packaged if (packaged / "Snakefile").exists() else ROOT
