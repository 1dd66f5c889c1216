"""The output head and its cross-entropy as one operation, which never holds all logits.

It takes a chunk of positions at a time and computes that chunk's gradients straight away, while
its logits are still in the cache. Positions without a target are left out before the product.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.devices.transfer import to_device
from pipeline.models.norms import autocast_dtype

IGNORE = -100

# Logits per chunk: few enough for a CPU's cache, and many enough to fill a GPU.
CPU_CHUNK, ACCELERATOR_CHUNK = 2**21, 2**27
SAMPLED_ROWS = 512
FEWEST_SPARSE_CHUNKS = 4
ALIGNMENT = 64  # Tensor cores are several times slower on a vocabulary of an odd size.


@dataclass(frozen=True)
class Losses:
    total: Tensor
    """What training minimises: a sum over the targets, so that the caller can divide by the global count."""
    nll_BT: Tensor
    """The negative log-likelihood of each target, and 0 where there is none. The fused loss gives it no gradient."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    """Named sums over the targets, which are logged."""
    logits_BTV: Tensor | None = None
    """In float32. The fused and the recomputed loss never hold them."""


def _draw(rates_V: Tensor, targets_N: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The ids to score, the targets' places among them, and each id's correction.

    The targets are always drawn. Weighting the others by 1 / rate estimates the softmax's denominator without bias.
    """
    rates_V = rates_V.index_fill(0, targets_N, 1.0)
    drawn_V = torch.rand_like(rates_V) < rates_V
    ids = drawn_V.nonzero()[:, 0]
    return ids, (drawn_V.cumsum(0) - 1)[targets_N], -rates_V[ids].log()


def _softmax(
    logits: Tensor, targets: Tensor, shifts: Tensor | None, scales: Tensor | None, cap: float, trains: bool
) -> tuple[Tensor, Tensor | None]:
    """Each row's loss, and its gradient in the logits times the row's scale. `shifts` are added after the cap."""
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if cap:
        squashed = scores.div_(cap).tanh_()
        scores = squashed * cap
    if shifts is not None:
        scores += shifts
    # −log p = (top score − target's score) − log(top probability), which cannot underflow.
    margin = scores.amax(1) - scores.gather(1, targets[:, None])[:, 0]
    error = torch.softmax(scores, 1, out=scores if scores.is_cpu else None)
    nll = margin - error.amax(1).log()
    if not trains:
        return nll, None
    error.scatter_(1, targets[:, None], error.gather(1, targets[:, None]) - 1)
    if cap:
        error.addcmul_(error, squashed.square_(), value=-1)
    return nll, (error if scales is None else error.mul_(scales[:, None])).to(logits.dtype)


def _softmax_to_compile(
    logits: Tensor, targets: Tensor, shifts: Tensor | None, scales: Tensor | None, cap: float, trains: bool
) -> tuple[Tensor, Tensor | None]:
    """The same without writes to single places, so that it becomes one kernel that stores nothing in float32."""
    squashed = torch.tanh(logits.float() / cap) if cap else None
    scores = logits.float() if squashed is None else squashed * cap
    scores = scores if shifts is None else scores + shifts
    is_target = targets[:, None] == torch.arange(logits.shape[1], device=logits.device)
    normaliser = scores.logsumexp(1)
    nll = normaliser - torch.where(is_target, scores, 0).sum(1)
    if not trains:
        return nll, None
    error = (scores - normaliser[:, None]).exp() - is_target.float()
    error = error if squashed is None else error * (1 - squashed.square())
    return nll, (error if scales is None else error * scales[:, None]).to(logits.dtype)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


