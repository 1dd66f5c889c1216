"""What a job says: in the terminal, in its log, and of its failure."""

import errno
import logging
import traceback
from contextlib import suppress

from pipeline.errors import UserError
from pipeline.machine import OUT_OF_MEMORY, is_out_of_memory
from pipeline.store.entries import Entry
from pipeline.store.jobs import Job

log = logging.getLogger(__name__)


def start_logging(job: Job, entry: Entry) -> None:
    logging.raiseExceptions = False  # A full disk must not bury the message in logging's own tracebacks.
    name = " ".join(filter(None, (job.run, job.stage)))
    path = entry.log
    root = logging.getLogger("pipeline")
    root.setLevel(logging.INFO)
    for handler in (logging.StreamHandler(), logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")):
        handler.setFormatter(logging.Formatter(f"[{name}] %(message)s"))
        root.addHandler(handler)


def _explain(error: BaseException) -> str | None:
    """The message for a failure that is not a fault of snakelm."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "interrupted. Repeat the command to go on."
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    # Libraries written in Rust and C++ wrap the system's error in their own types.
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if getattr(error, "errno", None) in codes or any(f"os error {code})" in str(error) for code in codes):
        return f"the disk is full ({error}). Free some space (see `snakelm prune`), then repeat the command to go on."
    return None


def record_failure(entry: Entry, error: BaseException) -> None:
    """The first failure is the cause: when one process of a job dies, the others fail after it."""
    message = _explain(error)
    log.error("Error: %s", message or traceback.format_exc())
    with suppress(OSError), entry.error_file.open("x", encoding="utf-8", errors="backslashreplace") as file:
        file.write(message or repr(error))
