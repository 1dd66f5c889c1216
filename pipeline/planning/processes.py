"""Snakemake as a process: its stale lock, and the signals that it doesn't pass on."""

import fcntl
import signal
import socket
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import IO

from pipeline.store.atomic import remove

LOCKS = Path(".snakemake/locks")
OWNER = Path(".snakemake/snakelm-owner")


class Ownership:
    """Every live run shares a kernel lock on one file, so a run that gets it alone knows that all others are dead."""

    def __init__(self) -> None:
        OWNER.parent.mkdir(exist_ok=True)
        self._file: IO[str] = OWNER.open("a+")

    def _alone(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    def claim(self, unlock_command: str) -> str | None:
        """Clears a lock whose owner is certainly dead. Returns what to tell the user about the lock."""
        notice = None
        if any(LOCKS.glob("*")):
            # Locks of the kernel need not reach from one host of a cluster to another.
            if OWNER.read_text() == socket.gethostname() and self._alone():
                for lock in LOCKS.glob("*"):
                    remove(lock)
                notice = "cleared the lock of a run that was killed"
            else:
                notice = (
                    f"another run holds the lock on this folder. If none is running, clear it with: {unlock_command}"
                )
        else:
            with suppress(OSError):
                OWNER.write_text(socket.gethostname())
        with suppress(OSError):
            fcntl.flock(self._file, fcntl.LOCK_SH)
        return notice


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
