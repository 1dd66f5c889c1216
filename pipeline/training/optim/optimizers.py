"""The optimisers in PyTorch. Their whole state is named tensors, which a checkpoint stores without a pickle."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from pipeline.devices.runtime import Runtime
from pipeline.models.base import LanguageModel, Role
from pipeline.training.optim.muon import Muon
from pipeline.training.optim.param_groups import ParamGroupConfig
from pipeline.training.optim.shards import full_tensor, local_shard
from pipeline.training.optim.sinkhorn import Sinkhorn


class Optimizer(Protocol):
    state: dict[str, Tensor]

    def step(self, lr_scale: float) -> None:
        """Every parameter has a gradient. `lr_scale` multiplies the peak learning rate."""


def _local_weights_and_gradients(weights: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """This process's shards of the weights, and of their gradients."""
    gradients = [local_shard(weight.grad).to_dense() for weight in weights if weight.grad is not None]
    return [local_shard(weight) for weight in weights], gradients


class AdamW:
    """AdamW through torch's functional form, since `torch.optim.AdamW` takes seconds to import the compiler.

    In `state`, `mean` is torch's `exp_avg`, `square` its `exp_avg_sq`, and `count` its `step`.
    """

    def __init__(self, weights: Mapping[str, Tensor], config: ParamGroupConfig) -> None:
        self._weights = dict(weights)
        self._config = config
        self.state = {
            f"{name}/{part}": torch.zeros_like(w) for name, w in weights.items() for part in ("mean", "square")
        }
        first, weight = next(iter(weights.items()))
        self._count = self.state[f"{first}/count"] = torch.zeros((), device=weight.device)

    def step(self, lr_scale: float) -> None:
        config = self._config
        adamw(
            *_local_weights_and_gradients(list(self._weights.values())),
            [local_shard(self.state[f"{name}/mean"]) for name in self._weights],
            [local_shard(self.state[f"{name}/square"]) for name in self._weights],
            [],  # The state of amsgrad.
            list(self._count.repeat(len(self._weights))),  # Copies, since torch increments each weight's step count.
            fused=True,
            lr=config.lr * lr_scale,
            beta1=config.betas[0],
            beta2=config.betas[1],
            weight_decay=config.weight_decay,
            eps=config.eps,
            amsgrad=False,
            maximize=False,
        )
        self._count += 1


class Sgd:
    def __init__(self, weights: Mapping[str, Tensor], config: ParamGroupConfig) -> None:
        self._weights = list(weights.values())
        self._config = config
        self.state: dict[str, Tensor] = {}

    def step(self, lr_scale: float) -> None:
        lr = self._config.lr * lr_scale
        for weight, gradient in zip(*_local_weights_and_gradients(self._weights), strict=True):
            weight.mul_(1 - lr * self._config.weight_decay).add_(gradient, alpha=-lr)


def build_optimizer(
    weights: Mapping[str, Tensor], config: ParamGroupConfig, runtime: Runtime, heads: Mapping[str, int]
) -> Optimizer:
    """The optimiser of one parameter group. `heads` has each query matrix's number of heads, for headwise Muon."""
    if config.kind in ("muon", "muon_rms"):
        return Muon(weights, config, runtime.dtype, heads if config.constants.headwise else None, runtime.distributed)
    kinds: dict[str, Callable[..., Optimizer]] = {"adamw": AdamW, "sgd": Sgd, "sinkhorn": Sinkhorn}
    return kinds[config.kind](weights, config)


def build_optimizers(
    model: LanguageModel,
    param_groups: Mapping[Role, ParamGroupConfig],
    runtime: Runtime,
    build: Callable[..., Optimizer] = build_optimizer,
) -> list[Optimizer]:
    """One optimiser for each distinct parameter group."""
    roles = model.roles()
    groups: dict[ParamGroupConfig, dict[str, Tensor]] = {}
    for name, weight in model.trained_parameters().items():
        groups.setdefault(param_groups[roles[name]], {})[name] = weight
    return [build(weights, config, runtime, model.query_heads()) for config, weights in groups.items()]


def clip_gradients(weights: Sequence[Tensor], max_norm: float, loss_scale: float = 1.0) -> Tensor:
    """Divides the gradients by `loss_scale`, and clips their global norm to `max_norm`. Returns the unclipped norm.

    A `max_norm` of 0 turns clipping off. A weight without a gradient gets one of zeros.
    """
    values = []
    for weight in weights:
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        weight.grad = gradient = gradient.coalesce() if gradient.is_sparse else gradient
        values.append(gradient.values() if gradient.is_sparse else gradient)
    norm = full_tensor(torch.nn.utils.get_total_norm(values)) / loss_scale
    if max_norm or loss_scale != 1:
        factor = ((max_norm / (norm + 1e-6)).clamp(max=1) if max_norm else 1) / loss_scale
        for value in values:
            local_shard(value).mul_(factor)
    return norm
