"""The one training loop, for every stage, model and back end."""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.data.batches import Batches
from pipeline.data.reading_ahead import ReadingAhead
from pipeline.devices.distributed import Distributed
from pipeline.errors import StoppedError, UserError
from pipeline.training.backends.base import Backend
from pipeline.training.checkpoints import Checkpoints, History
from pipeline.training.clock import Clock
from pipeline.training.plan.schedule import Schedule
from pipeline.training.progress import NullProgress
from pipeline.training.supervision import Supervision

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
    schedule: Schedule
    distributed: Distributed
    backend: Backend
    batches: Batches
    supervision: Supervision
    validation: Callable[[], Iterable[Batch]]
    checkpoints: Checkpoints
    progress: NullProgress
    begin: Callable[[], None]
    """Called once in a run, after the untrained model was validated."""
    snapshot: Callable[[list[str], dict[str, Any]], None]
    """Saves the present weights in some folders, given their record."""
    clock: Clock | None = None
    """Of a time budget."""
    precision: str = "fp32"

    def run(self) -> History:
        schedule = self.schedule
        with _stop_requests() as stops, closing(self.progress), closing(ReadingAhead(self.batches)) as reader:
            history = self._start()
            saved = time.monotonic()
            busy = 0.0
            measured_from = history.step
            while history.step < schedule.steps:
                started = time.monotonic()
                self._keep_to_the_clock(history)
                scale = schedule.lr_scale(history.step)
                batch, figures = self.supervision.batch(self.backend, history.step, reader.batch(history.step))
                updated = self.backend.update(history.step, batch, scale)
                step = history.step = history.step + 1
                self.progress.tick()

                snapshots = schedule.snapshots_at(step)
                validates = step % schedule.eval_every == 0 or step == schedule.steps or bool(snapshots)
                logs = validates or step % schedule.log_every == 0
                stopping, due = self.distributed.any(
                    bool(stops), schedule.checkpoint_due(step, time.monotonic() - saved)
                )
                saves = stopping or due
                keeps = schedule.keeps_state_at(step)
                # Reading the figures waits for the device, so it is done only where they are needed.
                values = self._finite(step, {**updated, **figures}) if logs or saves or keeps else {}
                busy += time.monotonic() - started
                if logs:
                    speed = (self.batches.tokens(step) - self.batches.tokens(measured_from)) / busy
                    busy = 0.0
                    measured_from = step
                    values |= {"lr": schedule.lr * scale, "tokens_per_second": round(speed, 1)}
                    self._record(history, values, started, validates=validates)
                if snapshots:
                    with self._pause("save"):
                        self.snapshot(snapshots, history.records[-1])
                if keeps:
                    with self._pause("save"):
                        self.checkpoints.keep(history, self.backend.save())
                if saves:
                    with self._pause("save"):
                        self.checkpoints.save(history, self.backend.save())
                    saved = time.monotonic()
                history.seconds += time.monotonic() - started
                if stopping:
                    cause = stops[0] if stops else "a signal"
                    raise StoppedError(cause, step)
        return history

    def _pause(self, kind: str) -> AbstractContextManager[None]:
        return self.clock.pause(kind) if self.clock else nullcontext()

    def _follow(self, history: History) -> None:
        pace = self.schedule.pace
        pace.plans = history.plans or pace.plans
        self.progress.plan(pace.steps, self.batches.tokens(pace.steps))

    def _keep_to_the_clock(self, history: History) -> None:
        if not self.clock:
            return
        pace = self.schedule.pace
        step = history.step
        steps = step + self.clock.steps_that_fit(pace.steps - step, self.schedule.eval_every)
        steps = min(steps, self.schedule.most_steps or steps)
        if self.distributed.any(self.distributed.is_main and step > self.batches.origin.step and steps != pace.steps)[
            0
        ]:
            history.plans = pace.replanned(step, self.distributed.broadcast(steps))
            self._follow(history)

    def _start(self) -> History:
        history, state = self.checkpoints.latest() or (History(), None)
        if state:
            log.info("resuming from the checkpoint at step %d", history.step)
            self.backend.restore(state)
            history.best_weights = self.checkpoints.set_aside(history.best_weights)
        elif earlier := self.checkpoints.origin():
            history, state = earlier
            self._take_over(history, state)
        self._follow(history)
        self.progress.start(history.step, history.records)
        if not state:
            started = time.monotonic()
            batch, figures = self.supervision.batch(self.backend, 0, self.batches.batch(0))
            values = self._finite(0, {"loss": self.backend.evaluate([batch])["loss"], **figures})
            values |= {"grad_norm": 0.0, "lr": 0.0, "tokens_per_second": 0.0}
            self._record(history, values, started, validates=True)
            self.begin()
            history.seconds = time.monotonic() - started
        return history

    def _take_over(self, history: History, state: Mapping[str, Tensor]) -> None:
        """The other run's best weights, if they came along, compete on this run's validation rows."""
        record = dict(history.best)
        history.best = {}
        history.plans = []
        state = self.backend.save() | dict(state)  # What only this run has, such as a loss scale, starts anew.
        if history.best_weights:
            self.backend.restore(state | {f"model/{name}": weight for name, weight in history.best_weights.items()})
            self._validate(history, record)
        self.backend.restore(state)

    def _finite(self, step: int, figures: Mapping[str, Any]) -> dict[str, float]:
        values = {name: float(value) for name, value in figures.items()}
        if not all(map(math.isfinite, values.values())):
            stage = self.schedule.stage
            overflow = f" Some models overflow in fp16, and need {stage}.precision: fp32." * (self.precision == "fp16")
            raise UserError(
                f"{stage}: the loss or its gradient is not finite by step {step}: training diverged. "
                f"Lower {stage}.lr (now {self.schedule.lr:.3g}), or lengthen {stage}.warmup.{overflow}"
            )
        return values

    def _validate(self, history: History, record: dict[str, Any]) -> None:
        scores = self.supervision.validate(self.backend, self.validation())
        record |= self._finite(history.step, {f"val_{name}": value for name, value in scores.items()})
        if self.supervision.criterion.prefers(record, history.best):
            history.best = record
            history.best_weights = self.checkpoints.set_aside(self.backend.weights())

    def _record(self, history: History, values: dict[str, float], started: float, *, validates: bool) -> None:
        step = history.step
        record = {
            "step": step,
            **values,
            "tokens": self.batches.tokens(step),
            "epoch": round(self.batches.epoch(step), 4),
        }
        if validates:
            with self._pause("validation"):
                self._validate(history, record)
        record["seconds"] = round(history.seconds + time.monotonic() - started, 2)
        history.records.append(record)
        self.progress.add(record)
