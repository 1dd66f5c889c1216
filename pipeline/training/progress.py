"""Shows a run as it goes: a bar on a terminal, plain lines elsewhere, and `metrics.jsonl`."""

import json
import logging
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from pipeline.errors import needing_extra
from pipeline.store.atomic import remove

KEYED = False

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:.0f} s"


def _event_writer(folder: Path) -> Any:
    with needing_extra("tensorboard", "tensorboard: true"):
        from torch.utils.tensorboard import SummaryWriter
    remove(folder)
    return SummaryWriter(str(folder), flush_secs=5)


class NullProgress:
    """For every process but the main one."""

    def plan(self, steps: int, tokens: int) -> None: ...

    def start(self, step: int, records: Iterable[dict[str, Any]]) -> None: ...

    def tick(self) -> None: ...

    def add(self, record: dict[str, Any]) -> None: ...

    def close(self) -> None: ...


class Progress(NullProgress):
    def __init__(self, path: Path, stage: str, events: Path | None = None) -> None:
        """`events` is a folder for TensorBoard."""
        self._events: Any = events and _event_writer(events)
        self.path = path
        self._stage = stage
        self._steps = 0
        self._tokens = 0
        self._bar: tqdm[Any] | None = None
        self._last_line = time.monotonic()

    def plan(self, steps: int, tokens: int) -> None:
        self._steps = steps
        self._tokens = tokens
        if self._bar:
            self._bar.total = steps

    def start(self, step: int, records: Iterable[dict[str, Any]]) -> None:
        """The file is written anew from the checkpoint's records, so it has each step once."""
        self.path.unlink(missing_ok=True)  # An attempt that was killed at its very end has made it read-only.
        self._write(records)
        if sys.stderr.isatty():
            layout = "{desc} {percentage:3.0f}% |{bar}| {n_fmt}/{total_fmt}{postfix}"
            self._bar = tqdm(
                total=self._steps, initial=step, desc=f"[{self._stage}]", bar_format=layout, dynamic_ncols=True
            )

    def _write(self, records: Iterable[dict[str, Any]]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            for record in records:
                file.write(json.dumps(record) + "\n")
                if self._events:
                    for name in record.keys() - {"step"}:
                        self._events.add_scalar(name, record[name], record["step"])

    def tick(self) -> None:
        if self._bar:
            self._bar.update()

    def add(self, record: dict[str, Any]) -> None:
        self._write([record])
        status = f"loss {record['loss']:.3f}"
        if speed := record["tokens_per_second"]:
            status += f", {speed:,.0f} tokens/s, {duration((self._tokens - record['tokens']) / speed)} left"
        if self._bar:
            self._bar.set_postfix_str(status)
        validated = f", validation loss {record['val_loss']:.4f}" if "val_loss" in record else ""
        if validated or (not self._bar and time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES):
            self._last_line = time.monotonic()
            with tqdm.external_write_mode(file=sys.stderr):
                log.info("step %d/%d: %s%s", record["step"], self._steps, status, validated)

    def close(self) -> None:
        if self._bar:
            self._bar.close()
        if self._events:
            self._events.close()
