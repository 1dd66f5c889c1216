"""Shows the jobs at work, in about one line per stage."""

import threading
import time
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from pipeline.engine.console.warnings import Warnings
from pipeline.engine.jobs.job_output import job_name
from pipeline.engine.terminal import RED, SCREEN, YELLOW, duration
from pipeline.store.jobs import STORE, Job
from pipeline.store.manifests import add_counts, describe_dropped

FEW_JOBS = 3
"""A stage with more shows the sums of their counts, and of the other lines only each job's last."""
MOST_LINES = 12
"""Of such a stage."""
FIRST_SIGN_OF_LIFE = 30
LONGEST_SILENCE = 3600
NARROWEST_BAR = 5
WIDEST_BAR = 40


@dataclass
class _Stage:
    name: str
    jobs: int
    seconds: float = 0
    """For which any of them was at work."""
    ended: int = 0
    counts: list[dict[str, Any]] = field(default_factory=list)
    shown: set[str] = field(default_factory=set)
    withheld: bool = False
    next_sign_of_life: float = FIRST_SIGN_OF_LIFE

    @property
    def is_crowded(self) -> bool:
        return self.jobs > FEW_JOBS

    def total(self) -> str:
        counts = add_counts(self.counts)
        dropped = describe_dropped(counts.pop("dropped", {}))
        sums = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        logs = f". Their logs are in {STORE / self.name}/" if self.withheld else ""
        return f"[{self.name}] {self.jobs:,} jobs{f': {sums}{dropped}' if sums else ' have ended'}{logs}"


@dataclass
class _Running:
    name: str
    stage: _Stage
    started: float
    last_line: str = ""
    progress: dict[str, Any] | None = None

    @property
    def _place(self) -> list[str]:
        return [f"{self.stage.ended:,} of {self.stage.jobs:,} jobs done"] if self.stage.is_crowded else []

    @staticmethod
    def _outlook(progress: dict[str, Any]) -> list[str]:
        left = progress["seconds_left"]
        return [progress["figure"]] + ([] if left is None else [f"{duration(left)} left"])

    def line(self) -> str:
        if progress := self.progress:
            facts = [f"step {progress['step']:,} of {progress['steps']:,}", *self._outlook(progress)]
        else:
            facts = [f"at work for {duration(time.monotonic() - self.started)}"]
        return f"[{self.name}] {', '.join(facts + self._place)}"

    def status(self, width: int) -> str:
        """Where room is short, the loss and the time left are the last to go."""
        if not (progress := self.progress):
            return self.line()
        step, steps = progress["step"], progress["steps"]
        share = f"{100 * step // max(1, steps):3d}%"
        outlook = ", ".join(self._outlook(progress))
        speed = [f"{speed:,.0f} tokens/s"] if (speed := progress["tokens_per_second"]) else []
        further = [f"step {step:,} of {steps:,}", *self._place, *speed]
        for count in range(len(further), -1, -1):
            facts = ", ".join([outlook, *further[:count]])
            room = min(WIDEST_BAR, width - len(f"[{self.name}] {share} || {facts}"))
            if room >= (3 * NARROWEST_BAR if count else NARROWEST_BAR):
                bar = tqdm.format_meter(step, steps, 0, bar_format=f"{{bar:{room}}}", ascii=not SCREEN.has_unicode)
                return f"[{self.name}] {share} |{bar}| {facts}"
        room = max(1, width - len(f"[] {share} {outlook}"))
        return f"[{self.name[:room]}] {share} {outlook}"


class ProgressDisplay:
    def __init__(self, warnings: Warnings) -> None:
        self.stopping = False
        """After Ctrl-C. What libraries print then is their own complaint about it."""
        self._warnings = warnings
        self._stages: dict[str, _Stage] = {}
        self._jobs: dict[str, _Running] = {}
        self._running: dict[str, _Running] = {}
        self._last_look = 0.0
        self._lock = threading.Lock()

    def start(self, job: Job, jobs_of_its_stage: int) -> None:
        with self._lock:
            stage = self._stages.setdefault(job.stage, _Stage(job.stage, jobs_of_its_stage))
            stage.jobs = jobs_of_its_stage
            if job.key in self._jobs and job.key not in self._running:  # Snakemake tries it again.
                stage.ended -= 1
            self._jobs[job.key] = self._running[job.key] = _Running(job_name(job), stage, time.monotonic())

    def fail(self, job: Job, *, others_go_on: bool) -> None:
        with self._lock:
            self._jobs[job.key].last_line = ""
            self._end(job.key)
            if others_go_on or self._running:
                SCREEN.print(f"[{job_name(job)}] failed. The reason follows when the other jobs have ended.", RED)

    def _end(self, key: str) -> None:
        if not (job := self._running.pop(key, None)) or self.stopping:
            return
        stage = job.stage
        stage.ended += 1
        if job.last_line and job.last_line not in stage.shown:
            if len(stage.shown) < MOST_LINES:
                stage.shown.add(job.last_line)
                SCREEN.print(f"[{job.name}] {job.last_line}")
            else:
                stage.withheld = True
        if stage.ended == stage.jobs and (stage.counts or stage.withheld):
            SCREEN.print(stage.total())

    def _take(self, job: _Running, event: dict[str, Any]) -> None:
        match event["kind"]:
            case "progress":
                job.progress = event
            case "ended":
                self._end(event["key"])
            case "info" if not job.stage.is_crowded:
                if (line := f"[{job.name}] {event['text']}") not in job.stage.shown:
                    job.stage.shown.add(line)
                    SCREEN.print(line)
            case "info" if event["counts"]:
                job.stage.counts.append(event["counts"])
            case "info":
                job.last_line = event["text"]
            case "warning":
                if self._warnings.add(job.name, event["text"]):
                    SCREEN.print(f"[{job.name}] {event['text']}", YELLOW)
            # A run ends with the errors that need no traceback, unless Ctrl-C ends it. That causes the others.
            case kind if self.stopping == (kind == "explained error"):
                SCREEN.print(f"[{job.name}] {event['text'].rstrip()}", RED)

    def _show_life(self) -> None:
        """Without a terminal: a line whenever a stage's time has doubled."""
        now = time.monotonic()
        for job in {job.stage.name: job for job in reversed(self._running.values())}.values():
            stage = job.stage
            stage.seconds += now - max(self._last_look, job.started)
            if stage.seconds >= stage.next_sign_of_life:
                stage.next_sign_of_life = stage.seconds + min(stage.seconds, LONGEST_SILENCE)
                SCREEN.print(job.line())
        self._last_look = now

    def receive(self, events: list[dict[str, Any]]) -> None:
        with self._lock:
            for event in events:
                if job := self._jobs.get(event.get("key", "")):
                    self._take(job, event)
                elif "text" in event and not self.stopping:
                    with SCREEN.cleared():
                        SCREEN.write(event["text"] + "\n")
            if not SCREEN.is_terminal:
                self._show_life()
            elif self.stopping:
                SCREEN.show_status([lambda width: "Stopping. A job that trains saves first."])
            else:
                SCREEN.show_status([job.status for job in self._running.values()])
