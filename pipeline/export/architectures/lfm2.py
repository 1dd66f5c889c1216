"""LFM2: short gated convolutions, with attention in some layers."""

from collections.abc import Iterator
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.models.lfm2.modeling_lfm2 import Lfm2MLP

from pipeline.export.architectures.base import Architecture, Keys, OllamaQuirks


class Lfm2(Architecture):
    def kv_heads(self, config: Any) -> list[int]:
        """llama.cpp recognises a convolution layer by its 0 KV heads."""
        return [config.num_key_value_heads if kind == "full_attention" else 0 for kind in config.layer_types]

    def mlp_width(self, config: Any) -> int:
        """LFM2 scales and rounds `intermediate_size`, so the width is read from a real layer."""
        with torch.device("meta"):
            return int(Lfm2MLP(config).w1.out_features)

    def unsupported_features(self, config: Any) -> Iterator[str]:
        yield from super().unsupported_features(config)
        if config.conv_L_cache < 2:
            yield f"conv_L_cache: {config.conv_L_cache}"

    def fields(self, config: Any) -> dict[str, Any]:
        return super().fields(config) | {Keys.ShortConv.L_CACHE: config.conv_L_cache}

    def converted(self, config: Any, name: str, tensor: Tensor) -> Tensor:
        return tensor.flatten(1) if name.endswith(".conv.conv.weight") else tensor


LFM2 = Lfm2(gguf.MODEL_ARCH.LFM2, norm_eps="norm_eps", any_head_dim=False, ollama=OllamaQuirks(old_pattern="llama-bpe"))
