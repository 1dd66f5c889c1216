"""What a job says: in the terminal, in its log, and of its failure.

The log has every level. Where `EVENTS_VARIABLE` is set, standard error leads to Snakemake's process, which alone writes
to the terminal. The job then sends it events, each a line of JSON, and keeps the level DEBUG to its log.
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
from pipeline.store.atomic import read_note, remove, write_json
from pipeline.store.entries import Entry
from pipeline.store.jobs import Job

log = logging.getLogger(__name__)

EVENTS_VARIABLE = "SNAKELM_EVENTS"
"""Holds the key of the job."""
EVENT_MARK = "\x1e"
"""Tells an event from what a library prints."""
INTERRUPTED = "interrupted. Repeat the command to go on."


def job_name(job: Job) -> str:
    return " ".join(filter(None, (job.run, job.stage)))


def counted(counts: Mapping[str, int], dropped: Mapping[str, int] | None = None) -> dict[str, Any]:
    """The `extra` of a line that each shard logs. Of many shards, the terminal shows only the sums, by these names."""
    return {"counts": {**counts, "dropped": dict(dropped or {})}}


def send(kind: str, **fields: Any) -> None:
    if key := os.environ.get(EVENTS_VARIABLE):
        with suppress(OSError):  # Snakemake was killed, and the job goes on.
            line = EVENT_MARK + json.dumps({"key": key, "kind": kind, **fields}) + "\n"
            os.write(sys.stderr.fileno(), line.encode())


class _Events(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.INFO:
            kind = "explained error" if getattr(record, "explained", False) else record.levelname.lower()
            send(kind, text=record.getMessage(), counts=getattr(record, "counts", None))


def _warnings_file(entry: Entry) -> Path | None:
    """By content, so that a job which reuses the result of another has its warnings too."""
    content_key = read_note(entry.manifest_file).get("content_key")
    return entry.folder.parent / "by-content" / f"{content_key}.warnings.json" if content_key else None


def stored_warnings(entry: Entry) -> list[str]:
    path = _warnings_file(entry)
    return read_note(path).get("warnings", []) if path else []


class _Warnings(logging.Handler):
    """Keeps those of the stage. The workflow's own are about this attempt, and not about its result."""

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
    terminal = _Events() if EVENTS_VARIABLE in os.environ else logging.StreamHandler()
    for handler in (terminal, logging.FileHandler(entry.log, encoding="utf-8", errors="backslashreplace")):
        handler.setFormatter(logging.Formatter("[%(job)s] %(message)s", defaults={"job": name}))
        root.addHandler(handler)
    return root


@contextmanager
def logging_job(job: Job, entry: Entry) -> Iterator[None]:
    """In a job's main process."""
    warnings = _Warnings(entry)
    _log_to(job_name(job), entry, logging.DEBUG).addHandler(warnings)
    try:
        yield
    finally:
        warnings.save()
        send("ended")


def log_only_errors(rank: int, entry: Entry) -> None:
    """In its other processes, which would repeat the main one."""
    _log_to(f"process {rank}", entry, logging.ERROR)


def _explain(error: BaseException) -> str | None:
    """The message for a failure that is not a fault of snakelm."""
    if isinstance(error, UserError):
        return str(error)
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    return DISK_FULL if is_disk_full(error) else None


def _would_recur(error: BaseException) -> bool:
    """Another attempt helps only after a stop, a crash or a lack of memory, of which it asks for more."""
    if isinstance(error, StoppedError) or any(map(is_out_of_memory, filter(None, (error, error.__context__)))):
        return False
    return isinstance(error, UserError) or is_disk_full(error)


def forget_failure(entry: Entry) -> None:
    remove(entry.error_file)
    remove(entry.no_retry)


def record_failure(entry: Entry, error: BaseException) -> None:
    """The first failure is the cause: when one process of a job dies, the others fail after it."""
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
