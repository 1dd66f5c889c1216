"""The functions that the Snakefile and the stages' rules call. They translate the plan into Snakemake's terms.

The config is read together with the Snakefile. Jobs are planned later, when Snakemake first asks for a rule's inputs,
because only then are the user's own rules known, which may create data sources. `replanning.py` explains when
they are planned a second time.

snakelm decides from keys what has to run, while Snakemake decides from files and their dates. To make them agree:
- A stage's only output is the file `done`, which planning deletes if the job has to run.
- A result's rule has a request file as input. Planning makes it newer than the result if that has to be published.
- An input is marked `ancient()` only if its date would cause a needless rerun. It cannot be marked always, because
  Snakemake would then miss the upstream jobs that do have to run.
"""

import importlib.util
import json
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

from snakemake.io import IOFile, ancient

from pipeline.config.experiments import expand, smoke
from pipeline.config.loading import RawConfig
from pipeline.config.own_code import TRUST_VARIABLE
from pipeline.config.setup import Setup, read_setup
from pipeline.config.urls import without_secrets
from pipeline.engine.locations import workflow_folder
from pipeline.engine.planning import reasons
from pipeline.engine.planning.declarations import Pipeline
from pipeline.engine.planning.plan import Plan, in_experiment
from pipeline.engine.planning.results import SMOKE, Target, experiment_prefix, targets
from pipeline.engine.snakemake import cluster
from pipeline.engine.snakemake.invocation import read_invocation
from pipeline.engine.snakemake.partial_report import compare_finished_runs
from pipeline.engine.snakemake.placement import Placement
from pipeline.engine.snakemake.processes import claim_folder, forward_signals
from pipeline.engine.snakemake.replanning import Replanning
from pipeline.engine.snakemake.user_rules import is_wanted, made_sources, named_paths
from pipeline.engine.terminal import ERROR, WARNING, say
from pipeline.errors import UserError, needing_extra
from pipeline.machine import DISK_FULL, is_disk_full
from pipeline.store.atomic import remove, write_json
from pipeline.store.code import python_path
from pipeline.store.entries import Entry
from pipeline.store.hashing import hash_value
from pipeline.store.jobs import KEY_LENGTH, SCRATCH, STORE, Job

EXTRAS = {"jax": ("torchax", "torchtitan"), "eval": ("lm_eval",), "tensorboard": ("tensorboard",)}
SOURCES_MADE = SCRATCH / "sources-made"
InputFunction = Callable[[Any], list[str]]


def fail(message: str) -> NoReturn:
    """Prints the error and exits. `sys.exit(message)` won't do: after a checkpoint, Snakemake drops the message."""
    say(f"error: {message}", ERROR)
    sys.exit(1)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Ends the process with the message of a user's mistake. Snakemake would add a traceback."""
    try:
        yield
    except UserError as error:
        fail(str(error))
    except OSError as error:
        fail(DISK_FULL if is_disk_full(error) else f"{error}. Fix that, then repeat the command.")


def request_file(content: dict[str, Any]) -> Path:
    """Writes the JSON file that tells a job what to do. It is named by its hash, so concurrent runs don't collide.

    Each file has its own folder, because Snakemake lists a folder only once and would miss files that are added later.
    """
    path = SCRATCH / "requests" / hash_value(content)[:KEY_LENGTH] / "request.json"
    if not path.exists():
        write_json(path, content)
    return path


def mtime_of(path: Path | str) -> float:
    """The modification time, or 0 if the file is missing."""
    with suppress(OSError):
        return os.stat(path).st_mtime
    return 0


def ancient_if_newer(date: float, paths: Iterable[Path | str]) -> list[str]:
    """The paths as a rule's inputs. Those newer than `date` are marked `ancient()`, so that they cause no rerun."""
    return [ancient(str(path)) if mtime_of(path) > date else str(path) for path in dict.fromkeys(paths)]


def _setup_so_far(raw: RawConfig) -> Setup:
    """Tolerates a missing `init` folder, which a user's rule may still create. If none does, planning reports it."""
    with suppress(UserError):
        return read_setup(raw)
    return Setup.without_start(raw.validate())


