"""Replaces Snakemake's terminal output with a brief one. Snakemake's log file still gets everything.

This is a logging handler and not a logger plugin, because a plugin must be installed and named in a profile before the
Snakefile is read. A clone may not be installed, and a Snakefile that includes ours has its own profiles.
"""

import logging
import signal
import threading
import time
import traceback
from collections import Counter
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any

from snakemake.logging import logger

from pipeline.engine.console.commands import Commands
from pipeline.engine.console.event_pipe import EventPipe
from pipeline.engine.console.progress_display import ProgressDisplay
from pipeline.engine.console.stops import explain_failures, explain_interruption, has_own_error
from pipeline.engine.console.summary import Summary
from pipeline.engine.locations import workflow_folder
from pipeline.engine.snakemake.adapter import SnakemakeAdapter, mtime_of
from pipeline.engine.terminal import CONSOLE, ERROR, say
from pipeline.machine import DISK_FULL, is_disk_full
from pipeline.store.entries import Entry
from pipeline.store.jobs import SCRATCH, STORE, Job
from pipeline.store.publishing import published

# Only the messages listed here are hidden, so a message that a later Snakemake adds is shown.
ROUTINE_EVENTS = {"workflow_started", "run_info", "resources_info", "job_started", "progress"}
ROUTINE_MESSAGES = (
    "Assuming unrestricted shared filesystem",
    "Building DAG of jobs",
    "Using shell",
    "Conda environments: ignored",
    "Select jobs to execute",
    "DAG of jobs will be updated",
    "Updating checkpoint dependencies",
    "Touching output file .snakemake/snakelm/",
    "Removing temporary output .snakemake/snakelm/",
    "Activating conda environment",
    "Terminating processes on user request",
    "Shutting down",
    "Elapsed time",
)
GENERIC_FAILURES = (
    "Exiting because a job execution failed",
    "Removing output files of failed job",
    "WorkflowError:\nAt least one job did not complete successfully",
)


def _event(record: logging.LogRecord) -> str | None:
    """The record's kind of event, as Snakemake's interface for loggers defines it."""
    return getattr(record, "event", None)


