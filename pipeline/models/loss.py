"""Fused linear cross-entropy: the output head and its loss as one operation, which never materialises all logits.

It takes a chunk of positions at a time, and computes that chunk's gradients while its logits are still in the CPU's
cache. Positions without a target are dropped before the matrix product.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.devices.transfer import to_device
from pipeline.models.norms import autocast_dtype

IGNORE = -100

# Logits per chunk: few enough for a CPU's cache, and many enough to fill a GPU.
CPU_CHUNK = 2**21
ACCELERATOR_CHUNK = 2**27
SAMPLED_ROWS = 512
MIN_SPARSE_CHUNKS = 4
ALIGNMENT = 64  # Tensor cores are several times slower on a vocabulary of an odd size.


@dataclass(frozen=True)
class Losses:
    """What a model's forward pass returns."""

    total: Tensor
    """What training minimises: a sum over the targets, so that the caller can divide by the global count."""
    nll_BT: Tensor
    """The negative log-likelihood of each target, and 0 where there is none. The fused loss gives it no gradient."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    """Further losses to log, by name. Each is a sum over the targets."""
    logits_BTV: Tensor | None = None
    """The float32 logits. None for the fused and the recomputed loss."""


def _sample_vocabulary(rates_V: Tensor, targets_N: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For a sampled softmax: the sampled ids, the targets' indices among them, logit corrections, and target rates.

    The targets are always included. Weighting the others by 1 / rate gives an unbiased estimate of the softmax's
    denominator, which the reported loss uses. The gradient also weights each position's own target so, by the chance
    that it would have been included anyway. Without that, rare tokens would learn too high logits.
    """
    is_shared_N = torch.bincount(targets_N)[targets_N] > 1
    target_rates_N = rates_V[targets_N].masked_fill(is_shared_N, 1.0)
    rates_V = rates_V.index_fill(0, targets_N, 1.0)
    drawn_V = torch.rand_like(rates_V) < rates_V
    token_ids = drawn_V.nonzero()[:, 0]
    return token_ids, (drawn_V.cumsum(0) - 1)[targets_N], -rates_V[token_ids].log(), target_rates_N


