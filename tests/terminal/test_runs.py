"""What real runs print. The commands that they suggest are run as they are printed."""

import fcntl
import os
import pty
import re
import select
import signal
import struct
import sys
import termios
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.kill_resume import kill
from pipeline.store.runs import run_id
from tests.projects import ROOT, Project, edit, stories, wait_for

pytestmark = pytest.mark.slow
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "TERM": "xterm"}
RUN = "snakelm run --cores 1 --configfile my.yaml"


def shell(project, command, check=True):
    return project._call(command, check, shell=True, env=ENVIRONMENT)


def command_after(heading, output):
    return re.search(f"{heading}[^:]*:\n  (.*)", output)[1]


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
        lines = [re.sub(r"\x1b\[\d*[A-Za-z]", "", line).rpartition("\r")[2] for line in self.read().split("\r\n")]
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


def test_from_another_folder_the_next_commands_lead_to_scores_against_the_last_run(finished):
    before = finished.json("eval/metrics.json")["sft"]["chat_loss"]
    finished.configure(sft={"steps": 12}, eval={"max_chats": 2})
    outside = Project(finished.folder.parent)
    model = shell(outside, "snakelm run results/sft/model --cores 1 -d project --configfile project/my.yaml").output
    assert "chat loss" not in model
    assert "Model: project/results/sft/model\n" in model
    assert "Report:" not in model

    output = shell(outside, command_after("for the scores and the report", model)).output
    after = finished.json("eval/metrics.json")["sft"]["chat_loss"]
    assert after < before
    assert re.search(rf"chat loss {after:.3f} ± [\d.]+ on \d+ chats, better than the last run's {before:.3f}", output)
    assert re.search(r"exact match .*, not comparable with the last run", output)  # It answered other chats.
    assert re.search(r"Run pretrain-\w+:\n- bits per byte .*, as in the last run", output)
    assert "[sft] finished" not in output
    assert "[sft] Warning: the model's answers will often not end" in summary_of(output)
    assert shell(outside, f"echo Hello | {command_after('try the model', output)}").output

    idle = shell(outside, command_after("for the scores and the report", model))
    assert idle.idle
    assert len(idle.output.splitlines()) <= 6
    assert "Report: project/results/report.html" in idle.output


def test_ctrl_c_says_what_was_saved_and_the_ways_on_work(finished):
    finished.configure(pretrain={"steps": 100_000}, data={"chats": None})
    terminal = Terminal(finished.folder, f"{RUN} --config seed=1 -k")
    output = terminal.interrupt(lambda _: re.search(r"\[pretrain\] +0% \|.*\| loss [\d.]+, .* left", terminal.read()))
    step, name = re.search(r"pretrain is saved at step ([\d,]+) of 100,000, as the run (\S+)\.", output).groups()
    (checkpoint,) = finished.results.glob(f".store/{name.replace('-', '/')}*/work/checkpoints/step-*")
    assert int(checkpoint.name.split("-")[1]) == int(step.replace(",", ""))
    assert command_after("To go on", output) == f"{RUN} --config seed=1 -k"
    assert shell(finished, command_after("To try it", output)).output.strip()

    finishing = command_after("To finish pretrain early", output)
    assert "Report: results/report.html" in shell(finished, finishing).output
    manifest = finished.json("pretrain/manifest.json")
    assert manifest["steps"] == int(re.search(r"steps: (\d+)", finishing)[1])
    assert (manifest["settings"]["seed"], manifest["settings"]["pretrain"]["continue_from"]) == (1, name)


def starts(module):
    def condition(terminal):
        with suppress(psutil.Error):
            return any(module in child.cmdline() for child in terminal.process.children(recursive=True))
        return False

    return condition


def test_ctrl_c_while_a_stage_starts_is_no_error(project):
    output = Terminal(project.folder, RUN).interrupt(starts("pipeline.stages.data.ingest"))
    assert f"To go on, repeat the command:\n  {RUN}" in output


def test_ctrl_c_saves_with_several_processes(finished):
    finished.configure(pretrain={"steps": 100_000}, processes=2)
    output = Terminal(finished.folder, RUN).interrupt(lambda terminal: " left" in terminal.read())
    assert "pretrain is saved at step" in output


OWN_RULES = f"""
include: "{ROOT / "Snakefile"}"

rule mine:
    input: "results/eval/metrics.json"
    output: "mine.txt"
    shell: "echo my own words >&2; exit 3"
"""


def test_own_rules_and_snakemake_s_own_errors_keep_their_output(finished):
    (finished.folder / "workflow").mkdir()
    (finished.folder / "workflow" / "Snakefile").write_text(OWN_RULES)
    result = shell(finished, RUN.replace("run", "run mine.txt"), check=False)
    assert result.status != 0
    for words in ("localrule mine:", "my own words", "exit status 3", "Error in rule mine:", "Complete log"):
        assert words in result.output
    assert "Model:" not in result.output
    named = shell(finished, f"snakelm run mine.txt -s {ROOT / 'Snakefile'} --configfile my.yaml", check=False)
    assert "No rule to produce mine.txt" in named.output


def test_a_failure_is_told_once_and_snakemake_s_full_output_is_a_flag_away(project):
    (project.folder / "corpus" / "b.jsonl").write_text('{"text": \n')
    output = project.snakemake("results/data/manifest.json", check=False).output
    assert output.count("not valid JSON") == 1
    assert not re.search("Error in rule|CalledProcessError|WorkflowError", output)
    assert "not valid JSON" in (project.folder / output.partition("Its log: ")[2].strip()).read_text()
    full = project.snakemake("results/data/manifest.json", "-p", check=False).output
    for words in ("Job stats:", "localrule ingest:", "Error in rule ingest:", "not valid JSON"):
        assert words in full


def test_the_config_that_init_writes_trains_on_one_s_own_files(tmp_path):
    place = Project(tmp_path)
    command = command_after("for your own data", shell(place, "snakelm init mine").output)
    (tmp_path / "mine" / "my-texts").mkdir()
    texts = stories(400)
    for number in range(20):
        (tmp_path / "mine" / "my-texts" / f"{number}.txt").write_text("\n\n".join(texts[number::20]))
    edit(tmp_path / "mine" / "config" / "my.yaml", "minutes: 5", "minutes: 0.25")
    output = shell(place, f"{command} --cores 1").output
    assert "read 20 records" in output
    assert "Model: results/pretrain/model\nReport: results/report.html\n" in output
    assert len(output.splitlines()) <= 60
