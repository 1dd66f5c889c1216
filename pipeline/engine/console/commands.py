"""Builds the commands that a run suggests. They work when pasted into the shell and folder that started the run."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

from pipeline.config.training_stages import STAGES, is_chat_stage
from pipeline.engine.planning.variant import Variant
from pipeline.engine.snakemake.adapter import SnakemakeAdapter
from pipeline.engine.snakemake.projects import OPTIONS_VARIABLE
from pipeline.store.atomic import read_json_or_empty
from pipeline.store.jobs import Job

REPORT = "results/report.html"


def _program(name: str) -> str:
    """The program's name, or its full path if the environment is not activated, as under `make`."""
    ours = Path(sysconfig.get_path("scripts"), name)
    found = shutil.which(name)
    return name if not ours.exists() or (found and ours.samefile(found)) else str(ours)


def _example_prompt() -> str:
    """A prompt from the evaluation's samples if there are any, so that it is in the language of the training text."""
    samples = read_json_or_empty(Path("results/eval/samples.json")).get(STAGES[0], {}).get("prompts", [])
    prompts = (sample["prompt"] for sample in samples)
    return next(
        (text for text in prompts if text.isprintable() and text[:1].isalnum() and "'" not in text), "Once upon a time"
    )


def arguments_to_try(variant: Variant, job: Job, model: str) -> list[str]:
    """The arguments of the `snakelm` command that tries out a training job's model."""
    words = ["chat", model] if is_chat_stage(job.stage) else ["generate", model, "--prompt", _example_prompt()]
    brings_code = ":" in variant.setup.model.arch or variant.config.trust_remote_code
    return words + ["--trust-remote-code"] * brings_code


class Commands:
    def __init__(self, workflow: Any, adapter: SnakemakeAdapter) -> None:
        self._workflow = workflow
        self._adapter = adapter
        self._start = Path(workflow.rundir)
        # Snakemake's parsed settings don't say which options the user typed, so the arguments are used.
        typed = os.environ.pop(OPTIONS_VARIABLE, None)
        self._runner = ["snakemake"] if typed is None else ["snakelm", "run"]
        self._options = sys.argv[1:] if typed is None else shlex.split(typed)

    def path(self, path: Path | str) -> str:
        """A path as the user's shell would find it. `--directory` may have changed the working directory."""
        absolute = Path(path).absolute()
        return str(absolute.relative_to(self._start) if absolute.is_relative_to(self._start) else absolute)

    def _line(self, name: str, *words: str) -> str:
        program = _program(name)
        return shlex.join([self.path(program) if program != name else name, *words])

    def snakelm(self, *words: str) -> str:
        return self._line("snakelm", *words)

    def in_working_directory(self, *words: str) -> str:
        """A `snakelm` command that reads the store, and so must run in the working directory."""
        if Path.cwd() == self._start:
            return self.snakelm(*words)
        return f"(cd {shlex.quote(self.path('.'))} && {shlex.join([_program('snakelm'), *words])})"

    def again(self) -> str:
        """The command that started this run."""
        return self._line(*self._runner, *self._options)

    def with_config(self, assignment: str) -> str:
        """This run's command with one more setting. It joins the last `--config`, as Snakemake ignores the others."""
        options = list(self._options)
        flags = [index for index, word in enumerate(options) if word in ("--config", "-C")]
        end = options.index("--") if "--" in options else len(options)
        if flags:
            end = next((index for index in range(flags[-1] + 1, end) if options[index].startswith("-")), end)
        options[end:end] = [assignment] if flags else ["--config", assignment]
        return self._line(*self._runner, *options)

    def for_the_report(self) -> str:
        """This run's command without its targets, `--until` and `--omit-from`, so that it builds the report."""
        settings = self._workflow.dag_settings
        targets = {*settings.targets, *settings.until, *settings.omit_from, "--until", "-U", "--omit-from", "-O", "--"}
        options = [word for word in self._options if word not in targets]
        return self._line(*self._runner, *([] if self._adapter.is_whole_workflow else [REPORT]), *options)
