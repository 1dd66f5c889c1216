"""Keeps a frozen model's weight matrices in bf16 or fp16, as they were stored, while it computes in any precision."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PIECE = 2**18
"""How many weights are converted at a time, so that the temporaries stay in the CPU's cache."""


class _UpcastMatmul(torch.autograd.Function):
    """Upcasts the weight in each pass. Autograd would save the upcast copies, which add up to a float32 model."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight_in: Callable[[torch.dtype], Tensor]) -> Tensor:
        context.weight_in = weight_in
        return F.linear(x, weight_in(x.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.weight_in(gradient.dtype), None


def frozen_linear(x: Tensor, weight_in: Callable[[torch.dtype], Tensor], bias: Tensor | None) -> Tensor:
    """A linear layer whose weight is held in fewer bits. `weight_in` returns it in the dtype of the product."""
    device = x.device.type
    x = x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
    product = _UpcastMatmul.apply(x, weight_in)
    return product if bias is None else product + bias.to(product.dtype)


class HalfPrecisionLinear(nn.Linear):
    def _weight_in(self, dtype: torch.dtype) -> Tensor:
        return self.weight.detach().to(dtype)

    def forward(self, input: Tensor) -> Tensor:
        if self.weight.dtype == torch.float32:
            return super().forward(input)
        return frozen_linear(input, self._weight_in, self.bias)


class HalfPrecisionEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).float()


@cache
def _half_precision_embedding(kind: Any) -> Any:
    """A half-precision version of an embedding class. A subclass, such as Gemma's scaled one, gets float32 rows."""
    if kind is nn.Embedding:
        return HalfPrecisionEmbedding
    return kind if issubclass(kind, HalfPrecisionEmbedding) else type(kind.__name__, (kind, HalfPrecisionEmbedding), {})


def upcast_all_but_matrices(model: Any) -> None:
    """Upcasts norms, biases and buffers to float32. Linear layers and embeddings keep their dtype, and are frozen."""
    kept = set()
    for layer in model.modules():
        if type(layer) in (nn.Linear, HalfPrecisionLinear):
            layer.__class__ = HalfPrecisionLinear
            kept.add(id(layer.weight))
        elif isinstance(layer, nn.Embedding):
            layer.__class__ = _half_precision_embedding(type(layer))  # type: ignore[arg-type]
            kept.add(id(layer.weight))
        for name, buffer in layer.named_buffers(recurse=False):
            if buffer.is_floating_point():
                # A new tensor: with only new `data`, a view would keep its 16-bit base, and crash the compiler.
                setattr(layer, name, buffer.float())
    for weight in model.parameters():
        if id(weight) not in kept:
            weight.data = weight.data.float()
    try:
        with torch.no_grad():
            model(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=False)
    except RuntimeError:  # The model uses a weight without calling its layer, as Mamba does.
        model.float()


def round_stochastically(weight: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Rounds each weight up or down at random, so that the result is unbiased.

    LoRA changes most weights by less than half a bfloat16 step, which rounding to nearest would undo.
    """
    if dtype == weight.dtype:
        return weight
    rounded = torch.empty(weight.shape, dtype=dtype)
    for piece, target in zip(weight.flatten().split(PIECE), rounded.view(-1).split(PIECE), strict=True):
        target.copy_(_rounded_piece(piece.float(), dtype, generator))
    return rounded


def _rounded_piece(weight: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    near = weight.to(dtype)
    error = weight - near.float()
    far = torch.nextafter(near, torch.where(error > 0, torch.inf, -torch.inf).to(dtype))
    chance = error / (far.float() - near.float())
    return torch.where(torch.rand(weight.shape, generator=generator) < chance, far, near)
