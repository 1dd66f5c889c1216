"""An optimiser choice as data: an update rule and its rates for each role. Each back end builds its own from it."""

from dataclasses import dataclass
from typing import Literal

from pipeline.config.training import TrainSettings
from pipeline.models.base import Role


@dataclass(frozen=True)
class Rule:
    kind: Literal["muon", "adamw", "sgd"]
    lr: float
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.95)
    """Muon's momentum is the first."""


def optimizer_rules(settings: TrainSettings, width: int, step_tokens: int, *, fresh: bool) -> dict[Role, Rule]:
    """`fresh` is false for trained weights, which take smaller steps."""
    decay = settings.weight_decay
    scale = 1.0 if fresh else 0.3
    if settings.optimizer == "muon":
        lr = 0.01 * scale if settings.lr == "auto" else settings.lr
        betas = (0.8, 0.96) if settings.betas == "auto" else settings.betas
        return {
            Role.HIDDEN: Rule("muon", lr, 0.0 if decay == "auto" else decay),
            Role.EMBEDDING: Rule("adamw", 15 * lr, 0.0, betas),
            Role.HEAD: Rule("adamw", 0.4 * lr * 256 / width, 0.0, betas),
            Role.GAIN: Rule("adamw", lr, 0.0, betas),
        }
    sgd = settings.optimizer == "sgd"
    lr = scale * (0.1 if sgd else min(3e-3, 0.5 / width)) if settings.lr == "auto" else settings.lr
    decay = (0.0 if sgd else 0.1) if decay == "auto" else decay
    betas = (0.9, 0.95) if settings.betas == "auto" else settings.betas
    return {role: Rule(settings.optimizer, lr, 0.0 if role == Role.GAIN else decay, betas) for role in Role}
