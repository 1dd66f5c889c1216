"""Looping in Parcae's form: h ← layers(ā ⊙ h + Δ ⊙ B·e), whose 0 < ā < 1 keeps the state bounded."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.models.chimera.settings import ChimeraSettings
from pipeline.models.norms import autocast_dtype

MOST_FULLY_TRAINED = 3


class Loop(nn.Module):
    def __init__(self, settings: ChimeraSettings) -> None:
        super().__init__()
        width = settings.width
        self.norm = nn.LayerNorm(width, eps=settings.rms_norm_eps)
        self.dt_bias = nn.Parameter(torch.full((width,), math.log(math.sqrt(5) - 1)))  # ā = √(1/5)
        self.A_log = nn.Parameter(torch.zeros(width))
        self.B, self.exit = nn.Parameter(torch.eye(width)), nn.Parameter(torch.eye(width))

    def forward(self, x_BTD: Tensor, loops: int, layers: Callable[[Tensor, int], Tensor]) -> Tensor:
        """`layers` takes the state and the number of the pass."""
        delta = F.softplus(self.dt_bias)
        half = autocast_dtype(x_BTD)
        decay, injected = torch.exp(-delta * self.A_log.exp()), delta * F.linear(self.norm(x_BTD), self.B)
        untrained = loops - max(1, loops // 2) if loops > MOST_FULLY_TRAINED else 0
        h_BTD = torch.zeros_like(x_BTD)
        # A weight that autocast cached here would get no gradient from the later passes.
        with (
            torch.no_grad(),
            torch.autocast(x_BTD.device.type, half, half is not None, False),
        ):
            for turn in range(untrained):
                h_BTD = layers(decay * h_BTD + injected, turn)
        for turn in range(untrained, loops):
            h_BTD = layers(decay * h_BTD + injected, turn)
        return F.linear(h_BTD, self.exit).to(x_BTD.dtype)
