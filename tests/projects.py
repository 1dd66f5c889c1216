"""A user's working directory, run through the real `snakemake` command or, for speed, in this process."""

import io
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml

from pipeline import cli
from pipeline.config import own_code
from pipeline.config.loading import override, read_config
from pipeline.data.sources.synthetic import generate
from pipeline.engine.jobs.job_output import job_name, record_failure
from pipeline.engine.jobs.runner import execute
from pipeline.engine.planning.plan import Plan
from pipeline.engine.planning.reasons import explain
from pipeline.errors import UserError
from pipeline.stages.planning.registry import the_pipeline
from pipeline.store import publishing
from pipeline.store.entries import Entry
from pipeline.store.history import remember
from pipeline.store.jobs import STORE
from tests.forked_snakemake import run_snakemake

ROOT = Path(__file__).resolve().parents[1]
LOGS = ".snakemake/log/*.log"
MERGED_OUTPUT = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
INVOCATION = {"configfiles": ["my.yaml"], "overrides": {}}
TINY = {
    "device": "cpu",
    "data": {"text": "corpus/*.jsonl", "chats": "chats.jsonl"},
    "tokenizer": {"vocab_size": 400},
    "model": {"size": "micro"},
    "pretrain": {"steps": 20, "seq_len": 32, "batch_size": 4, "log_every": 5},
    "sft": {"steps": 6, "batch_size": 2},
    "eval": {"max_chats": 3, "max_tokens": 8, "prompts": ["<script>alert(1)</script>"]},
}


def stories(count):
    return [record.value["text"] for record in generate("stories", count)]


def questions(count):
    return [record.value for record in generate("questions", count)]


def pairs(count=60):
    return [
        {"prompt": chat["question"], "chosen": chat["answer"], "rejected": "I will not say."}
        for chat in questions(count)
    ]


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def wait_for(condition, seconds=180):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end
        time.sleep(0.05)
    return found


def needs_program(*names):
    """Skips the test unless these programs are installed, and returns the first one's path. In CI it fails instead."""
    if missing := [name for name in names if not shutil.which(name)]:
        stop = pytest.fail if os.environ.get("SNAKELM_TEST_REQUIRE_PROGRAMS") else pytest.skip
        stop(f"{', '.join(missing)} is not installed")
    return shutil.which(names[0])


def forget_own_modules(folder):
    """Makes this process forget the user's modules that it imported from below `folder`, and that it trusted them."""
    own_code._named_modules.clear()
    own_code.own_sources.cache_clear()
    for name, module in list(sys.modules.items()):
        if "." not in name and (getattr(module, "__dict__", {}).get("__file__") or "").startswith(str(folder)):
            del sys.modules[name]


@contextmanager
def captured_output():
    """Collects what is printed to standard output and standard error, in order."""
    output = io.StringIO()
    try:
        with redirect_stdout(output), redirect_stderr(output):
            yield output
    finally:
        print(output.getvalue(), end="")  # For pytest's report of a failure.


@contextmanager
def printed_log(prefix=""):
    """Prints the log lines that a terminal would show. They still reach `caplog`."""
    logger = logging.getLogger("pipeline")
    level = logger.level
    handler = logging.StreamHandler()
    handler.setLevel(logging.INFO)
    handler.setFormatter(logging.Formatter("%(prefix)s%(message)s", defaults={"prefix": prefix}))
    logger.addHandler(handler)
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def exit_status(main):
    """Calls a program's `main`, and handles `sys.exit` as the interpreter does."""
    try:
        main()
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
            return 1
        return stop.code or 0
    return 0


@dataclass
class Result:
    status: int
    output: str
    log: str = ""
    """Snakemake's log file. A dry run writes none."""

    @property
    def stages(self):
        """The stage rules in Snakemake's own table of jobs."""
        table = (self.log or self.output).partition("Job stats:")[2].partition("\ntotal")[0]
        rules = set(re.findall(r"^(\w+) +\d+$", table, re.MULTILINE))
        return {rule for rule in rules if not rule.startswith("publish") and rule not in ("all", "smoke", "replan")}

    @property
    def trained(self):
        return set(re.findall(r"^\[(\w+)\] finished in", self.output, re.MULTILINE))

    @property
    def idle(self):
        return "Nothing to be done" in self.output


