"""What the terminal shows, given the events of jobs."""

import io
import os
import re
import subprocess
import sys

import pytest

from pipeline.engine import terminal
from pipeline.engine.console.event_pipe import EventPipe
from pipeline.engine.console.progress_display import ProgressDisplay
from pipeline.engine.jobs.job_output import counted
from pipeline.engine.planning.reasons import merge_similar
from pipeline.store.jobs import Job


@pytest.fixture
def display():
    return ProgressDisplay()


@pytest.fixture
def on_terminal(monkeypatch):
    """Returns a function that makes standard error a terminal of the given width, and returns a display for it."""

    def display(columns):
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setattr(terminal, "CONSOLE", terminal.stderr_console())
        return ProgressDisplay()

    return display


def without_escape_codes(text):
    return re.sub(r"\x1b\[[?\d;]*[A-Za-z]|\r", "", text)


def start(display, stage, number=0, of=1, run=""):
    """Returns a function that sends the job's events."""
    job = Job(stage, f"{stage}{number}", "", {}, {}, {}, {}, {}, {}, run=run)
    display.start(job, of)
    return lambda kind, **fields: display.receive([{"key": job.key, "kind": kind, "counts": None, **fields}])


def progress(step, left=600):
    return {"step": step, "steps": 20_000, "figure": "loss 2.500", "seconds_left": left, "tokens_per_second": 12345.6}


def test_many_shards_give_one_line_with_their_sums(display, capsys):
    for number in range(200):
        send = start(display, "clean", number, of=200)
        send("info", text="10 documents", **counted({"documents": 10}, {"duplicate": number % 2}))
        send("ended")
    assert capsys.readouterr().err == "[clean] 200 jobs: 2,000 documents, dropped 100 (duplicate)\n"


def test_many_experiments_give_few_lines_and_no_warning_goes_uncounted(display, capsys):
    for number in range(100):
        send = start(display, "sft", number, of=100, run=f"seed={number}")
        send("info", text="it starts")
        send("warning", text="Warning: alike")
        send("warning", text=f"Warning: {number} epochs")
        if number == 70:
            send("warning", text="Warning: rare")
        send("info", text=f"finished with {number}")
        send("ended")
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) < 20
    assert {"[seed=0 sft] finished with 0", "[seed=70 sft] Warning: rare"} < set(lines)
    assert lines[-1] == "[sft] 100 jobs have ended. Their logs are in results/.store/sft/"
    assert len(display.warnings.lines()) == 5
    assert "97 more like this" in display.warnings.lines()[3]


def test_planning_says_once_what_holds_for_many_experiments():
    notices = [f"run{number} sft: will restart" for number in range(30)] + ["sft: is restored", "cleared the lock"]
    merged = list(merge_similar(notices))
    assert merged == [
        "run0 sft and 29 more: will restart",
        "sft: is restored",
        "cleared the lock",
    ]


def test_a_piped_run_prints_progress_at_a_falling_rate(display, capsys, monkeypatch):
    now = [0]
    monkeypatch.setattr("pipeline.engine.console.progress_display.time.monotonic", lambda: now[0])
    send = start(display, "pretrain")
    for now[0] in range(0, 4 * 3600, 10):
        send("progress", **progress(now[0]))
    lines = capsys.readouterr().err.splitlines()
    seconds = [int(re.search(r"step ([\d,]+) ", line)[1].replace(",", "")) for line in lines]
    assert seconds == [30, 60, 120, 240, 480, 960, 1920, 3840, 7440, 11040]
    assert lines[0] == "[pretrain] step 30 of 20,000, loss 2.500, 10 min left"


@pytest.mark.parametrize("columns", [40, 50, 80, 160])
def test_each_job_has_a_bar_that_fits_with_its_loss_and_its_time_left(on_terminal, capsys, columns):
    display = on_terminal(columns)
    start(display, "pretrain", 0, of=2)("progress", **progress(5000))
    send = start(display, "pretrain", 1, of=2, run="a-rather-long-name-of-an-experiment")
    capsys.readouterr()
    send("progress", **progress(10_000, left=30))
    first, second = without_escape_codes(capsys.readouterr().err).split("\n")
    assert re.match(r"\[pretr\w*\]  25% .*loss 2.500, 10 min left", first)
    assert re.match(r"\[a-.*\]  50% .*loss 2.500, 30 s left", second)
    assert ("━" in first) == (columns > 40)
    assert ("12,346 tokens/s" in first) == (columns == 160)
    assert max(len(first), len(second)) < columns


def test_no_bar_is_drawn_while_a_rule_of_the_user_writes_to_the_terminal(on_terminal, capsys):
    display = on_terminal(80)
    send = start(display, "pretrain")
    send("progress", **progress(5000))
    assert "25%" in capsys.readouterr().err
    display.foreign_jobs.add(7)
    with display.without_bars():
        assert capsys.readouterr().err == "\r\x1b[2K"
    send("progress", **progress(10_000))
    assert capsys.readouterr().err == ""


def test_text_is_not_markup_and_only_prose_is_wrapped(on_terminal, capsys):
    on_terminal(20)
    path = "results/a/path/that/is/too/long"
    terminal.show(f"[bold]1[/] :smile: is in {path}\n  snakelm chat {path} --top-k 3")
    assert capsys.readouterr().err == f"[bold]1[/] :smile:\n  is in\n  {path}\n  snakelm chat {path} --top-k 3\n"


def test_piped_output_is_one_plain_line_per_event(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(terminal, "CONSOLE", terminal.stderr_console())
    text = "Warning: [red]" + " word" * 100
    send = start(ProgressDisplay(), "pretrain")
    send("progress", **progress(5000))
    send("warning", text=text)
    assert capsys.readouterr().err == f"[pretrain] {text}\n"


def test_a_run_outlasts_the_reader_of_its_output(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", pipe)
        terminal.say("nobody reads this")


def test_a_table_aligns_wide_characters_and_keeps_every_cell_whole():
    rows = [["日本語", "1,000", "[red]x[/] " * 30 + ":smile:"], ["b", "2", ""]]
    assert terminal.table_lines(["id", "steps", "note"], rows, right_aligned=["steps"]) == [
        "id      steps  note",
        f"日本語  1,000  {rows[0][2]}",
        "b           2",
    ]


def test_after_ctrl_c_only_a_real_failure_is_shown(display, capsys):
    send = start(display, "pretrain")
    send("explained error", text="held back for the end")
    display.receive([{"kind": "output", "text": "a library's warning"}])
    display.stopping = True
    display.receive([{"kind": "output", "text": "KeyboardInterrupt"}])
    send("error", text="Traceback: the peer has left")
    send("explained error", text="the disk is full")
    assert capsys.readouterr().err == "a library's warning\n[pretrain] the disk is full\n"


def test_the_event_pipe_tells_events_from_what_a_library_prints():
    received = []
    pipe = EventPipe(received.extend)
    printed = r"""10%%\r100%%\nunfinished\036{"kind": "ended"}\nnot UTF-8: \377\nlast words"""
    subprocess.run(f"{pipe.redirection('abc')} exec sh -c 'printf \"$0\" >&2' '{printed}'", shell=True, check=True)
    pipe.close()
    texts = [event.get("text", event["kind"]) for event in received]
    assert texts == ["100%", "unfinished", "ended", "not UTF-8: \ufffd", "last words"]
