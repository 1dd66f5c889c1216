"""The architectures that can be exported."""

from collections.abc import Callable
from typing import Any

import gguf

from pipeline.export.architectures.base import ROPES, Architecture, OllamaQuirks
from pipeline.export.architectures.gemma4 import GEMMA4
from pipeline.export.architectures.lfm2 import LFM2
from pipeline.export.architectures.ministral3 import MINISTRAL3
from pipeline.export.architectures.qwen3_5 import QWEN3_5

Arch = gguf.MODEL_ARCH


def _by_depth(layers: int) -> Callable[[Any], float]:
    """llama.cpp recognises Gemma's 27B models, which scale their queries differently, by their number of layers."""
    return lambda config: (
        config.hidden_size // config.num_attention_heads if config.num_hidden_layers == layers else config.head_dim
    )


GELU = ("gelu_pytorch_tanh", "gelu")
LLAMA = Architecture(Arch.LLAMA, ropes=(*ROPES, "llama3"), interleaved_rope=True, biases=True)
GEMMA3 = Architecture(
    Arch.GEMMA3,
    activations=GELU,
    window_periods=(6, 2, 3, 4, 5),
    zero_centered_norms=True,
    query_scale=_by_depth(62),
    scaled_by="q_norm",
)
ARCHITECTURES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "ministral3": MINISTRAL3,
    "smollm3": Architecture(Arch.SMOLLM3, interleaved_rope=True, rope_period=4),
    "qwen2": Architecture(Arch.QWEN2, biases=True, any_head_dim=False),
    "qwen3": Architecture(Arch.QWEN3, ollama=OllamaQuirks(old_pattern="qwen2")),
    "qwen3_5_text": QWEN3_5,
    "gemma": Architecture(Arch.GEMMA, activations=GELU, zero_centered_norms=True, untied_head=False),
    "gemma2": Architecture(
        Arch.GEMMA2,
        activations=GELU,
        window_periods=(2,),
        zero_centered_norms=True,
        query_scale=_by_depth(46),
        soft_caps=True,
        untied_head=False,
    ),
    "gemma3_text": GEMMA3,
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4,
    "lfm2": LFM2,
    "phi3": Architecture(Arch.PHI3, ropes=(*ROPES, "longrope"), partial_rope=True, any_head_dim=False),
}
"""Keyed by the `model_type` of the text model."""
MULTIMODAL = ("gemma3", "gemma4", "gemma4_unified", "lfm2_vl", "mistral3", "qwen3_5")
"""The multimodal model types that contain one of those text models. Only the text model is exported."""
