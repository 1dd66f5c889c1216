"""`continue_from`: a run that takes over the weights, the optimiser state and the data position of a stored run.

It is planned like any run of its total length, and enters that plan at the stored step.
"""

import logging
import math
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

from pipeline.config.families import model_settings
from pipeline.data.batches import StartingPoint
from pipeline.devices.runtime import Runtime
from pipeline.errors import UserError
from pipeline.store.atomic import link, remove, replacing
from pipeline.store.entries import STATE, has_valid_checksum, run_note
from pipeline.store.runs import StoredRun, checkpoint_step
from pipeline.training.budget import resolve_fixed, steps_that_fit
from pipeline.training.checkpoints import ORIGIN, RunNote, read_history
from pipeline.training.clock import Clock
from pipeline.training.optim.lr_schedule import LrSchedule
from pipeline.training.plan.schedule import length_in_rows
from pipeline.training.plan.step_budget import StepBudget
from pipeline.training.spec import Continuation, ResolvedSettings, TrainingSpec

log = logging.getLogger(__name__)


def _continuation(spec: TrainingSpec, checkpoint: Path) -> Continuation:
    note = RunNote.beside(checkpoint)
    history = read_history(checkpoint)
    origin = StartingPoint(*note.origin)
    rows = (history.step - origin.step) * note.global_batch
    step_budget = StepBudget(history.plans or [(0, note.schedule["steps"])])
    return Continuation(
        step=history.step,
        position=origin.position + rows if note.epoch_rows == len(spec.train) else 0,
        tokens=origin.tokens + rows * note.row_tokens,
        count_init=note.count_init,
        induction_head=note.induction_head,
        lr_scale=LrSchedule(**note.schedule)(step_budget.position(min(history.step, step_budget.steps - 1))),
    )


def _rows_left(spec: TrainingSpec, base: ResolvedSettings, start: Continuation) -> int:
    """The rows that are still to be trained. The configured length counts from the start of the first run."""
    settings = spec.settings
    batch = base.global_batch
    if settings.steps:
        return base.total_rows - start.step * batch
    if settings.tokens:
        return (
            math.ceil((settings.tokens - start.tokens) / (spec.train.length * spec.train.rows_per_example) / batch)
            * batch
        )
    return base.total_rows - start.position


def _is_before_decay(checkpoint: Path) -> bool:
    rates = LrSchedule(**RunNote.beside(checkpoint).schedule)
    history = read_history(checkpoint)
    return StepBudget(history.plans or [(0, rates.steps)]).position(history.step - 1) < rates.decay_start


def _take_over(checkpoint: Path, state: Path | None, work: Path) -> None:
    """Links the earlier run's files into `work`. `state` serves as this run's kept state until it saves its own."""
    remove(work / ORIGIN)
    link(checkpoint, work / ORIGIN)
    if state:
        with replacing(work / STATE) as scratch:
            for path in (state, run_note(state)):
                link(path, scratch / path.name)


def _warn_of_little_time(spec: TrainingSpec, earlier: StoredRun, resolved: ResolvedSettings) -> None:
    start = resolved.origin.step
    steps = resolved.total_rows // resolved.global_batch
    if spec.settings.minutes and earlier.finished and steps <= earlier.steps:
        needed = spec.settings.minutes * (earlier.steps - start) / (steps - start)
        log.warning(
            f"Warning: this run will end near step {steps:,}, and {earlier.id} had {earlier.steps:,}. It goes on from "
            f"step {start:,}, so it needs well over {needed:.2g} {spec.stage}.minutes to do better."
        )


def resolve_continued(
    spec: TrainingSpec, earlier: StoredRun, runtime: Runtime, budget: Clock | None, work: Path
) -> ResolvedSettings:
    """All processes call this together."""
    is_main = spec.distributed.is_main
    checkpoints: list[Path] = spec.distributed.broadcast(earlier.states())
    for damaged in spec.distributed.broadcast([*filterfalse(has_valid_checksum, checkpoints)] if is_main else []):
        raise UserError(f"{damaged}: is damaged. `snakelm verify --repair` removes it.")
    note = RunNote.beside(checkpoints[-1])
    shape = spec.model if spec.fixed_keys is None else model_settings(note.model)
    batch = note.global_batch if spec.free_batch else spec.rows
    rows = length_in_rows(spec, shape, batch)
    base = resolve_fixed(spec, shape, runtime, batch, rows)
    timed_rows = batch * max(1, int(steps_that_fit(spec, base, runtime, budget))) if budget else None

    options = {}
    for checkpoint in checkpoints:
        start = _continuation(spec, checkpoint)
        left = _rows_left(spec, base, start) if timed_rows is None else timed_rows
        if left > 0:
            compiles = resolve_fixed(spec, shape, runtime, batch, left).compile
            options[checkpoint] = replace(base, total_rows=start.step * batch + left, compile=compiles, continued=start)
    if not options:
        raise earlier.too_short()
    latest = max(options, key=checkpoint_step)
    undecayed = max(filter(_is_before_decay, options), key=checkpoint_step, default=latest)
    # A run that is longer than the earlier one continues from before the learning rate decayed.
    chosen = undecayed if math.ceil(options[latest].total_rows / batch) > note.steps else latest
    if is_main:
        _take_over(chosen, undecayed if spec.settings.keep_state else None, work)
    _warn_of_little_time(spec, earlier, options[chosen])
    if RunNote.beside(chosen).epoch_rows != len(spec.train):
        log.warning(
            f"Warning: the data or seq_len differs from that of {earlier.id}, so the data starts anew. "
            "Text that both runs have will be seen again."
        )
    return replace(options[chosen], order_seed=note.order_seed)
