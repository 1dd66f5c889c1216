"""The dense decoder: pre-norm blocks of grouped-query attention with RoPE, and SwiGLU.

  x ← x + Attention(RMSNorm(x))
  x ← x + SwiGLU(RMSNorm(x))

Its modules have the names of Qwen3 and Llama in `transformers`, and it is saved as one of them. On a CPU, fused
projections, explicit attention and oneDNN's products are no faster than the separate projections, SDPA and MKL here.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.models.attention import (
    KeyValueCache,
    Mask,
    RotaryEmbedding,
    apply_rope,
    attend,
    positions_and_mask,
    reorder_rope_pairs,
)
from pipeline.models.base import PLAIN, ForwardOptions, LanguageModel, Losses, Role, tied_std
from pipeline.models.dense.settings import DecoderSettings
from pipeline.models.native.network import Head, Network
from pipeline.models.native.operations import Sequential
from pipeline.models.native.stored import Stored, Table
from pipeline.models.native.walking import Walker
from pipeline.models.norms import EPS, RMSNorm
from pipeline.tokenization.base import Tokenizer


def stock_config(settings: DecoderSettings, vocab_size: int) -> dict[str, Any]:
    """The `config.json` with which `transformers` loads the model as Qwen3 or Llama."""
    return {
        "architectures": [f"{settings.arch.capitalize()}ForCausalLM"],
        "model_type": settings.arch,
        "vocab_size": vocab_size,
        "hidden_size": settings.width,
        "intermediate_size": settings.intermediate_size,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": settings.kv_heads,
        "head_dim": settings.head_dim,
        "hidden_act": "silu",
        "max_position_embeddings": settings.max_seq_len,
        "rms_norm_eps": EPS,
        "rope_theta": settings.rope_base,
        "tie_word_embeddings": settings.tie_embeddings,
        "attention_bias": False,
    }


def linear(inputs: int, outputs: int, *, zero: bool = False) -> nn.Linear:
    """Projections back into the residual stream start at zero, so each block starts as the identity."""
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=0.0 if zero else 0.5 * inputs**-0.5)
    return layer


class Attention(nn.Module):
    """Grouped-query attention (Ainslie et al., 2023) with RoPE. Qwen3 adds QK-norm: an RMSNorm on each head."""

    def __init__(self, settings: DecoderSettings) -> None:
        super().__init__()
        width = settings.width
        size = settings.head_dim
        self.head_dim = size
        self.q_proj = linear(width, settings.heads * size)
        self.k_proj = linear(width, settings.kv_heads * size)
        self.v_proj = linear(width, settings.kv_heads * size)
        self.o_proj = linear(settings.heads * size, width, zero=True)
        self.q_norm, self.k_norm = (RMSNorm(size) if settings.has_qk_norm else nn.Identity() for _ in "qk")

    def forward(self, x_BTD: Tensor, norm: RMSNorm, cos_sin: Tensor, mask: Mask, cache: KeyValueCache | None) -> Tensor:
        projected = norm.project(x_BTD, (self.q_proj, self.k_proj, self.v_proj))
        q, k, v = (tensor.unflatten(-1, (-1, self.head_dim)) for tensor in projected)
        q = apply_rope(self.q_norm(q), cos_sin)
        k = apply_rope(self.k_norm(k), cos_sin)
        return self.o_proj(attend(q, k, v, mask, cache).flatten(2))


class SwiGLU(nn.Module):
    """The gated MLP of Shazeer (2020): down(SiLU(gate(x)) ⊙ up(x))."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_proj = linear(width, hidden)
        self.up_proj = linear(width, hidden)
        self.down_proj = linear(hidden, width, zero=True)

    def forward(self, x_BTD: Tensor, norm: RMSNorm) -> Tensor:
        gate, up = norm.project(x_BTD, (self.gate_proj, self.up_proj))
        return self.down_proj(F.silu(gate) * up)


class DecoderBlock(nn.Module):
    def __init__(self, settings: DecoderSettings, mixer: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(settings.width)
        self.self_attn = mixer
        self.post_attention_layernorm = RMSNorm(settings.width)
        self.mlp = SwiGLU(settings.width, settings.intermediate_size)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, x_BTD: Tensor, cos_sin: Tensor, mask: Mask, cache: KeyValueCache | None) -> Tensor:
        x_BTD = x_BTD + self.dropout(self.self_attn(x_BTD, self.input_layernorm, cos_sin, mask, cache))
        return x_BTD + self.dropout(self.mlp(x_BTD, self.post_attention_layernorm))


class KeyValueCacheModel(LanguageModel):
    """A model whose decoding cache is one `KeyValueCache` for each block."""

    runs_documents_apart = True

    def new_cache(self) -> list[KeyValueCache]:
        return [kind() for kind in self.cache_kinds()]

    def padded_cache(self, padding_B: Tensor) -> list[KeyValueCache]:
        return [kind(padding_B) for kind in self.cache_kinds()]

    def cache_kinds(self) -> list[type[KeyValueCache]]:
        return [KeyValueCache] * len(self.blocks)

    def keep_rows(self, cache: list[KeyValueCache], rows: Tensor) -> None:
        for layer in cache:
            layer.keep(rows)