class ConsoleHandler(logging.Handler):
    def __init__(self, adapter: SnakemakeAdapter, workflow: Any) -> None:
        super().__init__()
        self._adapter = adapter
        self._workflow = workflow
        self._commands = Commands(workflow, adapter)
        self._default_handler = next(
            (handler for handler in logger.handlers if handler.name == "DefaultStreamHandler"), None
        )
        """Snakemake's own handler for the terminal. None if the user has chosen a logger plugin."""
        self._display = ProgressDisplay()
        self._pipe: EventPipe | None = None
        self._held: list[logging.LogRecord] = []
        self._began = time.monotonic()
        self._first_job_date = 1.0
        self._published_before = published(STORE)
        self._started: dict[int, Job | None] = {}
        """The started jobs of our rules, by Snakemake's job id. The value is None for a rule that only publishes."""
        self._failed: dict[str, Job] = {}
        self._stage_sizes: Counter[str] = Counter()
        self._idle = False
        self._user_rule_failed = False
        self._publishing_failed = False
        self._disk_is_full = False
        self._interrupted = False
        self._open = True

    def install(self) -> None:
        if not self._workflow.is_main_process or self._workflow.output_settings.dryrun:
            return
        if self._default_handler:
            logger.removeHandler(self._default_handler)
        logger.addHandler(self)
        logging.raiseExceptions = False  # Otherwise a full disk gives a traceback for each line of Snakemake's log.
        CONSOLE.no_color |= self._workflow.output_settings.nocolor
        self._adapter.redirection = self._redirection
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._interrupt)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        """On SystemExit Snakemake stops without a traceback. A second Ctrl-C is ignored, so that jobs can save."""
        if not self._interrupted:
            self._interrupted = self._display.stopping = True
            raise SystemExit(128 + number)

    @property
    def _runs_jobs(self) -> bool:
        return self._adapter.placement.executes and not self._workflow.touch

    @property
    def _is_brief(self) -> bool:
        settings = self._workflow.output_settings
        in_full = settings.verbose or settings.printshellcmds or settings.debug_dag or not self._default_handler
        return self._runs_jobs and self._workflow.local_exec and not in_full

    def _redirection(self, key: str) -> str:
        if not self._is_brief:
            return ""
        self._pipe = self._pipe or EventPipe(self._display.receive)
        return self._pipe.redirection(key)

    @cached_property
    def _our_rules(self) -> set[str]:
        home = workflow_folder()
        files = {home / "Snakefile", *home.glob("rules/*.smk")}
        return {rule.name for rule in self._workflow.rules if Path(str(rule.snakefile)).resolve() in files}

    def _start(self, record: Any) -> None:
        if not self._started:  # By the file system's clock, which dates the logs.
            with suppress(OSError):
                (SCRATCH / "started").touch()
            self._first_job_date = mtime_of(SCRATCH / "started")
        job = self._started[record.jobid] = self._adapter.asked.get(record.wildcards.get("key"))
        if job and self._is_brief:
            # A Snakemake checkpoint adds jobs later, but it adds all jobs of a stage at once.
            if not self._stage_sizes[job.stage]:
                needed = self._workflow.dag.needrun_jobs(exclude_finished=False)
                self._stage_sizes = Counter(one.wildcards_dict.get("stage") for one in needed if self._is_ours(one))
            self._display.start(job, self._stage_sizes[job.stage])

    def _is_ours(self, snakemake_job: Any) -> bool:
        return snakemake_job.rule.name in self._our_rules

    def _fail(self, job: Job | None) -> None:
        if job is None:
            self._user_rule_failed = True
            return
        self._failed[job.key] = job
        if mtime_of(Entry.of(STORE, job).no_retry) >= self._first_job_date:
            self._give_up(job)
        if self._is_brief:
            self._display.fail(job, keep_going=self._workflow.execution_settings.keep_going)

    def _give_up(self, job: Job) -> None:
        """Uses up the retries of a job that failed from a user's mistake, since they would fail in the same way."""
        for one in self._workflow.dag.jobs:
            if self._is_ours(one) and one.wildcards_dict.get("key") == job.key:
                one.attempt = one.restart_times + 1

    def _track(self, record: Any) -> None:
        event = _event(record)
        if event in ("job_finished", "job_error"):
            self._display.foreign_jobs.discard(record.job_id if event == "job_finished" else record.jobid)
        if event == "job_info" and record.rule_name in self._our_rules:
            self._start(record)
        elif event == "job_info":
            self._display.foreign_jobs.add(record.jobid)
        elif event == "job_error" and self._started.get(record.jobid, False) is None:
            self._publishing_failed = True  # The job has said why.
        elif event == "job_error" and not self._interrupted:
            self._fail(self._started.get(record.jobid))
        elif str(record.msg).startswith("Nothing to be done"):
            self._idle = True

    def _is_routine(self, record: Any) -> bool:
        event = _event(record)
        text = str(record.msg)
        match event:
            case "job_info":
                return record.jobid in self._started
            case "job_finished":
                return record.job_id in self._started
            case "job_error":
                return self._interrupted or record.jobid in self._started
            case "error" if "CalledProcessError" in text:  # It comes just before the job's error.
                return self._interrupted or " -P -m pipeline." in text
        if text.startswith("Complete log(s)"):
            return not self._user_rule_failed
        if text.startswith(GENERIC_FAILURES):
            is_explained = self._failed or self._interrupted or self._publishing_failed or self._disk_is_full
            return bool(is_explained) and not self._user_rule_failed
        return event in ROUTINE_EVENTS or text.startswith(ROUTINE_MESSAGES)

    def _pass_on(self, *records: logging.LogRecord) -> None:
        if self._default_handler:
            with self._display.without_bars():
                for record in records:
                    self._default_handler.handle(record)

    def emit(self, record: logging.LogRecord) -> None:
        self._track(record)
        if record.levelno >= logging.WARNING and is_disk_full(str(record.msg)):  # Snakemake's own files didn't fit.
            self._disk_is_full = True
            return
        opens_a_run = _event(record) == "workflow_started" or str(record.msg).startswith(ROUTINE_MESSAGES[0])
        if opens_a_run and not self._workflow.executor_plugin:  # It is not yet known whether the run is local.
            self._held.append(record)
        elif not self._is_brief:
            self._pass_on(*self._held, record)
            self._held.clear()
        elif not self._is_routine(record):
            self._pass_on(record)

    def _print_ending(self) -> None:
        failed = [job for job in self._failed.values() if not Entry.of(STORE, job).done.exists()]
        if self._interrupted:  # A job that Ctrl-C killed can be reported as failed before our signal handler runs.
            failed = [job for job in failed if has_own_error(job, self._first_job_date)]
        explain_failures(failed, self._adapter, self._commands, self._first_job_date)
        if self._adapter.partial_report:
            say(self._adapter.partial_report)
        if self._interrupted:
            explain_interruption([job for job in self._started.values() if job], self._adapter, self._commands)
        elif self._adapter.asked and (self._idle or (self._started and not any(self._workflow.dag.needrun_jobs()))):
            summary = Summary(self._adapter, self._commands)
            if self._idle:
                summary.print_results()
            else:
                summary.print_all(time.monotonic() - self._began, self._published_before, self._display.warnings)

    def close(self) -> None:
        """Prints the summary. Unlike `onsuccess:`, this is called after every run, and a user cannot override it."""
        if self._open:
            self._open = False
            if self._pipe:
                self._pipe.close()
            self._display.close()
            try:
                if self._disk_is_full:
                    say(f"error: {DISK_FULL}", ERROR)
                elif self._runs_jobs:
                    self._print_ending()
            except Exception:  # Snakemake would swallow it.
                traceback.print_exc()
            if signal.getsignal(signal.SIGINT) == self._interrupt and not self._interrupted:
                signal.signal(signal.SIGINT, signal.default_int_handler)
        super().close()
