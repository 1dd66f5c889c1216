"""Puts the parts of a run together: its model, batches, schedule and back end."""

import math
from functools import cached_property

import torch

from pipeline.config.families import model_settings
from pipeline.config.training import PretrainSettings
from pipeline.data.batches import Batches
from pipeline.data.seeding import stream_seed
from pipeline.devices.runtime import Runtime
from pipeline.errors import UserError
from pipeline.models.base import Role, build_model
from pipeline.training.optim.rules import Start, optimizer_rules
from pipeline.training.plan.schedule import Schedule, plan_schedule
from pipeline.training.plan.shortcuts import Counts, Shortcuts, bigram_weights, plan_shortcuts, token_matrices
from pipeline.training.plan.spec import Choices, TrainingSpec


class Assembly:
    def __init__(self, spec: TrainingSpec, choices: Choices, runtime: Runtime, *, compiled: bool) -> None:
        self._spec = spec
        self._choices = choices
        self.shape = spec.model if spec.start else model_settings(choices.model)
        torch.manual_seed(stream_seed(spec.seed, "initial weights"))
        self.model = spec.start.model if spec.start else build_model(self.shape, spec.tokenizer)
        self._matrices = token_matrices(self.model)

        steps = math.ceil(choices.total_rows / choices.global_batch)
        self.shortcuts = self.shortcuts_for(steps)
        self.batches = Batches(
            spec.train, choices.global_batch, spec.seed, choices.total_rows, self.shortcuts.short_steps
        )
        step_tokens = choices.global_batch * spec.train.length
        self.rules = optimizer_rules(
            spec.settings, self.shape.width, step_tokens, steps, self._starting_point(), self.shape.embedding_std
        )
        self.schedule = self.schedule_for(steps)
        self.micro_rows = min(math.ceil(choices.global_batch / spec.distributed.world_size), spec.settings.batch_size)
        self.backend = spec.backend(
            self.model,
            self.rules,
            runtime,
            micro_tokens=self.micro_rows * spec.train.length * spec.train.span,
            grad_clip=spec.settings.grad_clip,
            seed=spec.seed,
            compiled=compiled,
            objective=spec.objective,
            grad_checkpoint=spec.settings.grad_checkpoint,
            sharded=spec.sharded,
        )
        if self.shortcuts.sampled_steps:
            self.backend.sample_softmax(self._counts.draw_rates(), self.shortcuts.sampled_steps)

    def _starting_point(self) -> Start:
        if self._spec.objective.has_reference:
            return "tuned"
        if self._spec.start:
            return "trained"
        return "counted" if self.shortcuts.count_init else "random"

    def shortcuts_for(self, steps: int) -> Shortcuts:
        spec = self._spec
        must_count = isinstance(spec.settings, PretrainSettings) and spec.settings.count_init is True
        if must_count and (spec.start or not self._matrices):
            raise UserError(f"{spec.stage}.count_init: needs a new model with an embedding and a head of its own")
        can_sample = spec.backend.samples_softmax and spec.objective.fused
        return plan_shortcuts(
            spec.settings,
            steps,
            self._choices.global_batch,
            spec.train.length,
            new=spec.start is None,
            can_count=self._matrices is not None,
            many_shapes=spec.backend.many_shapes,
            sampling_pays=can_sample and self._choices.cpu and spec.tokenizer.vocab_size >= 2048,
        )

    def schedule_for(self, steps: int) -> Schedule:
        spec = self._spec
        lr = self.rules[Role.HIDDEN].lr
        return plan_schedule(
            spec.stage, spec.settings, self.shape, steps, self._choices.global_batch, lr, spec.validation
        )

    @cached_property
    def _counts(self) -> Counts:
        return Counts.of(self.batches, self.schedule.steps, self._spec.tokenizer.vocab_size)

    def begin(self) -> None:
        """What a run does once, between the record of step 0 and its first update."""
        if self.shortcuts.count_init and self._matrices:
            state = self.backend.save()
            names = [f"model/{name}" for name in self._matrices]
            weights = bigram_weights(self._counts, state[names[0]], state[names[1]], self._spec.seed)
            self.backend.restore(state | dict(zip(names, weights, strict=True)))
