"""Muon (Keller Jordan): Nesterov momentum, with each matrix's update made nearly orthogonal."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pipeline.training.rules import Rule

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
# Three odd quintics, each the minimax fit of 1 on what the one before makes of [0.02, 1].
QUINTICS = ((7.7006, -22.0726, 16.2163), (3.1938, -2.3549, 0.4810), (2.2139, -1.5704, 0.3974))
LARGEST_FOR_QUINTICS = 512


def newton_schulz(x_NRC: Tensor, dtype: torch.dtype) -> Tensor:
    """Five steps that push every singular value of each wide matrix towards 1. They are stable in bf16."""
    a, b, c = NEWTON_SCHULZ
    x = (x_NRC / (x_NRC.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def gram_quintics(x_NRC: Tensor) -> Tensor:
    """The same end in under half the work: three steps on the small Gram matrix. It needs float32."""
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
    # A GPU's float32 products are TF32, which is too coarse for the Gram matrix.
    if dtype == torch.float32 and x_NRC.device.type == "cpu" and x_NRC.shape[1] <= LARGEST_FOR_QUINTICS:
        return gram_quintics(x_NRC)
    return newton_schulz(x_NRC, dtype)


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
            update = orthogonalise(gradient.lerp_(momentum, beta), self._dtype).to(gradient.dtype).contiguous()
            rows, columns = update.shape[1:]
            if self._rule.weight_decay:
                torch._foreach_mul_(stack, 1 - lr * self._rule.weight_decay)
            torch._foreach_add_(stack, update.unbind(), alpha=-lr * max(1, rows / columns) ** 0.5)
