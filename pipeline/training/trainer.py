"""The one trainer, for every stage, model and back end. In a run of several processes, all call it together."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from pipeline.config.families import model_settings
from pipeline.data.batch import Batch
from pipeline.data.batch_prefetcher import Prefetcher
from pipeline.data.batches import START, WHOLE, Batches, DataParallelShard, validation_batches
from pipeline.data.seeding import stream_seed
from pipeline.devices.runtime import Runtime
from pipeline.errors import StoppedError, UserError
from pipeline.models.base import Role, build_model
from pipeline.store.runs import METRICS
from pipeline.training.backends.base import Backend
from pipeline.training.checkpoints import Checkpoints, History, RunNote
from pipeline.training.clock import Clock
from pipeline.training.optim.param_groups import ParamGroupConfig, Start, forgetting, param_group_configs
from pipeline.training.plan.kernels import choose_kernels
from pipeline.training.plan.micro_batch import MicroBatch, Workload, fit_micro_batch
from pipeline.training.plan.repetition import plan_repetition
from pipeline.training.plan.schedule import plan_schedule
from pipeline.training.plan.shapes import choose_shapes, fills_rows
from pipeline.training.plan.shortcuts import MOST_COUNTED, Counts, bigram_weights, choose_shortcuts, token_matrices
from pipeline.training.plan.step_budget import StepBudget
from pipeline.training.progress import NullProgress, Progress
from pipeline.training.saving import save_weights
from pipeline.training.signals import stop_requests
from pipeline.training.spec import ResolvedSettings, TrainingSpec
from pipeline.training.supervision import Supervision

log = logging.getLogger(__name__)


class Trainer:
    """Building one writes nothing to the disk, since a time budget builds throwaway ones to time a step."""

    def __init__(
        self, spec: TrainingSpec, resolved: ResolvedSettings, runtime: Runtime, counted_tokens: int = MOST_COUNTED
    ) -> None:
        self.spec = spec
        self.resolved = resolved
        self.runtime = runtime
        self._counted_tokens = counted_tokens
        settings = spec.settings

        self.shape = spec.model if spec.start else model_settings(resolved.model)
        torch.manual_seed(stream_seed(spec.seed, "initial weights"))
        self.model = spec.start.model if spec.start else build_model(self.shape, spec.tokenizer)
        self._token_matrices = token_matrices(self.model)
        self.repetition = plan_repetition(settings, self.shape, spec.train, resolved, new=spec.start is None)
        if self.repetition.dropout is not None:
            self.model.set_dropout(self.repetition.dropout)
        self.supervision = spec.supervision(spec, self.model, runtime) if spec.supervision else Supervision()
        self.kernels = choose_kernels(spec, resolved, self.model, runtime)

        self._step_budget = StepBudget(settings.replans or [(0, resolved.steps)])
        self.shortcuts = choose_shortcuts(spec, resolved, can_count=self._token_matrices is not None)
        self._fills_rows = fills_rows(spec.train, self.model, spec.objective, spec.backend)
        self.batches = self._build_batches()
        self.rules = self._build_param_groups()
        self.schedule = plan_schedule(
            spec,
            self.shape,
            self._step_budget,
            resolved,
            self.rules[Role.HIDDEN].lr,
            self.repetition.decay_fraction,
            sampled=self.shortcuts.sampled_steps > 0,
        )

        own_rows = math.ceil(resolved.global_batch / spec.distributed.world_size)
        self.asked = MicroBatch(min(own_rows, resolved.micro_rows or settings.batch_size), settings.grad_checkpoint)
        self.fitted = fit_micro_batch(self.model, runtime, Workload.of(spec, self.kernels.backend), self.asked)
        self.micro_rows = self.fitted.rows
        self.backend = self._build_backend()

    def train(self, work: Path, clock: Clock | None = None, tensorboard: Path | None = None) -> History:
        """Trains to the end, from the last checkpoint in `work` if there is one. `clock` is that of a time budget."""
        distributed = self.spec.distributed
        self._work = work
        self._clock = clock
        self.checkpoints = Checkpoints(work / "checkpoints", distributed, self._run_note)
        self._progress = Progress(work / METRICS, tensorboard) if distributed.is_main else NullProgress()
        with stop_requests() as stops, closing(self._progress), closing(Prefetcher(self.batches)) as reader:
            self._start()
            self._saved_at = time.monotonic()
            self._busy_seconds = 0.0
            self._speed_from_step = self.history.step
            while self.history.step < self.schedule.steps:
                self._step(reader, stops)
        return self.history

    def _step(self, reader: Prefetcher, stops: list[str]) -> None:
        history = self.history
        schedule = self.schedule
        started = time.monotonic()
        self._keep_to_the_clock()

        lr_scale = schedule.lr_scale(history.step)
        batch, batch_metrics = self.supervision.prepare_batch(self.backend, history.step, reader.batch(history.step))
        metrics = self.backend.update(history.step, batch, lr_scale)
        step = history.step = history.step + 1
        self._progress.tick()

        snapshots = schedule.snapshots_at(step)
        validates = step % schedule.eval_every == 0 or step == schedule.steps or bool(snapshots)
        logs = validates or step % schedule.log_every == 0
        is_due = schedule.checkpoint_due(step, time.monotonic() - self._saved_at)
        stopping, is_due = self.spec.distributed.any(bool(stops), is_due)
        saves = stopping or is_due
        keeps_state = schedule.keeps_state_at(step)
        # Reading the metrics waits for the device, so it is done only where they are needed.
        values = self._finite({**metrics, **batch_metrics}) if logs or saves or keeps_state else {}
        self._busy_seconds += time.monotonic() - started

        if logs:
            values |= {"lr": schedule.lr * lr_scale, "tokens_per_second": self._take_speed()}
            self._log(values, started, validates=validates)
        if snapshots:
            self._save_snapshots(snapshots)
        if keeps_state:
            with self._untimed("save"):
                self.checkpoints.keep(history, self.backend.save())
        if saves:
            with self._untimed("save"):
                self.checkpoints.save(history, self.backend.save())
            self._saved_at = time.monotonic()
        history.seconds += time.monotonic() - started
        if stopping:
            raise StoppedError(stops[0] if stops else "a signal", step)

    # Starting

    def _start(self) -> None:
        """From this run's last checkpoint, from the run that `continue_from` names, or from step 0."""
        self.history, state = self.checkpoints.latest() or (History(), None)
        if state:
            log.info("resuming from the checkpoint at step %d", self.history.step)
            self.backend.restore(state)
            self.history.best_weights = self.checkpoints.set_aside(self.history.best_weights)
        elif earlier := self.checkpoints.origin():
            self.history, state = earlier
            self._continue_from(state)
        self._follow_plans()
        self._progress.start(self.history.step, self.history.records)
        if not state:
            self._log_untrained_model()

    def _continue_from(self, state: Mapping[str, torch.Tensor]) -> None:
        """The earlier run's best weights, if they came along, compete on this run's validation rows."""
        history = self.history
        record = dict(history.best)
        history.best = {}
        history.plans = []
        state = self.backend.save() | dict(state)  # What only this run has, such as a loss scale, starts anew.
        if history.best_weights:
            self.backend.restore(state | {f"model/{name}": weight for name, weight in history.best_weights.items()})
            self._validate(record)
        self.backend.restore(state)

    def _log_untrained_model(self) -> None:
        """The record of step 0. `count_init` sets its weights only afterwards."""
        started = time.monotonic()
        batch, batch_metrics = self.supervision.prepare_batch(self.backend, 0, self.batches.batch(0))
        values = self._finite({"loss": self.backend.evaluate([batch])["loss"], **batch_metrics})
        self._log(values | {"grad_norm": 0.0, "lr": 0.0, "tokens_per_second": 0.0}, started, validates=True)
        if self.shortcuts.count_init and self._token_matrices:
            state = self.backend.save()
            embedding, head = (f"model/{name}" for name in self._token_matrices)
            state[embedding], state[head] = bigram_weights(self._counts, state[embedding], state[head], self.spec.seed)
            self.backend.restore(state)
        self.history.seconds = time.monotonic() - started

    # Validating, logging and saving

    def validation_batches(self) -> Iterator[Batch]:
        return validation_batches(self.spec.validation, self.schedule.eval_rows, self.micro_rows, self.batches.share)

    def _validate(self, record: dict[str, Any]) -> None:
        """Adds the scores to the record, and keeps the weights if they are the best so far."""
        scores = self.supervision.validate(self.backend, self.validation_batches())
        record |= self._finite({f"val_{name}": value for name, value in scores.items()})
        if self.supervision.criterion.prefers(record, self.history.best):
            self.history.best = record
            self.history.best_weights = self.checkpoints.set_aside(self.backend.weights())

    def _log(self, values: dict[str, float], started: float, *, validates: bool) -> None:
        step = self.history.step
        record = {"step": step, **values, "tokens": self.batches.tokens(step)}
        record["epoch"] = round(self.batches.epoch(step), 4)
        if validates:
            with self._untimed("validation"):
                self._validate(record)
        record["seconds"] = round(self.history.seconds + time.monotonic() - started, 2)
        self.history.records.append(record)
        self._progress.add(record)

    def _finite(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        values = {name: float(value) for name, value in metrics.items()}
        if all(map(math.isfinite, values.values())):
            return values
        stage = self.spec.stage
        message = (
            f"{stage}: the loss or its gradient is not finite by step {self.history.step}: training diverged. "
            f"Lower {stage}.lr (now {self.schedule.lr:.3g}), or lengthen {stage}.warmup."
        )
        if self.runtime.precision == "fp16":
            message += f" Some models overflow in fp16, and need {stage}.precision: fp32."
        raise UserError(message)

    def _take_speed(self) -> float:
        """Tokens per second since the last call, without validation and saving."""
        tokens = self.batches.tokens(self.history.step) - self.batches.tokens(self._speed_from_step)
        speed = tokens / self._busy_seconds
        self._busy_seconds = 0.0
        self._speed_from_step = self.history.step
        return round(speed, 1)

    def _save_snapshots(self, names: list[str]) -> None:
        with self._untimed("save"):
            weights = self.backend.weights()
            if not self.spec.distributed.is_main:
                return
            for name in names:
                save_weights(self._work / name, self.spec, self.model, weights, self.history.records[-1], whole=False)

    def _run_note(self) -> RunNote:
        rows = self.batches.rows
        return RunNote(
            steps=self.schedule.steps,
            parameters=self.model.parameter_counts()["parameters"],
            model=self.shape.dump(without={"size"}),
            global_batch=self.batches.size,
            order_seed=self.batches.seed,
            epoch_rows=len(rows),
            row_tokens=rows.length * rows.span,
            origin=self.batches.origin,
            count_init=self.shortcuts.count_init,
            eval_tokens=self.schedule.eval_rows * rows.length,
            schedule=asdict(self.schedule.rates),
        )

    # A time budget

    def _untimed(self, kind: str) -> AbstractContextManager[None]:
        """Tells the clock that this time is no step's."""
        return self._clock.pause(kind) if self._clock else nullcontext()

    def _keep_to_the_clock(self) -> None:
        """Changes the run's length to the steps that still fit. The main process's clock decides."""
        if not self._clock:
            return
        distributed = self.spec.distributed
        step = self.history.step
        steps = step + self._clock.steps_that_fit(self._step_budget.steps - step, self.schedule.eval_every)
        steps = min(steps, self.schedule.most_steps or steps)
        changes = distributed.is_main and step > self.batches.origin.step and steps != self._step_budget.steps
        if distributed.any(changes)[0]:
            self.history.plans = self._step_budget.replanned(step, distributed.broadcast(steps))
            self._follow_plans()

    def _follow_plans(self) -> None:
        self._step_budget.plans = self.history.plans or self._step_budget.plans
        self._progress.plan(self._step_budget.steps, self.batches.tokens(self._step_budget.steps))

    # The parts

    def _build_batches(self) -> Batches:
        spec = self.spec
        resolved = self.resolved
        # With `self` in the lambda, a throwaway trainer's memory would wait for the garbage collector.
        step_budget = self._step_budget
        short_steps = self.shortcuts.short_steps
        return Batches(
            spec.train,
            resolved.global_batch,
            spec.seed if resolved.order_seed is None else resolved.order_seed,
            limit=None if spec.settings.minutes or spec.settings.replans else resolved.last_position,
            origin=resolved.origin,
            is_short=lambda step: step_budget.position(step) < short_steps,
            share=DataParallelShard(spec.distributed.rank, spec.distributed.world_size),
            by_length=spec.chat is not None and not (resolved.cpu or self._fills_rows or spec.supervision),
        )

    def _build_param_groups(self) -> dict[Role, ParamGroupConfig]:
        spec = self.spec
        settings = spec.settings
        start: Start = "counted" if self.shortcuts.count_init else "random"
        if spec.start:
            start = "trained"
        if spec.objective.has_reference:
            start = "tuned"
        step_tokens = self.resolved.global_batch * spec.train.length
        shape = self.shape
        groups = param_group_configs(
            settings, shape.width, step_tokens, self.resolved.steps, start, shape.embedding_std
        )
        if self.repetition.memory_steps and settings.optimizer == "muon" and settings.weight_decay == "auto":
            return forgetting(groups, self.repetition.memory_steps)
        return groups

    def _build_backend(self) -> Backend:
        spec = self.spec
        micro_tokens = self.micro_rows * spec.train.length * spec.settings.span
        shapes = None
        if spec.chat and not spec.supervision and (self.kernels.compiled or not self.runtime.on_cpu):
            shapes = choose_shapes(self.batches, micro_tokens, self.shape.max_seq_len, filled=self._fills_rows)
        backend = self.kernels.backend(
            self.model,
            self.rules,
            self.runtime,
            micro_tokens=micro_tokens,
            grad_clip=spec.settings.grad_clip,
            seed=spec.seed,
            compiled=self.kernels.compiled,
            objective=spec.objective,
            grad_checkpoint=self.fitted.grad_checkpoint,
            sharded=spec.sharded,
            shapes=shapes,
        )
        if sampled_steps := self.shortcuts.sampled_steps:
            step_budget = self._step_budget
            backend.sample_softmax(self._counts.draw_rates(), lambda step: step_budget.position(step) < sampled_steps)
        return backend

    @cached_property
    def _counts(self) -> Counts:
        """Of the tokens in the run's first batches."""
        steps = math.ceil(self._counted_tokens / (self.batches.size * self.batches.rows.length))
        limit = None if self.resolved.continued else self.batches.limit
        whole = replace(self.batches, share=WHOLE, origin=START, limit=limit)
        return Counts.of(whole, min(steps, self._step_budget.first_steps), self.spec.tokenizer.vocab_size)
