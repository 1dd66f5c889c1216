"""Holds a run to its time budget. The budget covers the whole stage, and every attempt at it."""

import math
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.store.atomic import read_json_or_empty, write_json

KEYED = False

STARTED_VARIABLE = "SNAKELM_STAGE_STARTED"
FINISHING_SECONDS = 0.6
# The length changes when the run would miss its end by this share of the time left, and by this share of the budget.
TOLERANCE = 0.15
LEAST_TOLERANCE = 0.01
# The speed is that of the last steps: at least so many, and this share of the budget, up to so many seconds.
WINDOW_STEPS = 8
WINDOW_SHARE = 0.03
LONGEST_WINDOW = 20.0
# While much time is left it looks further back, so that a passing stall changes nothing.
SHARE_OF_TIME_LEFT = 0.4
MANY_STEPS = 1000

now = time.monotonic


def note_start() -> None:
    """Records when this process started, so that its imports count too. Its child processes inherit the time."""
    os.environ.setdefault(STARTED_VARIABLE, str(time.time() - time.process_time()))


class Clock:
    def __init__(self, seconds: float, record: Path | None = None) -> None:
        """The file `record` keeps the time that was spent, so that a resumed run gets only what is left."""
        self.budget = seconds
        self.spent_before = float(read_json_or_empty(record).get("seconds", 0)) if record else 0.0
        age = time.time() - float(os.environ.get(STARTED_VARIABLE, time.time()))
        self._zero = now() - max(0.0, age) - self.spent_before
        self._record = record
        self._recorded = -math.inf
        self._step_started: float | None = None
        self._steps: deque[float] = deque()
        self._window = 0.0
        self._pauses: dict[str, float] = {}

    def spent(self) -> float:
        return now() - self._zero

    def left(self) -> float:
        return self.budget - self.spent() - FINISHING_SECONDS

    def __enter__(self) -> None:
        self._write()

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):  # A full disk must not hide the error that is being raised.
            self._write()

    def _write(self) -> None:
        if self._record:
            self._recorded = now()
            write_json(self._record, {"seconds": self.spent()})

    @contextmanager
    def pause(self, kind: str) -> Iterator[None]:
        """Times a `validation` or a `save` apart from the step in which it happens."""
        started = now()
        yield
        self._pauses[kind] = now() - started
        if self._step_started is not None:
            self._step_started += self._pauses[kind]

    def _seconds_per_step(self) -> float | None:
        if self._step_started is not None:
            self._steps.append(now() - self._step_started)
            self._window += self._steps[-1]
        self._step_started = now()
        enough = min(LONGEST_WINDOW, WINDOW_SHARE * self.budget)
        wanted = max(enough, SHARE_OF_TIME_LEFT * self.left())
        while len(self._steps) > WINDOW_STEPS and self._window - self._steps[0] >= wanted:
            self._window -= self._steps.popleft()
        if len(self._steps) < 3 or self._window < enough:
            return None
        # The slowest may have compiled something, which counts for little among many.
        outliers = [max(self._steps)] if len(self._steps) < MANY_STEPS else []
        return max(1e-9, (self._window - sum(outliers)) / (len(self._steps) - len(outliers)))

    def steps_that_fit(self, planned: int, eval_every: int) -> int:
        """How many more steps to take. It is called before each step, and keeps to `planned` while they nearly fit."""
        if now() - self._recorded >= min(LONGEST_WINDOW, LEAST_TOLERANCE * self.budget):
            self._write()
        each = self._seconds_per_step()
        validation = self._pauses.get("validation", 0.0)
        left = self.left() - validation - 2 * self._pauses.get("save", 0.0)
        if each is None:
            return planned if left > 0 else 1
        each += validation / eval_every
        if abs(planned * each - left) <= max(TOLERANCE * left, LEAST_TOLERANCE * self.budget):
            return planned
        return max(1, round(left / each))
