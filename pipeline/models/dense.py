"""The dense decoder: pre-norm blocks of grouped-query attention with RoPE, and SwiGLU.

Its modules carry the names of stock Qwen3 and Llama, so the saved weights need no conversion.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config.models import DenseSettings
from pipeline.models.attention import KeyValueCache, Rotary, rotate, visibility
from pipeline.models.base import LanguageModel, Losses, Role
from pipeline.models.loss import head_loss
from pipeline.tokenization.base import Tokenizer

NORM_EPS = 1e-6
Angles = tuple[Tensor, Tensor]


def _linear(inputs: int, outputs: int, *, zero: bool = False) -> nn.Linear:
    """Projections back into the residual stream start at zero, so each block starts as the identity."""
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=0.0 if zero else 0.5 * inputs**-0.5)
    return layer


class Attention(nn.Module):
    def __init__(self, settings: DenseSettings) -> None:
        super().__init__()
        width, size = settings.width, settings.head_dim
        self.head_dim, self.grouped = size, settings.kv_heads < settings.heads
        self.q_proj = _linear(width, settings.heads * size)
        self.k_proj = _linear(width, settings.kv_heads * size)
        self.v_proj = _linear(width, settings.kv_heads * size)
        self.o_proj = _linear(settings.heads * size, width, zero=True)
        self.q_norm, self.k_norm = (
            nn.RMSNorm(size, NORM_EPS) if settings.arch == "qwen3" else nn.Identity() for _ in "qk"
        )

    def forward(self, x_BTD: Tensor, angles: Angles, mask: Tensor | None, cache: KeyValueCache | None) -> Tensor:
        q, k, v = (layer(x_BTD).unflatten(-1, (-1, self.head_dim)) for layer in (self.q_proj, self.k_proj, self.v_proj))
        q, k = rotate(self.q_norm(q.to(x_BTD.dtype)), angles), rotate(self.k_norm(k.to(x_BTD.dtype)), angles)
        q, k, v = (tensor.to(v.dtype).transpose(1, 2) for tensor in (q, k, v))
        if cache:
            k, v = cache.extend(k, v)
        causal = mask is None and q.shape[2] > 1
        y_BHTE = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=self.grouped)
        return self.o_proj(y_BHTE.transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = _linear(width, hidden), _linear(width, hidden)
        self.down_proj = _linear(hidden, width, zero=True)

    def forward(self, x_BTD: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x_BTD)) * self.up_proj(x_BTD))


class Block(nn.Module):
    def __init__(self, settings: DenseSettings) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(settings.width, NORM_EPS)
        self.self_attn = Attention(settings)
        self.post_attention_layernorm = nn.RMSNorm(settings.width, NORM_EPS)
        self.mlp = SwiGLU(settings.width, settings.intermediate_size)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, x_BTD: Tensor, angles: Angles, mask: Tensor | None, cache: KeyValueCache | None) -> Tensor:
        x_BTD = x_BTD + self.dropout(self.self_attn(self.input_layernorm(x_BTD), angles, mask, cache))
        return x_BTD + self.dropout(self.mlp(self.post_attention_layernorm(x_BTD)))


class Trunk(LanguageModel):
    """The blocks and the final norm, for any family that brings its own embedding and head."""

    def __init__(self, shape: DenseSettings) -> None:
        super().__init__()
        self.rotary = Rotary(shape.head_dim, shape.rope_base, shape.max_seq_len)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, NORM_EPS)

    def new_cache(self) -> list[KeyValueCache]:
        return [KeyValueCache() for _ in self.blocks]

    def transform(self, x_BTD: Tensor, documents_BT: Tensor | None, cache: list[KeyValueCache] | None) -> Tensor:
        length, start = x_BTD.shape[1], cache[0].length if cache else 0
        angles = self.rotary(start, length)
        plain = documents_BT is None and (start == 0 or length == 1)  # The kernels without a mask are the fast ones.
        mask = None if plain else visibility(length, start, documents_BT, x_BTD.device)
        for index, block in enumerate(self.blocks):
            x_BTD = self.run_block(block, x_BTD, angles, mask, cache[index] if cache else None)
        return self.norm(x_BTD)

    def roles(self) -> dict[str, Role]:
        return {name: Role.HIDDEN if weight.ndim == 2 else Role.GAIN for name, weight in self.named_parameters()}


class Dense(Trunk):
    settings: DenseSettings

    def __init__(self, settings: DenseSettings, vocab_size: int) -> None:
        super().__init__(settings)
        self.settings = settings
        self.embed_tokens = nn.Embedding(vocab_size, settings.width)
        self.lm_head = None if settings.tie_embeddings else nn.Linear(settings.width, vocab_size, bias=False)
        nn.init.normal_(self.embed_tokens.weight, std=0.8 if self.lm_head else 0.02)
        if self.lm_head:
            nn.init.normal_(self.lm_head.weight, std=0.001)

    @property
    def head_VD(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def forward(self, tokens_BT: Tensor, documents_BT: Tensor | None, targets_BT: Tensor) -> Losses:
        return head_loss(self.transform(self.embed_tokens(tokens_BT), documents_BT, None), self.head_VD, targets_BT)

    def logits(self, tokens_BT: Tensor, documents_BT: Tensor | None = None, cache: Any = None) -> Tensor:
        return F.linear(self.transform(self.embed_tokens(tokens_BT), documents_BT, cache), self.head_VD).float()

    def roles(self) -> dict[str, Role]:
        if self.lm_head:
            return super().roles() | {"embed_tokens.weight": Role.EMBEDDING, "lm_head.weight": Role.HEAD}
        return super().roles() | {"embed_tokens.weight": Role.HEAD}

    def saved_name(self, name: str) -> str:
        return name if name.startswith("lm_head") else f"model.{name.replace('blocks.', 'layers.')}"

    def saved_config(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "architectures": [f"{settings.arch.capitalize()}ForCausalLM"],
            "model_type": settings.arch,
            "vocab_size": self.embed_tokens.num_embeddings,
            "hidden_size": settings.width,
            "intermediate_size": settings.intermediate_size,
            "num_hidden_layers": settings.layers,
            "num_attention_heads": settings.heads,
            "num_key_value_heads": settings.kv_heads,
            "head_dim": settings.head_dim,
            "hidden_act": "silu",
            "max_position_embeddings": settings.max_seq_len,
            "rms_norm_eps": NORM_EPS,
            "rope_theta": settings.rope_base,
            "tie_word_embeddings": settings.tie_embeddings,
            "attention_bias": False,
            "dtype": "float32",
        }


def build(settings: DenseSettings, tokenizer: Tokenizer) -> Dense:
    return Dense(settings, tokenizer.vocab_size)
