"""The output head and its cross-entropy as one operation, which never holds all logits.

It takes a chunk of positions at a time and computes that chunk's gradients straight away, while
its logits are still in the cache. Positions without a target are left out before the product.
"""

from typing import Any

import torch
from torch import Tensor

from pipeline.models.base import IGNORE, Losses

# Logits per chunk: few enough for a CPU's cache, and many enough to fill a GPU.
CPU_CHUNK, ACCELERATOR_CHUNK = 2**21, 2**27


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, trains: bool
    ) -> tuple[Tensor, Tensor]:
        kind = hidden_ND.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight_VD.dtype
        exact = torch.promote_types(dtype, torch.float32)
        rows = max(256, (CPU_CHUNK if kind == "cpu" else ACCELERATOR_CHUNK) // len(weight_VD))
        nll_N = hidden_ND.new_empty(len(hidden_ND), dtype=exact)
        if trains:
            ctx.gradients = hidden_gradient, weight_gradient = torch.empty_like(hidden_ND), torch.zeros_like(weight_VD)
        with torch.autocast(kind, enabled=False):
            weight = weight_VD.to(dtype)
            for start in range(0, len(hidden_ND), rows):
                chunk = slice(start, start + rows)
                hidden, targets = hidden_ND[chunk].to(dtype), targets_N[chunk, None]
                scores = (hidden @ weight.T).to(exact)
                chosen, top = scores.gather(1, targets), scores.amax(1, keepdim=True)
                total = scores.sub_(top).exp_().sum(1, keepdim=True)
                nll_N[chunk] = (total.log() + top - chosen)[:, 0]
                if trains:
                    # softmax − one-hot, times the row's total. The small matrices take the division instead.
                    error = scores.scatter_(1, targets, scores.gather(1, targets) - total).to(dtype)
                    hidden_gradient[chunk] = (error @ weight) / total
                    weight_gradient += error.T @ (hidden / total).to(dtype)
        ctx.mark_non_differentiable(nll_N)
        return nll_N.sum(), nll_N

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor, Tensor, None, None]:  # type: ignore[override]
        hidden_gradient, weight_gradient = ctx.gradients
        return hidden_gradient * scale, weight_gradient * scale, None, None


def head_loss(hidden_BTD: Tensor, weight_VD: Tensor, targets_BT: Tensor) -> Losses:
    device, hidden_ND, targets_N = hidden_BTD.device, hidden_BTD.flatten(0, 1), targets_BT.flatten()
    positions = (targets_N != IGNORE).nonzero()[:, 0]
    sparse = len(positions) < len(targets_N)
    if sparse:
        targets_N, positions = targets_N[positions], positions.to(device, non_blocking=True)
        hidden_ND = hidden_ND.index_select(0, positions)
    total, nll_N = _HeadLoss.apply(
        hidden_ND, weight_VD, targets_N.to(device, non_blocking=True), torch.is_grad_enabled()
    )
    if sparse:
        nll_N = nll_N.new_zeros(targets_BT.numel()).index_copy_(0, positions, nll_N)
    return Losses(total, nll_N.view(targets_BT.shape))
