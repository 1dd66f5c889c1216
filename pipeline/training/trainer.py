"""The one trainer, for every stage, model and back end.

It decides when to log, validate and save. Its `Backend` does the computing: `backend.update` runs the forward and the
backward pass and the optimiser's step. With several processes, each builds a trainer and calls the same methods.
"""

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
from pipeline.data.augmentation.made_up_words import WithMadeUpWords
from pipeline.data.batch import Batch
from pipeline.data.batch_prefetcher import Prefetcher
from pipeline.data.batches import START, UNSHARDED, Batches, DataParallelShard, validation_batches
from pipeline.data.seeding import stream_seed
from pipeline.devices.runtime import Runtime
from pipeline.errors import StoppedError, UserError
from pipeline.models.base import Role, build_model
from pipeline.store.runs import METRICS
from pipeline.training.backends.base import Backend
from pipeline.training.checkpoints import Checkpoints, History, RunNote, stop_requests
from pipeline.training.clock import Clock
from pipeline.training.counts import MOST_COUNTED, Counts, counted_weights
from pipeline.training.optim.param_groups import (
    ParamGroupConfig,
    WeightInit,
    param_group_configs,
    with_weight_decay_over,
)
from pipeline.training.plan.kernels import choose_kernels
from pipeline.training.plan.micro_batch import MicroBatch, Workload, fit_micro_batch
from pipeline.training.plan.regularisation import plan_regularisation
from pipeline.training.plan.schedule import plan_schedule
from pipeline.training.plan.shapes import choose_shapes, flat_shapes, packs_rows
from pipeline.training.plan.shortcuts import choose_shortcuts
from pipeline.training.plan.step_budget import StepBudget
from pipeline.training.progress import NullProgress, Progress
from pipeline.training.saving import save_weights
from pipeline.training.spec import ResolvedSettings, TrainingSpec
from pipeline.training.supervision import KeepingLast, Supervision
from pipeline.training.token_rows import match_token_rows, trained_token_ids

log = logging.getLogger(__name__)


