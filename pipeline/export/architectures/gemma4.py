"""Gemma 4: two head sizes, per-layer embeddings, KV sharing between layers, and in one model a mixture of experts."""

from collections.abc import Iterator
from typing import Any

import gguf

from pipeline.export.architectures.base import Architecture, Keys, OllamaQuirks, OllamaRenderer

SLIDING = "sliding_attention"
FULL = "full_attention"
PROMPT = "<bos><|turn>user\n{}<turn|>\n<|turn>model\n"
# With the usual parser, Ollama turns thinking on in the prompt, which the chat template doesn't.
PARSER = "gemma4-no-thinking"
RENDERERS = (
    OllamaRenderer("gemma4-small", PROMPT, PARSER),
    OllamaRenderer("gemma4-large", PROMPT + "<|channel>thought\n<channel|>", PARSER),
    # For a base model that was taught our layout, ChatML.
    OllamaRenderer("qwen3-vl-instruct", "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", "passthrough"),
)


def _first_shared(config: Any) -> int:
    """The first layer that takes an earlier one's keys and values."""
    return int(config.num_hidden_layers - config.num_kv_shared_layers)


def _per_layer_width(config: Any) -> int:
    return getattr(config, "hidden_size_per_layer_input", 0)


class Gemma4(Architecture):
    def head_dim(self, config: Any) -> int:
        return int(config.per_layer_config[FULL].head_dim)

    def kv_heads(self, config: Any) -> list[int]:
        return [config.per_layer_config[kind].num_key_value_heads for kind in config.layer_types]

    def mlp_width(self, config: Any) -> list[int]:
        widths = [config.intermediate_size] * config.num_hidden_layers
        if config.use_double_wide_mlp:
            widths[_first_shared(config) :] = [2 * config.intermediate_size] * config.num_kv_shared_layers
        return widths

    def unsupported_features(self, config: Any) -> Iterator[str]:
        yield from super().unsupported_features(config)
        if config.num_kv_shared_layers and config.layer_types[: _first_shared(config)][-2:] != [SLIDING, FULL]:
            yield "shared keys and values that don't follow a sliding layer and then a full one"
        if _per_layer_width(config) and config.vocab_size_per_layer_input != config.vocab_size:
            yield "a vocab_size_per_layer_input other than its vocab_size"

    def fields(self, config: Any) -> dict[str, Any]:
        sliding_dim = config.per_layer_config[SLIDING].head_dim
        fields = super().fields(config) | {
            Keys.Attention.KEY_LENGTH_SWA: sliding_dim,
            Keys.Attention.VALUE_LENGTH_SWA: sliding_dim,
            Keys.Rope.DIMENSION_COUNT_SWA: sliding_dim,
            Keys.Attention.SHARED_KV_LAYERS: config.num_kv_shared_layers,
            Keys.LLM.EMBD_LENGTH_PER_LAYER_INP: _per_layer_width(config),
            # Without the key, llama.cpp caps at 30.
            Keys.LLM.FINAL_LOGIT_SOFTCAPPING: float(config.final_logit_softcapping or 0),
        }
        if getattr(config, "enable_moe_block", False):
            fields |= {
                Keys.LLM.EXPERT_COUNT: config.num_experts,
                Keys.LLM.EXPERT_USED_COUNT: config.top_k_experts,
                Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: config.moe_intermediate_size,
            }
        return fields


GEMMA4 = Gemma4(
    gguf.MODEL_ARCH.GEMMA4,
    ropes=("proportional",),
    activations=("gelu_pytorch_tanh", "gelu"),
    lists_windows=True,
    renames={
        "layer_scalar": "layer_scalar.weight",
        "experts.gate_up_proj": "experts.gate_up_proj.weight",
        "experts.down_proj": "experts.down_proj.weight",
        "router.scale": "router.proj.scale",
        "router.per_expert_scale": "experts.down_proj.scale",
    },
    pieces="gemma4",
    adds_bos=True,
    ollama=OllamaQuirks(renderers=RENDERERS),
)
