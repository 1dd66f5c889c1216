"""Titans' neural memory (Behrouz et al., 2024): a small MLP per head, trained at test time on each key and value.

  S_t = η_t·S_(t−1) − θ_t·∇½‖Mem(k_t) − v_t‖²     (momentum)
  F_t = (1 − α_t)·F_(t−1) + S_t                   (fast weights, added to the learned initial ones)

The gradients are written out by hand, so that the memory also learns when autograd is off. All gradients of a
mini-chunk are taken at the weights that it began with. The mini-chunk's size therefore changes the model's output.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.models.chimera.mixer import log_decays
from pipeline.models.chimera.settings import MINI_CHUNK

MAX_ERROR = 4.0


def recall(weights: Sequence[Tensor], z_BHTE: Tensor) -> Tensor:
    """Mem(z): the memory's MLP with these weights."""
    for index, weight in enumerate(weights):
        z_BHTE = (F.silu(z_BHTE) if index else z_BHTE) @ weight.mT
    return z_BHTE


def _capped(delta: Tensor) -> Tensor:
    """Clamps the errors. Keys and values have length 1, so normal errors lie far below the cap.

    Once training has made the weights large, a step can overshoot, and the errors would then grow to infinity.
    """
    return delta.clamp(-MAX_ERROR, MAX_ERROR)


def gradient_factors(weights: Sequence[Tensor], k: Tensor, v: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Per layer δ and a, where δ·aᵀ is the gradient of ½‖Mem(k) − v‖²."""
    z = k @ weights[0].mT
    if len(weights) == 1:
        return [(_capped(z - v), k)]
    gate = torch.sigmoid(z)
    a = z * gate
    delta = _capped(a @ weights[1].mT - v)
    return [(_capped(delta @ weights[1] * (gate + a * (1 - gate))), k), (delta, a)]


@dataclass
class Memory:
    """The memory's state for one batch. Each layer's weight is its learned initial value, `start`, plus `fast`."""

    fast: list[Tensor]
    momentum: list[Tensor]
    anchor: list[Tensor]
    """The weights at the start of the present mini-chunk."""
    position: int = 0

    @classmethod
    def empty(cls, start: Sequence[Tensor], rows: int) -> "Memory":
        zeros = [weight.new_zeros(rows, *weight.shape) for weight in start]
        return cls(zeros, list(zeros), list(start))

    def weights(self, start: Sequence[Tensor]) -> list[Tensor]:
        return [weight + fast for weight, fast in zip(start, self.fast, strict=True)]

    def _advance(self, start: Sequence[Tensor], count: int) -> None:
        self.position += count
        if self.position % MINI_CHUNK == 0:
            self.anchor = self.weights(start)

    def write_steps(self, start: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        """The recurrent form. Returns Mem_t(q_t).

        The inputs are q, k and v as [B, H, T, E], then log(1 − α), log η and θ as [B, H, T].
        """
        q, k, v, log_keep, log_eta, theta = inputs
        outputs = []
        gates = (gate[..., None] for gate in (log_keep.exp(), log_eta.exp(), theta))
        for q_t, k_t, v_t, keep, eta, theta_t in zip(*(x.split(1, dim=2) for x in (q, k, v, *gates)), strict=True):
            for layer, (delta, a) in enumerate(gradient_factors(self.anchor, k_t, v_t)):
                self.momentum[layer] = eta * self.momentum[layer] - (theta_t * delta.mT) * a
                self.fast[layer] = keep * self.fast[layer] + self.momentum[layer]
            outputs.append(recall(self.weights(start), q_t))
            self._advance(start, 1)
        return torch.cat(outputs, dim=2)

    def write_chunks(self, start: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        """The chunkwise form of `write_steps`, in three parts: the rest of this mini-chunk, whole ones, a tail."""
        length = inputs[0].shape[2]
        head = min(length, -self.position % MINI_CHUNK)
        tail = (length - head) % MINI_CHUNK
        sizes = [size for size in (head, length - head - tail, tail) if size]
        parts = zip(*(x.split(sizes, dim=2) for x in inputs), strict=True)
        return torch.cat([self._write_equal_chunks(start, *part) for part in parts], dim=2)

    def _write_equal_chunks(self, start: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        size = min(MINI_CHUNK, inputs[0].shape[2])
        q, k, v, log_keep, log_eta, theta = (x.unflatten(2, (-1, size)) for x in inputs)
        kept = log_keep.cumsum(-1)
        carried = log_eta.cumsum(-1)
        R = log_decays(kept).exp()
        E = log_decays(carried).exp() * theta[..., None, :]
        r = kept.exp()[..., None]
        e = carried.exp()[..., None]
        P = R @ E
        u = R @ e
        # Only the weights at the chunks' ends depend on each other. F and S are stacked, to move in one product.
        r_end, u_end, e_end = (x[..., -1, :] for x in (r, u, e))
        carries = torch.cat([r_end, u_end, torch.zeros_like(e_end), e_end], dim=-1).unflatten(-1, (2, 2))
        writes = -torch.stack([P[..., -1, :], E[..., -1, :]], dim=-1)[..., None]
        states = [torch.stack(pair, dim=2) for pair in zip(self.fast, self.momentum, strict=True)]
        seen: list[list[tuple[Tensor, ...]]] = [[] for _ in start]
        for k_C, v_C, carry, write in zip(*(x.unbind(2) for x in (k, v, carries, writes)), strict=True):
            for layer, (delta, a) in enumerate(gradient_factors(self.anchor, k_C, v_C)):
                state = states[layer]
                seen[layer].append((state, delta, a))
                written = (write * delta[..., None, :]).flatten(-2).mT @ a
                states[layer] = (carry @ state.flatten(-2)).view_as(state) + written.view_as(state)
                self.fast[layer], self.momentum[layer] = states[layer].unbind(2)
            self._advance(start, size)
        z = q
        for layer, own in enumerate(seen):
            state, delta, a = (torch.stack(parts, dim=2) for parts in zip(*own, strict=True))
            z = F.silu(z) if layer else z
            by_fast, by_momentum = (z @ state.flatten(3, 4).mT).chunk(2, dim=-1)
            by_start = (z.flatten(2, 3) @ start[layer].mT).view_as(z)
            z = torch.addcmul(torch.addcmul(by_start, r, by_fast), u, by_momentum) - (P * (z @ a.mT)) @ delta
        return z.flatten(2, 3)
