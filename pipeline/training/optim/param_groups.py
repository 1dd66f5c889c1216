"""The algorithm, learning rate and weight decay for each role of weights. Back ends build their optimisers from it."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from pipeline.config.training import MezoSettings, MuonSinkhornSettings, TrainSettings
from pipeline.models.base import Role

WeightInit = Literal["random", "count_init", "pretrained", "imported", "reference"]
"""How the weights were initialised. The more they know already, the lower the default learning rate.

`pretrained` is a parent model that snakelm trained, and `imported` one from elsewhere. `reference` is a model that
DPO or RL should stay close to.
"""

LR_SCALES = {"pretrained": 0.3, "imported": 0.3, "reference": 0.03}
# AdamW's rates for fine-tuning, times the width. They were tuned at a width of 576 (docs/benchmarks.md), and at 4,096
# they give the usual 2e-4 and 2e-5.
LORA_LR_TIMES_WIDTH = 0.8
IMPORTED_LR_TIMES_WIDTH = 0.08
NARROWEST = 400
"""Below this width, they rise no further."""
# Without decay, Muon's weights grow through a long run. Short runs are best without it.
DECAY_FROM_STEPS = 2000


@dataclass(frozen=True)
class ParamGroupConfig:
    kind: Literal["muon", "muon_rms", "sinkhorn", "adamw", "sgd", "mezo"]
    """`muon` scales a step by √max(1, rows / columns), and `muon_rms` to a fixed size per weight."""
    lr: float
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.95)
    """Muon's momentum is the first."""
    eps: float = 1e-8
    """AdamW's epsilon."""
    constants: MuonSinkhornSettings = MuonSinkhornSettings()  # noqa: RUF009
    mezo: MezoSettings = MezoSettings()  # noqa: RUF009

    def describe(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("constants", "mezo")}


def _muon_groups(
    settings: TrainSettings, width: int, step_tokens: int, steps: int, init: WeightInit
) -> dict[Role, ParamGroupConfig]:
    """Muon for the hidden matrices, and AdamW for the embedding, the head and the norm weights.

    The learning rates were tuned at 2 layers of width 128, on 400,000 tokens of children's books in steps of 2,048,
    with one seed. There, half of these rates cost 0.02 bits per byte. Weight decay, other momenta, NorMuon and input
    whitening gained nothing. `benchmarks.defaults` checks the rates on a larger model.
    """
    base_lr = 0.02 * min(1.0, 256 / width) ** 0.5 * min(1.0, step_tokens / 2048) ** 0.5
    lr = base_lr * LR_SCALES.get(init, 1) if settings.lr == "auto" else settings.lr
    default_decay = min(0.1, 2 / (lr * steps)) if steps >= DECAY_FROM_STEPS and init not in LR_SCALES else 0.0
    betas = (0.8, 0.99) if settings.betas == "auto" else settings.betas
    embedding_lr, head_lr = (0.3, 1.2) if init == "random" else (0.04, 0.4)
    scale = lr / base_lr * min(1.0, step_tokens / 2048) ** 0.5
    return {
        Role.HIDDEN: ParamGroupConfig(
            "muon", lr, default_decay if settings.weight_decay == "auto" else settings.weight_decay
        ),
        Role.EMBEDDING: ParamGroupConfig("adamw", scale * embedding_lr, 0.0, betas, 1e-10),
        Role.HEAD: ParamGroupConfig("adamw", scale * head_lr / max(width, 128), 0.0, betas, 1e-10),
        # AdamW would do work for every row of a table at every step.
        Role.TABLE: ParamGroupConfig("sinkhorn", lr),
        Role.GAIN: ParamGroupConfig("adamw", 1.5 * lr, 0.0, betas, 1e-10),
    }


def with_weight_decay_over(param_groups: dict[Role, ParamGroupConfig], steps: float) -> dict[Role, ParamGroupConfig]:
    """Sets the weight decay under which an update fades within about this many steps at the peak learning rate.

    In the trials of plan/regularisation.py, decay of the embedding and the head saved 0.053 nats per character at 16
    epochs, and three times as much of it gave 0.015 back. Averaging the weights added nothing to it.
    """
    strengths = {Role.HIDDEN: 0.7, Role.EMBEDDING: 1.0, Role.HEAD: 1.0}
    return param_groups | {
        role: replace(param_groups[role], weight_decay=strength / (param_groups[role].lr * steps))
        for role, strength in strengths.items()
    }


