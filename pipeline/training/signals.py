"""Lets a training step finish when a signal asks the job to stop."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

KEYED = False

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@contextmanager
def stop_requests() -> Iterator[list[str]]:
    """Yields a list, to which the name of each such signal is added as it arrives."""
    received: list[str] = []

    def note(number: int, frame: object) -> None:
        received.append(signal.Signals(number).name)

    earlier = {number: signal.signal(number, note) for number in STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
