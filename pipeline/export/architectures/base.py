"""What an export needs to know of an architecture. Most differ only in the fields, and the others override methods.

Each method takes the config of the text model.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import gguf
from torch import Tensor

from pipeline.models.attention import pair_order

# Dynamic scaling sets in only past the model's context.
ROPES = ("default", "dynamic", "linear", "yarn")
Keys = gguf.Keys


def all_but_every(period: int, layers: int) -> list[bool]:
    return [layer % period != period - 1 for layer in range(layers)]


@dataclass(frozen=True)
class OllamaRenderer:
    """A chat layout that is built into Ollama."""

    name: str
    prompt: str
    """What it writes for the question `{}`."""
    parser: str
    """Finds the calls in an answer."""


@dataclass(frozen=True)
class InOllama:
    """What Ollama does to every model of an architecture, whatever its files say."""

    old_pattern: str | None = None
    """Before 0.30, it splits text by this pattern."""
    renderers: tuple[OllamaRenderer, ...] = ()
    """It ignores the TEMPLATE, so one of these has to write the chats."""


@dataclass(frozen=True)
class Architecture:
    theirs: Any
    """llama.cpp's."""
    ropes: tuple[str, ...] = ROPES
    """The kinds of RoPE that it has."""
    yarn_mscales: tuple[tuple[float | None, float | None], ...] = ((None, None),)
    """The pairs of `mscale` and `mscale_all_dim` that it has."""
    activations: tuple[str, ...] = ("silu",)
    rotates_neighbours: bool = False
    """RoPE pairs a head's dimensions as (2i, 2i + 1)."""
    partial_rope: bool = False
    rope_period: int | None = None
    """Every so many layers, one has no RoPE."""
    window_periods: tuple[int, ...] = ()
    """Every so many layers one sees the whole context, and the others a window. The usual one is first."""
    lists_windows: bool = False
    """Any layers can have a window."""
    norm_eps: str = "rms_norm_eps"
    """Its key in the config."""
    centred_norms: bool = False
    """`transformers` stores a norm's gain less one."""
    query_scale: Callable[[Any], float] | None = None
    """The number by whose root it divides the queries, where the config can have another."""
    scaled_by: str = "q_proj"
    """The last weight that the queries are linear in."""
    soft_caps: bool = False
    """It always caps the attention scores and the logits."""
    biases: bool = False
    own_head: bool = True
    """The output matrix can differ from the embeddings."""
    any_head_dim: bool = True
    """Else the heads must fill the width exactly."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """The ends of tensors' names that `gguf` knows in another spelling."""
    pieces: str = "llama"
    """The `tokenizer.ggml.model` that runs its SentencePiece vocabulary."""
    adds_bos: bool = False
    """That tokenizer puts the BOS before every text, whatever the file says."""
    ollama: InOllama = field(default_factory=InOllama)

    def head_dim(self, config: Any) -> int:
        """Of the layers that see the whole context."""
        return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

    def rotated_dim(self, config: Any) -> int:
        share = config.rope_parameters.get("partial_rotary_factor", 1) if self.partial_rope else 1
        return int(self.head_dim(config) * share)

    def kv_heads(self, config: Any) -> int | list[int]:
        """One number, or one for each layer."""
        return int(config.num_key_value_heads)

    def mlp_width(self, config: Any) -> int | list[int]:
        """One number, or one for each layer."""
        return int(config.intermediate_size)

    def obstacles(self, config: Any) -> Iterator[str]:
        """The traits of this model that llama.cpp lacks."""
        activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "silu")
        if activation not in self.activations:
            yield f"the activation {activation}"
        for key in ("attention_bias", "mlp_bias", "conv_bias"):
            if getattr(config, key, None) and not self.biases:
                yield key
        if getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision"):
            yield "use_bidirectional_attention"
        if not self.own_head and not config.tie_word_embeddings:
            yield "tie_word_embeddings: false"
        if not self.any_head_dim and self.head_dim(config) * config.num_attention_heads != config.hidden_size:
            yield f"head_dim: {self.head_dim(config)}"
        if self.soft_caps and not (config.attn_logit_softcapping and config.final_logit_softcapping):
            yield "no attn_logit_softcapping or final_logit_softcapping"
        if self.rope_period:
            has_rope = [bool(value) for value in config.no_rope_layers[: config.num_hidden_layers]]
            if has_rope != all_but_every(self.rope_period, config.num_hidden_layers):
                yield f"no_rope_layers other than every {self.rope_period}th"

    def fields(self, config: Any) -> dict[str, Any]:
        """The shape. Keys have `{arch}` for the architecture's name."""
        fields: dict[str, Any] = {
            Keys.LLM.VOCAB_SIZE: config.vocab_size,
            Keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
            Keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
            Keys.LLM.FEED_FORWARD_LENGTH: self.mlp_width(config),
            Keys.Attention.HEAD_COUNT: config.num_attention_heads,
            Keys.Attention.HEAD_COUNT_KV: self.kv_heads(config),
            Keys.Attention.KEY_LENGTH: self.head_dim(config),
            Keys.Attention.VALUE_LENGTH: self.head_dim(config),
            Keys.Attention.LAYERNORM_RMS_EPS: float(getattr(config, self.norm_eps)),
        }
        if self.soft_caps:
            fields[Keys.LLM.ATTN_LOGIT_SOFTCAPPING] = float(config.attn_logit_softcapping)
        if cap := getattr(config, "final_logit_softcapping", None):
            fields[Keys.LLM.FINAL_LOGIT_SOFTCAPPING] = float(cap)
        return fields

    def converted(self, config: Any, name: str, tensor: Tensor) -> Tensor:
        """`name` is the tensor's in `transformers`. Embeddings can be huge, so they keep their type."""
        module = name.split(".")[-2]
        if self.centred_norms and module.endswith("norm"):
            tensor = tensor.float() + 1
        if self.query_scale and module == self.scaled_by:
            tensor = tensor.float() * (self.query_scale(config) / config.query_pre_attn_scalar) ** 0.5
        if self.rotates_neighbours and module in ("q_proj", "k_proj"):
            tensor = pair_order(tensor, self.head_dim(config), neighbours=True)
        return tensor