class DecoderStack(KeyValueCacheModel):
    """The blocks and the final norm, for any family that brings its own embedding and head."""

    def __init__(self, shape: DecoderSettings) -> None:
        super().__init__()
        self.rotary = RotaryEmbedding(shape.head_dim, shape.rope_base, shape.max_seq_len)
        self.blocks = nn.ModuleList(DecoderBlock(shape, self.mixer(shape, index)) for index in range(shape.layers))
        self.norm = RMSNorm(shape.width)

    def mixer(self, shape: DecoderSettings, index: int) -> nn.Module:
        """What mixes the tokens in this block."""
        return Attention(shape)

    def transform(
        self,
        x_BTD: Tensor,
        documents_BT: Tensor | None,
        cache: list[KeyValueCache] | None,
        options: ForwardOptions = PLAIN,
    ) -> Tensor:
        positions = positions_and_mask(
            x_BTD, documents_BT, cache[0] if cache else None, options, self.settings.max_seq_len
        )
        cos_sin = self.rotary.at(positions)
        for index, block in enumerate(self.blocks):
            before_BTD = x_BTD
            x_BTD = options.run_block(block, x_BTD, cos_sin, positions.mask, cache[index] if cache else None)
        if options.early_exits_BT is not None:
            x_BTD = before_BTD.where(options.early_exits_BT[..., None], x_BTD)
        return self.norm(x_BTD)

    def native_stack(self, walker: Walker) -> tuple[Sequential, Callable[[int], Tensor]]:
        """The `body` and the `cos_sin` of a `Network`."""
        blocks = [walker.block(block, is_last=block is self.blocks[-1]) for block in self.blocks]
        cos_sin = self.rotary.cos_sin_TP2.float().contiguous()
        return Sequential([*blocks, walker.norm(self.norm)]), lambda _: cos_sin

    def query_heads(self) -> dict[str, int]:
        queries = {name: weight for name, weight in self.named_parameters() if name.endswith("q_proj.weight")}
        return {name: len(weight) // (2 * self.rotary.cos_sin_TP2.shape[1]) for name, weight in queries.items()}

    def roles(self) -> dict[str, Role]:
        layers = {f"{name}.weight" for name, module in self.named_modules() if isinstance(module, nn.Linear)}
        return {name: Role.HIDDEN if name in layers else Role.GAIN for name, _ in self.named_parameters()}


class Dense(DecoderStack):
    """The token embedding, the decoder stack and the output head."""

    settings: DecoderSettings
    walker: ClassVar[type[Walker]] = Walker

    def __init__(self, settings: DecoderSettings, vocab_size: int) -> None:
        super().__init__(settings)
        self.settings = settings
        self.embed_tokens = nn.Embedding(vocab_size, settings.width)
        self.input_dropout = nn.Dropout(0.0)
        self.lm_head = None if settings.tie_embeddings else nn.Linear(settings.width, vocab_size, bias=False)
        std = settings.embedding_std if self.lm_head else tied_std(0.02, settings.width)
        nn.init.normal_(self.embed_tokens.weight, std=std)
        if self.lm_head:
            nn.init.normal_(self.lm_head.weight, std=0.001)

    @property
    def head_VD(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def forward(
        self, tokens_BT: Tensor, documents_BT: Tensor | None, targets_BT: Tensor, options: ForwardOptions = PLAIN
    ) -> Losses:
        hidden_BTD = self.transform(self.input_dropout(self.embed_tokens(tokens_BT)), documents_BT, None, options)
        return options.head_loss(hidden_BTD, self.head_VD, targets_BT)

    def set_dropout(self, rate: float) -> None:
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = rate

    def logits(self, tokens_BT: Tensor, documents_BT: Tensor | None = None, cache: Any = None) -> Tensor:
        return F.linear(self.transform(self.embed_tokens(tokens_BT), documents_BT, cache), self.head_VD).float()

    def states(self, tokens_BT: Tensor, cache: Any) -> Tensor:
        return self.transform(self.embed_tokens(tokens_BT), None, cache)

    def state_logits(self, states_BD: Tensor) -> Tensor:
        return F.linear(states_BD, self.head_VD)

    def native_network(self) -> Network:
        walker = self.walker(interleaved=True)
        stack, cos_sin = self.native_stack(walker)
        body = Sequential([walker.dropout(self.input_dropout), stack])
        return Network(
            Table(Stored.of(self.embed_tokens.weight)), body, [Head(Table(Stored.of(self.head_VD)))], cos_sin
        )

    def roles(self) -> dict[str, Role]:
        if self.lm_head:
            return super().roles() | {"embed_tokens.weight": Role.EMBEDDING, "lm_head.weight": Role.HEAD}
        return super().roles() | {"embed_tokens.weight": Role.HEAD}

    def _reorder_rope(self, name: str, tensor: Tensor, *, interleaved: bool) -> Tensor:
        rotated = name.split(".")[-2] in ("q_proj", "k_proj", "q_norm", "k_norm")
        return reorder_rope_pairs(tensor, self.settings.head_dim, interleaved=interleaved) if rotated else tensor

    def saved_name(self, name: str) -> str:
        return name if name.startswith("lm_head") else f"model.{name.replace('blocks.', 'layers.')}"

    def export_weights(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            self.saved_name(name): self._reorder_rope(name, tensor, interleaved=False) for name, tensor in state.items()
        }

    def import_weights(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        ours = {self.saved_name(name): name for name in self.state_dict()}
        return {ours[name]: self._reorder_rope(ours[name], tensor, interleaved=True) for name, tensor in saved.items()}

    def saved_config(self) -> dict[str, Any]:
        return stock_config(self.settings, self.embed_tokens.num_embeddings)


def build(settings: DecoderSettings, tokenizer: Tokenizer) -> Dense:
    return Dense(settings, tokenizer.vocab_size)
