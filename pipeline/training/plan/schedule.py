"""The schedule of a run: its length, rates, validations and saves, with every `auto` resolved."""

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
SECONDS_PER_SAVED_PARAMETER = 2e-6  # Some 50 times what saving takes.


@dataclass(frozen=True)
class Schedule:
    stage: str
    step_budget: StepBudget
    lr: float
    rates: LrSchedule
    eval_every: int
    eval_rows: int
    snapshots: dict[int, list[str]]
    """A position on the course to the names of the folders that are saved there."""
    log_every: int
    checkpoint_every: int | None
    checkpoint_seconds: float
    most_steps: int | None
    keeps_state: bool

    @property
    def steps(self) -> int:
        return self.step_budget.steps

    def lr_scale(self, step: int) -> float:
        return self.rates(self.step_budget.position(step))

    def snapshots_at(self, step: int) -> list[str]:
        before, after = self.step_budget.position(step - 1), self.step_budget.position(step)
        return [name for position, names in self.snapshots.items() if before < position <= after for name in names]

    def keeps_state_at(self, step: int) -> bool:
        """Whether the decay begins there."""
        start = max(1, self.rates.decay_start)
        return self.keeps_state and self.step_budget.position(step - 1) < start <= self.step_budget.position(step)

    def checkpoint_due(self, step: int, seconds_since: float) -> bool:
        by_steps = self.checkpoint_every is not None and step % self.checkpoint_every == 0
        # The last one covers a kill or a full disk while the model is written.
        at_end = step == self.steps and seconds_since >= 10
        return by_steps or at_end or seconds_since >= self.checkpoint_seconds


def length_in_rows(spec: TrainingSpec, shape: ModelSettings, batch: int) -> int:
    """How many rows the run is first planned for, at any length but `minutes`."""
    settings = spec.settings
    train = spec.train
    if settings.replans:
        return settings.replans[0][1] * batch
    if settings.steps:
        return settings.steps * batch
    if settings.tokens:
        return math.ceil(settings.tokens / (train.length * train.span) / batch) * batch
    if settings.epochs or not isinstance(settings, PretrainSettings):
        return max(1, round((settings.epochs or settings.usual_epochs) * len(train)))
    tokens = TOKENS_PER_PARAMETER * shape.parameters(spec.tokenizer.vocab_size)
    return min(round(default_epochs(spec, shape) * len(train)), math.ceil(tokens / train.length))


def plan_schedule(
    spec: TrainingSpec,
    model: ModelSettings,
    step_budget: StepBudget,
    resolved: ResolvedSettings,
    lr: float,
    usual_decay: float,
    *,
    sampled: bool,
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
    decay = usual_decay if settings.decay_fraction == "auto" else settings.decay_fraction
    rates = LrSchedule(settings.schedule, steps, warmup, decay, floor)
    if continued := resolved.continued:
        rates = replace(rates, warmup=min(warmup, steps // 2)).joined(continued.step, continued.lr_scale)
    snapshots: dict[int, list[str]] = {}
    for name, fraction in settings.snapshot_names.items():
        snapshots.setdefault(max(resolved.origin.step + 1, round(fraction * steps)), []).append(name)
    eval_every = max(10, math.ceil(steps / VALIDATIONS)) if settings.eval_every == "auto" else settings.eval_every
    if settings.eval_tokens == "auto":
        share = VALIDATION_SHARE / 3 if sampled else VALIDATION_SHARE  # Its softmax is exact, and dearer.
        share *= spec.train.span / validation.span
        budget = share * steps * rows * validation.length / (math.ceil(steps / eval_every) + 1)
        cap = max(LEAST_VALIDATION_TOKENS, int(budget))
    else:
        cap = len(validation) * validation.length if settings.eval_tokens == "all" else settings.eval_tokens
    checkpoint_seconds = 60 * settings.checkpoint_minutes
    if settings.minutes:  # The time since the last checkpoint is lost to a kill, so they are as frequent as is cheap.
        cheap = SECONDS_PER_SAVED_PARAMETER * model.parameters(spec.tokenizer.vocab_size)
        checkpoint_seconds = min(checkpoint_seconds, max(cheap, 60 * settings.minutes / 10))
    return Schedule(
        stage=spec.stage,
        step_budget=step_budget,
        lr=lr,
        rates=rates,
        eval_every=eval_every,
        eval_rows=min(len(validation), max(1, cap // validation.length)),
        snapshots=snapshots,
        log_every=settings.log_every,
        checkpoint_every=settings.checkpoint_every,
        checkpoint_seconds=checkpoint_seconds,
        most_steps=resolved.most_steps,
        keeps_state=settings.keep_state,
    )
