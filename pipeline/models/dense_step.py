"""One token through the dense blocks on a CPU, where the time goes to reading the weights and to calls into PyTorch.

The weights are laid out for that once: a norm's gain is folded in, matrices with one input are joined, and all are
transposed, in which form a vector's product reads them nearly twice as fast. It holds a second copy of them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.models.attention import KeyValueCache
from pipeline.models.norms import EPS, RMSNorm


def _joined(norm: RMSNorm | None, *layers: Any) -> Tensor:
    weight = torch.cat([layer.weight for layer in layers])
    return (weight * norm.weight if norm else weight).T.contiguous()


def _normed_product(x_1D: Tensor, weight: Tensor) -> Tensor:
    scale = (float(torch.linalg.vector_norm(x_1D)) ** 2 / x_1D.shape[1] + EPS) ** -0.5
    return torch.addmm(weight[0], x_1D, weight, beta=0, alpha=scale)


class StepBlock:
    def __init__(self, block: Any) -> None:
        attention, mlp = block.self_attn, block.mlp
        self._size = attention.head_dim
        self._heads, self._groups = (len(layer.weight) // self._size for layer in (attention.q_proj, attention.k_proj))
        self._qkv = _joined(block.input_layernorm, attention.q_proj, attention.k_proj, attention.v_proj)
        self._gate_up = _joined(block.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
        self._out, self._down, self._gains = _joined(None, attention.o_proj), _joined(None, mlp.down_proj), None
        if isinstance(attention.q_norm, RMSNorm):
            gains = attention.q_norm.weight.expand(self._heads, -1), attention.k_norm.weight.expand(self._groups, -1)
            self._gains = torch.cat(gains) * self._size**0.5

    def __call__(self, x_1D: Tensor, turns: Tensor, cache: KeyValueCache) -> Tensor:
        """`turns` are complex."""
        heads, groups, size = self._heads, self._groups, self._size
        qkv = _normed_product(x_1D, self._qkv).view(-1, size)
        qk = qkv[: heads + groups]
        if self._gains is not None:
            qk.mul_((qk * qk).sum(1, keepdim=True).add_(EPS * size).rsqrt_()).mul_(self._gains)
        qk.view(torch.complex64).mul_(turns)
        keys, values = cache.extend(*qkv[heads:].view(2, 1, groups, 1, size))
        # The query heads of one group take the place of positions.
        attended = F.scaled_dot_product_attention(qkv[:heads].view(1, groups, -1, size), keys, values)
        x_1D = torch.addmm(x_1D, attended.reshape(1, -1), self._out)
        gate, up = _normed_product(x_1D, self._gate_up).chunk(2, dim=1)
        return torch.addmm(x_1D, F.silu(gate).mul_(up), self._down)


class Step:
    def __init__(self, blocks: Any, head_VD: Tensor) -> None:
        self._blocks, self.head_DV = [StepBlock(block) for block in blocks], head_VD.T.contiguous()

    def __call__(self, x_1D: Tensor, turns: Tensor, cache: list[KeyValueCache]) -> Tensor:
        turns = torch.view_as_complex(turns[0])
        for block, own in zip(self._blocks, cache, strict=True):
            x_1D = block(x_1D, turns, own)
        return x_1D
