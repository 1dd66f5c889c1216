"""Settings of the dense decoder."""

from collections.abc import Collection
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from pipeline.config.base import BadKeyError
from pipeline.config.model import ModelSettings


class DecoderSettings(ModelSettings):
    """What the families that are built on the dense decoder's network share."""

    backends = ("torch", "mezo", "jax")
    exports = ("gguf",)
    can_shard = stock = native_step = takes_dropout = True
    default_shape = {"layers": 4, "width": 256}
    presets = {
        "micro": {"layers": 2, "width": 64},
        "tiny": {"layers": 3, "width": 128},
        "small": default_shape,
        "medium": {"layers": 6, "width": 384},
        "30m": {"layers": 8, "width": 512},
        "103m": {
            "layers": 12,
            "width": 768,
            "intermediate_size": 2048,
            "tie_embeddings": True,
            "sections": {"tokenizer": {"vocab_size": 24_000}, "pretrain": {"seq_len": 1024, "grad_accum": 8}},
        },
    }

    heads: PositiveInt
    """Query heads. By default one per 64 of `width`, and at least 2."""
    kv_heads: PositiveInt
    """Key and value heads. By default `heads`."""
    head_dim: PositiveInt
    """The size of a head. By default `width` / `heads`."""
    intermediate_size: PositiveInt
    """The SwiGLU's hidden size. By default 3 × `width`."""
    tie_embeddings: bool = False
    """Share one matrix between the embedding and the output head."""
    rope_base: PositiveFloat = 10_000.0
    """The base of the rotary position angles."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on each block's two outputs, in every stage."""

    @classmethod
    def derive(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = super().derive(values)
        try:
            width = int(values["width"])
            heads = int(values["heads"])
            head_dim = width // heads
        except (KeyError, TypeError, ValueError, ZeroDivisionError):
            return values  # Field validation names the bad key.
        if width % heads and "head_dim" not in values:
            raise BadKeyError("heads", f"{heads} heads don't divide width {width}. Change one, or set head_dim.")
        return {"heads": heads, "kv_heads": heads, "head_dim": head_dim, "intermediate_size": 3 * width} | values

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.heads % self.kv_heads:
            raise BadKeyError("kv_heads", f"{self.kv_heads} must divide heads ({self.heads})")
        if self.head_dim % 2:
            raise BadKeyError("head_dim", f"rotary positions need an even head size, found {self.head_dim}")
        return self

    @classmethod
    def sizes_itself(cls, given: Collection[str]) -> bool:
        return {"size", "layers", "width", "heads", "kv_heads", "head_dim", "intermediate_size"}.isdisjoint(given)

    @property
    def has_own_head(self) -> bool:
        return not self.tie_embeddings

    @property
    def has_qk_norm(self) -> bool:
        return True

    @property
    def attention_count(self) -> int:
        """The layers that have attention."""
        return self.layers

    def _block_matrices(self) -> int:
        attention = 2 * self.width * self.head_dim * (self.heads + self.kv_heads)
        return self.attention_count * attention + self.layers * 3 * self.width * self.intermediate_size

    def parameters(self, vocab_size: int) -> int:
        norm_weights = self.width + 2 * (
            self.layers * self.width + self.attention_count * self.head_dim * self.has_qk_norm
        )
        return self._block_matrices() + norm_weights + vocab_size * self.width * (1 if self.tie_embeddings else 2)

    def flops_per_token(self, vocab_size: int, seq_len: int) -> float:
        matrices = self._block_matrices() + vocab_size * self.width
        return 6.0 * matrices + 12.0 * self.attention_count * self.heads * self.head_dim * seq_len


class DenseSettings(DecoderSettings):
    """The dense decoder, saved as stock Qwen3 or stock Llama."""

    module = "pipeline.models.dense.network"
    linear_layers = (
        *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
        *("embed_tokens", "lm_head"),
    )

    arch: Literal["qwen3", "llama"] = "qwen3"
    """Qwen3 normalises each head's queries and keys; Llama doesn't."""

    @model_validator(mode="after")
    def _is_stock(self) -> Self:
        if self.arch == "llama" and self.width % self.heads:
            raise BadKeyError("heads", f"stock Llama needs heads ({self.heads}) to divide width ({self.width})")
        return self

    @classmethod
    def ladder(cls, seq_len: int) -> list[dict[str, Any]]:
        # The smallest models learn faster with few and small heads, a narrow MLP and quick rotations.
        # At width 96, two heads beat three by 0.007 bits per byte. A tied head cost 0.07 at width 128,
        # and 0.02 nats per character on little text.
        small = [(2, 64, 2), (2, 80, 2), (2, 96, 2), (2, 128, 4), (3, 128, 4), (3, 160, 5), (3, 192, 6)]
        large = [(4, 256), (5, 320), (6, 384), (8, 512), (10, 640), (12, 768), (16, 1024), (20, 1280)]
        return [
            {"layers": layers, "width": width, "head_dim": 32, "heads": heads, "intermediate_size": 2 * width}
            | {"rope_base": max(300, seq_len)}
            for layers, width, heads in small
        ] + [{"layers": layers, "width": width} for layers, width in large]

    @property
    def has_qk_norm(self) -> bool:
        return self.arch == "qwen3"