def _with_ancestors(plan, keys):
    """Each job comes after its inputs."""
    needed = plan.graph.ancestors(keys)
    return [job for key, job in plan.graph.jobs.items() if key in needed]


def _awaited_keys(plan, results):
    """Of the searches after which these results are planned again, as Snakemake's checkpoint `replan` does."""
    keys = []
    for result in results or ["report"]:
        variant = plan.variants[result.removesuffix(result.rpartition("/")[2])]
        for group in plan.awaited(variant, [part.key for part in plan.publications[result].parts]):
            keys += group
    return keys


def _needed_jobs(plan, results):
    parts = [part for result in results or ["report"] for part in plan.publications[result].parts]
    return _with_ancestors(plan, [*(part.key for part in parts), *_awaited_keys(plan, results)])


class Project:
    def __init__(self, folder):
        self.folder, self.results, self.code = folder, folder / "results", ROOT

    @classmethod
    def create(cls, folder):
        texts = stories(200)
        write_jsonl(folder / "corpus" / "a.jsonl", [{"text": text} for text in texts[:150]])
        write_jsonl(folder / "corpus" / "b.jsonl", [{"text": text} for text in texts[150:]])
        write_jsonl(folder / "chats.jsonl", questions(60))
        (folder / "my.yaml").write_text(yaml.safe_dump(TINY))
        return cls(folder)

    def configure(self, **changes):
        path = self.folder / "my.yaml"
        path.write_text(yaml.safe_dump(override(yaml.safe_load(path.read_text()), changes)))
        return self

    def copy_code(self):
        """Run a copy of snakelm from now on, so that a test can edit it."""
        self.code = self.folder.parent / "checkout"
        for name in ("pipeline", "snakelm", "rules", "config", "profiles", "envs"):
            shutil.copytree(ROOT / name, self.code / name)
        shutil.copyfile(ROOT / "Snakefile", self.code / "Snakefile")
        return self.code

    def _snakemake_arguments(self, arguments, configfile):
        cores = [] if {"--cores", "--profile"} & set(arguments) else ["--cores", "1"]
        config = ["--configfile", "my.yaml"] if configfile else []
        return [*arguments, "-s", str(self.code / "Snakefile"), *cores, *config]

    def command(self, *arguments, configfile=True):
        """Snakemake's command line."""
        return [sys.executable, "-P", "-m", "snakemake", *self._snakemake_arguments(arguments, configfile)]

    def start(self, *arguments):
        """Snakemake, in the background."""
        return subprocess.Popen(self.command(*arguments), cwd=self.folder, **MERGED_OUTPUT)

    def _result(self, run, check):
        """`run` returns an exit status and the output."""
        earlier_logs = set(self.folder.glob(LOGS))
        status, output = run()
        assert not check or status == 0, output
        return Result(status, output, "".join(map(Path.read_text, set(self.folder.glob(LOGS)) - earlier_logs)))

    def _call(self, command, check, **options):
        def run():
            done = subprocess.run(command, cwd=self.folder, check=False, **MERGED_OUTPUT, **options)
            return done.returncode, done.stdout

        return self._result(run, check)

    def snakemake(self, *arguments, check=True, configfile=True, **options):
        """With `options` for `subprocess.run`, such as `env`, it starts a new interpreter."""
        if options:
            return self._call(self.command(*arguments, configfile=configfile), check, **options)
        return self._result(
            partial(run_snakemake, self._snakemake_arguments(arguments, configfile), self.folder), check
        )

    def python(self, script, *arguments, **variables):
        """Runs a script in a process of its own, which imports the copy of the code if there is one."""
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (self.code, ROOT)))} | variables
        return self._call([sys.executable, "-c", script, *arguments], check=True, env=environment)

    def dry_run(self, *arguments, check=True, **options):
        """`snakemake --dry-run`, for what only Snakemake's own graph of jobs shows."""
        return self.snakemake(*arguments, "--dry-run", check=check, **options)

    def snakelm(self, *arguments, check=True, typed=b""):
        """The `snakelm` command, in this process. `typed` is its standard input."""
        assert arguments[0] != "run", "`snakelm run` would replace this process with Snakemake"
        with (
            chdir(self.folder),
            patch("sys.argv", ["snakelm", *map(str, arguments)]),
            patch("sys.stdin", io.TextIOWrapper(io.BytesIO(typed), encoding="utf-8")),
            patch("logging.basicConfig"),
            captured_output() as output,
            printed_log(),
        ):
            status = exit_status(cli.main)
        assert not check or status == 0, output.getvalue()
        return Result(status, output.getvalue())

    def plan(self):
        with chdir(self.folder):
            return Plan(the_pipeline(), read_config([Path("my.yaml")]), ["my.yaml"])

    def pending(self, *results):
        """The stages that have to run for these results, by default for the report. Nothing is run."""
        plan = self.plan()
        return {job.stage for job in _needed_jobs(plan, results) if job.key in plan.pending}

    def notices(self):
        """What a run prints before its first job: the config's warnings, and why stages are out of date."""
        plan = self.plan()
        with chdir(self.folder):
            return "\n".join([*plan.graph.notices, *plan.warnings(), *explain(plan)])

    def refusal(self, *results):
        """The error that stops a run before any job starts. The test fails if there is none."""
        with pytest.raises(UserError) as refused, chdir(self.folder):
            plan = self.plan()
            for job in _needed_jobs(plan, results):
                if job.key in plan.pending:
                    plan.check(job)
        return str(refused.value)

    def build(self, *results, keep_going=False, publish=True):
        """Runs the jobs that these results need in this process, and publishes them and the results before them.

        A result is named as under `results/`: "report" (the default), "data", "sft", "experiments/NAME/pretrain" or
        "smoke/report". Afterwards `computed` has the stages that really ran, without those that reused stored work,
        and `output` has the lines that the jobs printed. A job's `UserError` is raised, unless `keep_going` is set.
        """
        plan = self.plan()
        self.computed = set()
        failed = set()

        def run(jobs):
            for job in jobs:
                lacks_input = any(ref.key in failed for ref in job.inputs.values())
                is_due = job.key in plan.pending and job.key not in failed
                if is_due and (lacks_input or not self._run_job(job, keep_going)):
                    failed.add(job.key)

        with chdir(self.folder), captured_output() as output:
            try:
                if searches := _awaited_keys(plan, results):
                    run(_with_ancestors(plan, searches))
                    plan = self.plan()
                jobs = _needed_jobs(plan, results)
                run(jobs)
                finished = {job.key: job for job in jobs if job.key not in failed}
                for publication in plan.publications.values():
                    if publish and all(part.key in finished for part in publication.parts):
                        publishing.publish(publication, STORE)
                remember(STORE, INVOCATION, {job.slot: key for key, job in finished.items()})
            finally:
                self.output = output.getvalue()
        return self

    def prepare(self, *slots):
        """Runs the jobs whose outputs these jobs read, such as the data stages for "pretrain". Nothing is published."""
        plan = self.plan()
        self.computed = set()

        def run(keys):
            with chdir(self.folder):
                for job in _with_ancestors(plan, keys):
                    if job.key in plan.pending:
                        self._run_job(job, keep_going=False)

        jobs = [plan.slots[slot] for slot in slots]
        searches = [key for job in jobs for group in plan.awaited(plan.variant_of(job), [job.key]) for key in group]
        if searches:
            run(searches)
            plan = self.plan()
        run(ref.key for slot in slots for ref in plan.slots[slot].inputs.values())
        return self

    def _run_job(self, job, keep_going):
        """Returns whether it succeeded."""
        stage = the_pipeline().stages[job.stage]
        entry = Entry.of(STORE.absolute(), job)

        def run(task):
            self.computed.add(job.stage)
            return stage.run(task)

        entry.folder.mkdir(parents=True, exist_ok=True)
        remember(STORE, INVOCATION, {job.slot: job.key})
        with printed_log(f"[{job_name(job)}] "):
            try:
                execute(replace(stage, run=run), job, entry, 1)
            except UserError as error:
                if not keep_going:
                    raise
                record_failure(entry, error)
                return False
        return True

    def entry(self, slot):
        return Entry.of(self.folder / STORE, self.plan().slots[slot])

    def json(self, name):
        return json.loads((self.results / name).read_text())

    def metrics(self, stage):
        return [json.loads(line) for line in (self.results / stage / "metrics.jsonl").read_text().splitlines()]

    def weights(self, stage, folder="model"):
        return (self.results / stage / folder / "model.safetensors").read_bytes()
