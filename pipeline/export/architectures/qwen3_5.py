"""Qwen3.5: gated delta nets, with gated attention in every few layers."""

from collections.abc import Iterator
from typing import Any

import gguf
import torch
from torch import Tensor

from pipeline.export.architectures.base import Architecture, Keys, OllamaQuirks, all_but_every


def _attention_period(config: Any) -> int | None:
    recurrent = [kind == "linear_attention" for kind in config.layer_types]
    periods = range(2, len(recurrent) + 1)
    return next((period for period in periods if recurrent == all_but_every(period, len(recurrent))), None)


def _tiled(config: Any, tensor: Tensor) -> Tensor:
    """Reorders rows that are laid out by value head.

    With 2 key heads, 4 value heads take the keys 0, 0, 1, 1 in `transformers`, and 0, 1, 0, 1 in llama.cpp.
    """
    groups = config.linear_num_key_heads
    return tensor.unflatten(0, (groups, config.linear_num_value_heads // groups, -1)).transpose(0, 1).flatten(0, 2)


class Qwen35(Architecture):
    def unsupported_features(self, config: Any) -> Iterator[str]:
        yield from super().unsupported_features(config)
        if _attention_period(config) is None:
            yield "layer_types in which full attention doesn't recur at a fixed interval"
        if config.linear_key_head_dim != config.linear_value_head_dim:
            yield "a linear_key_head_dim other than its linear_value_head_dim"

    def fields(self, config: Any) -> dict[str, Any]:
        pairs = self.rotated_dim(config) // 2
        return super().fields(config) | {
            Keys.LLM.FULL_ATTENTION_INTERVAL: _attention_period(config),
            # M-RoPE interleaves time, height and width, which are equal for text. A fourth section gets no position.
            Keys.Rope.DIMENSION_SECTIONS: [*(len(range(axis, pairs, 3)) for axis in range(3)), 0],
            Keys.SSM.CONV_KERNEL: config.linear_conv_kernel_dim,
            Keys.SSM.STATE_SIZE: config.linear_key_head_dim,
            Keys.SSM.GROUP_COUNT: config.linear_num_key_heads,
            Keys.SSM.TIME_STEP_RANK: config.linear_num_value_heads,
            Keys.SSM.INNER_SIZE: config.linear_num_value_heads * config.linear_value_head_dim,
        }

    def converted(self, config: Any, name: str, tensor: Tensor) -> Tensor:
        match name.partition(".linear_attn.")[2].removesuffix(".weight"):
            case "":
                return super().converted(config, name, tensor)
            case "norm":  # The only norm that is not zero-centred.
                return tensor
            case "in_proj_qkv" | "conv1d":
                rows = tensor.flatten(1)
                queries_and_keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
                return torch.cat([rows[:queries_and_keys], _tiled(config, rows[queries_and_keys:])])
            case "out_proj":
                return _tiled(config, tensor.T).T
            case "A_log":
                return _tiled(config, -tensor.float().exp())
            case _:
                return _tiled(config, tensor)


QWEN3_5 = Qwen35(
    gguf.MODEL_ARCH.QWEN35,
    partial_rope=True,
    zero_centered_norms=True,
    renames={"dt_bias": "dt_proj.bias"},
    ollama=OllamaQuirks(old_pattern="qwen2"),
)
