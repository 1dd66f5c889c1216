"""How llama.cpp implements an architecture. Most differ only in the fields of `Architecture`; a few override methods.

Each method takes the `transformers` config of the text model.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import gguf
from torch import Tensor

from pipeline.models.attention import reorder_rope_pairs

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
    """The prompt that it writes for one question, with `{}` in place of the question."""
    parser: str
    """The name of Ollama's parser for the tool calls in an answer."""


@dataclass(frozen=True)
class OllamaQuirks:
    """What Ollama does to every model of an architecture, whatever its files say."""

    old_pattern: str | None = None
    """The pre-tokenizer pattern that Ollama before 0.30 always uses."""
    renderers: tuple[OllamaRenderer, ...] = ()
    """If there are any, Ollama ignores the TEMPLATE, and one of these has to render the chats."""


@dataclass(frozen=True)
class Architecture:
    gguf_arch: Any
    """llama.cpp's architecture, a member of `gguf.MODEL_ARCH`."""
    ropes: tuple[str, ...] = ROPES
    """The values of `rope_type` that llama.cpp supports for it."""
    yarn_mscales: tuple[tuple[float | None, float | None], ...] = ((None, None),)
    """The supported pairs of YaRN's `mscale` and `mscale_all_dim`."""
    activations: tuple[str, ...] = ("silu",)
    interleaved_rope: bool = False
    """Whether llama.cpp's RoPE pairs a head's dimensions as (2i, 2i + 1)."""
    partial_rope: bool = False
    rope_period: int | None = None
    """If this is n, every nth layer has no RoPE."""
    window_periods: tuple[int, ...] = ()
    """The supported n for which every nth layer has full attention and the others a window. The default is first."""
    lists_windows: bool = False
    """Whether the file can list which layers have a sliding window, in any pattern."""
    norm_eps: str = "rms_norm_eps"
    """The config key that holds the norms' ε."""
    zero_centered_norms: bool = False
    """Whether `transformers` stores a norm weight w that acts as 1 + w."""
    query_scale: Callable[[Any], float] | None = None
    """The number by whose square root llama.cpp divides the queries, whatever `query_pre_attn_scalar` says."""
    scaled_by: str = "q_proj"
    """The module whose weight is rescaled to make up for that: the last one that the queries are linear in."""
    soft_caps: bool = False
    """Whether llama.cpp always soft-caps the attention scores and the logits."""
    biases: bool = False
    untied_head: bool = True
    """Whether the output head may differ from the embedding."""
    any_head_dim: bool = True
    """Whether `head_dim` may differ from the width divided by the number of heads."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Suffixes of tensor names, and the spelling under which the `gguf` package knows each."""
    pieces: str = "llama"
    """The `tokenizer.ggml.model` that runs its SentencePiece vocabulary."""
    adds_bos: bool = False
    """Whether that tokenizer puts a BOS before every text, whatever the file says."""
    ollama: OllamaQuirks = field(default_factory=OllamaQuirks)

    def head_dim(self, config: Any) -> int:
        """The head size of the layers with full attention."""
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

    def unsupported_features(self, config: Any) -> Iterator[str]:
        """The features of this model that llama.cpp lacks, in words for an error message."""
        activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "silu")
        if activation not in self.activations:
            yield f"the activation {activation}"
        for key in ("attention_bias", "mlp_bias", "conv_bias"):
            if getattr(config, key, None) and not self.biases:
                yield key
        if getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision"):
            yield "use_bidirectional_attention"
        if not self.untied_head and not config.tie_word_embeddings:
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
        """The GGUF metadata of the model's shape. `{arch}` in a key stands for the architecture's name."""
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
        """The tensor that `transformers` calls `name`, as llama.cpp expects it.

        Embeddings are huge, so aren't upcast.
        """
        module = name.split(".")[-2]
        if self.zero_centered_norms and module.endswith("norm"):
            tensor = tensor.float() + 1
        if self.query_scale and module == self.scaled_by:
            tensor = tensor.float() * (self.query_scale(config) / config.query_pre_attn_scalar) ** 0.5
        if self.interleaved_rope and module in ("q_proj", "k_proj"):
            tensor = reorder_rope_pairs(tensor, self.head_dim(config), interleaved=True)
        return tensor
