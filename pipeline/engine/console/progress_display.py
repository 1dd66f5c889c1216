"""Shows what the running jobs report: their log lines, their warnings, and a progress bar for each that trains."""

import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pipeline.engine import terminal
from pipeline.engine.jobs.job_output import job_name
from pipeline.engine.terminal import ERROR, WARNING, duration, show
from pipeline.store.jobs import STORE, Job
from pipeline.store.manifests import add_counts, describe_dropped

MAX_JOBS_SHOWN_IN_FULL = 3
"""A stage with more jobs is summarised: it shows the sums of their counts, and only the last line of each job."""
MAX_SUMMARISED_LINES = 12
MAX_SIMILAR_WARNINGS = 3
FIRST_HEARTBEAT_SECONDS = 30
MAX_HEARTBEAT_SECONDS = 3600
BAR_WIDTH = 40
MIN_BAR_WIDTH = 5


class Warnings:
    """The warnings of a run. Those that differ only in their numbers, as shards' do, are limited and counted."""

    def __init__(self) -> None:
        self._groups: dict[str, dict[str, str]] = defaultdict(dict)
        """Each group maps similar texts to the job that first gave each."""

    def add(self, job: str, text: str) -> bool:
        """Returns whether the warning should be printed."""
        group = self._groups[re.sub(r"\d[\d,.]*", "0", text)]
        if text in group:
            return False
        group[text] = job
        return len(group) <= MAX_SIMILAR_WARNINGS

    def lines(self) -> list[str]:
        lines = []
        for group in self._groups.values():
            lines += [f"[{job}] {text}" for text, job in list(group.items())[:MAX_SIMILAR_WARNINGS]]
            if len(group) > MAX_SIMILAR_WARNINGS:
                lines[-1] += f" ({len(group) - MAX_SIMILAR_WARNINGS:,} more like this are in the stage's logs.)"
        return lines


@dataclass
class _StageProgress:
    name: str
    jobs: int
    ended: int = 0
    busy_seconds: float = 0
    next_heartbeat: float = FIRST_HEARTBEAT_SECONDS
    counts: list[dict[str, Any]] = field(default_factory=list)
    shown_lines: set[str] = field(default_factory=set)
    has_hidden_lines: bool = False

    @property
    def is_summarised(self) -> bool:
        return self.jobs > MAX_JOBS_SHOWN_IN_FULL

    def summary(self) -> str:
        counts = add_counts(self.counts)
        dropped = describe_dropped(counts.pop("dropped", {}))
        sums = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        line = f"[{self.name}] {self.jobs:,} jobs"
        line += f": {sums}{dropped}" if sums else " have ended"
        if self.has_hidden_lines:
            line += f". Their logs are in {STORE / self.name}/"
        return line


@dataclass
class _JobProgress:
    name: str
    stage: _StageProgress
    started: float
    last_line: str = ""
    training: dict[str, Any] | None = None
    """The last progress event, which only a training job sends."""

    @property
    def _jobs_done(self) -> list[str]:
        return [f"{self.stage.ended:,} of {self.stage.jobs:,} jobs done"] if self.stage.is_summarised else []

    def line(self) -> str:
        """The job's state as plain text."""
        if self.training:
            facts = [_step(self.training), *_loss_and_time_left(self.training)]
        else:
            facts = [f"running for {duration(time.monotonic() - self.started)}"]
        return f"[{self.name}] {', '.join(facts + self._jobs_done)}"

    def bar(self, width: int) -> RenderableType:
        """One line. A narrow terminal loses the speed and the step first, then the bar, then part of the name."""
        if not self.training:
            return Text(self.line(), no_wrap=True, overflow="crop")
        step = self.training["step"]
        steps = max(1, self.training["steps"])
        percent = f"{100 * step // steps:3d}%"
        facts = ", ".join(_loss_and_time_left(self.training))
        for detail in [_step(self.training), *self._jobs_done, *_speed(self.training)]:
            if len(f"[{self.name}] {percent}  {facts}, {detail}") + 3 * MIN_BAR_WIDTH <= width:
                facts += f", {detail}"
        name = self.name[: max(1, width - len(f"[] {percent} {facts}"))]
        left = f"[{name}] {percent}"
        bar_width = min(BAR_WIDTH, width - len(f"{left}  {facts}"))
        if bar_width < MIN_BAR_WIDTH:
            return Text(f"{left} {facts}", no_wrap=True, overflow="crop")
        row = Table.grid(padding=(0, 1))
        row.add_row(left, ProgressBar(steps, step, bar_width), facts)
        return row


def _step(training: dict[str, Any]) -> str:
    return f"step {training['step']:,} of {training['steps']:,}"


def _loss_and_time_left(training: dict[str, Any]) -> list[str]:
    seconds = training["seconds_left"]
    return [training["figure"]] if seconds is None else [training["figure"], f"{duration(seconds)} left"]


def _speed(training: dict[str, Any]) -> list[str]:
    speed = training["tokens_per_second"]
    return [f"{speed:,.0f} tokens/s"] if speed else []


