"""RMSNorm (Zhang and Sennrich), arranged to pass over the activations as seldom as possible."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPS = 1e-6


class _Unit(torch.autograd.Function):
    """PyTorch has no fused RMSNorm for CPUs, and autograd's backward pass for it takes twice these steps."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        y = x * scale
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        y, scale = ctx.saved_tensors
        return torch.addcmul(gradient, y, (gradient * y).mean(-1, keepdim=True), value=-1).mul_(scale), None


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """That of its products, if autocast is on."""
    kind = x.device.type
    is_on = kind in ("cpu", "cuda", "xpu", "mps") and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def exact(x: Tensor) -> Tensor:
    """In at least float32."""
    return x.float() if x.dtype.itemsize < 4 else x


def unit(x: Tensor, eps: float = EPS) -> Tensor:
    """x / √(mean(x²) + ε) over the last axis, in at least float32."""
    x = exact(x)
    if x.device.type == "cpu" and x.requires_grad and not torch.compiler.is_compiling():
        return _Unit.apply(x, eps)
    return F.rms_norm(x, x.shape[-1:], eps=eps)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float = EPS) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return unit(x, self.eps) * self.weight

    def project(self, x_BTD: Tensor, layers: Sequence[nn.Linear]) -> list[Tensor]:
        """Each layer applied to the normalised input. The gain goes on the weights where they are the smaller.

        In half precision it always does, so that a token's rounding doesn't depend on the size of its batch.
        """
        half = autocast_dtype(x_BTD)
        if half or x_BTD.shape[0] * x_BTD.shape[1] > sum(layer.out_features for layer in layers):
            normalised = unit(x_BTD, self.eps)
            normalised = normalised.to(half) if half else normalised  # Or each product would keep a copy of its own.
            return [F.linear(normalised, layer.weight * self.weight) for layer in layers]
        normalised = self(x_BTD)
        return [layer(normalised) for layer in layers]