class SnakemakeAdapter:
    def __init__(self, pipeline: Pipeline, workflow: Any, config: dict[str, Any], checkpoints: Any) -> None:
        self.pipeline = pipeline
        self.is_whole_workflow = Path(workflow.basedir).resolve() == workflow_folder()
        """False if the user's Snakefile includes ours."""
        self._workflow = workflow
        self._checkpoints = checkpoints
        self.placement = Placement(pipeline, workflow, self._warn)
        self.replanning = Replanning(workflow, checkpoints)
        self.asked: dict[str, Job] = {}
        """The jobs that the targets need, by key."""
        self.asked_results: dict[str, Target] = {}
        """The results that the targets need, by name."""
        self.warnings: list[str] = []
        """The warnings that planning has printed."""
        self.partial_report: str | None = None
        """The message about the report, if one was written although some experiments failed."""
        self.redirection: Callable[[str], str] = lambda key: ""
        """Given a job's key, returns a prefix for its command that redirects its output. `ConsoleHandler` sets it."""
        self._plan: Plan | None = None
        self._notices: set[str] = set()
        self._replans_in_plan: set[str] = set()
        """The `replan` jobs that had finished when the current plan was made."""
        with plain_errors():
            if workflow.modifier.path_modifier.replace_prefix(str(STORE)) != str(STORE):
                raise UserError("a module's prefix: cannot move results/. Use workdir: or --directory instead.")
            self.invocation = read_invocation(workflow, config)
            self.setups = self._read_setups(self.invocation.raw)
            """Each variant's validated config, by the folder below `results/` that it is published in."""
            unlock = ["snakemake", "--unlock", "-s", str(workflow.main_snakefile), "-d", os.getcwd()]
            self._lock_notice = claim_folder(shlex.join(unlock)) if workflow.is_main_process else None

    @staticmethod
    def _read_setups(raw: RawConfig) -> dict[str, Setup]:
        setups = {"": _setup_so_far(raw)}
        for experiment in expand(raw):
            with in_experiment(experiment.name):
                setups[experiment_prefix(experiment.name)] = _setup_so_far(experiment.raw)
        return setups | {SMOKE: _setup_so_far(smoke(raw))}

    # Planning

    def _warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            say(text, WARNING)

    @property
    def _user_rules(self) -> list[Any]:
        ours = workflow_folder() / "rules"
        return [rule for rule in self._workflow.rules if not str(rule.snakefile).startswith(str(ours))]

    @cached_property
    def _made_sources(self) -> list[str]:
        paths = {path for setup in self.setups.values() for path in named_paths(setup.config)}
        made = made_sources(paths, self._user_rules)
        if self._workflow.is_main_process and not all(map(os.path.exists, made)):
            remove(SOURCES_MADE)  # Otherwise Snakemake would not rebuild the missing sources.
        return made

    def made_sources(self, wildcards: Any) -> list[str]:
        """The inputs of the checkpoint `made_sources`: the data sources that the user's rules create."""
        return self._made_sources

    def after_made_sources(self, wildcards: Any) -> list[str]:
        """An edge to the checkpoint `made_sources`, for a job that reads the user's files."""
        return [ancient(str(SOURCES_MADE))] if self._made_sources and self._job(wildcards).files else []

    def await_sources(self) -> list[str]:
        """The output of the checkpoint `made_sources`. Until that has run this raises, and is called again later."""
        if not self._made_sources:
            return []
        with suppress(UserError):  # The GPUs must be registered now, before the scheduler starts.
            self.placement.survey(self.setups[""].config.device)
        self._checkpoints.made_sources.get()
        return [ancient(str(SOURCES_MADE))]

    @property
    def plan(self) -> Plan:
        """The current plan. It is made at first use, and again after each job of the checkpoint `replan`."""
        replans = self.replanning.finished
        if self._plan is None or replans - self._replans_in_plan:
            self._replans_in_plan = replans
            with plain_errors():
                self._plan = self._new_plan(self._plan)
        return self._plan

    def _new_plan(self, old: Plan | None) -> Plan:
        if self.placement.schedules and not old:
            self.invocation.refuse_to_replace()
        plan = Plan(self.pipeline, self.invocation.raw, self.invocation.configfiles)
        new_keys = plan.graph.jobs.keys() - (old.graph.jobs if old else ())
        if self.placement.schedules:
            for warning in [*plan.graph.notices, *plan.warnings()]:
                self._warn(warning)
        if self.placement.schedules and new_keys:
            notices = [text for text in [*reasons.explain(plan), self._lock_notice] if text]
            for notice in reasons.merge_similar(text for text in notices if text not in self._notices):
                say(notice)
            self._notices.update(notices)
        if self.placement.executes:
            for key in plan.pending & new_keys:  # Such a job runs again, and reuses its result if its inputs are equal.
                remove(Entry.of(STORE, plan.graph.jobs[key]).done)
        if old:
            self.replanning.replace_plan(old, plan)
            self.asked = {key: job for key, job in self.asked.items() if key in plan.graph.jobs}
        return plan

    def searches(self, wildcards: Any) -> list[str]:
        """The inputs of the checkpoint `replan`."""
        return self.replanning.search_files(self.plan, wildcards.searches)

    def _check_requirements(self, job: Job) -> None:
        """Refuses a job that cannot run here. Only needed jobs are checked, so a laptop can try a cluster recipe."""
        for extra, key in job.extras.items():
            missing = [module for module in EXTRAS[extra] if not importlib.util.find_spec(module)]
            if missing and not self.placement.conda:
                with needing_extra(extra, key):
                    raise ImportError(f"no module named {missing[0]}")
        for program, key in self.pipeline.stages[job.stage].programs(job).items():
            if not shutil.which(program):
                raise UserError(f"{key} needs the program {program}, which is not on the PATH")
        self.plan.check(job)
        self.placement.check(self.plan, job)

    def _job(self, wildcards: Any) -> Job:
        """Looks up the planned job by its key, and records it as needed. At first use, it checks that it can run."""
        if wildcards.key not in self.plan.graph.jobs:
            if wildcards.key in self.replanning.superseded:
                return self.replanning.superseded[wildcards.key]
            fail("the config, the data or the code changed while the run was under way. Repeat it.")
        job = self.plan.graph.jobs[wildcards.key]
        if self.placement.schedules and job.key in self.plan.pending and job.key not in self.asked:
            with plain_errors():
                self._check_requirements(job)
        self.asked[job.key] = job
        return job

    # The stages' rules

    def _skipped_inputs(self, job: Job) -> set[str]:
        """The keys of the jobs that Snakemake must not see as this job's inputs."""
        if job.reads_manifests:
            return self.plan.pruned
        dag = self._workflow.dag
        if job.key in self.plan.pending or dag.forcerules or dag.forcefiles:
            return set()
        # Pruned documents that are read again for another job would otherwise rerun all that was made from them.
        return self.plan.pending

    def stored(self, *stages: str) -> InputFunction:
        """An input function for a rule. It returns the `done` files of the job's inputs from these stages."""

        def done_files(wildcards: Any) -> list[str]:
            job = self._job(wildcards)
            skipped = self._skipped_inputs(job)
            refs = [ref for ref in job.inputs.values() if ref.stage in stages and ref.key not in skipped]
            date = float("inf") if job.key in self.plan.pending else mtime_of(Entry.of(STORE, job).done)
            files = ancient_if_newer(date, (Entry.of(STORE, ref).done for ref in refs))
            return files + self.replanning.extra_inputs(self.plan, job)

        return done_files

    def _is_asked_for(self, stage: str, training: Job) -> bool:
        """Whether the targets need the stage's result, or the config has a section for it (except in a smoke test)."""
        plan = self.plan
        if stage in plan.main.raw.given_keys and plan.variant_of(training) is not plan.variants[SMOKE]:
            return True
        files = next(one for one in targets(self.pipeline, "") if one.stage.name == stage).files(self.setups[""])
        return plan.graph.once(("wanted", stage), lambda: is_wanted(files, self._workflow.dag, self._user_rules))

    def preflight(self, stage: str) -> InputFunction:
        """An input function that makes training wait for a preflight check. The check is not in training's key."""
        later = self.pipeline.stages[stage].preflight_for  # Such as `export`, for the check `exportable`.
        assert later

        def done_files(wildcards: Any) -> list[str]:
            job = self._job(wildcards)
            checks = [str(Entry.of(STORE, check).done) for check in self.plan.main.jobs(stage)]
            if job.key not in self.plan.pending:
                # Snakemake would run a finished job again if its list of inputs changed.
                before = self._workflow.persistence.input(IOFile(str(Entry.of(STORE, job).done))) or []
                return [ancient(check) for check in checks if check in before]
            if not checks or not self._is_asked_for(later, job):
                return []
            if self.placement.schedules:
                with plain_errors():
                    for later_job in self.plan.main.jobs(later):
                        self._check_requirements(later_job)
            return checks

        return done_files

    def python(self, key: str, **variables: str) -> str:
        """A job's command up to `python -P -m`. Without -P, a user's `pipeline.py` would hide our package."""
        variables["PYTHONPATH"] = python_path()
        settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        program = "python" if self.placement.conda else shlex.quote(sys.executable)
        return f"{self.redirection(key)}{settings} exec {program} -P -m"

    @cached_property
    def invocation_file(self) -> Path:
        """A JSON record of the command line, which jobs copy into the store.

        If the record has a password, the file holds only the path of the record, which keeps it out of the store.
        """
        text = json.dumps(self.invocation.record)
        with plain_errors():
            whole = request_file(self.invocation.record)
            return whole if without_secrets(text) == text else request_file({"kept_in": str(whole)})

    def command(self, wildcards: Any, threads: int) -> str:
        """A job's shell command, such as `python -P -m pipeline.stages.train.sft request.json --threads 8`.

        A change to it reruns nothing, because Snakemake doesn't track a param whose function takes `threads`.
        """
        job = self._job(wildcards)
        # OpenMP's threads spin for milliseconds by default, which starves their partners on a busy machine.
        variables = {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "10000")}
        if self.plan.config.trust_remote_code:
            variables[TRUST_VARIABLE] = "1"
        variables |= self.placement.variables(self.plan, job)
        with plain_errors():
            files = f"{request_file(asdict(job))} --invocation {self.invocation_file}"
        return f"{self.python(job.key, **variables)} {job.modules[0]} {files} --threads {threads}"

    def environment(self, wildcards: Any) -> str:
        return str(workflow_folder() / "envs" / ("extras.yaml" if self._job(wildcards).extras else "snakelm.yaml"))

    def threads(self, wildcards: Any) -> int:
        return self.placement.threads(self.plan, self._job(wildcards))

    def priority(self, wildcards: Any) -> int:
        """Data stages go first, so that bad chats stop a run before hours of pretraining and not after."""
        return 0 if self.pipeline.stages[wildcards.stage].trains else 1

    def resources(self) -> dict[str, Callable[..., Any]]:
        """Functions for a rule's `resources:`."""

        def resource(name: str) -> Callable[..., Any]:
            def value(wildcards: Any, attempt: int) -> Any:
                job = self._job(wildcards)
                ask = partial(self.placement.request, self.plan, job, attempt)
                # Snakemake asks again just before the job starts, when its finished inputs allow a better estimate.
                ready = all(Entry.of(STORE, ref).done.exists() for ref in job.inputs.values())
                return self.plan.graph.once(("request", job.key, attempt, ready), ask).get(name)

            return value

        return {name: resource(name) for name in cluster.RESOURCES}

    # Handlers. A Snakefile that includes ours may override them, so no result depends on them.

    def on_start(self) -> None:
        forward_signals()
        if self._plan and not (self.placement.on_cluster or self.placement.conda):
            for key in self.asked.keys() & self._plan.pending:
                self.pipeline.stages[self.asked[key].stage].warm_up(self.asked[key])

    def on_error(self) -> None:
        if any(job.reads_manifests and not job.run for job in self.asked.values()) and len(self.plan.runs) > 1:
            with suppress(UserError, OSError):
                self.plan.compare_with_store()
                self.partial_report = compare_finished_runs(self.plan)
