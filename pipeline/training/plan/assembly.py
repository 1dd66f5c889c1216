"""Puts the parts of a run together: its model, batches, schedule and back end."""

import math
from dataclasses import replace
from functools import cached_property

import torch

from pipeline.config.families import model_settings
from pipeline.config.training import PretrainSettings
from pipeline.data.batches import START, WHOLE, Batches, Share
from pipeline.data.seeding import stream_seed
from pipeline.devices.runtime import Runtime
from pipeline.errors import UserError
from pipeline.models.base import Role, build_model
from pipeline.training.optim.rules import Start, forgetting, optimizer_rules
from pipeline.training.plan.kernels import choose_kernels
from pipeline.training.plan.micro_batch import MicroBatch, Workload, fit_micro_batch
from pipeline.training.plan.pace import Pace
from pipeline.training.plan.repetition import plan_repetition
from pipeline.training.plan.schedule import plan_schedule
from pipeline.training.plan.shapes import choose_shapes, fills_rows
from pipeline.training.plan.shortcuts import (
    MOST_COUNTED,
    Counts,
    Shortcuts,
    bigram_weights,
    plan_shortcuts,
    token_matrices,
)
from pipeline.training.plan.spec import Choices, TrainingSpec
from pipeline.training.supervision import Supervision


class Assembly:
    """All processes make it together."""

    def __init__(
        self, spec: TrainingSpec, choices: Choices, runtime: Runtime, counted_tokens: int = MOST_COUNTED
    ) -> None:
        self._spec = spec
        self._counted_tokens = counted_tokens
        self._choices = choices
        settings = spec.settings
        self.shape = spec.model if spec.start else model_settings(choices.model)
        torch.manual_seed(stream_seed(spec.seed, "initial weights"))
        self.model = spec.start.model if spec.start else build_model(self.shape, spec.tokenizer)
        self._matrices = token_matrices(self.model)
        steps = math.ceil(choices.total_rows / choices.global_batch)
        self.repetition = repetition = plan_repetition(
            settings, self.shape, spec.train, choices, new=spec.start is None
        )
        if repetition.dropout is not None:
            self.model.set_dropout(repetition.dropout)
        self.supervision = spec.supervision(spec, self.model, runtime) if spec.supervision else Supervision()
        self.kernels = choose_kernels(spec, choices, self.model, runtime)

        pace = Pace(settings.replans or [(0, steps)])
        self.shortcuts = shortcuts = self._shortcuts(steps)
        filled = fills_rows(spec.train, self.model, spec.objective, spec.backend)
        self.batches = Batches(
            spec.train,
            choices.global_batch,
            spec.seed if choices.order_seed is None else choices.order_seed,
            limit=None if settings.minutes or settings.replans else choices.last_position,
            origin=choices.origin,
            is_short=lambda step: pace.position(step) < shortcuts.short_steps,
            share=Share(spec.distributed.rank, spec.distributed.world_size),
            by_length=spec.chat is not None and not (choices.cpu or filled or spec.supervision),
        )
        step_tokens = choices.global_batch * spec.train.length
        self.rules = optimizer_rules(
            settings, self.shape.width, step_tokens, steps, self._starting_point(), self.shape.embedding_std
        )
        if repetition.memory_steps and settings.optimizer == "muon" and settings.weight_decay == "auto":
            self.rules = forgetting(self.rules, repetition.memory_steps)
        lr = self.rules[Role.HIDDEN].lr
        self.schedule = plan_schedule(
            spec,
            self.shape,
            pace,
            choices,
            lr,
            repetition.decay_fraction,
            sampled=shortcuts.sampled_steps > 0,
        )
        own_rows = math.ceil(choices.global_batch / spec.distributed.world_size)
        self.asked = MicroBatch(min(own_rows, choices.micro_rows or settings.batch_size), settings.grad_checkpoint)
        self.fitted = fit_micro_batch(self.model, runtime, Workload.of(spec, self.kernels.backend), self.asked)
        self.micro_rows = self.fitted.rows
        micro_tokens = self.micro_rows * spec.train.length * spec.settings.span
        shapes = None
        if spec.chat and not spec.supervision and (self.kernels.compiled or not runtime.on_cpu):
            shapes = choose_shapes(self.batches, micro_tokens, self.shape.max_seq_len, filled=filled)
        self.backend = self.kernels.backend(
            self.model,
            self.rules,
            runtime,
            micro_tokens=micro_tokens,
            grad_clip=settings.grad_clip,
            seed=spec.seed,
            compiled=self.kernels.compiled,
            objective=spec.objective,
            grad_checkpoint=self.fitted.grad_checkpoint,
            sharded=spec.sharded,
            shapes=shapes,
        )
        if shortcuts.sampled_steps:
            rates_V = self._counts.draw_rates()
            self.backend.sample_softmax(rates_V, lambda step: pace.position(step) < shortcuts.sampled_steps)

    def _starting_point(self) -> Start:
        if self._spec.objective.has_reference:
            return "tuned"
        if self._spec.start:
            return "trained"
        return "counted" if self.shortcuts.count_init else "random"

    def _shortcuts(self, steps: int) -> Shortcuts:
        spec = self._spec
        must_count = isinstance(spec.settings, PretrainSettings) and spec.settings.count_init is True
        if must_count and (spec.start or not self._matrices):
            raise UserError(f"{spec.stage}.count_init: needs a new model with an embedding and a head of its own")
        can_sample = spec.backend.samples_softmax and spec.objective.loss_form == "fused"
        shortcuts = plan_shortcuts(
            spec.settings,
            steps,
            self._choices.global_batch,
            spec.train.length,
            new=spec.start is None,
            can_count=self._matrices is not None,
            many_shapes=spec.backend.many_shapes,
            sampling_pays=can_sample and self._choices.cpu and spec.tokenizer.vocab_size >= 2048,
        )
        continued = self._choices.continued
        return replace(shortcuts, count_init=continued.count_init) if continued else shortcuts

    @cached_property
    def _counts(self) -> Counts:
        steps = math.ceil(self._counted_tokens / (self.batches.size * self.batches.rows.length))
        whole = replace(
            self.batches, share=WHOLE, origin=START, limit=None if self._choices.continued else self.batches.limit
        )
        return Counts.of(whole, min(steps, self.schedule.pace.first_steps), self._spec.tokenizer.vocab_size)

    def begin(self) -> None:
        """What a run does once, between the record of step 0 and its first update."""
        if self.shortcuts.count_init and self._matrices:
            state = self.backend.save()
            names = [f"model/{name}" for name in self._matrices]
            weights = bigram_weights(self._counts, state[names[0]], state[names[1]], self._spec.seed)
            self.backend.restore(state | dict(zip(names, weights, strict=True)))