class ProgressDisplay:
    """Snakemake's threads report the start and failure of jobs, and the `EventPipe`'s thread delivers their events."""

    def __init__(self) -> None:
        self.warnings = Warnings()
        self.stopping = False
        """Set by Ctrl-C. From then on, what libraries print is only their reaction to it, and is dropped."""
        self.foreign_jobs: set[int] = set()
        """The running jobs of the user's own rules. They write straight to the terminal, so no bars are drawn."""
        self._stages: dict[str, _StageProgress] = {}
        self._jobs: dict[str, _JobProgress] = {}
        self._running: dict[str, _JobProgress] = {}
        self._last_update = 0.0
        self._lock = threading.Lock()
        self._live = Live(console=terminal.CONSOLE, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)

    def start(self, job: Job, jobs_in_stage: int) -> None:
        with self._lock:
            stage = self._stages.setdefault(job.stage, _StageProgress(job.stage, jobs_in_stage))
            stage.jobs = jobs_in_stage
            is_retry = job.key in self._jobs and job.key not in self._running
            if is_retry:
                stage.ended -= 1
            self._jobs[job.key] = self._running[job.key] = _JobProgress(job_name(job), stage, time.monotonic())

    def fail(self, job: Job, *, keep_going: bool) -> None:
        with self._lock:
            self._jobs[job.key].last_line = ""
            self._end(job.key)
            if keep_going or self._running:
                show(f"[{job_name(job)}] failed. The reason follows when the other jobs have ended.", ERROR)

    def receive(self, events: list[dict[str, Any]]) -> None:
        """Prints the events, and updates the bars. It is called several times a second, with or without events."""
        with self._lock:
            for event in events:
                if job := self._jobs.get(event.get("key", "")):
                    self._handle(job, event)
                elif "text" in event and not self.stopping:  # What a library printed. It may have colours.
                    terminal.CONSOLE.print(Text.from_ansi(event["text"]), soft_wrap=True)
            if not terminal.CONSOLE.is_interactive or self.foreign_jobs:
                self._print_heartbeats()
            elif self.stopping:
                self._draw([Text("Stopping. Training jobs save a checkpoint first.")])
            else:
                width = terminal.CONSOLE.width - len("^C")  # The terminal echoes Ctrl-C behind the last bar.
                self._draw([job.bar(width) for job in self._running.values()])
            self._last_update = time.monotonic()

    @contextmanager
    def without_bars(self) -> Iterator[None]:
        """Erases the bars, so that Snakemake can print. The next `receive` draws them again."""
        with self._lock:
            self._draw([])
            yield

    def close(self) -> None:
        with self.without_bars():
            self._live.stop()

    def _draw(self, lines: list[RenderableType]) -> None:
        if lines and not self._live.is_started:
            self._live.start()
            terminal.CONSOLE.show_cursor()  # rich hides it, and it would stay hidden if the run were killed.
        if self._live.is_started:
            self._live.update(Group(*lines), refresh=True)

    def _handle(self, job: _JobProgress, event: dict[str, Any]) -> None:
        match event["kind"]:
            case "progress":
                job.training = event
            case "ended":
                self._end(event["key"])
            case "info" if not job.stage.is_summarised:
                line = f"[{job.name}] {event['text']}"
                if line not in job.stage.shown_lines:
                    job.stage.shown_lines.add(line)
                    show(line)
            case "info" if event["counts"]:
                job.stage.counts.append(event["counts"])
            case "info":
                job.last_line = event["text"]
            case "warning":
                if self.warnings.add(job.name, event["text"]):
                    show(f"[{job.name}] {event['text']}", WARNING)
            case "explained error":
                if self.stopping:  # Otherwise it is printed at the end of the run.
                    show(f"[{job.name}] {event['text'].rstrip()}", ERROR)
            case _:
                if not self.stopping:  # A traceback after Ctrl-C is caused by it.
                    show(f"[{job.name}] {event['text'].rstrip()}", ERROR)

    def _end(self, key: str) -> None:
        job = self._running.pop(key, None)
        if job is None or self.stopping:
            return
        stage = job.stage
        stage.ended += 1
        if job.last_line and job.last_line not in stage.shown_lines:
            if len(stage.shown_lines) < MAX_SUMMARISED_LINES:
                stage.shown_lines.add(job.last_line)
                show(f"[{job.name}] {job.last_line}")
            else:
                stage.has_hidden_lines = True
        if stage.ended == stage.jobs and (stage.counts or stage.has_hidden_lines):
            show(stage.summary())

    def _print_heartbeats(self) -> None:
        """In place of bars: one line for a stage whenever the time that it has run has doubled."""
        now = time.monotonic()
        oldest_jobs = {job.stage.name: job for job in reversed(self._running.values())}
        for job in oldest_jobs.values():
            stage = job.stage
            stage.busy_seconds += now - max(self._last_update, job.started)
            if stage.busy_seconds >= stage.next_heartbeat:
                stage.next_heartbeat = stage.busy_seconds + min(stage.busy_seconds, MAX_HEARTBEAT_SECONDS)
                show(job.line())
