"""A named pipe that collects the standard error of all local jobs, and parses it into events."""

import json
import os
import shlex
import shutil
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.engine.jobs.job_output import EVENT_MARK, EVENTS_VARIABLE

SECONDS_BETWEEN_READS = 0.1


class EventPipe:
    def __init__(self, receive: Callable[[list[dict[str, Any]]], None]) -> None:
        """Calls `receive` with the new events several times a second. Plain text becomes an `output` event."""
        self._receive = receive
        self._path = Path(tempfile.mkdtemp(prefix="snakelm-"), "events")
        os.mkfifo(self._path)
        self._pipe = os.open(self._path, os.O_RDWR | os.O_NONBLOCK)  # Also for writing, so it never reaches EOF.
        self._rest = b""
        self._closing = threading.Event()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def redirection(self, key: str) -> str:
        """A prefix for a job's shell command that sends its standard error to this pipe."""
        return f"2>>{shlex.quote(str(self._path))} {EVENTS_VARIABLE}={key} "

    def _read_events(self) -> list[dict[str, Any]]:
        with suppress(BlockingIOError):
            while True:
                self._rest += os.read(self._pipe, 2**16)
        *lines, self._rest = self._rest.split(b"\n")
        events = []
        for line in lines:
            output, _, event = line.decode(errors="replace").partition(EVENT_MARK)
            # Keep only the last state of a library's own progress bar.
            if output := output.rstrip().rpartition("\r")[2]:
                events.append({"kind": "output", "text": output})
            try:
                events += [json.loads(event)] if event else []
            except ValueError:  # Another process wrote into the middle of a long event.
                events.append({"kind": "output", "text": event})
        return events

    def _read(self) -> None:
        """Delivers events one interval late, so that Snakemake has already noticed a Ctrl-C that caused them."""
        events: list[dict[str, Any]] = []
        while not self._closing.wait(SECONDS_BETWEEN_READS):
            self._receive(events)
            events = self._read_events()
        events += self._read_events()
        self._rest += b"\n"
        self._receive(events + self._read_events())

    def close(self) -> None:
        self._closing.set()
        self._reader.join()
        os.close(self._pipe)
        shutil.rmtree(self._path.parent, ignore_errors=True)
