"""Sinkhorn momentum (DeepSeek, after SinkGD), for matrices whose rows are tokens or n-gram buckets.

The config decays every row's momentum at every step. Here a row is stored as of its last gradient, beside the
decay that it has gathered since. So a step does scalar work per row of the table, and vector work only for
the rows that it reads or moves.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from pipeline.training.optim.param_groups import ParamGroupConfig


def balance(update_RC: Tensor, passes: int, eps: float) -> Tensor:
    """Rows and columns in turn are scaled to unit length, rows first and last."""
    for turn in range(passes):
        update_RC = update_RC / (torch.linalg.vector_norm(update_RC, dim=1 - turn % 2, keepdim=True) + eps)
    return update_RC


class Sinkhorn:
    def __init__(self, weights: Mapping[str, Tensor], config: ParamGroupConfig) -> None:
        self._weights = dict(weights)
        self._config = config
        self.state: dict[str, Tensor] = {}
        for name, weight in weights.items():
            self.state[f"{name}/momentum"] = torch.zeros_like(weight)
            self.state |= {f"{name}/{part}": weight.new_zeros(len(weight)) for part in ("decay", "norm")}

    def step(self, lr_scale: float) -> None:
        for name, weight in self._weights.items():
            if weight.grad is not None:
                self._update(name, weight, weight.grad, self._config.lr * lr_scale)

    @staticmethod
    def rows_of(gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The rows that the gradient has, in rising order, and their values."""
        if not gradient.is_sparse:
            return torch.arange(len(gradient), device=gradient.device), gradient
        gradient = gradient.coalesce()
        return gradient.indices()[0], gradient.values()

    def rate(self, weight: Tensor, lr: float) -> float:
        return float(lr * self._config.constants.sinkhorn_scale * weight.shape[1] ** 0.5)

    def _update(self, name: str, weight: Tensor, gradient: Tensor, lr: float) -> None:
        beta = self._config.betas[0]
        constants = self._config.constants
        momentum, decay_R, norm_R = (self.state[f"{name}/{part}"] for part in ("momentum", "decay", "norm"))
        rows, gradient = self.rows_of(gradient)
        decay_R *= beta
        decay_R.masked_fill_(decay_R < 1e-20, 0)  # Where the plain rule's float32 norms would underflow.
        fresh = momentum[rows].mul_(decay_R[rows, None]).add_(gradient, alpha=1 - beta)
        momentum[rows] = fresh
        decay_R[rows] = 1.0
        norm_R[rows] = fresh.norm(dim=1)
        nesterov = fresh.lerp_(gradient, 1 - beta)

        size_R = beta * decay_R * norm_R
        size_R[rows] = nesterov.norm(dim=1)
        moves_R = size_R > constants.sinkhorn_threshold * size_R.sum() / size_R.count_nonzero().clamp(min=1)
        read_moves = moves_R[rows]
        moves_R[rows] = False
        coasting = moves_R.nonzero()[:, 0]
        update = torch.cat([nesterov[read_moves], momentum[coasting] * (beta * decay_R[coasting, None])])
        update = balance(update, constants.sinkhorn_passes, constants.sinkhorn_eps)
        weight.index_add_(0, torch.cat([rows[read_moves], coasting]), update, alpha=-self.rate(weight, lr))