def _muon_sinkhorn_groups(settings: TrainSettings, init: WeightInit) -> dict[Role, ParamGroupConfig]:
    """One learning rate for all, times a multiplier per group. Only Muon's weights decay."""
    default_lr = {"pretrained": 3e-4, "imported": 3e-4, "reference": 3e-5}.get(init, 3e-3)
    lr = default_lr if settings.lr == "auto" else settings.lr
    constants = settings.muon_sinkhorn
    decay = 0.0 if settings.weight_decay == "auto" else settings.weight_decay
    rows = ParamGroupConfig("sinkhorn", lr, 0.0, (constants.momentum, 0.0), constants=constants)
    return {
        Role.HIDDEN: replace(rows, kind="muon_rms", weight_decay=decay),
        Role.EMBEDDING: replace(rows, lr=lr * constants.embedding_lr_mult),
        Role.HEAD: replace(rows, lr=lr * constants.head_lr_mult),
        Role.TABLE: rows,
        Role.GAIN: ParamGroupConfig("adamw", lr, 0.0, (0.9, 0.95) if settings.betas == "auto" else settings.betas),
    }


def _adamw_lr(settings: TrainSettings, width: int, init: WeightInit) -> float:
    if settings.lora and init != "reference":
        return LORA_LR_TIMES_WIDTH / max(width, NARROWEST)
    if init == "imported":
        return IMPORTED_LR_TIMES_WIDTH / max(width, NARROWEST)
    return min(3e-3, 0.5 / width) * LR_SCALES.get(init, 1)


def _plain_groups(
    settings: TrainSettings, kind: Literal["adamw", "sgd"], width: int, init: WeightInit
) -> dict[Role, ParamGroupConfig]:
    default_lr = 0.1 * LR_SCALES.get(init, 1) if kind == "sgd" else _adamw_lr(settings, width, init)
    default_decay = 0.0 if kind == "sgd" else 0.1
    lr = default_lr if settings.lr == "auto" else settings.lr
    decay = default_decay if settings.weight_decay == "auto" else settings.weight_decay
    betas = (0.9, 0.95) if settings.betas == "auto" else settings.betas
    return {role: ParamGroupConfig(kind, lr, 0.0 if role == Role.GAIN else decay, betas) for role in Role}


def _mezo_groups(settings: TrainSettings) -> dict[Role, ParamGroupConfig]:
    lr = 1e-5 if settings.lr == "auto" else settings.lr
    decay = 0.1 if settings.weight_decay == "auto" else settings.weight_decay
    betas = settings.mezo.momentum, 0.0
    return {
        role: ParamGroupConfig("mezo", lr, 0.0 if role == Role.GAIN else decay, betas, mezo=settings.mezo)
        for role in Role
    }


def param_group_configs(
    settings: TrainSettings, width: int, step_tokens: int, steps: int, init: WeightInit, embedding_std: float = 0.8
) -> dict[Role, ParamGroupConfig]:
    """The optimiser settings for each role of weights, with every `auto` resolved.

    `step_tokens` is the global batch in tokens. `embedding_std` is the standard deviation of a new embedding.
    """
    if settings.optimizer == "muon":
        param_groups = _muon_groups(settings, width, step_tokens, steps, init)
    elif settings.optimizer == "muon_sinkhorn":
        param_groups = _muon_sinkhorn_groups(settings, init)
    elif settings.optimizer == "mezo":
        param_groups = _mezo_groups(settings)
    else:
        param_groups = _plain_groups(settings, settings.optimizer, width, init)
    if settings.optimizer == "adamw":
        # AdamW's steps have one size for all weights, so a large embedding needs a rate to match. It decays no faster.
        config = param_groups[Role.EMBEDDING]
        factor = max(1.0, embedding_std / (0.04 if init == "random" else 0.3))
        param_groups[Role.EMBEDDING] = replace(config, lr=config.lr * factor, weight_decay=config.weight_decay / factor)
    return param_groups | {
        Role.TABLE: replace(param_groups[Role.TABLE], lr=param_groups[Role.TABLE].lr * settings.engram_lr_mult)
    }
