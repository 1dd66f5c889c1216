"""Works around two habits of Snakemake's process: it leaves its lock behind when killed, and forwards no signals."""

import atexit
import os
import signal
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FrameType

from filelock import FileLock, Timeout

from pipeline.store.atomic import remove
from pipeline.store.jobs import SCRATCH

LOCKS = Path(".snakemake/locks")
OWNER = Path(".snakemake/snakelm-owner")
RUNS = SCRATCH / "runs"


def _is_alive(path: Path) -> bool:
    try:
        with FileLock(path, blocking=False):
            remove(path)
    except Timeout:
        return True
    return False


@cache
def claim_folder(unlock_command: str) -> str | None:
    """Clears Snakemake's lock if its owner is certainly dead. Returns what to tell the user about that lock.

    Each run holds a kernel file lock while it lives. Such locks may not work across hosts, so a lock that was taken
    on another host is never cleared.
    """
    others_live = [path for path in RUNS.glob("*") if _is_alive(path)]
    own = FileLock(RUNS / f"{socket.gethostname()}-{os.getpid()}", thread_local=False)
    own.acquire()
    atexit.register(own.release)
    if not any(LOCKS.glob("*")):
        OWNER.write_text(socket.gethostname())
        return None
    if others_live or not OWNER.exists() or OWNER.read_text() != socket.gethostname():
        return f"another run holds the lock on this folder. If none is running, clear it with: {unlock_command}"
    for lock in LOCKS.glob("*"):
        remove(lock)
    return "cleared the lock of a run that was killed"


def forward_signals() -> None:
    """Pass SIGTERM and SIGUSR1 on to the running stages, which save and exit, and start no more jobs."""
    import psutil

    stop_scheduling = signal.getsignal(signal.SIGTERM)

    def forward(number: int, frame: FrameType | None) -> None:
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if any(word.startswith("pipeline.stages.") for word in child.cmdline()) and child.name() != "srun":
                    child.send_signal(number)
        if callable(stop_scheduling):
            stop_scheduling(number, frame)

    with suppress(ValueError):  # Only the main thread may handle signals.
        signal.signal(signal.SIGTERM, forward)
        signal.signal(signal.SIGUSR1, forward)
