"""The architectures of `transformers` that llama.cpp runs, and how it differs from each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gguf

Arch = gguf.MODEL_ARCH


@dataclass(frozen=True)
class Architecture:
    theirs: Any
    """llama.cpp's."""
    ropes: tuple[str, ...] = ()
    """The kinds of RoPE that it has beyond those of all architectures."""
    activations: tuple[str, ...] = ("silu",)
    rotates_neighbours: bool = False
    """RoPE pairs a head's dimensions as (2i, 2i + 1)."""
    partial_rope: bool = False
    rope_period: int | None = None
    """Every so many layers, one has no RoPE."""
    window_periods: tuple[int, ...] = ()
    """Every so many layers one sees the whole context, and the others a window. The usual one is first."""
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


def _by_depth(layers: int) -> Callable[[Any], float]:
    """llama.cpp tells Gemma's 27B models, which scale otherwise, by their number of layers."""
    return lambda config: (
        config.hidden_size // config.num_attention_heads if config.num_hidden_layers == layers else config.head_dim
    )


GELU = ("gelu_pytorch_tanh", "gelu")
LLAMA = Architecture(Arch.LLAMA, ropes=("llama3",), rotates_neighbours=True, biases=True)
GEMMA3 = Architecture(
    Arch.GEMMA3,
    activations=GELU,
    window_periods=(6, 2, 3, 4, 5),
    centred_norms=True,
    query_scale=_by_depth(62),
    scaled_by="q_norm",
)
ARCHITECTURES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "smollm3": Architecture(Arch.SMOLLM3, rotates_neighbours=True, rope_period=4),
    "qwen2": Architecture(Arch.QWEN2, biases=True, any_head_dim=False),
    "qwen3": Architecture(Arch.QWEN3),
    "gemma": Architecture(Arch.GEMMA, activations=GELU, centred_norms=True, own_head=False),
    "gemma2": Architecture(
        Arch.GEMMA2,
        activations=GELU,
        window_periods=(2,),
        centred_norms=True,
        query_scale=_by_depth(46),
        soft_caps=True,
        own_head=False,
    ),
    "gemma3_text": GEMMA3,
    "gemma3": GEMMA3,
    "phi3": Architecture(Arch.PHI3, ropes=("longrope",), partial_rope=True, any_head_dim=False),
}
"""By `model_type`."""
