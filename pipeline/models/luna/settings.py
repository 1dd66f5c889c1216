"""Settings of Luna."""

import math
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from pipeline.config.base import BadKeyError
from pipeline.config.model import ModelSettings
from pipeline.config.syllables import FLAGS, SMALL_SIZES, SyllableSettings
from pipeline.models.dense.settings import DenseSettings

FLAG_CLASSES = math.prod(SMALL_SIZES[name] for name in FLAGS)


class LunaSettings(ModelSettings):
    """A syllable model, whose tokens are rows of nine features, on the dense decoder's blocks."""

    module = "pipeline.models.luna.network"
    tokenizers = ("syllable",)
    can_shard = native_step = True
    default_shape = {"layers": 12, "width": 768}
    presets = {
        "micro": {"layers": 2, "width": 64},
        "small": {"layers": 4, "width": 256},
        "base": {
            "layers": 12,
            "width": 768,
            "dropout": 0.1,
            "init_std": 0.02,
            "sections": {
                "pretrain": {
                    "optimizer": "adamw",
                    "lr": 6e-4,
                    "schedule": "cosine",
                    "seq_len": 1024,
                    "batch_size": 8,
                    "grad_accum": 2,
                },
                "sft": {"optimizer": "adamw"},
            },
        },
    }

    arch: Literal["luna"] = "luna"
    max_seq_len: PositiveInt = 1024
    """The longest sequence that the model accepts."""
    heads: PositiveInt
    """Attention heads. By default one per 64 of `width`, and at least 2."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the input and on each block's two outputs."""
    rope_base: PositiveFloat = 10_000.0
    """The base of the rotary position angles."""
    init_std: PositiveFloat | None = None
    """Initialise every matrix with this standard deviation, as GPT-2 does. By default, as the dense decoder does."""
    fuse_output_heads: bool = True
    """One matrix for the heads of syllable, onset, nucleus, coda and kind, instead of five."""

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.width % 4 or self.width % (2 * self.heads):
            raise BadKeyError("width", f"must be a multiple of 4 and of twice the heads ({self.heads})")
        return self

    @classmethod
    def ladder(cls, seq_len: int) -> list[dict[str, Any]]:
        small = [(2, 64), (2, 96), (2, 128), (3, 128), (3, 192)]
        large = [(4, 256), (6, 384), (8, 512), (12, 768)]
        return [
            {"layers": layers, "width": width, "heads": width // 32, "rope_base": max(300, seq_len)}
            for layers, width in small
        ] + [{"layers": layers, "width": width} for layers, width in large]

    @property
    def block_parameters(self) -> int:
        return self.trunk.block_parameters

    @property
    def trunk(self) -> DenseSettings:
        shared = self.dump(only={"layers", "width", "heads", "dropout", "rope_base", "max_seq_len"})
        return DenseSettings(**shared, intermediate_size=32 * round(self.width / 12))

    @property
    def embedding_std(self) -> float:
        return self.init_std or super().embedding_std

    @property
    def has_own_head(self) -> bool:
        return False

    def _own_matrices(self) -> int:
        """The sound path, the gate, the heads besides the syllable's, and the head of the flags."""
        width = self.width
        parts = sum(SyllableSettings.part_sizes)
        return width * (3 * width // 4 + 2 * width + parts + SMALL_SIZES["kind"] + 2 * width + FLAG_CLASSES)

    def parameters(self, vocab_size: int) -> int:
        embeddings = self.width // 4 * sum(SyllableSettings.part_sizes) + self.width * sum(SMALL_SIZES.values())
        return self.trunk.parameters(vocab_size) + self._own_matrices() + embeddings

    def flops_per_token(self, vocab_size: int, seq_len: int) -> float:
        return self.trunk.flops_per_token(vocab_size, seq_len) + 6.0 * self._own_matrices()