def _cross_entropy(
    logits: Tensor,
    targets: Tensor,
    logit_bias: Tensor | None,
    scales: Tensor | None,
    cap: float,
    with_gradient: bool,
    target_rates: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Each row's loss, and the gradient of its logits times the row's scale. `logit_bias` is added after the cap."""
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if cap:
        squashed = scores.div_(cap).tanh_()
        scores = squashed * cap
    if logit_bias is not None:
        scores += logit_bias
    # −log p = (top score − target's score) − log(top probability), which cannot underflow.
    margin = scores.amax(1) - scores.gather(1, targets[:, None])[:, 0]
    dlogits = torch.softmax(scores, 1, out=scores if scores.is_cpu else None)
    nll = margin - dlogits.amax(1).log()
    if not with_gradient:
        return nll, None
    chances = dlogits.gather(1, targets[:, None])
    dlogits.scatter_(1, targets[:, None], chances - 1)
    if target_rates is not None:  # Dividing the target's term by its rate only enlarges the denominator.
        dlogits /= 1 + chances * (1 / target_rates[:, None] - 1)
    if cap:
        dlogits.addcmul_(dlogits, squashed.square_(), value=-1)
    return nll, (dlogits if scales is None else dlogits.mul_(scales[:, None])).to(logits.dtype)


def _compilable_cross_entropy(
    logits: Tensor, targets: Tensor, logit_bias: Tensor | None, scales: Tensor | None, cap: float, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """`_cross_entropy` without in-place writes, so that it compiles to one kernel that stores nothing in float32."""
    squashed = torch.tanh(logits.float() / cap) if cap else None
    scores = logits.float() if squashed is None else squashed * cap
    scores = scores if logit_bias is None else scores + logit_bias
    is_target = targets[:, None] == torch.arange(logits.shape[1], device=logits.device)
    normaliser = scores.logsumexp(1)
    nll = normaliser - torch.where(is_target, scores, 0).sum(1)
    if not with_gradient:
        return nll, None
    dlogits = (scores - normaliser[:, None]).exp() - is_target.float()
    dlogits = dlogits if squashed is None else dlogits * (1 - squashed.square())
    return nll, (dlogits if scales is None else dlogits * scales[:, None]).to(logits.dtype)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


@dataclass(frozen=True)
class _ChunkedHead:
    """Runs the output head and the cross-entropy on one chunk of positions at a time."""

    dtype: torch.dtype
    """The dtype of the matrix products."""
    rows: int
    """The number of positions in a chunk."""
    used: int
    """The number of positions with a target. They come first."""
    cap: float
    rates_V: Tensor | None
    aligned: bool
    compiled: bool

    def _operand(self, weight_VD: Tensor) -> tuple[Tensor, Tensor | None]:
        """The head's weight, padded to a multiple of `ALIGNMENT` rows if asked, and a bias of −∞ for the padding."""
        added = -len(weight_VD) % ALIGNMENT
        if not (added and self.aligned):
            return weight_VD.to(self.dtype), None
        logit_bias = F.pad(torch.zeros(len(weight_VD), device=weight_VD.device), (0, added), value=-torch.inf)
        return F.pad(weight_VD.to(self.dtype), (0, 0, 0, added)), logit_bias

    def run(
        self, hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, scales_N: Tensor | None, wanted: tuple[bool, ...]
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Each position's loss, and the gradients of their scaled sum for the hidden states and the weight.

        `wanted` says which of the two gradients to compute.
        """
        exact = torch.promote_types(self.dtype, torch.float32)
        softmax = _compiled(_compilable_cross_entropy) if self.compiled else _cross_entropy
        whole, logit_bias = self._operand(weight_VD)
        nll_N = hidden_ND.new_zeros(len(hidden_ND), dtype=exact)
        hidden_gradient = torch.zeros_like(hidden_ND) if wanted[0] else None
        weight_gradient = torch.zeros_like(whole, dtype=exact) if wanted[1] else None
        for start in range(0, self.used, self.rows):
            chunk = slice(start, start + self.rows)
            hidden = hidden_ND[chunk].to(self.dtype)
            targets = targets_N[chunk]
            weight = whole
            if self.rates_V is not None:
                token_ids, targets, logit_bias, target_rates = _sample_vocabulary(self.rates_V, targets)
                softmax = partial(_cross_entropy, target_rates=target_rates)
                weight = whole.index_select(0, token_ids)
            scales = None if scales_N is None else scales_N[chunk]
            with torch.autocast(hidden.device.type, enabled=False):
                nll_N[chunk], dlogits = softmax(hidden @ weight.T, targets, logit_bias, scales, self.cap, any(wanted))
                if dlogits is not None and hidden_gradient is not None:
                    hidden_gradient[chunk] = dlogits @ weight
                if dlogits is not None and weight_gradient is not None:
                    if self.rates_V is None:
                        weight_gradient += dlogits.T @ hidden
                    else:
                        weight_gradient.index_add_(0, token_ids, (dlogits.T @ hidden).to(exact))
        return nll_N, hidden_gradient, None if weight_gradient is None else weight_gradient[: len(weight_VD)]


class _FusedLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass. The backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_ND: Tensor,
        weight_VD: Tensor,
        targets_N: Tensor,
        has_target_N: Tensor | None,
        head: _ChunkedHead,
    ) -> tuple[Tensor, Tensor]:
        nll_N, *ctx.gradients = head.run(hidden_ND, weight_VD, targets_N, has_target_N, ctx.needs_input_grad[:2])
        nll_N = nll_N if has_target_N is None else nll_N * has_target_N
        ctx.mark_non_differentiable(nll_N)
        return nll_N.sum(), nll_N

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if part is None else part * scale for part in ctx.gradients), None, None, None


class _RecomputedLoss(torch.autograd.Function):
    """Recomputes the logits in the backward pass, at the cost of a fourth matrix product.

    DPO and RL need this, because the weight of each token's loss is known only in the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, head: _ChunkedHead) -> Tensor:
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
    """Cross-entropy from all logits, in fixed-shape operations that JAX can trace. Each position has a gradient.

    `one_hot` avoids the gather inside cross-entropy, which has given wrong values on Tenstorrent cards.
    """
    nll_BT = (_compiled(_nlls) if compiled else _nlls)(logits_BTV, to_device(targets_BT, logits_BTV.device), one_hot)
    return Losses(nll_BT.sum(), nll_BT, logits_BTV=logits_BTV.float())


def _chunk_rows(positions: int, vocab_size: int, *, on_cpu: bool, min_chunks: int) -> int:
    max_rows = max(256, (CPU_CHUNK if on_cpu else ACCELERATOR_CHUNK) // vocab_size)
    rows = math.ceil(positions / max(min_chunks, math.ceil(positions / max_rows)))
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
    """The fused cross-entropy of the head `weight_VD`. A soft `cap` c makes the logits c·tanh(z/c).

    With `draw_rates_V` it is a sampled softmax, and the losses are estimates. With `few_shapes`, the positions that
    have a target are moved to the front instead of being selected, so that their number changes no tensor's shape.
    """
    device = hidden_BTD.device
    hidden_ND = hidden_BTD.flatten(0, 1)
    targets_N = targets_BT.flatten()
    ignored_N = targets_N == IGNORE
    used = len(targets_N) - int(ignored_N.sum())
    exact = draw_rates_V is None
    few_shapes = few_shapes and exact
    order = has_target_N = None
    if used < len(targets_N):
        order = ignored_N.byte().argsort(stable=True)[: None if few_shapes else used]
        targets_N = targets_N[order].clamp(min=0)
        has_target_N = to_device((~ignored_N[order]).float(), device) if few_shapes else None
        order = to_device(order, device)
        hidden_ND = hidden_ND.index_select(0, order)
    min_chunks = 1 if has_target_N is None else MIN_SPARSE_CHUNKS
    rows = _chunk_rows(max(1, len(targets_N)), len(weight_VD), on_cpu=hidden_ND.is_cpu, min_chunks=min_chunks)
    dtype = autocast_dtype(hidden_BTD) or torch.promote_types(hidden_BTD.dtype, weight_VD.dtype)
    head = _ChunkedHead(
        dtype, rows if exact else SAMPLED_ROWS, used, cap, draw_rates_V, few_shapes, compiled and few_shapes
    )
    targets_N = to_device(targets_N, device)
    # In fp16 the gradients must be scaled before they are rounded.
    if not torch.is_grad_enabled() or (exact and (recomputed or dtype == torch.float16)):
        nll_N = _RecomputedLoss.apply(hidden_ND, weight_VD, targets_N, head)
        nll_N = nll_N if has_target_N is None else nll_N * has_target_N
        total = nll_N.sum()
    else:
        total, nll_N = _FusedLoss.apply(hidden_ND, weight_VD, targets_N, has_target_N, head)
    if order is not None:
        nll_N = nll_N.new_zeros(targets_BT.numel()).index_add(0, order, nll_N)
    return Losses(total, nll_N.view(targets_BT.shape))
