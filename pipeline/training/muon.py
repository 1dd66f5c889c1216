"""Muon (Keller Jordan): Nesterov momentum, with each matrix's update made nearly orthogonal."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pipeline.training.rules import Rule

NEWTON_SCHULZ = ((3.4445, -4.7750, 2.0315),) * 5


def orthogonalise(x_NRC: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz steps, which push every singular value of each matrix towards 1."""
    tall = x_NRC.shape[1] > x_NRC.shape[2]
    x = x_NRC.mT if tall else x_NRC
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
    for a, b, c in NEWTON_SCHULZ:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon:
    """Matrices of one shape are stacked, so that each product serves all of them."""

    def __init__(self, weights: Mapping[str, Tensor], rule: Rule, dtype: torch.dtype) -> None:
        self._rule, self._dtype = rule, dtype
        self._stacks: dict[str, list[Tensor]] = {}
        for weight in weights.values():
            self._stacks.setdefault("momentum/{}x{}".format(*weight.shape), []).append(weight)
        self.state = {name: torch.zeros_like(torch.stack(stack).detach()) for name, stack in self._stacks.items()}

    def step(self, scale: float) -> None:
        lr, beta = self._rule.lr * scale, self._rule.betas[0]
        for name, stack in self._stacks.items():
            gradient = torch.stack([weight.grad for weight in stack if weight.grad is not None])
            momentum = self.state[name].lerp_(gradient, 1 - beta)
            update = orthogonalise(gradient.lerp_(momentum, beta), self._dtype).to(gradient.dtype)
            rows, columns = update.shape[1:]
            if self._rule.weight_decay:
                torch._foreach_mul_(stack, 1 - lr * self._rule.weight_decay)
            torch._foreach_add_(stack, update.unbind(), alpha=-lr * max(1, rows / columns) ** 0.5)
