"""XM: the mLSTM of xLSTM (Beck et al., 2024): a matrix memory M with exponential gates and a normaliser n.

  M_t = f_t·M_(t−1) + i_t·k_t·v_tᵀ,   n_t = f_t·n_(t−1) + i_t·k_t,   h_t = M_tᵀ·q_t / max(|n_tᵀ·q_t|, 1)

n is what M would hold for a value of 1, so it is stored as M's last column. Both are stored divided by exp(m), where
the stabiliser m keeps the gates from overflowing.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.models.chimera.mixer import (
    Mixer,
    State,
    bit_linear,
    join_heads,
    log_decays,
    normal,
    split_heads,
    without_autocast,
)
from pipeline.models.chimera.settings import ChimeraSettings

GATE_CAP = 15.0


def _normalized(read: Tensor, m: Tensor) -> Tensor:
    return read[..., :-1] / (torch.maximum(read[..., -1:].abs(), (-m).exp()) + 1e-6)


def mlstm_steps(q: Tensor, k: Tensor, v: Tensor, i: Tensor, f: Tensor, M: Tensor, m: Tensor) -> tuple[Tensor, ...]:
    """The recurrent form. q, k and v are [B, H, T, ·], the log gates i and f are [B, H, T], and m is [B, H, 1, 1]."""
    outputs = []
    inputs = (q, k, F.pad(v, (0, 1), value=1.0), i[..., None], f[..., None])
    for q_t, k_t, v_t, i_t, f_t in zip(*(x.split(1, dim=2) for x in inputs), strict=True):
        carried = f_t + m
        m = torch.maximum(carried, i_t)
        M = (carried - m).exp() * M + ((i_t - m).exp() * k_t.mT) * v_t
        outputs.append(_normalized(q_t @ M, m))
    return torch.cat(outputs, dim=2), M, m


def mlstm_chunks(
    q: Tensor, k: Tensor, v: Tensor, i: Tensor, f: Tensor, M: Tensor, m: Tensor, size: int
) -> tuple[Tensor, ...]:
    """The chunkwise form. A short last chunk is not padded, because padding would change the carried state."""
    outputs = []
    inputs = (q, k, F.pad(v, (0, 1), value=1.0), i, f)
    for q_C, k_C, v_C, i_C, f_C in zip(*(x.split(size, dim=2) for x in inputs), strict=True):
        cumulative = f_C.cumsum(-1)
        L = log_decays(cumulative) + i_C[..., None, :]
        carried = cumulative[..., None] + m
        mu = torch.maximum(carried, L.amax(-1, keepdim=True))
        W = (L - mu).exp()
        r = (carried - mu).exp()
        outputs.append(_normalized(r * (q_C @ M) + (q_C @ k_C.mT * W) @ v_C, mu))
        M = r[..., -1:, :] * M + (W[..., -1, :, None] * k_C).mT @ v_C
        m = mu[..., -1:, :]
    return torch.cat(outputs, dim=2), M, m


class MatrixLstm(Mixer):
    def __init__(self, settings: ChimeraSettings) -> None:
        super().__init__(settings)
        width = settings.width
        heads = settings.heads
        keys, values = settings.xlstm.memory_size_per_head
        self.q_proj, self.k_proj = (bit_linear(settings, width, heads * keys) for _ in "qk")
        self.v_proj, self.g_proj = (bit_linear(settings, width, heads * values) for _ in "vg")
        self.o_proj = bit_linear(settings, heads * values, width)
        self.w_i, self.w_f = (normal(heads, width, std=settings.initializer_range) for _ in "if")
        self.b_i = nn.Parameter(torch.full((heads,), -10.0))
        self.b_f = nn.Parameter(torch.linspace(3, 6, heads))
        self.norm = nn.LayerNorm(values, eps=settings.rms_norm_eps, bias=False)

    def forward(self, x_BTD: Tensor, state: State, *, recurrent: bool) -> Tensor:
        q, k, v = (split_heads(layer(x_BTD), self.heads) for layer in (self.q_proj, self.k_proj, self.v_proj))
        with without_autocast(x_BTD):
            i, f = (
                GATE_CAP * torch.tanh(F.linear(x_BTD, weight, bias).mT / GATE_CAP)
                for weight, bias in ((self.w_i, self.b_i), (self.w_f, self.b_f))
            )
            M = state.get("M", q.new_zeros(len(q), self.heads, k.shape[-1], v.shape[-1] + 1))
            m = state.get("m", q.new_zeros(len(q), self.heads, 1, 1))
            inputs = q * q.shape[-1] ** -0.5, k, v, i, F.logsigmoid(f), M, m
            h, state["M"], state["m"] = mlstm_steps(*inputs) if recurrent else mlstm_chunks(*inputs, self.chunk_size)
        return self.o_proj(torch.sigmoid(self.g_proj(x_BTD)) * join_heads(self.norm(h)))
