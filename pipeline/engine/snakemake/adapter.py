"""What the Snakefile and the rules ask of snakelm.

The config is read with the Snakefile. Jobs are planned when Snakemake first asks for a rule's inputs, since only then
are the user's own rules known, and the sources that they make. They are planned again after the checkpoint `replan`,
which follows the searches whose findings enter other jobs' keys.

Whether a job has to run follows from its key, and Snakemake has to be told in its own terms:
- A stage's job runs if its `done` is missing.
- A result is published if its request, a file that planning writes, is newer than the result.
- An input with a misleading date is `ancient()`. The others must not be: Snakemake never looks at a job behind one
  that must run, unless a plain input leads there.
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
from pipeline.engine.planning.variant import Variant
from pipeline.engine.snakemake import cluster
from pipeline.engine.snakemake.invocation import read_invocation
from pipeline.engine.snakemake.made_sources import made_sources, named_paths
from pipeline.engine.snakemake.partial_report import compare_finished_runs
from pipeline.engine.snakemake.placement import Placement
from pipeline.engine.snakemake.processes import claim_folder, forward_signals
from pipeline.engine.snakemake.wanted import is_wanted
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
SEARCHED = SCRATCH / "searched"
MOST_ALIKE = 3
InputFunction = Callable[[Any], list[str]]


def fail(message: str) -> NoReturn:
    """It prints first: after a checkpoint, Snakemake catches the exit and drops its message."""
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
        fail(DISK_FULL if is_disk_full(error) else f"{error}. Mend that, then repeat the command.")


def request_file(content: dict[str, Any]) -> Path:
    """Named by what it asks for, so that no other run in this folder can change it.

    Each has a folder of its own, as Snakemake lists a folder once and misses the files that come later.
    """
    path = SCRATCH / "requests" / hash_value(content)[:KEY_LENGTH] / "request.json"
    if not path.exists():
        write_json(path, content)
    return path


def date_of(path: Path | str) -> float:
    """0 for a file that is missing."""
    with suppress(OSError):
        return os.stat(path).st_mtime
    return 0


def older_than(date: float, paths: Iterable[Path | str]) -> list[str]:
    """As inputs whose dates cannot make a job of this date run."""
    return [ancient(str(path)) if date_of(path) > date else str(path) for path in dict.fromkeys(paths)]


def _gathered(notices: Iterable[str]) -> Iterator[str]:
    """What is said of many experiments alike is said once."""
    subjects: dict[str, list[str]] = {}
    for notice in dict.fromkeys(notices):
        subject, colon, rest = notice.partition(": ")
        subjects.setdefault(colon + rest, []).append(subject)
    for rest, names in subjects.items():
        if rest and len(names) > MOST_ALIKE:
            yield f"{names[0]} and {len(names) - 1} more{rest}"
        else:
            yield from (name + rest for name in names)


def _setup_so_far(raw: RawConfig) -> Setup:
    """A rule may have yet to make a folder that the config names. Planning reports one that is really missing."""
    with suppress(UserError):
        return read_setup(raw)
    return Setup.without_start(raw.validate())


class SnakemakeAdapter:
    def __init__(self, pipeline: Pipeline, workflow: Any, config: dict[str, Any], checkpoints: Any) -> None:
        self.pipeline = pipeline
        self.is_whole_workflow = Path(workflow.basedir).resolve() == workflow_folder()
        """Nobody's Snakefile includes ours."""
        self._workflow = workflow
        self._checkpoints = checkpoints
        self.placement = Placement(pipeline, workflow, self._warn)
        self.asked: dict[str, Job] = {}
        """The jobs that the targets need, by key."""
        self.asked_results: dict[str, Target] = {}
        """The results that they need, by name."""
        self.warnings: list[str] = []
        """Those of planning."""
        self.partial_report: str | None = None
        """What to say of the report that was written although some runs failed."""
        self.redirection: Callable[[str], str] = lambda key: ""
        """The start of a job's command, which sends its output elsewhere."""
        self._plan: Plan | None = None
        self._notices: set[str] = set()
        self._searches: dict[str, tuple[str, ...]] = {}
        """By the output of each job of the checkpoint `replan`, the keys of the searches that it waits for."""
        self._checkpoints_passed = 0
        self._superseded: dict[str, Job] = {}
        """The jobs that only an earlier plan had. Snakemake asks about them once more before it drops them."""
        with plain_errors():
            if workflow.modifier.path_modifier.replace_prefix(str(STORE)) != str(STORE):
                raise UserError("a module's prefix: cannot move results/. Use workdir: or --directory instead.")
            self.invocation = read_invocation(workflow, config)
            self.setups = self._read_setups(self.invocation.raw)
            """By the folder below `results/` that each run is published in."""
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
    def _own_rules(self) -> list[Any]:
        """Those of the user's."""
        ours = workflow_folder() / "rules"
        return [rule for rule in self._workflow.rules if not str(rule.snakefile).startswith(str(ours))]

    @cached_property
    def _made_sources(self) -> list[str]:
        paths = {path for setup in self.setups.values() for path in named_paths(setup.config)}
        made = made_sources(paths, self._own_rules)
        if self._workflow.is_main_process and not all(map(os.path.exists, made)):
            remove(SOURCES_MADE)  # Or Snakemake would see no need for them.
        return made

    def made_sources(self, wildcards: Any) -> list[str]:
        return self._made_sources

    def after_made_sources(self, wildcards: Any) -> list[str]:
        """The checkpoint, for a job that reads what it waited for."""
        return [ancient(str(SOURCES_MADE))] if self._made_sources and self._job(wildcards).files else []

    def await_sources(self) -> list[str]:
        """The checkpoint as an input. Until it has run this raises, and Snakemake calls the input function again."""
        if not self._made_sources:
            return []
        with suppress(UserError):  # The scheduler starts before any job is planned, and takes no resource later.
            self.placement.survey(self.setups[""].config.device)
        self._checkpoints.made_sources.get()
        return [ancient(str(SOURCES_MADE))]

    @property
    def plan(self) -> Plan:
        passed = len(self._searches.keys() & self._checkpoints.created_output)
        if self._plan is None or passed > self._checkpoints_passed:
            self._checkpoints_passed = passed
            with plain_errors():
                self._plan = self._new_plan(self._plan.graph.jobs if self._plan else {})
        return self._plan

    def _new_plan(self, earlier_jobs: dict[str, Job]) -> Plan:
        if self.placement.schedules and not earlier_jobs:
            self.invocation.refuse_to_replace()
        plan = Plan(self.pipeline, self.invocation.raw, self.invocation.configfiles)
        new_keys = plan.graph.jobs.keys() - earlier_jobs.keys()
        if self.placement.schedules:
            for warning in [*plan.graph.notices, *plan.warnings()]:
                self._warn(warning)
        if self.placement.schedules and new_keys:
            notices = [text for text in [*reasons.explain(plan), self._lock_notice] if text]
            for notice in _gathered(text for text in notices if text not in self._notices):
                say(notice)
            self._notices.update(notices)
        if self.placement.executes:
            for key in plan.pending & new_keys:  # Such a job runs again, and reuses its result if its inputs are equal.
                remove(Entry.of(STORE, plan.graph.jobs[key]).done)
        if earlier_jobs:
            self._superseded |= {key: job for key, job in earlier_jobs.items() if key not in plan.graph.jobs}
            self.asked = {key: job for key, job in self.asked.items() if key in plan.graph.jobs}
            self._forget_expected_updates()
        return plan

    def _forget_expected_updates(self) -> None:
        """Without this, a user's rule would run only because a result that it reads was waiting for the checkpoint.

        Snakemake finds the inputs that really are going to change anew.
        """
        dag = self._workflow.dag
        for job in dag.jobs:
            for dependency, files in dag.dependencies[job].items():
                if not dag.finished(dependency):
                    dag.reason(job).updated_input_run.difference_update(files)

    def await_searches(self, variant: Variant, keys: Iterable[str]) -> list[str]:
        """The outputs of the checkpoint `replan` that these jobs depend on, as their keys rest on assumed findings.

        Snakemake calls the input functions of a job with such an input again when the checkpoint has run.
        """
        groups = {str(SEARCHED / hash_value(group)[:KEY_LENGTH]): group for group in self.plan.awaited(variant, keys)}
        self._searches |= groups
        return list(groups)

    def searches(self, wildcards: Any) -> list[str]:
        """The inputs of the checkpoint `replan`."""
        jobs = self._superseded | self.plan.graph.jobs
        return [str(Entry.of(STORE, jobs[key]).done) for key in self._searches[str(SEARCHED / wildcards.searches)]]

    def _replan_before(self, job: Job) -> list[str]:
        """The checkpoint, for the first job in a chain of pending jobs whose keys may still change."""
        plan = self.plan
        if job.key not in plan.pending:
            return []
        variant = plan.variant_of(job)
        inputs = (plan.graph.jobs[ref.key] for ref in job.inputs.values() if ref.key in plan.pending)
        if plan.awaited(variant, [earlier.key for earlier in inputs if earlier.run == job.run]):
            return []
        return self.await_searches(variant, [job.key])

    def _check_means(self, job: Job) -> None:
        """Only of the jobs that the targets need: a laptop may try the smoke test of a recipe for a cluster."""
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
        if wildcards.key not in self.plan.graph.jobs:
            if wildcards.key in self._superseded:
                return self._superseded[wildcards.key]
            fail("the config, the data or the code changed while the run was under way. Repeat it.")
        job = self.plan.graph.jobs[wildcards.key]
        if self.placement.schedules and job.key in self.plan.pending and job.key not in self.asked:
            with plain_errors():
                self._check_means(job)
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
        """An edge: the finished jobs of these stages that a job reads."""

        def edge(wildcards: Any) -> list[str]:
            job = self._job(wildcards)
            skipped = self._skipped_inputs(job)
            refs = [ref for ref in job.inputs.values() if ref.stage in stages and ref.key not in skipped]
            date = float("inf") if job.key in self.plan.pending else date_of(Entry.of(STORE, job).done)
            return [*older_than(date, (Entry.of(STORE, ref).done for ref in refs)), *self._replan_before(job)]

        return edge

    def _is_asked_for(self, stage: str, training: Job) -> bool:
        """The targets need its result, or the config has a section of its name and this is no smoke test."""
        plan = self.plan
        if stage in plan.main.raw.given_keys and plan.variant_of(training) is not plan.variants[SMOKE]:
            return True
        files = next(one for one in targets(self.pipeline, "") if one.stage.name == stage).files(self.setups[""])
        return plan.graph.once(("wanted", stage), lambda: is_wanted(files, self._workflow.dag, self._own_rules))

    def preflight(self, stage: str) -> InputFunction:
        """An edge that only makes training wait for a check. It is in no key, so the check retrains nothing."""
        later = self.pipeline.stages[stage].preflight_for
        assert later

        def edge(wildcards: Any) -> list[str]:
            job = self._job(wildcards)
            checks = [str(Entry.of(STORE, check).done) for check in self.plan.main.jobs(stage)]
            if job.key not in self.plan.pending:
                # Snakemake would run a finished job again if it had other inputs than at that time.
                before = self._workflow.persistence.input(IOFile(str(Entry.of(STORE, job).done))) or []
                return [ancient(check) for check in checks if check in before]
            if not checks or not self._is_asked_for(later, job):
                return []
            if self.placement.schedules:
                with plain_errors():
                    for cleared in self.plan.main.jobs(later):
                        self._check_means(cleared)
            return checks

        return edge

    def python(self, key: str, **variables: str) -> str:
        """Without -P, a `pipeline.py` in the user's folder would run instead of the package."""
        variables["PYTHONPATH"] = python_path()
        settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        program = "python" if self.placement.conda else shlex.quote(sys.executable)
        return f"{self.redirection(key)}{settings} exec {program} -P -m"

    @cached_property
    def invocation_file(self) -> Path:
        """Jobs copy it into the store. A URL's password must not get there, so then it only points to the record."""
        text = json.dumps(self.invocation.record)
        with plain_errors():
            whole = request_file(self.invocation.record)
            return whole if without_secrets(text) == text else request_file({"kept_in": str(whole)})

    def command(self, wildcards: Any, threads: int) -> str:
        """It takes `threads`, so Snakemake doesn't run a job again because this has changed."""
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
        """Bad chats should stop a run before hours of training, not after."""
        return 0 if self.pipeline.stages[wildcards.stage].trains else 1

    def resources(self) -> dict[str, Callable[..., Any]]:
        """Functions for a rule's `resources:`."""

        def resource(name: str) -> Callable[..., Any]:
            def value(wildcards: Any, attempt: int) -> Any:
                job = self._job(wildcards)
                ask = partial(self.placement.request, self.plan, job, attempt)
                # Snakemake asks again just before the job starts, when its inputs tell more of its size.
                ready = all(Entry.of(STORE, ref).done.exists() for ref in job.inputs.values())
                return self.plan.graph.once(("request", job.key, attempt, ready), ask).get(name)

            return value

        return {name: resource(name) for name in cluster.RESOURCES}

    # Handlers. A Snakefile that uses ours may not call them, so no result depends on them.

    def on_start(self) -> None:
        forward_signals()

    def on_error(self) -> None:
        if any(job.reads_manifests and not job.run for job in self.asked.values()) and len(self.plan.runs) > 1:
            with suppress(UserError, OSError):
                self.plan.compare_with_store()
                self.partial_report = compare_finished_runs(self.plan)
