"""The one training loop, for every stage, model and back end."""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from pipeline.data.batches import Batch, Batches
from pipeline.errors import StoppedError, UserError
from pipeline.team import Team
from pipeline.training.backend import Backend
from pipeline.training.checkpoints import Checkpoints, History
from pipeline.training.course import Course
from pipeline.training.progress import Silence

log = logging.getLogger(__name__)


@contextmanager
def _stop_requests() -> Iterator[list[str]]:
    """Collects the names of the signals that ask for a stop, so that the step in hand can finish."""
    received: list[str] = []
    numbers = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
    earlier = [
        signal.signal(number, lambda number, _: received.append(signal.Signals(number).name)) for number in numbers
    ]
    try:
        yield received
    finally:
        for number, handler in zip(numbers, earlier, strict=True):
            signal.signal(number, handler)


@dataclass
class Loop:
    course: Course
    team: Team
    backend: Backend
    batches: Batches
    validation: Callable[[], Iterable[Batch]]
    checkpoints: Checkpoints
    progress: Silence
    begin: Callable[[], None]
    """Called once in a run, after the untrained model was validated."""
    snapshot: Callable[[dict[str, Any]], None]
    """Saves the present weights, given their record."""

    def run(self) -> History:
        course = self.course
        with _stop_requests() as stops, closing(self.progress):
            history = self._start()
            saved = time.monotonic()
            busy, measured_from = 0.0, history.step
            while history.step < course.steps:
                started = time.monotonic()
                scale = course.schedule(history.step)
                figures = self.backend.update(history.step, self.batches.batch(history.step), scale)
                step = history.step = history.step + 1
                self.progress.tick()

                validates = step % course.eval_every == 0 or step == course.steps or step in course.snapshots
                logs = validates or step % course.log_every == 0
                stopping, due = self.team.any(bool(stops), course.checkpoint_due(step, time.monotonic() - saved))
                saves = stopping or due
                # Reading the figures waits for the device, so it is done only where they are needed.
                values = self._finite(step, figures) if logs or saves else {}
                busy += time.monotonic() - started
                if logs:
                    speed = (self.batches.tokens(step) - self.batches.tokens(measured_from)) / busy
                    busy, measured_from = 0.0, step
                    values |= {"lr": course.lr * scale, "tokens_per_second": round(speed, 1)}
                    self._record(history, values, started, validates=validates)
                if step in course.snapshots:
                    self.snapshot(history.records[-1])
                if saves:
                    self.checkpoints.save(history, self.backend.save())
                    saved = time.monotonic()
                history.seconds += time.monotonic() - started
                if stopping:
                    cause = stops[0] if stops else "a signal"
                    raise StoppedError(f"stopped by {cause}, and saved step {step}. Repeat the command to go on.")
        return history

    def _start(self) -> History:
        history, state = self.checkpoints.latest() or (History(), None)
        if state:
            log.info("resuming from the checkpoint at step %d", history.step)
            self.backend.restore(state)
            history.best_weights = self.checkpoints.set_aside(history.best_weights)
        self.progress.start(history.step, history.records)
        if not state:
            started = time.monotonic()
            loss = self.backend.evaluate([self.batches.batch(0)])["loss"]
            values = self._finite(0, {"loss": loss}) | {"grad_norm": 0.0, "lr": 0.0, "tokens_per_second": 0.0}
            self._record(history, values, started, validates=True)
            self.begin()
            history.seconds = time.monotonic() - started
        return history

    def _finite(self, step: int, figures: Mapping[str, Any]) -> dict[str, float]:
        values = {name: float(value) for name, value in figures.items()}
        if not all(map(math.isfinite, values.values())):
            stage = self.course.stage
            raise UserError(
                f"{stage}: the loss or its gradient is not finite by step {step}: training diverged. "
                f"Lower {stage}.lr (now {self.course.lr:.3g}), or lengthen {stage}.warmup."
            )
        return values

    def _record(self, history: History, values: dict[str, float], started: float, *, validates: bool) -> None:
        step = history.step
        record = {
            "step": step,
            **values,
            "tokens": self.batches.tokens(step),
            "epoch": round(self.batches.epoch(step), 4),
        }
        if validates:
            scores = self.backend.evaluate(self.validation())
            record |= self._finite(step, {f"val_{name}": value for name, value in scores.items()})
            record["val_ppl"] = math.exp(min(record["val_loss"], 700))
            if record["val_loss"] < history.best.get("val_loss", math.inf):
                history.best, history.best_weights = record, self.checkpoints.set_aside(self.backend.weights())
        record["seconds"] = round(history.seconds + time.monotonic() - started, 2)
        history.records.append(record)
        self.progress.add(record)
