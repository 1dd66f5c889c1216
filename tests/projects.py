"""A user's working directory, run through the real `snakemake` command or, for speed, in this process."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import yaml

from pipeline.config.loading import override, read_config
from pipeline.data.sources.synthetic import generate
from pipeline.engine.jobs.runner import execute
from pipeline.engine.planning.plan import Plan
from pipeline.stages.planning.registry import the_pipeline
from pipeline.store.entries import Entry
from pipeline.store.jobs import STORE
from pipeline.store.publishing import publish

ROOT = Path(__file__).resolve().parents[1]
LOGS = ".snakemake/log/*.log"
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
    """The path of the first. `.ci/run` installs them all, and sets the variable so that no test can go unrun there."""
    if missing := [name for name in names if not shutil.which(name)]:
        stop = pytest.fail if os.environ.get("SNAKELM_TEST_REQUIRE_PROGRAMS") else pytest.skip
        stop(f"{', '.join(missing)} is not installed")
    return shutil.which(names[0])


@dataclass
class Result:
    status: int
    output: str
    log: str = ""
    """Snakemake's own, which a dry run doesn't write."""

    @property
    def stages(self):
        """The stage rules in Snakemake's own table of jobs."""
        table = (self.log or self.output).partition("Job stats:")[2].partition("\ntotal")[0]
        rules = set(re.findall(r"^(\w+) +\d+$", table, re.MULTILINE))
        return {rule for rule in rules if not rule.startswith("publish") and rule not in ("all", "smoke")}

    @property
    def trained(self):
        return set(re.findall(r"^\[(\w+)\] finished in", self.output, re.MULTILINE))

    @property
    def idle(self):
        return "Nothing to be done" in self.output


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

    def command(self, *arguments, configfile=True):
        start = [sys.executable, "-P", "-m", "snakemake", *arguments, "-s", str(self.code / "Snakefile")]
        cores = [] if {"--cores", "--profile"} & set(arguments) else ["--cores", "1"]
        return start + cores + (["--configfile", "my.yaml"] if configfile else [])

    def start(self, *arguments):
        """Snakemake, in the background."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(self.command(*arguments), cwd=self.folder, **options)

    def _call(self, command, check, **options):
        logs = set(self.folder.glob(LOGS))
        done = subprocess.run(
            command,
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
            **options,
        )
        assert not check or done.returncode == 0, done.stdout
        return Result(done.returncode, done.stdout, "".join(map(Path.read_text, set(self.folder.glob(LOGS)) - logs)))

    def snakemake(self, *arguments, check=True, configfile=True, **options):
        return self._call(self.command(*arguments, configfile=configfile), check, **options)

    def snakelm(self, *arguments, check=True):
        return self._call([sys.executable, "-P", "-m", "pipeline.cli", *arguments], check)

    def plan(self):
        with chdir(self.folder):
            return Plan(the_pipeline(), read_config([Path("my.yaml")]), ["my.yaml"])

    def _needed(self, plan, result):
        return plan.graph.ancestors(part.key for part in plan.publications[result].parts)

    def pending(self, result="report"):
        """The stages that have to run for a result, from the plan alone."""
        plan = self.plan()
        return {job.stage for key, job in self._needed(plan, result).items() if key in plan.pending}

    def build(self, result="report"):
        """Run the jobs that a result needs in this process, and publish it and the results before it that are ready.

        `computed` then has the stages that really ran, without those that reused stored work.
        """
        plan = self.plan()
        self.computed = set()

        def noting(task):
            self.computed.add(task.job.stage)
            return the_pipeline().stages[task.job.stage].run(task)

        with chdir(self.folder):
            wanted = self._needed(plan, result)
            for job in plan.graph.jobs.values():
                if job.key in wanted and job.key in plan.pending:
                    stage = replace(the_pipeline().stages[job.stage], run=noting)
                    execute(stage, job, Entry.of(STORE.absolute(), job), 1)
            for publication in plan.publications.values():
                if all(part.key in wanted for part in publication.parts):
                    publish(publication, STORE)
        return self

    def entry(self, slot):
        return Entry.of(self.folder / STORE, self.plan().slots[slot])

    def json(self, name):
        return json.loads((self.results / name).read_text())

    def metrics(self, stage):
        return [json.loads(line) for line in (self.results / stage / "metrics.jsonl").read_text().splitlines()]

    def weights(self, stage, folder="model"):
        return (self.results / stage / folder / "model.safetensors").read_bytes()
