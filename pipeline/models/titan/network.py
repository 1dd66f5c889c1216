"""TorchTitan's own Qwen3 models. We replace only the attention kernel, the vocabulary and the head's initial scale."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.errors import needing_extra
from pipeline.models.attention import KeyValueCache, attend, positions_and_mask
from pipeline.models.base import PLAIN, ForwardOptions, Losses, Role
from pipeline.models.dense.network import KeyValueCacheModel, stock_config
from pipeline.models.titan.settings import TitanSettings
from pipeline.tokenization.base import Tokenizer

with needing_extra("jax", "model.arch: torchtitan"):
    from torchtitan.models.qwen3 import qwen3_configs

DEBUG_WIDTH = 256
FUSED = "attention.qkv_linear.wqkv"
HF_NAMES = {
    r"^blocks": "model.layers",
    r"^embedding": "model.embed_tokens",
    r"^norm": "model.norm",
    r"attention\.wo": "self_attn.o_proj",
    r"attention\.(?=._norm)": "self_attn.",
    r"attention_norm": "input_layernorm",
    r"ffn_norm": "post_attention_layernorm",
    r"feed_forward\.w1": "mlp.gate_proj",
    r"feed_forward\.w2": "mlp.down_proj",
    r"feed_forward\.w3": "mlp.up_proj",
}


def _hf_names(name: str) -> list[str]:
    for pattern, hf_name in HF_NAMES.items():
        name = re.sub(pattern, hf_name, name)
    return [name.replace(FUSED, f"self_attn.{part}_proj") for part in "qkv"] if FUSED in name else [name]


class InnerAttention(nn.Module):
    """SDPA in place of FlexAttention, which doesn't run on JAX and has no backward pass on a CPU."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, attention_masks: Any, **_: Any) -> Tensor:
        return attend(q, k, v, *attention_masks)


class FusedQKV(nn.Module):
    """The fused QKV projection. TorchTitan's splits the matrix in its state dict, and our checkpoints need it whole."""

    def __init__(self, wqkv: nn.Module, settings: TitanSettings) -> None:
        super().__init__()
        self.wqkv = wqkv
        self._groups = (settings.kv_heads, -1, settings.head_dim)
        self._heads_in_group = [settings.heads // settings.kv_heads, 1, 1]

    def forward(self, x_BTD: Tensor) -> list[Tensor]:
        parts = self.wqkv(x_BTD).unflatten(2, self._groups).split(self._heads_in_group, 3)
        return [part.flatten(2, 3).contiguous() for part in parts]


class Titan(KeyValueCacheModel):
    settings: TitanSettings

    def __init__(self, settings: TitanSettings, vocab_size: int) -> None:
        super().__init__()
        config = qwen3_configs[settings.flavor](attn_backend="flex")
        config.vocab_size = config.tok_embeddings.num_embeddings = config.lm_head.out_features = vocab_size
        config.layers = config.layers[: settings.layers]
        for layer in config.layers:
            layer.attention.rope.max_seq_len = settings.max_seq_len
        upstream = config.build()
        upstream.init_states()
        with torch.no_grad():  # With TorchTitan's fixed scale, a wide model's first loss is up to 1 above ln V.
            upstream.lm_head.weight *= math.sqrt(DEBUG_WIDTH / settings.width)
        for block in upstream.layers.values():
            block.attention.inner_attention = InnerAttention()
            block.attention.qkv_linear = FusedQKV(block.attention.qkv_linear.wqkv, settings)
        self.settings = settings
        self.embedding = upstream.tok_embeddings
        self.norm = upstream.norm
        self.blocks = nn.ModuleList(upstream.layers.values())
        # A tied matrix is registered once, so that no move to another device can untie it.
        self.lm_head = None if settings.tie_embeddings else upstream.lm_head

    @property
    def head_VD(self) -> Tensor:
        return (self.lm_head or self.embedding).weight

    def _hidden(
        self,
        tokens_BT: Tensor,
        documents_BT: Tensor | None,
        cache: list[KeyValueCache] | None,
        options: ForwardOptions = PLAIN,
    ) -> Tensor:
        start, length, positions, mask = positions_and_mask(
            tokens_BT, documents_BT, cache[0] if cache else None, options, self.settings.max_seq_len
        )
        if start and positions is None:
            positions = torch.arange(start, start + length, device=tokens_BT.device)[None]
        x_BTD = self.embedding(tokens_BT)
        for index, block in enumerate(self.blocks):
            x_BTD = options.run_block(block, x_BTD, (mask, cache[index] if cache else None), positions)
        return self.norm(x_BTD)

    def forward(
        self, tokens_BT: Tensor, documents_BT: Tensor | None, targets_BT: Tensor, options: ForwardOptions = PLAIN
    ) -> Losses:
        return options.head_loss(self._hidden(tokens_BT, documents_BT, None, options), self.head_VD, targets_BT)

    def logits(self, tokens_BT: Tensor, documents_BT: Tensor | None = None, cache: Any = None) -> Tensor:
        return F.linear(self._hidden(tokens_BT, documents_BT, cache), self.head_VD).float()

    def roles(self) -> dict[str, Role]:
        special = {"embedding.weight": Role.EMBEDDING if self.lm_head else Role.HEAD, "lm_head.weight": Role.HEAD}
        return {
            name: special.get(name, Role.HIDDEN if weight.ndim == 2 else Role.GAIN)
            for name, weight in self.named_parameters()
        }

    def query_heads(self) -> dict[str, int]:
        """The fused matrix holds the heads of the keys and the values too."""
        blocks = self.settings.heads + 2 * self.settings.kv_heads
        return {name: blocks for name, _ in self.named_parameters() if FUSED in name}

    def export_weights(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Splits the fused QKV matrix, whose rows come in groups of query heads, one key head and one value head."""
        settings = self.settings
        saved = dict[str, Tensor]()
        sizes = [settings.heads // settings.kv_heads * settings.head_dim, settings.head_dim, settings.head_dim]
        for name, tensor in state.items():
            parts = [tensor]
            if FUSED in name:
                parts = [part.flatten(0, 1).clone() for part in tensor.unflatten(0, (-1, sum(sizes))).split(sizes, 1)]
            saved |= zip(_hf_names(name), parts, strict=True)
        return saved

    def import_weights(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        state = {}
        for name in self.state_dict():
            parts = [saved[stock] for stock in _hf_names(name)]
            if FUSED in name:
                parts = [
                    torch.cat([part.unflatten(0, (self.settings.kv_heads, -1)) for part in parts], 1).flatten(0, 1)
                ]
            state[name] = parts[0]
        return state

    def saved_config(self) -> dict[str, Any]:
        return stock_config(self.settings.portable(), len(self.head_VD))


def build(settings: TitanSettings, tokenizer: Tokenizer) -> Titan:
    return Titan(settings, tokenizer.vocab_size)
