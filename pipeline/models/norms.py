"""RMSNorm (Zhang and Sennrich, 2019), written to read the activations as few times as possible."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPS = 1e-6


class _RmsNormFunction(torch.autograd.Function):
    """A hand-written backward pass. PyTorch has no fused RMSNorm for CPUs, and autograd takes twice the operations."""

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
    """The dtype in which autocast multiplies on the tensor's device. None if autocast is off."""
    kind = x.device.type
    is_on = kind in ("cpu", "cuda", "xpu", "mps") and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def at_least_fp32(x: Tensor) -> Tensor:
    return x.float() if x.dtype.itemsize < 4 else x


def rms_norm(x: Tensor, eps: float = EPS) -> Tensor:
    """x / √(mean(x²) + ε) over the last axis, in at least float32."""
    x = at_least_fp32(x)
    if x.device.type == "cpu" and x.requires_grad and not torch.compiler.is_compiling():
        return _RmsNormFunction.apply(x, eps)
    return F.rms_norm(x, x.shape[-1:], eps=eps)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float = EPS) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.eps) * self.weight

    def project(self, x_BTD: Tensor, layers: Sequence[nn.Linear]) -> list[Tensor]:
        """Normalises the input and applies each of the `layers` to it.

        The norm weight is folded into the layers' weights when they are smaller than the activations. In half precision
        it is always folded in, so that a token's rounding doesn't depend on the size of its batch.
        """
        half = autocast_dtype(x_BTD)
        if half or x_BTD.shape[0] * x_BTD.shape[1] > sum(layer.out_features for layer in layers):
            normalized = rms_norm(x_BTD, self.eps)
            normalized = normalized.to(half) if half else normalized  # Or each layer would save a cast copy.
            return [F.linear(normalized, layer.weight * self.weight) for layer in layers]
        normalized = self(x_BTD)
        return [layer(normalized) for layer in layers]
