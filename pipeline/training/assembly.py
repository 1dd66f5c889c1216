"""Puts the parts of a run together: its model, batches, course and back end."""

import importlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from pipeline.config.models import ModelSettings, model_settings
from pipeline.config.training import BACKENDS, TrainSettings
from pipeline.data.batches import Batches, Rows
from pipeline.data.seeding import stream_seed
from pipeline.errors import UserError
from pipeline.models.base import Role, build_model
from pipeline.models.folders import SavedModel
from pipeline.runtime import Runtime
from pipeline.team import ALONE, Team
from pipeline.tokenization.base import ChatStyle, Tokenizer
from pipeline.training.backend import Backend
from pipeline.training.course import Course, Shortcuts, plan_course, plan_shortcuts
from pipeline.training.head_start import Counts, bigram_weights, token_matrices
from pipeline.training.objectives import Objective, cross_entropy
from pipeline.training.rules import Start, optimizer_rules


@dataclass(frozen=True)
class Assignment:
    """What a stage asks to be trained."""

    stage: str
    settings: TrainSettings
    shape: dict[str, Any]
    """The model's keys. Empty means those of `start`."""
    start: SavedModel | None
    tokenizer: Tokenizer
    train: Rows
    validation: Rows
    seed: int
    chat: ChatStyle | None = None
    free_batch: bool = False
    """The user left the batch to `size: auto`."""
    objective: Objective = cross_entropy
    device: str = "cpu"
    team: Team = ALONE
    sharded: bool = False

    @property
    def rows(self) -> int:
        """The global batch that the settings ask for."""
        return self.settings.rows * self.team.size

    @property
    def model_settings(self) -> ModelSettings:
        return self.start.model.settings if self.start else model_settings(self.shape)

    @property
    def backend(self) -> type[Backend]:
        module, name = BACKENDS[self.settings.backend(self.device)]
        return getattr(importlib.import_module(module), name)


@dataclass(frozen=True)
class Choices:
    """What a job resolves for itself. A resumed run reads them back instead of choosing again."""

    model: dict[str, Any]
    global_batch: int
    total_rows: int
    precision: str
    compile: bool
    cpu: bool
    """Whether the run began on a CPU, where a sampled softmax pays."""


class Assembly:
    def __init__(self, job: Assignment, choices: Choices, runtime: Runtime, *, compiled: bool) -> None:
        self._job, self._choices = job, choices
        settings, length = job.settings, job.train.length
        self.shape = job.start.model.settings if job.start else model_settings(choices.model)
        torch.manual_seed(stream_seed(job.seed, "initial weights"))
        self.model = job.start.model if job.start else build_model(self.shape, job.tokenizer)
        self.model.grad_checkpoint = settings.grad_checkpoint
        self._matrices = token_matrices(self.model)

        steps = math.ceil(choices.total_rows / choices.global_batch)
        self.shortcuts = self.shortcuts_for(steps)
        self.batches = Batches(
            job.train, choices.global_batch, job.seed, choices.total_rows, self.shortcuts.short_steps
        )
        start: Start = "trained" if job.start else "counted" if self.shortcuts.count_init else "random"
        start = start if job.objective is cross_entropy else "tuned"
        self.rules = optimizer_rules(
            settings, self.shape.width, choices.global_batch * length, steps, start, self.shape.embedding_std
        )
        self.course = self.course_for(steps)
        self.micro_rows = min(math.ceil(choices.global_batch / job.team.size), settings.batch_size)
        self.backend = job.backend(
            self.model,
            self.rules,
            runtime,
            micro_tokens=self.micro_rows * length * job.train.span,
            grad_clip=settings.grad_clip,
            seed=job.seed,
            compiled=compiled,
            objective=job.objective,
            sharded=job.sharded,
        )
        if self.shortcuts.sampled_steps:
            self.backend.sample_softmax(self._counts.draw_rates(), self.shortcuts.sampled_steps)

    def shortcuts_for(self, steps: int) -> Shortcuts:
        job = self._job
        if getattr(job.settings, "count_init", False) is True and (job.start or not self._matrices):
            raise UserError(f"{job.stage}.count_init: needs a new model with an embedding and a head of its own")
        return plan_shortcuts(
            job.settings,
            steps,
            self._choices.global_batch,
            job.train.length,
            new=job.start is None,
            can_count=self._matrices is not None,
            many_shapes=job.backend.many_shapes,
            sampling_pays=job.backend.samples_softmax and self._choices.cpu and job.tokenizer.vocab_size >= 2048,
        )

    def course_for(self, steps: int) -> Course:
        job, lr = self._job, self.rules[Role.HIDDEN].lr
        return plan_course(job.stage, job.settings, self.shape, steps, self._choices.global_batch, lr, job.validation)

    @cached_property
    def _counts(self) -> Counts:
        return Counts.of(self.batches, self.course.steps, self._job.tokenizer.vocab_size)

    def begin(self) -> None:
        """What a run does once, between the record of step 0 and its first update."""
        if self.shortcuts.count_init and self._matrices:
            state = self.backend.save()
            names = [f"model/{name}" for name in self._matrices]
            weights = bigram_weights(self._counts, state[names[0]], state[names[1]], self._job.seed)
            self.backend.restore(state | dict(zip(names, weights, strict=True)))