class Trainer:
    """Builds a run's model, batches, schedule and back end. `train` is the loop.

    The constructor must write no file of the run, because `budget.py` builds throwaway trainers to time a step.
    """

    def __init__(
        self, spec: TrainingSpec, resolved: ResolvedSettings, runtime: Runtime, counted_tokens: int = MOST_COUNTED
    ) -> None:
        """`counted_tokens` limits how many tokens are counted for `count_init` and the sampled softmax."""
        self.spec = spec
        self.resolved = resolved
        self.runtime = runtime
        self._counted_tokens = counted_tokens
        settings = spec.settings

        # The model
        self.model_settings = spec.model if spec.start else model_settings(resolved.model)
        torch.manual_seed(stream_seed(spec.seed, "initial weights"))
        self.model = spec.start.model if spec.start else build_model(self.model_settings, spec.tokenizer)
        self.regularisation = plan_regularisation(spec, self.model_settings, resolved)
        if self.regularisation.dropout is not None:
            self.model.set_dropout(self.regularisation.dropout)
        usual = KeepingLast() if spec.learns_labels_or_json else Supervision()
        self.supervision = spec.supervision(spec, self.model, runtime) if spec.supervision else usual
        self.kernels = choose_kernels(spec, resolved, self.model, runtime)

        # The batches
        self._step_budget = StepBudget(settings.replans or [(0, resolved.steps)])
        self.shortcuts = choose_shortcuts(spec, resolved, self.model)
        self._packs_rows = packs_rows(spec.train, self.model, spec.objective, spec.backend)
        self.batches = self._build_batches()
        if self.shortcuts.induction_head:
            rows = WithMadeUpWords(spec.train, self._counts.rarity().numpy(), spec.seed)
            self.batches = replace(self.batches, rows=rows)

        # The optimiser's settings and the schedule
        self.param_groups = self._build_param_groups()
        self.schedule = plan_schedule(
            spec,
            self.model_settings,
            self._step_budget,
            resolved,
            lr=self.param_groups[Role.HIDDEN].lr,
            default_decay_fraction=self.regularisation.decay_fraction,
            sampled_softmax=self.shortcuts.sampled_steps > 0,
        )

        # The back end, with micro-batches that fit the memory
        rows_per_process = math.ceil(resolved.global_batch / spec.distributed.world_size)
        requested_rows = min(rows_per_process, resolved.micro_rows or settings.batch_size)
        self.requested = MicroBatch(requested_rows, settings.grad_checkpoint)
        self.fitted = fit_micro_batch(self.model, runtime, Workload.of(spec, self.kernels.backend), self.requested)
        self.micro_rows = self.fitted.rows
        self.backend = self._build_backend()

    def train(self, work: Path, clock: Clock | None = None, tensorboard: Path | None = None) -> History:
        """Trains to the last step, from the newest checkpoint in the folder `work` if it has one.

        With a `clock`, the number of steps is adjusted on the way so that the run ends within its time budget.
        """
        distributed = self.spec.distributed
        self._work = work
        self._clock = clock
        self.checkpoints = Checkpoints(work / "checkpoints", distributed, self._run_note)
        self._progress = Progress(work / METRICS, tensorboard) if distributed.is_main else NullProgress()
        with stop_requests() as signals, closing(self._progress), closing(Prefetcher(self.batches)) as prefetcher:
            self._resume_or_start()
            self._saved_at = time.monotonic()
            self._busy_seconds = 0.0
            self._speed_from_step = self.history.step
            while self.history.step < self.schedule.steps:
                started = time.monotonic()
                self._fit_steps_to_time_budget()
                step = self.history.step
                batch, batch_metrics = self.supervision.prepare_batch(self.backend, step, prefetcher.batch(step))
                lr_scale = self.schedule.lr_scale(step)
                metrics = self.backend.update(step, batch, lr_scale)
                self.history.step += 1
                self._log_and_save({**metrics, **batch_metrics}, lr_scale, started, signals)
        return self.history

    def _log_and_save(self, metrics: Mapping[str, Any], lr_scale: float, started: float, signals: list[str]) -> None:
        """Does what the schedule asks for after a step. If a signal has arrived, it saves a checkpoint and stops."""
        history = self.history
        schedule = self.schedule
        step = history.step
        self._progress.tick()

        snapshots = schedule.snapshots_at(step)
        should_validate = step % schedule.eval_every == 0 or step == schedule.steps or bool(snapshots)
        should_log = should_validate or step % schedule.log_every == 0
        checkpoint_due = schedule.checkpoint_due(step, time.monotonic() - self._saved_at)
        should_stop, checkpoint_due = self.spec.distributed.any(bool(signals), checkpoint_due)
        should_save = should_stop or checkpoint_due
        should_save_before_decay = schedule.saves_before_decay_at(step)
        # Reading the metrics waits for the device. So read them only to log, or to check for divergence before a save.
        values = self._read_metrics(metrics) if should_log or should_save or should_save_before_decay else {}
        self._busy_seconds += time.monotonic() - started

        if should_log:
            values |= {"lr": schedule.lr * lr_scale, "tokens_per_second": self._tokens_per_second()}
            self._log(values, started, validate=should_validate)
        if snapshots:
            self._save_snapshots(snapshots)
        if should_save_before_decay:
            with self._untimed("save"):
                self.checkpoints.save_before_decay(history, self.backend.state_dict())
        if should_save:
            with self._untimed("save"):
                self.checkpoints.save(history, self.backend.state_dict())
            self._saved_at = time.monotonic()
        history.seconds += time.monotonic() - started
        if should_stop:
            raise StoppedError(signals[0] if signals else "a signal", step)

    # Starting

    def _resume_or_start(self) -> None:
        """Starts from this run's last checkpoint, else from the run that `continue_from` names, else from step 0."""
        self.history, state = self.checkpoints.latest() or (History(), None)
        if state:
            log.info("resuming from the checkpoint at step %d", self.history.step)
            self.backend.load_state_dict(state)
            self.history.best_weights = self.checkpoints.save_best(self.history.best_weights)
        elif earlier := self.checkpoints.origin():
            self.history, state = earlier
            self._continue_from(state)
        self._apply_replans()
        self._progress.start(self.history.step, self.history.records)
        if not state:
            self._log_step_zero()

    def _continue_from(self, earlier_state: Mapping[str, torch.Tensor]) -> None:
        """Takes over another run's state. If its best weights came along, they are validated on this run's data."""
        history = self.history
        record = dict(history.best)
        history.best = {}
        history.plans = []
        fresh = self.backend.state_dict()  # What only this run has, such as a loss scale, keeps its initial value.
        state = fresh | match_token_rows(earlier_state, fresh, self.spec, self.model)
        if history.best_weights:
            best = {f"model/{name}": weight for name, weight in history.best_weights.items()}
            self.backend.load_state_dict(state | match_token_rows(best, fresh, self.spec, self.model))
            self._validate(record)
        self.backend.load_state_dict(state)

    def _log_step_zero(self) -> None:
        """Logs and validates the model before any update. Only after that does `count_init` set its weights."""
        started = time.monotonic()
        batch, batch_metrics = self.supervision.prepare_batch(self.backend, 0, self.batches.batch(0))
        values = self._read_metrics({"loss": self.backend.evaluate([batch])["loss"], **batch_metrics})
        self._log(values | {"grad_norm": 0.0, "lr": 0.0, "tokens_per_second": 0.0}, started, validate=True)
        if self.shortcuts.count_init:
            self._initialise_from_counts()
        self.history.seconds = time.monotonic() - started

    def _initialise_from_counts(self) -> None:
        initial = self.backend.weights()
        copies = self.shortcuts.induction_head
        weights = counted_weights(self.model, initial, self._counts, self.spec.seed, induction_head=copies)
        state = self.backend.state_dict()
        self.backend.load_state_dict(state | {f"model/{name}": weight for name, weight in weights.items()})

    # Validating, logging and saving

    def validation_batches(self) -> Iterator[Batch]:
        return validation_batches(self.spec.validation, self.schedule.eval_rows, self.micro_rows, self.batches.shard)

    def _validate(self, record: dict[str, Any]) -> None:
        """Adds the scores to the record, and keeps the weights if they are the best so far."""
        scores = self.supervision.validate(self.backend, self.validation_batches())
        record |= self._read_metrics({f"val_{name}": value for name, value in scores.items()})
        if self.supervision.best_model_metric.prefers(record, self.history.best):
            self.history.best = record
            self.history.best_weights = self.checkpoints.save_best(self.backend.weights())

    def _log(self, values: dict[str, float], started: float, *, validate: bool) -> None:
        """Adds this step's record to the history and to `metrics.jsonl`."""
        step = self.history.step
        record = {"step": step, **values, "tokens": self.batches.tokens(step)}
        record["epoch"] = round(self.batches.epoch(step), 4)
        if validate:
            with self._untimed("validation"):
                self._validate(record)
        record["seconds"] = round(self.history.seconds + time.monotonic() - started, 2)
        self.history.records.append(record)
        self._progress.add(record)

    def _read_metrics(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Reads the metrics from the device, and stops the run if it has diverged."""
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

    def _tokens_per_second(self) -> float:
        """The speed since the last call. Time spent on validation and saving doesn't count."""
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
            model=self.model_settings.dump(without={"size"}),
            global_batch=self.batches.size,
            order_seed=self.batches.seed,
            epoch_rows=len(rows),
            row_tokens=rows.length * rows.rows_per_example,
            origin=self.batches.origin,
            count_init=self.shortcuts.count_init,
            induction_head=self.shortcuts.induction_head,
            eval_tokens=self.schedule.eval_rows * rows.length,
            schedule=asdict(self.schedule.lr_schedule),
            trained_token_ids=trained_token_ids(self.model),
        )

    # A time budget

    def _untimed(self, kind: str) -> AbstractContextManager[None]:
        """Keeps this time out of the clock's estimate of how long a step takes."""
        return self._clock.pause(kind) if self._clock else nullcontext()

    def _fit_steps_to_time_budget(self) -> None:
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
            self._apply_replans()

    def _apply_replans(self) -> None:
        """Passes the run's current length, which a time budget may have changed, to the schedule and the display."""
        self._step_budget.plans = self.history.plans or self._step_budget.plans
        self._progress.plan(self._step_budget.steps, self.batches.tokens(self._step_budget.steps))

    # Building the parts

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
            shard=DataParallelShard(spec.distributed.rank, spec.distributed.world_size),
            by_length=spec.chat is not None and not (resolved.cpu or self._packs_rows or spec.supervision),
        )

    def _build_param_groups(self) -> dict[Role, ParamGroupConfig]:
        spec = self.spec
        settings = spec.settings
        init: WeightInit
        if spec.objective.has_reference:
            init = "reference"
        elif spec.start:
            init = "imported" if spec.model.is_imported else "pretrained"
        else:
            init = "count_init" if self.shortcuts.count_init else "random"
        step_tokens = self.resolved.global_batch * spec.train.length
        model = self.model_settings
        groups = param_group_configs(settings, model.width, step_tokens, self.resolved.steps, init, model.embedding_std)
        timescale = self.regularisation.weight_decay_steps
        if timescale and settings.optimizer == "muon" and settings.weight_decay == "auto":
            return with_weight_decay_over(groups, timescale)
        return groups

    def _build_backend(self) -> Backend:
        spec = self.spec
        micro_tokens = self.micro_rows * spec.train.length * spec.settings.rows_per_example
        shapes = None  # Chats vary in length, and on a GPU or when compiled, each new shape costs time.
        if spec.chat and not spec.supervision and (self.kernels.compiled or not self.runtime.on_cpu):
            shapes = choose_shapes(self.batches, micro_tokens, self.model_settings.max_seq_len, packed=self._packs_rows)
        elif spec.chat and self.runtime.on_cpu and not (self.kernels.compiled or spec.sharded):
            shapes = (
                flat_shapes(self.model, spec.objective, self.kernels.backend) if spec.tokenizer.has_plain_ids else None
            )
        backend = self.kernels.backend(
            self.model,
            self.param_groups,
            self.runtime,
            micro_tokens=micro_tokens,
            grad_clip=spec.settings.grad_clip,
            seed=spec.seed,
            compiled=self.kernels.compiled,
            objective=spec.objective,
            grad_checkpoint=self.fitted.grad_checkpoint,
            sharded=spec.sharded,
            shapes=shapes,
            matmul=self.kernels.matmul,
        )
        if sampled_steps := self.shortcuts.sampled_steps:
            step_budget = self._step_budget
            backend.sample_softmax(self._counts.draw_rates(), lambda step: step_budget.position(step) < sampled_steps)
        return backend

    @cached_property
    def _counts(self) -> Counts:
        """Counts of the tokens in the run's first batches."""
        steps = math.ceil(self._counted_tokens / (self.batches.size * self.batches.rows.length))
        if self.spec.train.is_augmented:  # Making the variants of further epochs would take long, and add little.
            steps = min(steps, math.ceil(len(self.spec.train) / self.batches.size))
        limit = None if self.resolved.continued else self.batches.limit
        whole = replace(self.batches, shard=UNSHARDED, origin=START, limit=limit)
        return Counts.of(whole, min(steps, self._step_budget.first_steps), self.spec.tokenizer.vocab_size)
