"""Decodes one token with the dense decoder on a CPU, where the time goes to reading weights and to PyTorch's overhead.

It keeps a second copy of the weights, laid out for that: norm weights are folded into the matrices, matrices with the
same input are fused, and all are transposed, which makes a matrix-vector product nearly twice as fast.

This is a second implementation of `DecoderBlock`, which an edit to the first would leave out of date. So it is compared
with the model's own forward pass whenever it is built, and is used only if the two agree.
"""

import copy
import logging
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from pipeline.models.attention import KeyValueCache
from pipeline.models.norms import EPS, RMSNorm

log = logging.getLogger(__name__)

# A check late in a long context also finds a change of the mask or of the positions.
CHECKED_CONTEXTS = (3, 1024)


def _fused_weight(norm: RMSNorm | None, *layers: Any) -> Tensor:
    weight = torch.cat([layer.weight for layer in layers])
    return (weight * norm.weight if norm else weight).T.contiguous()


def _normed_product(x_1D: Tensor, weight: Tensor) -> Tensor:
    scale = (float(torch.linalg.vector_norm(x_1D)) ** 2 / x_1D.shape[1] + EPS) ** -0.5
    return torch.addmm(weight[0], x_1D, weight, beta=0, alpha=scale)


class FastDecodeBlock:
    def __init__(self, block: Any) -> None:
        attention = block.self_attn
        mlp = block.mlp
        self._head_dim = attention.head_dim
        self._heads, self._kv_heads = (
            len(layer.weight) // self._head_dim for layer in (attention.q_proj, attention.k_proj)
        )
        self._qkv = _fused_weight(block.input_layernorm, attention.q_proj, attention.k_proj, attention.v_proj)
        self._gate_up = _fused_weight(block.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
        self._out = _fused_weight(None, attention.o_proj)
        self._down = _fused_weight(None, mlp.down_proj)
        self._qk_norm_weights = None
        if isinstance(attention.q_norm, RMSNorm):
            weights = (
                attention.q_norm.weight.expand(self._heads, -1),
                attention.k_norm.weight.expand(self._kv_heads, -1),
            )
            self._qk_norm_weights = torch.cat(weights) * self._head_dim**0.5

    def __call__(self, x_1D: Tensor, cos_sin: Tensor, cache: KeyValueCache) -> Tensor:
        """`cos_sin` has the position's RoPE rotations as complex numbers."""
        heads = self._heads
        kv_heads = self._kv_heads
        size = self._head_dim
        qkv = _normed_product(x_1D, self._qkv).view(-1, size)
        qk = qkv[: heads + kv_heads]
        if self._qk_norm_weights is not None:
            qk.mul_((qk * qk).sum(1, keepdim=True).add_(EPS * size).rsqrt_()).mul_(self._qk_norm_weights)
        qk.view(torch.complex64).mul_(cos_sin)
        keys, values = cache.extend(*qkv[heads:].view(2, 1, kv_heads, 1, size))
        # The query heads of one KV head are treated as positions.
        attended = F.scaled_dot_product_attention(qkv[:heads].view(1, kv_heads, -1, size), keys, values)
        x_1D = torch.addmm(x_1D, attended.reshape(1, -1), self._out)
        gate, up = _normed_product(x_1D, self._gate_up).chunk(2, dim=1)
        return torch.addmm(x_1D, F.silu(gate).mul_(up), self._down)


def _checksum(model: Any) -> int:
    """A hash of the weights' bytes. Fused optimisers and native code change weights without raising their version.

    It reads each weight once, so it costs about as much as decoding one token.
    """
    digest = xxhash.xxh3_64()
    for weight in model.parameters():
        digest.update(weight.detach().contiguous().view(torch.uint8).numpy())
    return digest.intdigest()


def _random_cache(model: Any, length: int, generator: torch.Generator) -> list[KeyValueCache]:
    keys_and_values = torch.randn(2, 1, model.settings.kv_heads, length, model.settings.head_dim, generator=generator)
    cache: list[KeyValueCache] = model.new_cache()
    for layer in cache:
        layer.extend(*keys_and_values)
    return cache


class FastDecoder:
    def __init__(self, model: Any) -> None:
        self._checksum = _checksum(model)
        self.head_DV = model.head_VD.T.contiguous()
        try:
            self._blocks = [FastDecodeBlock(block) for block in model.blocks]
            self.is_verified = all(self._matches_model(model, context) for context in CHECKED_CONTEXTS)
        except (AttributeError, RuntimeError, TypeError):  # The block has other parts or shapes now.
            self.is_verified = False
        if not self.is_verified:
            self._blocks = []
            log.info("the fast decoding step no longer matches the dense block, so decoding runs the block itself")

    @staticmethod
    def supports(model: Any) -> bool:
        weight = model.head_VD
        return bool(weight.is_cpu and weight.dtype == torch.float32 and not (model.training or weight.is_inference()))

    def is_up_to_date(self, model: Any) -> bool:
        return self._checksum == _checksum(model)

    @torch.no_grad()
    def _matches_model(self, model: Any, context: int) -> bool:
        generator = torch.Generator().manual_seed(context)
        cache = _random_cache(model, min(context, model.settings.max_seq_len - 1), generator)
        token_11 = torch.randint(len(model.head_VD), (1, 1), generator=generator)
        expected = model.logits(token_11, cache=copy.deepcopy(cache))
        found = self.state(model, token_11, cache) @ self.head_DV
        return bool((found - expected).abs().max() <= 1e-4 * expected.abs().max())

    def state(self, model: Any, token_11: Tensor, cache: list[KeyValueCache]) -> Tensor:
        cos_sin = torch.view_as_complex(model.rotary(cache[0].length, 1)[0])
        x_1D = model.embed_tokens(token_11[0])
        for block, layer_cache in zip(self._blocks, cache, strict=True):
            x_1D = block(x_1D, cos_sin, layer_cache)
        return model.norm(x_1D)[None]
