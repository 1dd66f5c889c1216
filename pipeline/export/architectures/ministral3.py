"""Ministral 3: Llama with YaRN, whose queries grow with their position as in Llama 4."""

from typing import Any

import gguf

from pipeline.export.architectures.base import Architecture, Keys, OllamaQuirks


class Ministral3(Architecture):
    def fields(self, config: Any) -> dict[str, Any]:
        """Ollama before 0.30 reads the keys that are spelled out here."""
        rope = config.rope_parameters
        fields = super().fields(config) | {
            Keys.Rope.SCALING_ORIG_CTX_LEN: rope["original_max_position_embeddings"],
            Keys.Attention.TEMPERATURE_SCALE: float(rope["llama_4_scaling_beta"]),
            "{arch}.rope.scaling_beta": float(rope["llama_4_scaling_beta"]),
        }
        if rope.get("mscale"):
            fields |= {
                Keys.Rope.SCALING_YARN_LOG_MUL: float(rope["mscale_all_dim"]),
                "{arch}.rope.scaling.mscale": float(rope["mscale"]),
                "{arch}.rope.scaling.mscale_all_dim": float(rope["mscale_all_dim"]),
            }
        return fields


MINISTRAL3 = Ministral3(
    gguf.MODEL_ARCH.MISTRAL3,
    yarn_mscales=((None, None), (1, 1)),
    interleaved_rope=True,
    ollama=OllamaQuirks(old_pattern="tekken"),
)
