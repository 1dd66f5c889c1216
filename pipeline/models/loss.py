"""The output head and its cross-entropy as one operation, which never holds all logits.

It takes a chunk of positions at a time and computes that chunk's gradients straight away, while
its logits are still in the cache. Positions without a target are left out before the product.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE = -100

# Logits per chunk: few enough for a CPU's cache, and many enough to fill a GPU.
CPU_CHUNK, ACCELERATOR_CHUNK = 2**21, 2**27
SAMPLED_ROWS = 512


@dataclass(frozen=True)
class Losses:
    total: Tensor
    """What training minimises: a sum over the targets, so that the caller can divide by the global count."""
    nll_BT: Tensor
    """The negative log-likelihood of each target, and 0 where there is none. The fused loss gives it no gradient."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    """Named sums over the targets, which are logged."""
    logits_BTV: Tensor | None = None
    """In float32. The fused loss never holds them."""


def _draw(rates_V: Tensor, targets_N: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The ids to score, the targets' places among them, and each id's correction.

    The targets are always drawn. Weighting the others by 1 / rate estimates the softmax's denominator without bias.
    """
    rates_V = rates_V.index_fill(0, targets_N, 1.0)
    drawn_V = torch.rand_like(rates_V) < rates_V
    ids = drawn_V.nonzero()[:, 0]
    return ids, (drawn_V.cumsum(0) - 1)[targets_N], -rates_V[ids].log()


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden_ND: Tensor,
        weight_VD: Tensor,
        targets_N: Tensor,
        rates_V: Tensor | None,
        cap: float,
        trains: bool,
    ) -> tuple[Tensor, Tensor]:
        kind = hidden_ND.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight_VD.dtype
        exact = torch.promote_types(dtype, torch.float32)
        rows = max(256, (CPU_CHUNK if kind == "cpu" else ACCELERATOR_CHUNK) // len(weight_VD))
        rows = rows if rates_V is None else SAMPLED_ROWS
        nll_N = hidden_ND.new_empty(len(hidden_ND), dtype=exact)
        if trains:
            weight_gradient = torch.zeros_like(weight_VD) if ctx.needs_input_grad[1] else None
            hidden_gradient = torch.empty_like(hidden_ND)
            ctx.gradients = hidden_gradient, weight_gradient
        with torch.autocast(kind, enabled=False):
            weight = whole = weight_VD.to(dtype)
            for start in range(0, len(hidden_ND), rows):
                chunk = slice(start, start + rows)
                hidden, targets = hidden_ND[chunk].to(dtype), targets_N[chunk]
                if rates_V is not None:
                    ids, targets, correction = _draw(rates_V, targets)
                    weight = whole.index_select(0, ids)
                scores = (hidden @ weight.T).to(exact)
                if cap:
                    squashed = scores.div_(cap).tanh_()
                    scores = squashed * cap
                if rates_V is not None:
                    scores += correction
                # −log p = (top score − target's score) − log(top probability), which cannot underflow.
                margin = scores.amax(1) - scores.gather(1, targets[:, None])[:, 0]
                error = torch.softmax(scores, 1, out=scores)
                nll_N[chunk] = margin - error.amax(1).log()
                if trains:
                    error = error.scatter_(1, targets[:, None], error.gather(1, targets[:, None]) - 1)
                    error = (error.addcmul_(error, squashed.square_(), value=-1) if cap else error).to(dtype)
                    hidden_gradient[chunk] = error @ weight
                    if weight_gradient is not None and rates_V is None:
                        weight_gradient += error.T @ hidden
                    elif weight_gradient is not None:
                        weight_gradient.index_add_(0, ids, (error.T @ hidden).to(weight_gradient.dtype))
        ctx.mark_non_differentiable(nll_N)
        return nll_N.sum(), nll_N

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if part is None else part * scale for part in ctx.gradients), None, None, None, None


def logit_loss(logits_BTV: Tensor, targets_BT: Tensor, *, one_hot: bool = False) -> Losses:
    """In plain operations of fixed shapes, which JAX can trace, and with a gradient for each position.

    `one_hot` avoids the gather inside cross-entropy, which has given wrong values on Tenstorrent cards.
    """
    logs, targets_BT = F.log_softmax(logits_BTV.float(), dim=-1), targets_BT.to(logits_BTV.device)
    if one_hot:
        nll_BT = -((targets_BT[..., None] == torch.arange(logs.shape[-1], device=logs.device)) * logs).sum(-1)
    else:
        nll_BT = -logs.gather(-1, targets_BT.clamp(min=0)[..., None])[..., 0] * (targets_BT != IGNORE)
    return Losses(nll_BT.sum(), nll_BT, logits_BTV=logits_BTV)


def head_loss(
    hidden_BTD: Tensor, weight_VD: Tensor, targets_BT: Tensor, draw_rates_V: Tensor | None = None, cap: float = 0.0
) -> Losses:
    """With `draw_rates_V` it is a sampled softmax, and the losses are estimates. A `cap` c makes logits c·tanh(z/c)."""
    device, hidden_ND, targets_N = hidden_BTD.device, hidden_BTD.flatten(0, 1), targets_BT.flatten()
    positions = (targets_N != IGNORE).nonzero()[:, 0]
    sparse = len(positions) < len(targets_N)
    if sparse:
        targets_N, positions = targets_N[positions], positions.to(device, non_blocking=True)
        hidden_ND = hidden_ND.index_select(0, positions)
    targets_N = targets_N.to(device, non_blocking=True)
    total, nll_N = _HeadLoss.apply(hidden_ND, weight_VD, targets_N, draw_rates_V, cap, torch.is_grad_enabled())
    if sparse:
        nll_N = nll_N.new_zeros(targets_BT.numel()).index_copy_(0, positions, nll_N)
    return Losses(total, nll_N.view(targets_BT.shape))
