"""Settings of Moth."""

import itertools
import math
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pipeline.config.base import BadKeyError
from pipeline.config.model import ModelSettings

_PRETRAIN = {"optimizer": "muon_sinkhorn", "lr": 3e-3, "warmup": 200, "decay_fraction": 0.2}
_SFT = {"optimizer": "muon_sinkhorn", "lr": 3e-4, "warmup": 20, "decay_fraction": 0.25, "epochs": 1}
_FULL_BATCH = {"seq_len": 2048, "batch_size": 8, "grad_accum": 2}


class MothSettings(ModelSettings):
    """Shared global keys and values, a local window in each layer, and hashed n-gram memory (Engram)."""

    module = "pipeline.models.moth.network"
    native_step = True
    default_shape = {"layers": 16, "width": 640}
    presets = {
        "micro": {
            "layers": 2,
            "width": 64,
            "head_dim": 32,
            "kv_group": 2,
            "swa_window": 16,
            "engram_layers": [1],
            "engram_heads": 2,
            "engram_head_dim": 16,
            "engram_rows_per_head": 1000,
        },
        "small": {
            "layers": 4,
            "width": 256,
            "engram_layers": [1],
            "engram_heads": 4,
            "engram_head_dim": 32,
            "engram_rows_per_head": 8192,
        },
        "112m": {
            "layers": 18,
            "width": 768,
            "engram_layers": [1],
            "sections": {
                "tokenizer": {"vocab_size": 32_768},
                "pretrain": _PRETRAIN | _FULL_BATCH,
                "sft": _SFT | _FULL_BATCH,
            },
        },
        "tiny-agent": default_shape | {"engram_boundaries": "rows", "sections": {"pretrain": _PRETRAIN, "sft": _SFT}},
    }

    arch: Literal["moth"] = "moth"
    max_seq_len: PositiveInt = 8192
    """The longest sequence that the model accepts."""
    heads: PositiveInt
    """Query heads. By default one per 64 of `width`, and at least 2."""
    head_dim: PositiveInt = 64
    """The size of a head."""
    n_kv_heads: PositiveInt = 2
    """Key and value heads, both global and local."""
    kv_group: PositiveInt = 4
    """How many layers share one set of global keys and values."""
    swa_window: PositiveInt = 128
    """The sliding window of the local keys, the current token included."""
    ffn_mult: PositiveFloat = 4.0
    """The MLP's hidden size over `width`, rounded down to a multiple of 64."""
    rope_base: PositiveFloat = 10_000.0
    """The base of the rotary position angles."""
    logit_softcap: PositiveFloat = 15.0
    """Logits are c · tanh(z / c)."""
    engram_layers: tuple[NonNegativeInt, ...] = ()
    """The blocks, from 0, that read an n-gram table. Empty turns Engram off."""
    engram_orders: tuple[PositiveInt, ...] = Field((2, 3), min_length=1)
    """The lengths of the n-grams."""
    engram_heads: PositiveInt = 8
    """Hash functions for each n-gram length."""
    engram_head_dim: PositiveInt = 64
    """The size of a table's row."""
    engram_rows_per_head: PositiveInt = 262_144
    """Each hash gets a prime number of rows above this."""
    engram_boundaries: Literal["documents", "rows"] = "documents"
    """Where n-grams are cut off. Upstream uses `rows`, so its n-grams reach across packed chats."""

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.head_dim % 2:
            raise BadKeyError("head_dim", f"rotary positions need an even head size, found {self.head_dim}")
        if self.heads % self.n_kv_heads:
            raise BadKeyError("n_kv_heads", f"{self.n_kv_heads} must divide heads ({self.heads})")
        if not self.hidden:
            raise BadKeyError("ffn_mult", "times width must be at least 64")
        if any(layer >= self.layers for layer in self.engram_layers):
            raise BadKeyError("engram_layers", f"counts from 0, so each must be below layers ({self.layers})")
        return self

    @classmethod
    def ladder(cls, seq_len: int) -> list[dict[str, Any]]:
        small = [(2, 64, 2), (2, 96, 2), (2, 128, 4), (3, 128, 4), (3, 192, 6)]
        attention = {"head_dim": 32, "n_kv_heads": 1, "swa_window": 16, "rope_base": max(300, seq_len)}
        engram = {"engram_layers": [0], "engram_heads": 1, "engram_head_dim": 48, "engram_rows_per_head": 32_768}
        presets = [shape for shape in super().ladder(seq_len)[1:] if "engram_boundaries" not in shape]
        middle = [cls.presets["small"] | {"layers": layers, "width": width} for layers, width in ((6, 384), (10, 512))]
        return [
            *(
                {"layers": n, "width": width, "heads": heads, "ffn_mult": 3} | attention | engram
                for n, width, heads in small
            ),
            presets[0],
            *middle,
            *presets[1:],
        ]

    def unused(self) -> dict[str, str]:
        if self.engram_layers:
            return {}
        keys = ("engram_orders", "engram_heads", "engram_head_dim", "engram_rows_per_head", "engram_boundaries")
        return dict.fromkeys(keys, "without engram_layers")

    @property
    def has_tables(self) -> bool:
        return bool(self.engram_layers)

    @property
    def hidden(self) -> int:
        return 64 * int(self.ffn_mult * self.width / 64)

    @property
    def slots(self) -> int:
        return len(self.engram_orders) * self.engram_heads

    def table_sizes(self) -> list[int]:
        """The first primes above `engram_rows_per_head`, one per slot."""
        numbers = itertools.count(self.engram_rows_per_head + 1)
        primes = (n for n in numbers if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
        return list(itertools.islice(primes, self.slots))

    def _block_matrices(self) -> int:
        projections = self.layers + math.ceil(self.layers / self.kv_group)
        per_width = 2 * self.head_dim * (self.layers * self.heads + projections * self.n_kv_heads)
        per_width += (
            2 * self.layers * self.hidden + 2 * len(set(self.engram_layers)) * self.slots * self.engram_head_dim
        )
        return self.width * per_width

    @property
    def block_parameters(self) -> int:
        return self._block_matrices()

    def parameters(self, vocab_size: int) -> int:
        tables = len(set(self.engram_layers)) * sum(self.table_sizes()) * self.engram_head_dim
        return self._block_matrices() + tables + 2 * vocab_size * self.width

    def flops_per_token(self, vocab_size: int, seq_len: int) -> float:
        attention = self.layers * self.heads * self.head_dim * (seq_len + min(seq_len, self.swa_window))
        return 6.0 * (self._block_matrices() + vocab_size * self.width) + 12.0 * attention
