"""The course of a run: its settings with every `auto` resolved from the model and the data."""

import math
from dataclasses import dataclass

from pipeline.config.training import TrainSettings
from pipeline.data.batches import Rows
from pipeline.training.schedules import Schedule

TOKENS_PER_PARAMETER = 20  # Hoffmann et al., 2022
MOST_EPOCHS = 4  # Beyond these, repeated text is worth ever less (Muennighoff et al., 2023).
FINE_TUNING_EPOCHS = 2
VALIDATIONS = 10
VALIDATION_SHARE = 0.1  # Of the training tokens. A forward pass costs a third of a step.
LEAST_VALIDATION_TOKENS = 8192


@dataclass(frozen=True)
class Course:
    stage: str
    steps: int
    lr: float
    schedule: Schedule
    eval_every: int
    eval_rows: int
    snapshots: dict[int, list[str]]
    """Step to the names of the folders that are saved there."""
    log_every: int
    checkpoint_every: int | None
    checkpoint_seconds: float

    def checkpoint_due(self, step: int, seconds_since: float) -> bool:
        by_steps = self.checkpoint_every is not None and step % self.checkpoint_every == 0
        return by_steps or seconds_since >= self.checkpoint_seconds


def length_in_rows(settings: TrainSettings, train: Rows, parameters: int, *, chats: bool) -> int:
    """How many rows the run trains on, for any length but `minutes`."""
    if settings.steps:
        return settings.steps * settings.rows
    if settings.tokens:
        return math.ceil(settings.tokens / train.length / settings.rows) * settings.rows
    if settings.epochs or chats:
        return max(1, round((settings.epochs or FINE_TUNING_EPOCHS) * len(train)))
    return min(MOST_EPOCHS * len(train), math.ceil(TOKENS_PER_PARAMETER * parameters / train.length))


def plan_course(stage: str, settings: TrainSettings, steps: int, lr: float, validation: Rows) -> Course:
    warmup = min(max(10, steps // 100), steps // 5) if settings.warmup == "auto" else min(settings.warmup, steps)
    floor = {"wsd": 0.0, "cosine": 0.1}[settings.schedule] if settings.min_lr_ratio == "auto" else settings.min_lr_ratio
    snapshots: dict[int, list[str]] = {}
    for fraction in settings.snapshots:
        snapshots.setdefault(max(1, round(fraction * steps)), []).append(f"ckpt_{round(100 * fraction, 4):g}")
    eval_every = max(10, math.ceil(steps / VALIDATIONS)) if settings.eval_every == "auto" else settings.eval_every
    if settings.eval_tokens == "auto":
        budget = VALIDATION_SHARE * steps * settings.rows * validation.length / (math.ceil(steps / eval_every) + 1)
        cap = max(LEAST_VALIDATION_TOKENS, int(budget))
    else:
        cap = len(validation) * validation.length if settings.eval_tokens == "all" else settings.eval_tokens
    return Course(
        stage=stage,
        steps=steps,
        lr=lr,
        schedule=Schedule(settings.schedule, steps, warmup, settings.decay_fraction, floor),
        eval_every=eval_every,
        eval_rows=min(len(validation), max(1, cap // validation.length)),
        snapshots=snapshots,
        log_every=settings.log_every,
        checkpoint_every=settings.checkpoint_every,
        checkpoint_seconds=60 * settings.checkpoint_minutes,
    )