@dataclass(frozen=True)
class _Head:
    dtype: torch.dtype
    """Of the products."""
    rows: int
    """Of a chunk."""
    used: int
    """The positions beyond these have no target."""
    cap: float
    rates_V: Tensor | None
    aligned: bool
    compiled: bool

    def _operand(self, weight_VD: Tensor) -> tuple[Tensor, Tensor | None]:
        """The matrix of the products, and the shifts that hide the rows that were added to it."""
        added = -len(weight_VD) % ALIGNMENT
        if not (added and self.aligned):
            return weight_VD.to(self.dtype), None
        shifts = F.pad(torch.zeros(len(weight_VD), device=weight_VD.device), (0, added), value=-torch.inf)
        return F.pad(weight_VD.to(self.dtype), (0, 0, 0, added)), shifts

    def run(
        self, hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, scales_N: Tensor | None, wanted: tuple[bool, ...]
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The losses, and those that are `wanted` of the gradients of their scaled sum."""
        exact = torch.promote_types(self.dtype, torch.float32)
        softmax = _compiled(_softmax_to_compile) if self.compiled else _softmax
        whole, shifts = self._operand(weight_VD)
        nll_N = hidden_ND.new_zeros(len(hidden_ND), dtype=exact)
        hidden_gradient = torch.zeros_like(hidden_ND) if wanted[0] else None
        weight_gradient = torch.zeros_like(whole, dtype=exact) if wanted[1] else None
        for start in range(0, self.used, self.rows):
            chunk = slice(start, start + self.rows)
            hidden = hidden_ND[chunk].to(self.dtype)
            targets = targets_N[chunk]
            weight = whole
            if self.rates_V is not None:
                ids, targets, shifts = _draw(self.rates_V, targets)
                weight = whole.index_select(0, ids)
            scales = None if scales_N is None else scales_N[chunk]
            with torch.autocast(hidden.device.type, enabled=False):
                nll_N[chunk], error = softmax(hidden @ weight.T, targets, shifts, scales, self.cap, any(wanted))
                if error is not None and hidden_gradient is not None:
                    hidden_gradient[chunk] = error @ weight
                if error is not None and weight_gradient is not None:
                    if self.rates_V is None:
                        weight_gradient += error.T @ hidden
                    else:
                        weight_gradient.index_add_(0, ids, (error.T @ hidden).to(exact))
        return nll_N, hidden_gradient, None if weight_gradient is None else weight_gradient[: len(weight_VD)]


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, counts_N: Tensor | None, head: _Head
    ) -> tuple[Tensor, Tensor]:
        nll_N, *ctx.gradients = head.run(hidden_ND, weight_VD, targets_N, counts_N, ctx.needs_input_grad[:2])
        nll_N = nll_N if counts_N is None else nll_N * counts_N
        ctx.mark_non_differentiable(nll_N)
        return nll_N.sum(), nll_N

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if part is None else part * scale for part in ctx.gradients), None, None, None


class _RecomputedLoss(torch.autograd.Function):
    """For gradients whose scale is known only in the backward pass. It costs a fourth product."""

    @staticmethod
    def forward(ctx: Any, hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, head: _Head) -> Tensor:
        ctx.head = head
        ctx.save_for_backward(hidden_ND, weight_VD, targets_N)
        return head.run(hidden_ND, weight_VD, targets_N, None, (False, False))[0]

    @staticmethod
    def backward(ctx: Any, scales_N: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.head.run(*ctx.saved_tensors, scales_N.contiguous(), ctx.needs_input_grad[:2])[1:], None, None


def _nlls(logits_BTV: Tensor, targets_BT: Tensor, one_hot: bool) -> Tensor:
    logs = F.log_softmax(logits_BTV.float(), dim=-1)
    if one_hot:
        return -((targets_BT[..., None] == torch.arange(logs.shape[-1], device=logs.device)) * logs).sum(-1)
    return -logs.gather(-1, targets_BT.clamp(min=0)[..., None])[..., 0] * (targets_BT != IGNORE)


def logit_loss(logits_BTV: Tensor, targets_BT: Tensor, *, one_hot: bool = False, compiled: bool = False) -> Losses:
    """In plain operations of fixed shapes, which JAX can trace, and with a gradient for each position.

    `one_hot` avoids the gather inside cross-entropy, which has given wrong values on Tenstorrent cards.
    """
    nll_BT = (_compiled(_nlls) if compiled else _nlls)(logits_BTV, to_device(targets_BT, logits_BTV.device), one_hot)
    return Losses(nll_BT.sum(), nll_BT, logits_BTV=logits_BTV.float())


def _chunk_rows(positions: int, ids: int, *, on_cpu: bool, fewest_chunks: int) -> int:
    most = max(256, (CPU_CHUNK if on_cpu else ACCELERATOR_CHUNK) // ids)
    rows = math.ceil(positions / max(fewest_chunks, math.ceil(positions / most)))
    return rows + -rows % ALIGNMENT


def head_loss(
    hidden_BTD: Tensor,
    weight_VD: Tensor,
    targets_BT: Tensor,
    draw_rates_V: Tensor | None = None,
    cap: float = 0.0,
    *,
    recomputed: bool = False,
    few_shapes: bool = False,
    compiled: bool = False,
) -> Losses:
    """With `draw_rates_V` it is a sampled softmax, and the losses are estimates. A `cap` c makes logits c·tanh(z/c).

    With `few_shapes` the targets are moved to the front, and only the number of chunks depends on how many they are.
    """
    device = hidden_BTD.device
    hidden_ND = hidden_BTD.flatten(0, 1)
    targets_N = targets_BT.flatten()
    ignored_N = targets_N == IGNORE
    used = len(targets_N) - int(ignored_N.sum())
    exact = draw_rates_V is None
    few_shapes = few_shapes and exact
    order = counts_N = None
    if used < len(targets_N):
        order = ignored_N.byte().argsort(stable=True)[: None if few_shapes else used]
        targets_N = targets_N[order].clamp(min=0)
        counts_N = to_device((~ignored_N[order]).float(), device) if few_shapes else None
        order = to_device(order, device)
        hidden_ND = hidden_ND.index_select(0, order)
    fewest = 1 if counts_N is None else FEWEST_SPARSE_CHUNKS
    rows = _chunk_rows(max(1, len(targets_N)), len(weight_VD), on_cpu=hidden_ND.is_cpu, fewest_chunks=fewest)
    dtype = autocast_dtype(hidden_BTD) or torch.promote_types(hidden_BTD.dtype, weight_VD.dtype)
    head = _Head(dtype, rows if exact else SAMPLED_ROWS, used, cap, draw_rates_V, few_shapes, compiled and few_shapes)
    targets_N = to_device(targets_N, device)
    # In fp16 the gradients must be scaled before they are rounded.
    if not torch.is_grad_enabled() or (exact and (recomputed or dtype == torch.float16)):
        nll_N = _RecomputedLoss.apply(hidden_ND, weight_VD, targets_N, head)
        nll_N = nll_N if counts_N is None else nll_N * counts_N
        total = nll_N.sum()
    else:
        total, nll_N = _FusedLoss.apply(hidden_ND, weight_VD, targets_N, counts_N, head)
    if order is not None:
        nll_N = nll_N.new_zeros(targets_BT.numel()).index_add(0, order, nll_N)
    return Losses(total, nll_N.view(targets_BT.shape))
