"""SK: the span knot. Gated DeltaNet, plus a running summary of its outputs whose gate learns where a span begins.

s_t = (1 − g_t)·s_(t−1) + g_t·o_t,   g_t = σ(w·o_t)
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.models.chimera.deltanet import GatedDeltaNet
from pipeline.models.chimera.mixer import State, bit_linear, log_decays, normal, without_autocast
from pipeline.models.chimera.settings import ChimeraSettings
from pipeline.models.norms import at_least_fp32


def summary_steps(o_BTD: Tensor, logit_BT: Tensor, s_B1D: Tensor) -> Tensor:
    """The recurrent form."""
    summaries = []
    for o_t, g_t in zip(o_BTD.split(1, dim=1), torch.sigmoid(logit_BT)[..., None].split(1, dim=1), strict=True):
        s_B1D = torch.lerp(s_B1D, o_t, g_t)
        summaries.append(s_B1D)
    return torch.cat(summaries, dim=1)


def summary_chunks(o_BTD: Tensor, logit_BT: Tensor, s_B1D: Tensor, size: int) -> Tensor:
    """The chunkwise form, with the same result as `summary_steps`."""
    summaries = []
    for o_BCD, logit_BC in zip(o_BTD.split(size, dim=1), logit_BT.split(size, dim=1), strict=True):
        kept = F.logsigmoid(-logit_BC).cumsum(1)
        weights = log_decays(kept).exp() * torch.sigmoid(logit_BC)[:, None]
        summaries.append(weights @ o_BCD + kept.exp()[..., None] * s_B1D)
        s_B1D = summaries[-1][:, -1:]
    return torch.cat(summaries, dim=1)


class SpanKnot(GatedDeltaNet):
    def __init__(self, settings: ChimeraSettings) -> None:
        super().__init__(settings)
        self.w_span = normal(settings.width, std=settings.initializer_range)
        self.span_proj = bit_linear(settings, settings.width, settings.width)
        self.span_gain = nn.Parameter(torch.full((settings.width,), 0.1))

    def forward(self, x_BTD: Tensor, state: State, *, recurrent: bool) -> Tensor:
        o_BTD = at_least_fp32(super().forward(x_BTD, state, recurrent=recurrent))
        with without_autocast(x_BTD):
            inputs = o_BTD, o_BTD @ self.w_span, state.get("summary", torch.zeros_like(o_BTD[:, :1]))
            s_BTD = summary_steps(*inputs) if recurrent else summary_chunks(*inputs, self.chunk_size)
        state["summary"] = s_BTD[:, -1:]
        return o_BTD + self.span_gain * self.span_proj(s_BTD)
