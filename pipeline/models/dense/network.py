"""The dense decoder: pre-norm blocks of grouped-query attention with RoPE, and SwiGLU.

Its modules carry the names of stock Qwen3 and Llama, and it is saved as one of them. On a CPU, fused projections,
explicit attention and oneDNN's products are no faster than the separate projections, SDPA and MKL used here.
"""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.models.attention import KeyValueCache, Mask, Rotary, attend, locate, pair_order, rotate
from pipeline.models.base import PLAIN, ForwardOptions, LanguageModel, Losses, Role, tied_std
from pipeline.models.dense.settings import DenseSettings
from pipeline.models.dense.step import Step
from pipeline.models.norms import EPS, RMSNorm
from pipeline.tokenization.base import Tokenizer


def _stock_name(name: str) -> str:
    return name if name.startswith("lm_head") else f"model.{name.replace('blocks.', 'layers.')}"


def stock_config(settings: DenseSettings, vocab_size: int) -> dict[str, Any]:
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
    def __init__(self, settings: DenseSettings) -> None:
        super().__init__()
        width, size = settings.width, settings.head_dim
        self.head_dim = size
        self.q_proj = linear(width, settings.heads * size)
        self.k_proj = linear(width, settings.kv_heads * size)
        self.v_proj = linear(width, settings.kv_heads * size)
        self.o_proj = linear(settings.heads * size, width, zero=True)
        self.q_norm, self.k_norm = (RMSNorm(size) if settings.arch == "qwen3" else nn.Identity() for _ in "qk")

    def forward(self, x_BTD: Tensor, norm: RMSNorm, turns: Tensor, mask: Mask, cache: KeyValueCache | None) -> Tensor:
        projected = norm.project(x_BTD, (self.q_proj, self.k_proj, self.v_proj))
        q, k, v = (tensor.unflatten(-1, (-1, self.head_dim)) for tensor in projected)
        q, k = rotate(self.q_norm(q), turns), rotate(self.k_norm(k), turns)
        return self.o_proj(attend(q, k, v, mask, cache).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = linear(width, hidden), linear(width, hidden)
        self.down_proj = linear(hidden, width, zero=True)

    def forward(self, x_BTD: Tensor, norm: RMSNorm) -> Tensor:
        gate, up = norm.project(x_BTD, (self.gate_proj, self.up_proj))
        return self.down_proj(F.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, settings: DenseSettings) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(settings.width)
        self.self_attn = Attention(settings)
        self.post_attention_layernorm = RMSNorm(settings.width)
        self.mlp = SwiGLU(settings.width, settings.intermediate_size)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, x_BTD: Tensor, turns: Tensor, mask: Mask, cache: KeyValueCache | None) -> Tensor:
        x_BTD = x_BTD + self.dropout(self.self_attn(x_BTD, self.input_layernorm, turns, mask, cache))
        return x_BTD + self.dropout(self.mlp(x_BTD, self.post_attention_layernorm))


class Attending(LanguageModel):
    """A model that caches the keys and values of each block, and nothing else."""

    runs_documents_apart = True

    def new_cache(self) -> list[KeyValueCache]:
        return [KeyValueCache() for _ in self.blocks]

    def padded_cache(self, padding_B: Tensor) -> list[KeyValueCache]:
        return [KeyValueCache(padding_B) for _ in self.blocks]

    def keep_rows(self, cache: list[KeyValueCache], rows: Tensor) -> None:
        for layer in cache:
            layer.keep(rows)


class Trunk(Attending):
    """The blocks and the final norm, for any family that brings its own embedding and head."""

    def __init__(self, shape: DenseSettings) -> None:
        super().__init__()
        self.rotary = Rotary(shape.head_dim, shape.rope_base, shape.max_seq_len)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.width)

    def transform(
        self,
        x_BTD: Tensor,
        documents_BT: Tensor | None,
        cache: list[KeyValueCache] | None,
        options: ForwardOptions = PLAIN,
    ) -> Tensor:
        places = locate(x_BTD, documents_BT, cache[0] if cache else None, options, self.settings.max_seq_len)
        turns = self.rotary.at(places)
        for index, block in enumerate(self.blocks):
            x_BTD = options.run_block(block, x_BTD, turns, places.mask, cache[index] if cache else None)
        return self.norm(x_BTD)

    def query_heads(self) -> dict[str, int]:
        queries = {name: weight for name, weight in self.named_parameters() if name.endswith("q_proj.weight")}
        return {name: len(weight) // (2 * self.rotary.turns_TP2.shape[1]) for name, weight in queries.items()}

    def roles(self) -> dict[str, Role]:
        return {name: Role.HIDDEN if weight.ndim == 2 else Role.GAIN for name, weight in self.named_parameters()}


class Dense(Trunk):
    settings: DenseSettings

    def __init__(self, settings: DenseSettings, vocab_size: int) -> None:
        super().__init__(settings)
        self.settings = settings
        self._step: Step | None = None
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

    def _lay_out_weights(self) -> None:
        """For single steps, unless they are as they were for the last prompt."""
        if not Step.suits(self):
            self._step = None
        elif self._step is None or not self._step.holds_weights_of(self):
            self._step = Step(self)

    def prefill(self, prompt_BT: Tensor) -> tuple[Any, Tensor, dict[str, float]]:
        self._lay_out_weights()
        return super().prefill(prompt_BT)

    def padded_cache(self, padding_B: Tensor) -> list[KeyValueCache]:
        self._lay_out_weights()
        return super().padded_cache(padding_B)

    def states(self, tokens_BT: Tensor, cache: Any) -> Tensor:
        if self._step and self._step.agrees and tokens_BT.numel() == 1 and cache[0].padding_B is None:
            return self._step.state(self, tokens_BT, cache)
        return self.transform(self.embed_tokens(tokens_BT), None, cache)

    def state_logits(self, states_BD: Tensor) -> Tensor:
        return states_BD @ (self._step.head_DV if self._step else self.head_VD.T)

    def roles(self) -> dict[str, Role]:
        if self.lm_head:
            return super().roles() | {"embed_tokens.weight": Role.EMBEDDING, "lm_head.weight": Role.HEAD}
        return super().roles() | {"embed_tokens.weight": Role.HEAD}

    def _reordered(self, name: str, tensor: Tensor, *, neighbours: bool) -> Tensor:
        rotated = name.split(".")[-2] in ("q_proj", "k_proj", "q_norm", "k_norm")
        return pair_order(tensor, self.settings.head_dim, neighbours=neighbours) if rotated else tensor

    def export_weights(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {_stock_name(name): self._reordered(name, tensor, neighbours=False) for name, tensor in state.items()}

    def import_weights(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        ours = {_stock_name(name): name for name in self.state_dict()}
        return {ours[name]: self._reordered(name, tensor, neighbours=True) for name, tensor in saved.items()}

    def saved_config(self) -> dict[str, Any]:
        return stock_config(self.settings, self.embed_tokens.num_embeddings)


def build(settings: DenseSettings, tokenizer: Tokenizer) -> Dense:
    return Dense(settings, tokenizer.vocab_size)
