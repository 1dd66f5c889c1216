"""BitLinear (BitNet b1.58, Ma et al., 2024): a linear layer with ternary weights, and their 2-bit packing.

  γ = mean |W| of each row,   W̃ = γ · round(clamp(W / γ, −1, 1))

The forward pass uses W̃. The gradient goes straight through the rounding to the float weights W.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MIN_SCALE = 1e-5
SHIFTS = (6, 4, 2, 0)
_ROUNDED: ContextVar[dict[nn.Module, Tensor] | None] = ContextVar("rounded", default=None)


def row_scales(weight: Tensor) -> Tensor:
    """γ"""
    return weight.detach().abs().mean(1, keepdim=True).clamp_(min=MIN_SCALE)


def ternarize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The codes −1, 0 and +1, and each row's scale γ."""
    scale = row_scales(weight)
    return (weight.detach() / scale).clamp_(-1, 1).round_(), scale


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    """The straight-through estimator: exactly the value of `rounded`, with the gradient of `x`."""
    return rounded + (x - x.detach()) if torch.is_grad_enabled() else rounded


@contextmanager
def cached_ternary_weights(rounded: dict[nn.Module, Tensor]) -> Iterator[None]:
    """Within the block, each layer caches W̃ in `rounded`, so that decoding doesn't round it for every token."""
    before = _ROUNDED.set(rounded)
    try:
        yield
    finally:
        _ROUNDED.reset(before)


class BitLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int, std: float, *, quantize_activations: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs).normal_(std=std))
        self.quantize_activations = quantize_activations

    def ternary(self) -> Tensor:
        """W̃, the quantised matrix that the forward pass uses."""
        rounded = None if torch.compiler.is_compiling() else _ROUNDED.get()
        if rounded is None:
            return _straight_through(self.weight, torch.mul(*ternarize(self.weight)))
        if self not in rounded:
            rounded[self] = torch.mul(*ternarize(self.weight))
        return rounded[self]

    def forward(self, x: Tensor, ternary: Tensor | None = None) -> Tensor:
        """A caller that applies the layer several times can pass `ternary()`."""
        if self.quantize_activations:
            scale = 127 / x.detach().abs().amax(-1, keepdim=True).clamp(min=MIN_SCALE)
            x = _straight_through(x, (x.detach() * scale).round().clamp(-128, 127) / scale)
        return F.linear(x, self.ternary() if ternary is None else ternary)


def pack(codes: Tensor) -> Tensor:
    """Four codes to a byte, the first in the top bits: 0 is 00, +1 is 01 and −1 is 10."""
    bits = F.pad(codes.long() % 3, (0, -codes.shape[1] % 4)).unflatten(1, (-1, 4))
    return (bits << torch.tensor(SHIFTS)).sum(-1).to(torch.uint8)


def unpack(packed: Tensor, in_features: int) -> Tensor:
    bits = (packed[..., None] >> torch.tensor(SHIFTS, dtype=torch.uint8) & 3).flatten(1)
    if (bits == 3).any():
        raise ValueError("a packed matrix holds the code 11, which stands for no weight")
    return ((bits == 1).float() - (bits == 2).float())[:, :in_features]


def latent(codes: Tensor, scale_R1: Tensor) -> Tensor:
    """Float weights that quantise to exactly these codes and scales, so that a packed model loads like any other."""
    return codes * (scale_R1.double() * codes.shape[1] / codes.abs().sum(1, keepdim=True).clamp(min=1)).float()
