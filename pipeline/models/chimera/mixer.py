"""What the four sequence mixers share."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.models.chimera.bitlinear import BitLinear
from pipeline.models.chimera.settings import ChimeraSettings
from pipeline.models.norms import at_least_fp32

State = dict[str, Any]
"""What a mixer carries from one call to the next. It starts empty, and its tensors are never changed in place."""


def bit_linear(settings: ChimeraSettings, inputs: int, outputs: int) -> BitLinear:
    return BitLinear(inputs, outputs, settings.initializer_range, quantize_activations=settings.quantize_activations)


def normal(*shape: int, std: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).normal_(std=std))


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Turns autocast off. Float32 inputs are not enough, as autocast would still multiply them in bf16."""
    return torch.autocast(x.device.type, enabled=False)


def split_heads(x_BTD: Tensor, heads: int) -> Tensor:
    return at_least_fp32(x_BTD).unflatten(-1, (heads, -1)).transpose(1, 2)


def join_heads(x_BHTE: Tensor) -> Tensor:
    return x_BHTE.transpose(1, 2).flatten(2)


def log_decays(cumulative_C: Tensor) -> Tensor:
    """The log decay from position s to t, c_t − c_s, as a matrix [t, s].

    It is −∞ for s > t, where exp would overflow.
    """
    size = cumulative_C.shape[-1]
    future = torch.ones(size, size, dtype=torch.bool, device=cumulative_C.device).triu(1)
    return (cumulative_C[..., :, None] - cumulative_C[..., None, :]).masked_fill(future, -torch.inf)


def in_chunks(x_BHT: Tensor, size: int) -> Tensor:
    """Cuts the third axis into chunks, and pads the last one with zeros."""
    if missing := -x_BHT.shape[2] % size:
        x_BHT = F.pad(x_BHT, (0, 0) * (x_BHT.ndim - 3) + (0, missing))
    return x_BHT.unflatten(2, (-1, size))


class Mixer(nn.Module):
    def __init__(self, settings: ChimeraSettings) -> None:
        super().__init__()
        self.heads = settings.heads
        self.chunk_size = settings.gated_deltanet.chunk_size

    def forward(self, x_BTD: Tensor, state: State, *, recurrent: bool) -> Tensor:
        """Continues from `state`, and updates it.

        The recurrent form takes one token at a time, with the same result.
        """
        raise NotImplementedError
