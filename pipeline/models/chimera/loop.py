"""Runs the middle layers several times, as Parcae does: h ← layers(ā ⊙ h + Δ ⊙ B·e).

e is the normalised output of the prelude. The decay ā = exp(−Δ·exp(A_log)) lies in (0, 1), which keeps h bounded.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.models.chimera.settings import ChimeraSettings
from pipeline.models.norms import autocast_dtype

MAX_FULLY_TRAINED_LOOPS = 3


def untrained_loops(loops: int) -> int:
    """With many loops, backpropagation is truncated to the last half of them."""
    return loops - loops // 2 if loops > MAX_FULLY_TRAINED_LOOPS else 0


class Loop(nn.Module):
    def __init__(self, settings: ChimeraSettings) -> None:
        super().__init__()
        width = settings.width
        self.norm = nn.LayerNorm(width, eps=settings.rms_norm_eps)
        self.dt_bias = nn.Parameter(torch.full((width,), math.log(math.sqrt(5) - 1)))  # ā = √(1/5)
        self.A_log = nn.Parameter(torch.zeros(width))
        self.B = nn.Parameter(torch.eye(width))
        self.exit = nn.Parameter(torch.eye(width))

    def forward(self, x_BTD: Tensor, loops: int, layers: Callable[[Tensor, int], Tensor]) -> Tensor:
        """`layers` takes the state and the number of the iteration."""
        delta = F.softplus(self.dt_bias)
        half = autocast_dtype(x_BTD)
        decay = torch.exp(-delta * self.A_log.exp())
        injected = delta * F.linear(self.norm(x_BTD), self.B)
        untrained = untrained_loops(loops)
        h_BTD = torch.zeros_like(x_BTD)
        # A weight that autocast cached here would get no gradient from the later passes.
        with (
            torch.no_grad(),
            torch.autocast(x_BTD.device.type, half, half is not None, False),
        ):
            for iteration in range(untrained):
                h_BTD = layers(decay * h_BTD + injected, iteration)
        for iteration in range(untrained, loops):
            h_BTD = layers(decay * h_BTD + injected, iteration)
        return F.linear(h_BTD, self.exit).to(x_BTD.dtype)
