"""The course of a run: its settings with every `auto` resolved from the model and the data."""

import logging
import math
from dataclasses import dataclass

from pipeline.config.models import ModelSettings
from pipeline.config.training import SHORT_ROW, PretrainSettings, TrainSettings
from pipeline.data.batches import Rows
from pipeline.errors import UserError
from pipeline.training.schedules import Schedule

log = logging.getLogger(__name__)

TOKENS_PER_PARAMETER = 20  # Hoffmann et al., 2022
MOST_EPOCHS = 4  # Beyond these, repeated text is worth ever less (Muennighoff et al., 2023).
FINE_TUNING_EPOCHS = 2
VALIDATIONS = 10
VALIDATION_SHARE = 0.1  # Of the training tokens. A forward pass costs a third of a step.
LEAST_VALIDATION_TOKENS = 8192
# Shortcuts are for runs of this many tokens. A shorter one has too few to count, and a longer one gains little.
SHORTCUT_TOKENS = (2**18, 2**24)
MOST_SHORT_TOKENS = 800_000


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
        # The last one covers a kill or a full disk while the model is written.
        at_end = step == self.steps and seconds_since >= 10
        return by_steps or at_end or seconds_since >= self.checkpoint_seconds


def length_in_rows(settings: TrainSettings, batch: int, train: Rows, parameters: int, *, chats: bool) -> int:
    """How many rows the run trains on, for any length but `minutes`."""
    if settings.steps:
        return settings.steps * batch
    if settings.tokens:
        return math.ceil(settings.tokens / (train.length * train.span) / batch) * batch
    if settings.epochs or chats:
        return max(1, round((settings.epochs or FINE_TUNING_EPOCHS) * len(train)))
    return min(MOST_EPOCHS * len(train), math.ceil(TOKENS_PER_PARAMETER * parameters / train.length))


@dataclass(frozen=True)
class Shortcuts:
    """What a short pretraining run does to learn the easy things cheaply."""

    count_init: bool = False
    short_steps: int = 0
    sampled_steps: int = 0


def plan_shortcuts(
    settings: TrainSettings,
    steps: int,
    rows: int,
    length: int,
    *,
    new: bool,
    can_count: bool,
    many_shapes: bool,
    sampling_pays: bool,
) -> Shortcuts:
    if not isinstance(settings, PretrainSettings):
        return Shortcuts()
    tokens = steps * rows * length
    short_run = new and SHORTCUT_TOKENS[0] <= tokens <= SHORTCUT_TOKENS[1]
    short, sampled = settings.short_rows, settings.sampled_softmax
    if short == "auto":
        short = min(0.6, MOST_SHORT_TOKENS / tokens) if short_run and many_shapes and length >= 4 * SHORT_ROW else 0.0
    if sampled == "auto":
        sampled = 0.9 if short_run and sampling_pays else 0.0
    counted = short_run and can_count if settings.count_init == "auto" else settings.count_init
    return Shortcuts(counted, int(short * steps) if length % SHORT_ROW == 0 else 0, int(sampled * steps))


def check_warmup(stage: str, settings: TrainSettings, steps: int) -> None:
    if settings.warmup == "auto":
        return
    if settings.schedule == "wsd" and settings.decay_fraction != "auto":
        if settings.warmup > (start := math.floor(steps * (1 - settings.decay_fraction))):
            raise UserError(
                f"{stage}.warmup: its {settings.warmup} steps reach into the decay, which starts at step {start} of "
                f"{steps}. Lower it, or {stage}.decay_fraction."
            )
    elif settings.warmup >= steps:
        log.warning(f"Warning: {stage}.warmup covers all {steps} steps, so the rate only rises.")


def plan_course(
    stage: str, settings: TrainSettings, model: ModelSettings, steps: int, rows: int, lr: float, validation: Rows
) -> Course:
    warmup = model.warmup(steps) if settings.warmup == "auto" else min(settings.warmup, steps)
    floor = {"wsd": 0.0, "cosine": 0.1}[settings.schedule] if settings.min_lr_ratio == "auto" else settings.min_lr_ratio
    decay = 0.5 if settings.decay_fraction == "auto" else settings.decay_fraction
    snapshots: dict[int, list[str]] = {}
    for name, fraction in settings.snapshot_names.items():
        snapshots.setdefault(max(1, round(fraction * steps)), []).append(name)
    eval_every = max(10, math.ceil(steps / VALIDATIONS)) if settings.eval_every == "auto" else settings.eval_every
    if settings.eval_tokens == "auto":
        budget = VALIDATION_SHARE * steps * rows * validation.length / (math.ceil(steps / eval_every) + 1)
        cap = max(LEAST_VALIDATION_TOKENS, int(budget))
    else:
        cap = len(validation) * validation.length if settings.eval_tokens == "all" else settings.eval_tokens
    return Course(
        stage=stage,
        steps=steps,
        lr=lr,
        schedule=Schedule(settings.schedule, steps, warmup, decay, floor),
        eval_every=eval_every,
        eval_rows=min(len(validation), max(1, cap // validation.length)),
        snapshots=snapshots,
        log_every=settings.log_every,
        checkpoint_every=settings.checkpoint_every,
        checkpoint_seconds=60 * settings.checkpoint_minutes,
    )
