"""Sets up a job's logging, and records why it failed.

The job's `stage.log` gets every level. In a local run only Snakemake's process writes to the terminal: it sets
`EVENTS_VARIABLE` and reads the job's standard error, to which the job sends INFO and above as lines of JSON.
"""

import json
import logging
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline.errors import StoppedError, UserError
from pipeline.machine import DISK_FULL, OUT_OF_MEMORY, is_disk_full, is_out_of_memory
from pipeline.store.atomic import read_json_or_empty, remove, write_json
from pipeline.store.entries import Entry
from pipeline.store.jobs import Job

log = logging.getLogger(__name__)

EVENTS_VARIABLE = "SNAKELM_EVENTS"
"""Holds the key of the job."""
EVENT_MARK = "\x1e"
"""Starts each event, to tell it from the text that a library prints to standard error."""
INTERRUPTED = "interrupted. Repeat the command to resume."


def job_name(job: Job) -> str:
    return " ".join(filter(None, (job.run, job.stage)))


def counted(counts: Mapping[str, int], dropped: Mapping[str, int] | None = None) -> dict[str, Any]:
    """Pass this as `extra=` when each shard logs a line. With many shards, the terminal shows only the sums."""
    return {"counts": {**counts, "dropped": dict(dropped or {})}}


def send(kind: str, **fields: Any) -> None:
    if key := os.environ.get(EVENTS_VARIABLE):
        with suppress(OSError):  # Snakemake was killed, and the job goes on.
            line = EVENT_MARK + json.dumps({"key": key, "kind": kind, **fields}) + "\n"
            os.write(sys.stderr.fileno(), line.encode())


class _EventHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.INFO:
            kind = "explained error" if getattr(record, "explained", False) else record.levelname.lower()
            send(kind, text=record.getMessage(), counts=getattr(record, "counts", None))


def _warnings_file(entry: Entry) -> Path | None:
    """It is named by the content key, so that a job which reuses another job's result also has its warnings."""
    content_key = read_json_or_empty(entry.manifest_file).get("content_key")
    return entry.content_index(content_key).with_suffix(".warnings.json") if content_key else None


def stored_warnings(entry: Entry) -> list[str]:
    path = _warnings_file(entry)
    return read_json_or_empty(path).get("warnings", []) if path else []


class _WarningCollector(logging.Handler):
    """Stores the stage's warnings for later summaries. The engine's own are left out, as they concern one attempt."""

    def __init__(self, entry: Entry) -> None:
        super().__init__()
        self._entry = entry
        self._texts: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING and not record.name.startswith("pipeline.engine"):
            self._texts.append(record.getMessage())

    def save(self) -> None:
        if self._texts and self._entry.done.exists() and (path := _warnings_file(self._entry)):
            with suppress(OSError):
                write_json(path, {"warnings": self._texts})


def _log_to(name: str, entry: Entry, level: int) -> logging.Logger:
    logging.raiseExceptions = False  # A full disk must not bury the message in logging's own tracebacks.
    root = logging.getLogger("pipeline")
    root.setLevel(level)
    root.propagate = False  # A library may give the root logger a handler, which would print each line again.
    terminal = _EventHandler() if EVENTS_VARIABLE in os.environ else logging.StreamHandler()
    for handler in (terminal, logging.FileHandler(entry.log, encoding="utf-8", errors="backslashreplace")):
        handler.setFormatter(logging.Formatter("[%(job)s] %(message)s", defaults={"job": name}))
        root.addHandler(handler)
    return root


@contextmanager
def logging_job(job: Job, entry: Entry) -> Iterator[None]:
    """Sets up logging in a job's main process."""
    warnings = _WarningCollector(entry)
    _log_to(job_name(job), entry, logging.DEBUG).addHandler(warnings)
    try:
        yield
    finally:
        warnings.save()
        send("ended")


def log_only_errors(rank: int, entry: Entry) -> None:
    """Sets up logging in the other processes of a distributed job, whose lines would repeat the main process's."""
    _log_to(f"process {rank}", entry, logging.ERROR)


def _explain(error: BaseException) -> str | None:
    """The message to show without a traceback, or None if the error is a bug."""
    if isinstance(error, UserError):
        return str(error)
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    return DISK_FULL if is_disk_full(error) else None


def _would_recur(error: BaseException) -> bool:
    """A retry can help after a signal, a crash, or running out of memory, since it requests more memory."""
    if isinstance(error, StoppedError) or any(map(is_out_of_memory, filter(None, (error, error.__context__)))):
        return False
    return isinstance(error, UserError) or is_disk_full(error)


def forget_failure(entry: Entry) -> None:
    remove(entry.error_file)
    remove(entry.no_retry)


def record_failure(entry: Entry, error: BaseException) -> None:
    """Logs the error. Only the first is stored: when one process of a job dies, the others fail because of it."""
    if isinstance(error, KeyboardInterrupt) or (isinstance(error, StoppedError) and error.signal_name == "SIGINT"):
        message: str | None = INTERRUPTED
        log.debug("%s", str(error) or message)
    else:
        message = _explain(error)
        log.error("Error: %s", message or traceback.format_exc(), extra={"explained": bool(message)})
    with suppress(OSError), entry.error_file.open("x", encoding="utf-8", errors="backslashreplace") as file:
        file.write(message or repr(error))
        if _would_recur(error):
            entry.no_retry.touch()
