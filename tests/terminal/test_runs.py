"""What real runs print. The commands that they suggest are tried out."""

import fcntl
import json
import os
import pty
import re
import select
import shlex
import shutil
import signal
import struct
import sys
import termios
from contextlib import chdir, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
from snakemake.cli import parse_args, parse_config

from benchmarks.kill_resume import kill
from pipeline.config.loading import read_config
from pipeline.engine.console.commands import Commands
from pipeline.engine.console.progress_display import Warnings
from pipeline.engine.console.summary import Summary
from pipeline.engine.planning.results import targets
from pipeline.engine.snakemake.projects import OPTIONS_VARIABLE
from pipeline.store.jobs import STORE
from pipeline.store.publishing import published
from pipeline.store.runs import run_id
from tests.projects import ROOT, Project, edit, stories, wait_for

pytestmark = pytest.mark.slow
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "TERM": "xterm"}
RUN = "snakelm run --cores 1 --configfile my.yaml"


def shell(project, command, check=True):
    return project._call(command, check, shell=True, env=ENVIRONMENT)


def command_after(heading, output):
    return re.search(f"{heading}[^:]*:\n  (.*)", output)[1]


def arguments_of(command):
    program, *arguments = shlex.split(command)
    assert program == "snakelm"
    return arguments


def summary_of(output):
    return output.partition("\nFinished in")[2]


class Terminal:
    """A command in a pseudo-terminal of 50 columns, which turns the key Ctrl-C into a signal."""

    def __init__(self, folder, command):
        self.keyboard, screen = pty.openpty()
        fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", 24, 50, 0, 0))

        def own_the_terminal():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        options = dict.fromkeys(("stdin", "stdout", "stderr"), screen)
        options |= {"start_new_session": True, "preexec_fn": own_the_terminal}
        self.process = psutil.Popen(f"exec {command}", shell=True, cwd=folder, env=ENVIRONMENT, **options)
        os.close(screen)
        self.written = b""

    def read(self):
        with suppress(OSError):  # Its end.
            while select.select([self.keyboard], [], [], 0)[0] and (more := os.read(self.keyboard, 2**16)):
                self.written += more
        return self.written.decode(errors="replace")

    def interrupt(self, when):
        """Returns the lines that stay, joined again where they were wrapped."""
        try:
            wait_for(lambda: when(self) or self.process.poll() is not None)
            os.write(self.keyboard, b"\x03")
            wait_for(lambda: self.read() and self.process.poll() is not None)
        finally:
            kill(self.process)
        lines = [re.sub(r"\x1b\[[?\d;]*[A-Za-z]", "", line).rpartition("\r")[2] for line in self.read().split("\r\n")]
        os.close(self.keyboard)
        output = re.sub(r"(?<!:)\n  ", " ", "\n".join(lines))
        assert self.process.returncode != 0, output
        assert not re.search("error|traceback|killed|failed", output, re.IGNORECASE), output
        return output


def test_a_first_run_prints_little_and_ends_with_what_matters(finished_once):
    output = (finished_once.folder / "output.txt").read_text()
    assert len(output.splitlines()) <= 60
    assert not re.search("localrule|jobid|Job stats|Complete log", output)
    (log,) = finished_once.folder.glob(".snakemake/log/*.log")
    assert "localrule pretrain:" in log.read_text()
    assert "step 20/20" in finished_once.entry("pretrain").log.read_text()

    summary = summary_of(output)
    scores = finished_once.json("eval/metrics.json")
    for stage, job in finished_once.plan().main.training.items():
        assert re.search(f"Run {run_id(job)}:\n(- .*\n)*- bits per byte {scores[stage]['bits_per_byte']:.3f}", summary)
    assert "last run" not in summary
    warnings = re.findall(r".*Warning.*", output.removesuffix(summary))
    assert warnings
    assert re.findall(r".*Warning.*", summary) == warnings
    assert "Model: results/sft/model\nReport: results/report.html\n" in summary


def summarise(project, capsys, result, *options):
    """Builds a result in this process, and returns the summary of `snakelm run OPTIONS`, typed one folder above."""
    before = published(project.folder / STORE)
    project.build(result)
    plan = project.plan()
    asked = plan.graph.ancestors(part.key for part in plan.publications[result].parts)
    adapter = SimpleNamespace(
        pipeline=plan.pipeline,
        plan=plan,
        asked=asked,
        asked_results={target.name: target for target in targets(plan.pipeline, "")},
        warnings=[],
        is_whole_workflow=True,
    )
    arguments = parse_args(list(options))[1]
    dag_settings = SimpleNamespace(targets=arguments.targets, until=(), omit_from=())
    workflow = SimpleNamespace(rundir=project.folder.parent, dag_settings=dag_settings)
    capsys.readouterr()
    with chdir(project.folder), patch.dict(os.environ, ENVIRONMENT | {OPTIONS_VARIABLE: shlex.join(options)}):
        Summary(adapter, Commands(workflow, adapter)).print_all(1, before, Warnings())
    return capsys.readouterr().err


def test_from_another_folder_the_next_commands_lead_to_scores_against_the_last_run(finished, capsys):
    before = finished.json("eval/metrics.json")["sft"]["chat_loss"]
    finished.configure(sft={"steps": 12}, eval={"max_chats": 2})
    options = ["-d", "project", "--configfile", "project/my.yaml"]
    model = summarise(finished, capsys, "sft", "results/sft/model", *options)
    assert "chat loss" not in model
    assert "Model: project/results/sft/model\n" in model
    assert "Report:" not in model
    assert command_after("for the scores and the report", model) == f"snakelm run {' '.join(options)}"

    output = summarise(finished, capsys, "report", *options)
    after = finished.json("eval/metrics.json")["sft"]["chat_loss"]
    assert after < before
    assert re.search(rf"chat loss {after:.3f} ± [\d.]+ on \d+ chats, better than the last run's {before:.3f}", output)
    assert re.search(r"exact match .*, not comparable with the last run", output)  # It answered other chats.
    assert re.search(r"Run pretrain-\w+:\n- bits per byte .*, as in the last run", output)
    outside = Project(finished.folder.parent)
    assert outside.snakelm(*arguments_of(command_after("try the model", output)), typed=b"Hello\n").output


