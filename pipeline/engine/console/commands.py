"""Commands for the user to copy. They work in the folder and the shell that the run was started from."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

from pipeline.engine.planning.variant import Variant
from pipeline.engine.snakemake.adapter import SnakemakeAdapter
from pipeline.engine.snakemake.projects import OPTIONS_VARIABLE
from pipeline.store.atomic import read_note
from pipeline.store.jobs import Job

REPORT = "results/report.html"


def _program(name: str) -> str:
    """With its path where the environment is not activated, as under `make`."""
    ours = Path(sysconfig.get_path("scripts"), name)
    found = shutil.which(name)
    return name if not ours.exists() or (found and ours.samefile(found)) else str(ours)


def _opening() -> str:
    """One in the language of the text, once that has been evaluated."""
    samples = read_note(Path("results/eval/samples.json")).get("pretrain", {}).get("prompts", [])
    prompts = (sample["prompt"] for sample in samples)
    return next(
        (text for text in prompts if text.isprintable() and text[:1].isalnum() and "'" not in text), "Once upon a time"
    )


def words_to_try(variant: Variant, job: Job, model: str) -> list[str]:
    """Those after `snakelm` that run the model of a training job."""
    words = ["generate", model, "--prompt", _opening()] if job.stage == "pretrain" else ["chat", model]
    brings_code = ":" in variant.setup.model.arch or variant.config.trust_remote_code
    return words + ["--trust-remote-code"] * brings_code


class Commands:
    def __init__(self, workflow: Any, adapter: SnakemakeAdapter) -> None:
        self._workflow = workflow
        self._adapter = adapter
        self._start = Path(workflow.rundir)
        # Snakemake's settings no longer tell what was typed from what a profile or a default gave.
        typed = os.environ.pop(OPTIONS_VARIABLE, None)
        self._runner = ["snakemake"] if typed is None else ["snakelm", "run"]
        self._options = sys.argv[1:] if typed is None else shlex.split(typed)

    def path(self, path: Path | str) -> str:
        """From one in the working directory, which --directory may have changed."""
        absolute = Path(path).absolute()
        return str(absolute.relative_to(self._start) if absolute.is_relative_to(self._start) else absolute)

    def _line(self, name: str, *words: str) -> str:
        program = _program(name)
        return shlex.join([self.path(program) if program != name else name, *words])

    def snakelm(self, *words: str) -> str:
        return self._line("snakelm", *words)

    def in_working_directory(self, *words: str) -> str:
        """For a `snakelm` command that reads the store."""
        if Path.cwd() == self._start:
            return self.snakelm(*words)
        return f"(cd {shlex.quote(self.path('.'))} && {shlex.join([_program('snakelm'), *words])})"

    def again(self) -> str:
        return self._line(*self._runner, *self._options)

    def with_config(self, assignment: str) -> str:
        """Of several --config, Snakemake takes only the last. Of its words, the later ones win."""
        options = list(self._options)
        flags = [index for index, word in enumerate(options) if word in ("--config", "-C")]
        end = options.index("--") if "--" in options else len(options)
        if flags:
            end = next((index for index in range(flags[-1] + 1, end) if options[index].startswith("-")), end)
        options[end:end] = [assignment] if flags else ["--config", assignment]
        return self._line(*self._runner, *options)

    def for_the_report(self) -> str:
        """The same run without its targets, and without what ends it early."""
        settings = self._workflow.dag_settings
        targets = {*settings.targets, *settings.until, *settings.omit_from, "--until", "-U", "--omit-from", "-O", "--"}
        options = [word for word in self._options if word not in targets]
        return self._line(*self._runner, *([] if self._adapter.is_whole_workflow else [REPORT]), *options)
