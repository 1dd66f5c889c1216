"""GD: Gated DeltaNet (Yang et al., 2024). The state S decays, and the delta rule then corrects it towards each value.

S_t = α_t·S_(t−1) + β_t·k_t·(v_t − α_t·S_(t−1)ᵀ·k_t)ᵀ,   o_t = S_tᵀ·q_t
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.models.chimera.mixer import (
    Mixer,
    State,
    bit_linear,
    in_chunks,
    join_heads,
    log_decays,
    normal,
    split_heads,
    without_autocast,
)
from pipeline.models.chimera.settings import ChimeraSettings
from pipeline.models.norms import RMSNorm, at_least_fp32

KERNEL = 4


def delta_steps(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, S: Tensor) -> tuple[Tensor, Tensor]:
    """The recurrent form. q, k and v are [B, H, T, E], β and log α are [B, H, T], and S is [B, H, E, E]."""
    outputs = []
    for q_t, k_t, v_t, beta_t, decay_t in zip(*(x.unbind(2) for x in (q, k, v, beta, log_decay.exp())), strict=True):
        S = decay_t[..., None, None] * S
        u_t = beta_t[..., None, None] * (v_t[..., None, :] - k_t[..., None, :] @ S)
        S = S + k_t[..., None] * u_t
        outputs.append(q_t[..., None, :] @ S)
    return torch.cat(outputs, dim=2), S


def delta_chunks(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, S: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """The chunkwise form, with the same result as `delta_steps`.

    The corrections U are linear in a chunk's incoming state, so one triangular solve serves all chunks at once.
    """
    length = q.shape[2]
    q, k, v, beta, log_decay = (in_chunks(x, min(size, length)) for x in (q, k, v, beta[..., None], log_decay))
    cumulative = log_decay.cumsum(-1)
    D = log_decays(cumulative).exp()
    e = cumulative.exp()[..., None]
    # The solver reads only the strictly lower triangle.
    A = (beta * k) @ k.mT * D
    solved = torch.linalg.solve_triangular(A, beta * torch.cat([v, e * k], dim=-1), upper=False, unitriangular=True)
    parts = (*solved.chunk(2, dim=-1), e * q, q @ k.mT * D, D[..., -1, :, None] * k, e[..., -1:, :])
    outputs = []
    for values, keys, queries, scores, writes, decay in zip(*(x.unbind(2) for x in parts), strict=True):
        U = values - keys @ S
        outputs.append(queries @ S + scores @ U)
        S = decay * S + writes.mT @ U
    return torch.cat(outputs, dim=2)[:, :, :length], S


class GatedDeltaNet(Mixer):
    def __init__(self, settings: ChimeraSettings) -> None:
        super().__init__(settings)
        width = settings.width
        heads = settings.heads
        inner = settings.heads * settings.head_dim
        self.q_proj, self.k_proj, self.v_proj, self.g_proj = (bit_linear(settings, width, inner) for _ in "qkvg")
        self.o_proj = bit_linear(settings, inner, width)
        self.conv = normal(KERNEL, 3 * inner, std=KERNEL**-0.5)
        self.w_a, self.w_b = (normal(heads, width, std=settings.initializer_range) for _ in "ab")
        self.A_log = nn.Parameter(torch.empty(heads).uniform_(1, 16).log())
        self.dt_bias = nn.Parameter(torch.empty(heads).uniform_(math.log(1e-3), math.log(0.1)).exp().expm1().log())
        self.norm = RMSNorm(settings.head_dim, settings.rms_norm_eps)

    def _convolved(self, x_BTD: Tensor, state: State) -> Tensor:
        """The short causal depthwise convolution, followed by SiLU."""
        before = state.get("recent", x_BTD.new_zeros(len(x_BTD), KERNEL - 1, x_BTD.shape[2]))
        joined = torch.cat([before, x_BTD], dim=1)
        length = x_BTD.shape[1]
        state["recent"] = joined[:, length:]
        y_BTD = joined[:, :length] * self.conv[0]
        for tap in range(1, KERNEL):
            y_BTD = torch.addcmul(y_BTD, joined[:, tap : tap + length], self.conv[tap])
        return F.silu(y_BTD)

    def forward(self, x_BTD: Tensor, state: State, *, recurrent: bool) -> Tensor:
        projected = at_least_fp32(
            torch.cat([layer(x_BTD) for layer in (self.q_proj, self.k_proj, self.v_proj)], dim=-1)
        )
        with without_autocast(x_BTD):
            q, k, v = split_heads(self._convolved(projected, state), 3 * self.heads).chunk(3, dim=1)
            size = q.shape[-1]
            q = F.normalize(q, dim=-1) * size**-0.5
            k = F.normalize(k, dim=-1)
            beta = torch.sigmoid(F.linear(x_BTD, self.w_b)).mT
            log_decay = (-self.A_log.exp() * F.softplus(F.linear(x_BTD, self.w_a, self.dt_bias))).mT
            inputs = q, k, v, beta, log_decay, state.get("S", q.new_zeros(len(q), self.heads, size, size))
            o_BHTE, state["S"] = delta_steps(*inputs) if recurrent else delta_chunks(*inputs, self.chunk_size)
        return self.o_proj(join_heads(self.norm(o_BHTE)) * F.silu(self.g_proj(x_BTD)))
