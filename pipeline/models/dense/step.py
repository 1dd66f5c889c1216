"""One token through the dense blocks on a CPU, where the time goes to reading the weights and to calls into PyTorch.

The weights are laid out for that once: a norm's gain is folded in, matrices with one input are joined, and all are
transposed, in which form a vector's product reads them nearly twice as fast. It holds a second copy of them.

This is a second spelling of the block, which an edit to the first would leave behind. So a step is tried against the
model's own forward pass whenever it is built, and is used only if the two agree.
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

# A trial late in a long context also finds a change of the mask or of the positions.
TRIAL_CONTEXTS = (3, 1024)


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
        self._out = _joined(None, attention.o_proj)
        self._down = _joined(None, mlp.down_proj)
        self._gains = None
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


def _checksum(model: Any) -> int:
    """Of the weights' bytes, since fused optimisers and native code change them without a trace in the tensor.

    It reads each weight once, as one token does.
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


class Step:
    def __init__(self, model: Any) -> None:
        self._checksum = _checksum(model)
        self.head_DV = model.head_VD.T.contiguous()
        try:
            self._blocks = [StepBlock(block) for block in model.blocks]
            self.agrees = all(self._trial(model, context) for context in TRIAL_CONTEXTS)
        except (AttributeError, RuntimeError, TypeError):  # The block has other parts or shapes now.
            self.agrees = False
        if not self.agrees:
            self._blocks = []
            log.info("the fast decoding step no longer matches the dense block, so decoding runs the block itself")

    @staticmethod
    def suits(model: Any) -> bool:
        weight = model.head_VD
        return bool(weight.is_cpu and weight.dtype == torch.float32 and not (model.training or weight.is_inference()))

    def holds_weights_of(self, model: Any) -> bool:
        return self._checksum == _checksum(model)

    @torch.no_grad()
    def _trial(self, model: Any, context: int) -> bool:
        generator = torch.Generator().manual_seed(context)
        cache = _random_cache(model, min(context, model.settings.max_seq_len - 1), generator)
        token_11 = torch.randint(len(model.head_VD), (1, 1), generator=generator)
        expected = model.logits(token_11, cache=copy.deepcopy(cache))
        found = self.state(model, token_11, cache) @ self.head_DV
        return bool((found - expected).abs().max() <= 1e-4 * expected.abs().max())

    def state(self, model: Any, token_11: Tensor, cache: list[KeyValueCache]) -> Tensor:
        turns = torch.view_as_complex(model.rotary(cache[0].length, 1)[0])
        x_1D = model.embed_tokens(token_11[0])
        for block, own in zip(self._blocks, cache, strict=True):
            x_1D = block(x_1D, turns, own)
        return model.norm(x_1D)[None]
