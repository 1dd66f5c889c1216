"""Muon (Keller Jordan): Nesterov momentum, with each matrix's update made nearly orthogonal."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pipeline.devices.distributed import ONE_PROCESS, Distributed
from pipeline.training.optim.param_groups import ParamGroupConfig
from pipeline.training.optim.shards import full_tensor, is_shard, local_shard, shard_like

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
# Three odd quintics, each the minimax fit of 1 on what the one before makes of [0.02, 1].
QUINTICS = ((7.7006, -22.0726, 16.2163), (3.1938, -2.3549, 0.4810), (2.2139, -1.5704, 0.3974))
LARGEST_FOR_QUINTICS = 512


def newton_schulz(x_NRC: Tensor, dtype: torch.dtype, steps: int = 5) -> Tensor:
    """Steps that push every singular value of each matrix towards 1. They are stable in bf16."""
    if x_NRC.shape[1] > x_NRC.shape[2]:
        return newton_schulz(x_NRC.mT, dtype, steps).mT
    a, b, c = NEWTON_SCHULZ
    x = (x_NRC / (x_NRC.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def gram_quintics(x_NRC: Tensor) -> Tensor:
    """Like `newton_schulz` in under half the work, by three steps on the small Gram matrix. It needs float32."""
    x_NRC = x_NRC / (x_NRC.norm(dim=(1, 2), keepdim=True) + 1e-12)  # Fourth powers of a tiny gradient would underflow.
    gram = x_NRC @ x_NRC.mT
    scale = gram.norm(dim=(1, 2), keepdim=True) + 1e-12
    gram /= scale
    factors: list[Tensor] = []
    for a, b, c in QUINTICS:
        gram = factors[-1] @ gram @ factors[-1] if factors else gram
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    return (factors[2] @ factors[1] @ factors[0]).mul_(scale.rsqrt()) @ x_NRC


def orthogonalise(x_NRC: Tensor, dtype: torch.dtype) -> Tensor:
    if x_NRC.shape[1] > x_NRC.shape[2]:
        return orthogonalise(x_NRC.mT, dtype).mT
    if dtype == torch.float32 and x_NRC.shape[1] <= LARGEST_FOR_QUINTICS:
        return gram_quintics(x_NRC)
    return newton_schulz(x_NRC, dtype)


class Muon:
    """Matrices of one shape are stacked and orthogonalised together. Each process does a part of the stack."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        config: ParamGroupConfig,
        dtype: torch.dtype,
        heads: Mapping[str, int] | None = None,
        distributed: Distributed = ONE_PROCESS,
    ) -> None:
        """A matrix in `heads` counts as that many blocks of rows, each treated alone."""
        self._config = config
        self._dtype = dtype
        self._distributed = distributed
        self._stacks: dict[tuple[int, ...], list[Tensor]] = {}
        for name, weight in weights.items():
            self._stacks.setdefault((*weight.shape, (heads or {}).get(name, 1)), []).append(weight)
        self._momenta = {key: torch.zeros_like(torch.stack(stack).detach()) for key, stack in self._stacks.items()}
        self.state = {
            f"momentum/{rows}x{columns}" + (f"/{blocks}" if blocks > 1 else ""): momentum
            for (rows, columns, blocks), momentum in self._momenta.items()
        }

    def _direction(self, update_NRC: Tensor) -> Tensor:
        if self._config.kind == "muon":
            return orthogonalise(update_NRC, self._dtype)
        return newton_schulz(update_NRC, self._dtype, self._config.constants.newton_schulz_steps)

    def _size(self, rows: int, columns: int) -> float:
        if self._config.kind == "muon":
            return max(1, rows / columns) ** 0.5
        return self._config.constants.update_rms * max(rows, columns) ** 0.5

    def step(self, lr_scale: float) -> None:
        lr = self._config.lr * lr_scale
        beta = self._config.betas[0]
        for (rows, columns, blocks), stack in self._stacks.items():
            gradient = torch.stack([weight.grad for weight in stack if weight.grad is not None])
            momentum = self._momenta[rows, columns, blocks].lerp_(gradient, 1 - beta)
            nesterov = gradient.lerp_(momentum, beta)
            # Orthogonalising needs whole matrices. Shards are gathered a few at a time, to save memory.
            at_once = self._distributed.world_size if is_shard(gradient) else len(stack)
            for first in range(0, len(stack), at_once):
                part = full_tensor(nesterov[first : first + at_once])
                matrices = part.view(-1, rows // blocks, columns)
                direction = self._distributed.map_sharded(self._direction, matrices, self._dtype)
                updates = shard_like(direction.to(part.dtype).contiguous().view_as(part), nesterov)
                for weight, update in zip(stack[first : first + at_once], updates, strict=True):
                    if self._config.weight_decay:
                        local_shard(weight).mul_(1 - lr * self._config.weight_decay)
                    local_shard(weight).add_(update, alpha=-lr * self._size(rows // blocks, columns))
