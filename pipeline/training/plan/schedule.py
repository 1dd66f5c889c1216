"""The schedule of a run: its length, learning rates, validations and saves, with every `auto` resolved."""

import math
from dataclasses import dataclass, replace

from pipeline.config.model import ModelSettings
from pipeline.config.training import TOKENS_PER_PARAMETER, PretrainSettings
from pipeline.training.optim.lr_schedule import LrSchedule
from pipeline.training.plan.size import default_epochs
from pipeline.training.plan.step_budget import StepBudget
from pipeline.training.spec import ResolvedSettings, TrainingSpec

VALIDATIONS = 10
VALIDATION_SHARE = 0.1  # Of the training tokens. A forward pass costs a third of a step.
LEAST_VALIDATION_TOKENS = 8192
SECONDS_PER_SAVED_PARAMETER = 2e-6  # About 50 times what saving takes.


@dataclass(frozen=True)
class Schedule:
    stage: str
    step_budget: StepBudget
    lr: float
    """The peak learning rate of the hidden matrices."""
    lr_schedule: LrSchedule
    eval_every: int
    eval_rows: int
    snapshots: dict[int, list[str]]
    """The names of the snapshot folders, by the `StepBudget.position` at which they are saved."""
    log_every: int
    checkpoint_every: int | None
    checkpoint_seconds: float
    most_steps: int | None
    keep_state: bool
    """Whether to keep a checkpoint from the start of the learning rate's decay, for `continue_from`."""

    @property
    def steps(self) -> int:
        return self.step_budget.steps

    def lr_scale(self, step: int) -> float:
        return self.lr_schedule(self.step_budget.position(step))

    def snapshots_at(self, step: int) -> list[str]:
        before = self.step_budget.position(step - 1)
        after = self.step_budget.position(step)
        return [name for position, names in self.snapshots.items() if before < position <= after for name in names]

    def saves_before_decay_at(self, step: int) -> bool:
        """Whether the learning rate begins to decay at this step. That is the best state to continue from."""
        start = max(1, self.lr_schedule.decay_start)
        return self.keep_state and self.step_budget.position(step - 1) < start <= self.step_budget.position(step)

    def checkpoint_due(self, step: int, seconds_since: float) -> bool:
        by_steps = self.checkpoint_every is not None and step % self.checkpoint_every == 0
        # A last checkpoint saves the run if it is killed, or the disk fills, while the model is written.
        at_end = step == self.steps and seconds_since >= 10
        return by_steps or at_end or seconds_since >= self.checkpoint_seconds


def length_in_rows(spec: TrainingSpec, model: ModelSettings, batch: int) -> int:
    """The length of the run in rows, from `steps`, `tokens`, `epochs` or the default. `budget.py` handles `minutes`."""
    settings = spec.settings
    train = spec.train
    if settings.replans:
        return settings.replans[0][1] * batch
    if settings.steps:
        return settings.steps * batch
    if settings.tokens:
        return math.ceil(settings.tokens / (train.length * train.rows_per_example) / batch) * batch
    if settings.epochs:
        return max(1, round(settings.epochs * len(train)))
    if not isinstance(settings, PretrainSettings):
        return round(default_epochs(spec, model) * len(train))
    tokens = TOKENS_PER_PARAMETER * model.parameters(spec.tokenizer.vocab_size)
    return min(round(default_epochs(spec, model) * len(train)), math.ceil(tokens / train.length))


def plan_schedule(
    spec: TrainingSpec,
    model: ModelSettings,
    step_budget: StepBudget,
    resolved: ResolvedSettings,
    *,
    lr: float,
    default_decay_fraction: float,
    sampled_softmax: bool,
) -> Schedule:
    settings = spec.settings
    validation = spec.validation
    steps = step_budget.first_steps
    rows = resolved.global_batch
    if settings.warmup == "auto":
        warmup = model.warmup(steps, rows)
    else:
        longest = settings.longest_warmup(steps)
        warmup = min(settings.warmup, steps if longest is None else longest)
    floor = {"wsd": 0.0, "cosine": 0.1}[settings.schedule] if settings.min_lr_ratio == "auto" else settings.min_lr_ratio
    decay = default_decay_fraction if settings.decay_fraction == "auto" else settings.decay_fraction
    lr_schedule = LrSchedule(settings.schedule, steps, warmup, decay, floor)
    if continued := resolved.continued:
        lr_schedule = replace(lr_schedule, warmup=min(warmup, steps // 2))
        lr_schedule = lr_schedule.joined(continued.step, continued.lr_scale)
    snapshots: dict[int, list[str]] = {}
    for name, fraction in settings.snapshot_names.items():
        snapshots.setdefault(max(resolved.origin.step + 1, round(fraction * steps)), []).append(name)
    eval_every = max(10, math.ceil(steps / VALIDATIONS)) if settings.eval_every == "auto" else settings.eval_every
    if settings.eval_tokens == "auto":
        # Validation uses the full softmax, so it costs more per token than training with a sampled one.
        share = VALIDATION_SHARE / 3 if sampled_softmax else VALIDATION_SHARE
        share *= spec.train.rows_per_example / validation.rows_per_example
        budget = share * steps * rows * validation.length / (math.ceil(steps / eval_every) + 1)
        cap = max(LEAST_VALIDATION_TOKENS, int(budget))
    else:
        cap = len(validation) * validation.length if settings.eval_tokens == "all" else settings.eval_tokens
    checkpoint_seconds = 60 * settings.checkpoint_minutes
    if settings.minutes:  # A kill wastes the budget since the last checkpoint, so save as often as is cheap.
        cheap = SECONDS_PER_SAVED_PARAMETER * model.parameters(spec.tokenizer.vocab_size)
        checkpoint_seconds = min(checkpoint_seconds, max(cheap, 60 * settings.minutes / 10))
    return Schedule(
        stage=spec.stage,
        step_budget=step_budget,
        lr=lr,
        lr_schedule=lr_schedule,
        eval_every=eval_every,
        eval_rows=min(len(validation), max(1, cap // validation.length)),
        snapshots=snapshots,
        log_every=settings.log_every,
        checkpoint_every=settings.checkpoint_every,
        checkpoint_seconds=checkpoint_seconds,
        most_steps=resolved.most_steps,
        keep_state=settings.keep_state,
    )
