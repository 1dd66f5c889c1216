"""Shows a run as it goes: events for the progress bar, lines in the log, and `metrics.jsonl`."""

import json
import logging
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pipeline.engine.jobs.job_output import send
from pipeline.engine.terminal import duration
from pipeline.errors import needing_extra
from pipeline.store.atomic import remove

KEYED = False

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10
SECONDS_BETWEEN_EVENTS = 0.2


def _event_writer(folder: Path) -> Any:
    with needing_extra("tensorboard", "tensorboard: true"):
        from torch.utils.tensorboard import SummaryWriter
    remove(folder)
    return SummaryWriter(str(folder), flush_secs=5)


def _headline(record: dict[str, Any]) -> str:
    """The loss, or in RL the reward, since a policy's loss says nothing of how well it does."""
    name = "reward" if "reward" in record else "loss"
    return f"{name} {record[name]:.3f}"


class NullProgress:
    """For every process but the main one."""

    def plan(self, steps: int, tokens: int) -> None: ...

    def start(self, step: int, records: Iterable[dict[str, Any]]) -> None: ...

    def tick(self) -> None: ...

    def add(self, record: dict[str, Any]) -> None: ...

    def close(self) -> None: ...


class Progress(NullProgress):
    def __init__(self, path: Path, events: Path | None = None) -> None:
        """`events` is a folder for TensorBoard."""
        self._events: Any = events and _event_writer(events)
        self.path = path
        self._step = 0
        self._steps = 0
        self._tokens = 0
        self._record: dict[str, Any] = {}
        self._timed_from: tuple[int, float] | None = None
        self._last_event = 0.0
        self._last_line = time.monotonic()

    def plan(self, steps: int, tokens: int) -> None:
        self._steps = steps
        self._tokens = tokens

    def start(self, step: int, records: Iterable[dict[str, Any]]) -> None:
        """The file is written anew from the checkpoint's records, so it has each step once."""
        self.path.unlink(missing_ok=True)  # An attempt that was killed at its very end has made it read-only.
        self._write(records)
        self._step = step

    def _write(self, records: Iterable[dict[str, Any]]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            for record in records:
                self._record = record
                file.write(json.dumps(record) + "\n")
                if self._events:
                    for name in record.keys() - {"step"}:
                        self._events.add_scalar(name, record[name], record["step"])

    def tick(self) -> None:
        now = time.monotonic()
        self._step += 1
        self._timed_from = self._timed_from or (self._step, now)  # The first step may compile.
        if now - self._last_event >= SECONDS_BETWEEN_EVENTS or self._step == self._steps:
            self._last_event = now
            self._send()

    def _send(self) -> None:
        left = None
        if self._timed_from and self._step > self._timed_from[0]:
            step, then = self._timed_from
            left = (time.monotonic() - then) / (self._step - step) * (self._steps - self._step)
        speed = self._record["tokens_per_second"]
        figure = _headline(self._record)
        send("progress", step=self._step, steps=self._steps, seconds_left=left, figure=figure, tokens_per_second=speed)

    def add(self, record: dict[str, Any]) -> None:
        self._write([record])
        self._send()
        status = _headline(record)
        if speed := record["tokens_per_second"]:
            status += f", {speed:,.0f} tokens/s, {duration((self._tokens - record['tokens']) / speed)} left"
        scores = (name for name in ("loss", "reward") if f"val_{name}" in record)
        validated = "".join(f", validation {name} {record[f'val_{name}']:.4f}" for name in scores)
        if validated or time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.debug("step %d/%d: %s%s", record["step"], self._steps, status, validated)

    def close(self) -> None:
        if self._events:
            self._events.close()
