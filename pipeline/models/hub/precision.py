"""Keeps a model's matrices in the 16 bits that they came in, while it computes in any precision."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Product(torch.autograd.Function):
    """Autograd would keep the widened matrix for the backward pass, which is as large as a float32 model."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return F.linear(x, weight.to(x.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (weight,) = context.saved_tensors
        return gradient @ weight.to(gradient.dtype), None


class NarrowLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if self.weight.dtype == torch.float32:
            return super().forward(input)
        device = input.device.type
        x = input.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else input
        product = _Product.apply(x, self.weight.detach())
        return product if self.bias is None else product + self.bias.to(product.dtype)


class NarrowEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).float()


@cache
def _narrow_embedding(kind: Any) -> Any:
    """A subclass, such as one that scales the rows, gets them in float32 from its `super().forward`."""
    if kind is nn.Embedding:
        return NarrowEmbedding
    return kind if issubclass(kind, NarrowEmbedding) else type(kind.__name__, (kind, NarrowEmbedding), {})


def widen_all_but_matrices(model: Any) -> None:
    """The linear layers and the embeddings stay as they are, and can no longer be trained."""
    kept = set()
    for layer in model.modules():
        if type(layer) in (nn.Linear, NarrowLinear):
            layer.__class__ = NarrowLinear
            kept.add(id(layer.weight))
        elif isinstance(layer, nn.Embedding):
            layer.__class__ = _narrow_embedding(type(layer))  # type: ignore[arg-type]
            kept.add(id(layer.weight))
        for name, buffer in layer.named_buffers(recurse=False):
            if buffer.is_floating_point():
                # A new tensor: with only new `data`, a view would keep its narrow base, and crash the compiler.
                setattr(layer, name, buffer.float())
    for weight in model.parameters():
        if id(weight) not in kept:
            weight.data = weight.data.float()
    try:
        with torch.no_grad():
            model(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=False)
    except RuntimeError:  # It reads a matrix without calling its layer.
        model.float()


def rounded(weight: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """To one of its two neighbours, at random and right on average.

    An adapter changes most weights by less than half a step of bfloat16, which the nearest value would undo.
    """
    if dtype == weight.dtype:
        return weight
    weight = weight.float()
    near = weight.to(dtype)
    error = weight - near.float()
    far = torch.nextafter(near, torch.where(error > 0, torch.inf, -torch.inf).to(dtype))
    chance = error / (far.float() - near.float())
    return torch.where(torch.rand(weight.shape, generator=generator) < chance, far, near)
