"""LFM2: short gated convolutions, with attention in some layers."""

from collections.abc import Iterator
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.models.lfm2.modeling_lfm2 import Lfm2MLP

from pipeline.export.architectures.base import Architecture, InOllama, Keys


class Lfm2(Architecture):
    def kv_heads(self, config: Any) -> list[int]:
        """llama.cpp knows a convolution by its having none."""
        return [config.num_key_value_heads if kind == "full_attention" else 0 for kind in config.layer_types]

    def mlp_width(self, config: Any) -> int:
        """`intermediate_size` is scaled and rounded."""
        with torch.device("meta"):
            return int(Lfm2MLP(config).w1.out_features)

    def obstacles(self, config: Any) -> Iterator[str]:
        yield from super().obstacles(config)
        if config.conv_L_cache < 2:
            yield f"conv_L_cache: {config.conv_L_cache}"

    def fields(self, config: Any) -> dict[str, Any]:
        return super().fields(config) | {Keys.ShortConv.L_CACHE: config.conv_L_cache}

    def converted(self, config: Any, name: str, tensor: Tensor) -> Tensor:
        return tensor.flatten(1) if name.endswith(".conv.conv.weight") else tensor


LFM2 = Lfm2(gguf.MODEL_ARCH.LFM2, norm_eps="norm_eps", any_head_dim=False, ollama=InOllama(old_pattern="llama-bpe"))