def test_the_summary_repeats_the_warnings_of_a_stage_that_did_not_run_again(finished, capsys):
    output = summarise(finished, capsys, "report")
    assert not finished.computed
    assert "[sft] Warning: the model's answers will often not end" in output


def test_an_idle_run_says_only_where_the_results_are(finished):
    outside = Project(finished.folder.parent)
    idle = shell(outside, "snakelm run --cores 1 -d project --configfile project/my.yaml")
    assert idle.idle
    assert len(idle.output.splitlines()) <= 6
    assert "Report: project/results/report.html" in idle.output


@pytest.mark.end_to_end
def test_ctrl_c_saves_all_processes_and_suggests_commands_that_work(finished):
    finished.configure(pretrain={"steps": 100_000}, data={"chats": None})
    command = f"{RUN} --config processes=2 -k"
    terminal = Terminal(finished.folder, command)
    output = terminal.interrupt(lambda _: re.search(r"\[pretrain\] +0% .* loss [\d.]+, .* left", terminal.read()))
    step, name = re.search(r"pretrain is saved at step ([\d,]+) of 100,000, as the run (\S+)\.", output).groups()
    (checkpoint,) = finished.results.glob(f".store/{name.replace('-', '/')}*/work/checkpoints/step-*")
    assert int(checkpoint.name.split("-")[1]) == int(step.replace(",", ""))
    assert "% " not in output  # The bar is gone.
    assert command_after("To resume", output) == command
    assert finished.snakelm(*arguments_of(command_after("To try the checkpoint", output))).output.strip()

    finishing = parse_args(arguments_of(command_after("To finish pretrain early", output))[1:])[1]
    overrides = json.loads(json.dumps(read_config([], parse_config(finishing.config)).values))
    assert overrides.pop("processes") == 2
    finished.configure(**overrides).configure(pretrain={"grad_accum": 2}).build("pretrain")
    manifest = finished.json("pretrain/manifest.json")
    assert manifest["steps"] == overrides["pretrain"]["steps"] < 100_000
    assert manifest["settings"]["pretrain"]["continue_from"] == name


def starts(module):
    def condition(terminal):
        with suppress(psutil.Error):
            return any(module in child.cmdline() for child in terminal.process.children(recursive=True))
        return False

    return condition


@pytest.mark.end_to_end
def test_ctrl_c_while_a_stage_starts_is_no_error(project):
    output = Terminal(project.folder, RUN).interrupt(starts("pipeline.stages.data.ingest"))
    assert f"To resume, repeat the command:\n  {RUN}" in output


OWN_RULES = f"""
include: "{ROOT / "Snakefile"}"

rule mine:
    output: "mine.txt"
    shell: "echo my own words >&2; exit 3"
"""


@pytest.mark.end_to_end
def test_our_failure_is_told_once_and_snakemake_s_output_stays_for_own_rules_and_on_request(project):
    (project.folder / "corpus" / "a.jsonl").unlink()
    (project.folder / "corpus" / "b.jsonl").write_text('{"text": \n')
    project.configure(data={"chats": None})
    output = project.snakemake("results/data/manifest.json", check=False).output
    assert output.count("not valid JSON") == 1
    assert not re.search("Error in rule|CalledProcessError|WorkflowError", output)
    assert "not valid JSON" in (project.folder / output.partition("Its log: ")[2].strip()).read_text()

    full = project.snakemake("results/data/manifest.json", "-p", check=False).output
    for words in ("Job stats:", "localrule ingest:", "Error in rule ingest:", "not valid JSON"):
        assert words in full

    (project.folder / "workflow").mkdir()
    (project.folder / "workflow" / "Snakefile").write_text(OWN_RULES)
    own = shell(project, RUN.replace("run", "run mine.txt"), check=False)
    assert own.status != 0
    for words in ("localrule mine:", "my own words", "exit status 3", "Error in rule mine:", "Complete log"):
        assert words in own.output
    assert "Model:" not in own.output


def test_a_named_snakefile_wins_over_the_project_s_and_snakemake_s_own_error_is_shown(project):
    (project.folder / "Snakefile").write_text(OWN_RULES)
    named = shell(project, f"snakelm run mine.txt -s {ROOT / 'Snakefile'} --configfile my.yaml", check=False)
    assert "No rule to produce mine.txt" in named.output


def test_the_config_that_init_writes_trains_on_one_s_own_files(tmp_path):
    command = command_after("for your own data", Project(tmp_path).snakelm("init", "mine").output)
    assert command == "cd mine && snakelm run --configfile config/my.yaml"
    mine = Project(tmp_path / "mine")
    (mine.folder / "my-texts").mkdir()
    texts = stories(400)
    for number in range(20):
        (mine.folder / "my-texts" / f"{number}.txt").write_text("\n\n".join(texts[number::20]))
    config = shutil.copy(mine.folder / "config" / "my.yaml", mine.folder / "my.yaml")
    edit(config, "minutes: 5", "minutes: 0.03")
    assert "read 20 records" in mine.build().output
    assert (mine.results / "pretrain" / "model" / "model.safetensors").exists()
    assert (mine.results / "report.html").exists()
