"""An optimiser choice as data: an update rule and its rates for each role. Each back end builds its own from it."""

from dataclasses import dataclass
from typing import Literal

from pipeline.config.training import TrainSettings
from pipeline.models.base import Role

Start = Literal["random", "counted", "trained"]
"""Where the weights begin. The more they know already, the smaller the steps."""

FINE_TUNING_SCALE = 0.3
# Without decay, Muon's weights grow through a long run. Short runs are best without it.
DECAY_FROM_STEPS = 2000


@dataclass(frozen=True)
class Rule:
    kind: Literal["muon", "adamw", "sgd"]
    lr: float
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.95)
    """Muon's momentum is the first."""


def _muon_rules(settings: TrainSettings, width: int, step_tokens: int, steps: int, start: Start) -> dict[Role, Rule]:
    """Tuned at width 128 and 2,048 tokens a step. docs/performance.md has the measurements."""
    usual = 0.02 * min(1.0, 256 / width) ** 0.5 * min(1.0, step_tokens / 2048) ** 0.5
    lr = usual * (FINE_TUNING_SCALE if start == "trained" else 1) if settings.lr == "auto" else settings.lr
    long_decay = min(0.1, 2 / (lr * steps)) if steps >= DECAY_FROM_STEPS and start != "trained" else 0.0
    betas = (0.8, 0.99) if settings.betas == "auto" else settings.betas
    embedding, head = (0.3, 1.2) if start == "random" else (0.04, 0.4)
    scale = lr / usual * min(1.0, step_tokens / 2048) ** 0.5
    return {
        Role.HIDDEN: Rule("muon", lr, long_decay if settings.weight_decay == "auto" else settings.weight_decay),
        Role.EMBEDDING: Rule("adamw", scale * embedding, 0.0, betas),
        Role.HEAD: Rule("adamw", scale * head / max(width, 128), 0.0, betas),
        Role.GAIN: Rule("adamw", 1.5 * lr, 0.0, betas),
    }


def optimizer_rules(
    settings: TrainSettings, width: int, step_tokens: int, steps: int, start: Start
) -> dict[Role, Rule]:
    if settings.optimizer == "muon":
        return _muon_rules(settings, width, step_tokens, steps, start)
    usual, decay = (0.1, 0.0) if settings.optimizer == "sgd" else (min(3e-3, 0.5 / width), 0.1)
    lr = usual * (FINE_TUNING_SCALE if start == "trained" else 1) if settings.lr == "auto" else settings.lr
    decay = decay if settings.weight_decay == "auto" else settings.weight_decay
    betas = (0.9, 0.95) if settings.betas == "auto" else settings.betas
    return {role: Rule(settings.optimizer, lr, 0.0 if role == Role.GAIN else decay, betas) for role in Role}
