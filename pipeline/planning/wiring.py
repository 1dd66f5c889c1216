"""What the Snakefile and the rules ask of the plan.

A job that is up to date shows Snakemake no inputs, so no file's date can make it run again. `ancient()` would
not do: Snakemake never looks at a job behind one that must run, unless a plain input leads there.
"""

import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.config.families.hub import TRUST_VARIABLE
from pipeline.config.loading import read_config
from pipeline.config.training import STAGES
from pipeline.errors import UserError
from pipeline.planning import cluster, reasons, targets
from pipeline.planning.code import ROOT
from pipeline.planning.partial import write_partial_report
from pipeline.planning.plan import Plan
from pipeline.planning.processes import Ownership, forward_signals
from pipeline.store.atomic import read_note, remove, write_json, write_text
from pipeline.store.entries import Entry
from pipeline.store.jobs import OWN_STEP_VARIABLE, STORE, Job
from pipeline.store.publishing import published

DEFAULT_CONFIG = Path("config/config.yaml")
# These draw or force the whole graph. At worst, its extra edges rerun a job that then reuses its result.
WHOLE_GRAPH_FLAGS = {"-F", "-nF", "--forceall", "-R", "--forcerun", "--dag", "--rulegraph", "--filegraph", "--report"}
ALL_CORES = 64
COMMAND = STORE / "command.json"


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

    def __init__(self, workflow: Any) -> None:
        files = [_portable(Path(file)) for file in dict.fromkeys(workflow.overwrite_configfiles)]
        default, overrides = default_config(Path(workflow.basedir)), workflow.config_settings.config or {}
        self._workflow, main = workflow, workflow.is_main_process
        self._conda = any(method.name == "CONDA" for method in workflow.deployment_settings.deployment_method)
        self._command = {"configfiles": files or [_portable(default)], "overrides": dict(overrides)}
        self._rules: dict[str, dict[str, int]] = {}
        self._started: list[Job] = []
        runs = main and not {"--unlock", "--lint"} & set(sys.argv)
        # A job on a cluster reads the Snakefile again. Its inputs are ready, so it needs no edges.
        self._all_edges = main and (not runs or bool(WHOLE_GRAPH_FLAGS & set(sys.argv)))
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
        if not self._conda:
            for variant in plan.variants:
                variant.check_extras()
        self._ownership = Ownership()
        unlock = ["snakemake", "--unlock", "-s", str(workflow_folder() / "Snakefile"), "-d", os.getcwd()]
        lock = self._ownership.claim(shlex.join(unlock))
        plan.withdraw_doubtful()
        for notice in [*dict.fromkeys(plan.graph.notices), *reasons.explain(plan), *([lock] if lock else [])]:
            say(notice)
        for name, publication in plan.publications.items():
            unfinished = any(part.key in plan.pending for part in publication.parts)
            if unfinished or not publication.is_current(STORE) or self._stale & set(plan.before[name]):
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

    # Stage rules

    @property
    def _on_slurm(self) -> bool:
        """Snakemake knows its executor only after it has read the Snakefile."""
        if not self._workflow.is_main_process:
            return "SLURM_JOB_ID" in os.environ
        return getattr(self._workflow.executor_plugin, "name", None) == "slurm"

    def run(self, stage: str) -> Callable[[Any], str]:
        """A function, because Snakemake would take braces in a plain string for wildcards."""

        def command(wildcards: Any) -> str:
            # OpenMP's threads spin for milliseconds by default, which starves their partners on a busy machine.
            variables = {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "10000"), "PYTHONPATH": str(ROOT)}
            variables |= {TRUST_VARIABLE: "1"} if self.plan.config.trust_remote_code else {}
            variables |= {OWN_STEP_VARIABLE: "1"} if stage in STAGES and self._on_slurm else {}
            settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
            python = "python" if self._conda else shlex.quote(sys.executable)
            return f"{settings} exec {python} -P -m pipeline.stages.{stage}"

        return command

    def environment(self, wildcards: Any) -> str:
        """The conda environment of a job that may need an extra."""
        job = self.plan.graph.jobs[wildcards.key]
        return str(workflow_folder() / "envs" / ("extras.yaml" if job.options.get("extras") else "snakelm.yaml"))

    def threads(self, wildcards: Any) -> int:
        """Snakemake scales a local job down to --cores. Its own count of them is missing under --unlock and --dag."""
        processes = self.plan.graph.jobs[wildcards.key].options.get("processes", 1)
        return self.plan.config.cluster.cpus_per_process * processes if self._on_slurm else ALL_CORES

    def resources(self) -> dict[str, Callable[..., Any]]:
        """Functions for a rule's `resources:`. Only the memory is of use without a cluster."""

        def resource(name: str) -> Callable[..., Any]:
            def value(wildcards: Any, attempt: int) -> Any:
                if name != "mem_mb" and not self._on_slurm:
                    return None
                job = self.plan.graph.jobs[wildcards.key]
                return cluster.request(self.plan, job, attempt, on_slurm=self._on_slurm).get(name)

            return value

        return {name: resource(name) for name in cluster.RESOURCES}

    def _done(self, entries: Iterable[Entry]) -> list[str]:
        return list(dict.fromkeys(str(entry.done) for entry in entries))

    def inputs(self, wildcards: Any) -> list[str]:
        job = self.plan.graph.jobs[wildcards.key]
        if job.key not in self.plan.pending and not self._all_edges:
            return []
        entries = [Entry.of(STORE, ref) for ref in job.inputs.values() if ref.key not in self.plan.resting]
        waits = self.plan.graph.waits
        awaited = waits.get(job.key, []) if job.key in self.plan.pending else []
        return self._done([*entries, *map(self.plan.entry, awaited)])

    # Publish rules

    def publish_rule(self, name: str) -> str:
        """Experiments whose names differ only in punctuation are told apart by a number."""
        rule = "publish_" + re.sub(r"\W", "_", name)
        twin = self._rules.setdefault(rule, {}).setdefault(name, len(self._rules[rule]))
        return f"{rule}_{twin}" if twin else rule

    def folders(self, name: str) -> list[str]:
        return targets.folders(self.plan, name)

    def files(self, name: str) -> list[str]:
        return targets.files(self.plan, name)

    def outputs(self, name: str, report: Callable[..., Any]) -> list[Any]:
        """The files, with captions for `snakemake --report`."""
        return [
            report(file, **options) if (options := targets.caption(name, file)) else file for file in self.files(name)
        ]

    def publish_inputs(self, name: str) -> list[str]:
        if name not in self._stale and not self._all_edges:
            return []
        parts = [part for part in self.plan.publications[name].parts if part.key not in self.plan.resting]
        before = [file for other in self.plan.before[name] for file in self.files(other)]
        wanted = [str(self._wanted(name))] if name in self._stale else []
        return self._done(Entry(STORE / part.entry) for part in parts) + before + wanted

    def publish_job(self, name: str) -> str:
        return str(STORE / "publish" / f"{self.plan.publications[name].name}.json")

    def refusals(self) -> dict[str, str]:
        return targets.refusals(self.plan)

    def refuse(self, path: str, reason: str) -> Callable[[Any], list[str]]:
        """An input function for a result that this config doesn't have."""
        return lambda wildcards: sys.exit(f"snakelm: error: {path} {reason}")

    # Handlers

    def start(self, jobs: Iterable[Any]) -> None:
        """Write the job files of what is about to run."""
        keys = [job.wildcards.get("key") for job in jobs]
        self._started = [self.plan.graph.jobs[key] for key in keys if key]
        try:
            for job in self._started:
                if job.options.get("nodes", 1) > 1 and not self._on_slurm and "SLURM_JOB_ID" not in os.environ:
                    sys.exit("snakelm: error: nodes: several need a Slurm allocation. Add --profile profiles/slurm.")
                job.write(self.plan.entry(job).job_file)
                remove(self.plan.entry(job).error_file)
                remove(self.plan.entry(job).hopeless)
            for name, publication in self.plan.publications.items():
                publication.write(Path(self.publish_job(name)))
            reasons.remember(self.plan, (job.key for job in self._started))
            if read_note(COMMAND) != self._command:
                write_json(COMMAND, self._command)
        except OSError as error:
            sys.exit(f"snakelm: error: {error}. Mend that, then repeat the command.")
        forward_signals()
        if self._on_slurm:
            cluster.resubmit_while_progressing(self.plan)

    def repeat_errors(self) -> None:
        """Snakemake's own lines about the failure have pushed the message up the screen."""
        files = [self.plan.entry(job).error_file for job in self._started]
        for message in dict.fromkeys(file.read_text(encoding="utf-8") for file in files if file.exists()):
            say(f"error: {message}")
        for job in self._started:
            entry = self.plan.entry(job)
            log = entry.folder / "stage.log"
            ran = log.exists() and log.stat().st_mtime >= entry.job_file.stat().st_mtime
            if job.stage in STAGES and ran and entry.work.exists() and not entry.error_file.exists():
                say(f"{job.stage} was killed. If memory ran out, halve its batch_size and double its grad_accum.")
        if len(self.plan.runs) > 1 and any(job.stage == "report" for job in self._started):
            with suppress(UserError, OSError):
                self.plan.withdraw_doubtful()
                say(write_partial_report(self.plan))


def workflow_folder() -> Path:
    """The folder of the Snakefile: the checkout, or its copy inside an installed package."""
    packaged = ROOT / "pipeline" / "workflow"
    return packaged if (packaged / "Snakefile").exists() else ROOT
