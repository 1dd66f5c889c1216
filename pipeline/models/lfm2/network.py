"""LFM2 (Liquid AI, 2025): the dense decoder, with a gated short convolution in place of attention in most layers.

B, C, x = in_proj(h),   y = out_proj(C ⊙ conv(B ⊙ x))
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.attention import KeyValueCache, Mask
from pipeline.models.dense.network import Attention, Dense, linear, stock_config
from pipeline.models.lfm2 import induction
from pipeline.models.lfm2.settings import Lfm2Settings
from pipeline.models.native.graph import Graph, Node
from pipeline.models.native.operations import Operation
from pipeline.models.native.recurrences import Convolution
from pipeline.models.native.walking import Walker
from pipeline.models.norms import EPS, RMSNorm
from pipeline.models.packing import BandedAttention, Packing, shifted
from pipeline.tokenization.base import Tokenizer

SAVED_NAMES = {
    "model.norm.": "model.embedding_norm.",
    ".input_layernorm.": ".operator_norm.",
    ".post_attention_layernorm.": ".ffn_norm.",
    ".q_norm.": ".q_layernorm.",
    ".k_norm.": ".k_layernorm.",
    ".o_proj.": ".out_proj.",
    ".mlp.gate_proj.": ".feed_forward.w1.",
    ".mlp.down_proj.": ".feed_forward.w2.",
    ".mlp.up_proj.": ".feed_forward.w3.",
    ".self_attn.in_proj.": ".conv.in_proj.",
    ".self_attn.conv_proj.": ".conv.out_proj.",
    ".self_attn.taps_KD": ".conv.conv.weight",
}


class ConvolutionCache(KeyValueCache):
    """It holds the convolution's last inputs, and no keys or values."""

    recent: list[Tensor] | None = None
    """For each of them [B, 1, D], the latest first."""

    def keep(self, rows: Tensor) -> None:
        super().keep(rows)
        self.recent = self.recent and [inputs[rows] for inputs in self.recent]


class ShortConvolution(nn.Module):
    """It has the interface of `Attention`, and like it never reaches from one document into the next."""

    def __init__(self, settings: Lfm2Settings) -> None:
        super().__init__()
        self.in_proj = linear(settings.width, 3 * settings.width)
        self.taps_KD = nn.Parameter(torch.randn(settings.conv_size, settings.width) * settings.conv_size**-0.5)
        """The last is for the token itself."""
        self.conv_proj = linear(settings.width, settings.width, zero=True)

    def forward(self, x_BTD: Tensor, norm: RMSNorm, _: Tensor, mask: Mask, cache: ConvolutionCache | None) -> Tensor:
        b, c, x = norm.project(x_BTD, [self.in_proj])[0].chunk(3, dim=-1)
        inputs = [b * x]  # At index k, those of the token k places earlier.
        previous = mask.previous if isinstance(mask, Packing | BandedAttention) else shifted
        for k in range(len(self.taps_KD) - 1):
            if cache and cache.recent:
                inputs.append(torch.cat([cache.recent[k], inputs[k][:, :-1]], dim=1))
            else:
                inputs.append(previous(inputs[k]))
        if cache:
            cache.recent = [own[:, -1:] for own in inputs[:-1]]
            cache.length += x_BTD.shape[1]
        return self.conv_proj(c * sum(own * self.taps_KD[-1 - k] for k, own in enumerate(inputs)))


class _Walker(Walker):
    def attention(self, module: Any) -> list[Operation]:
        if not isinstance(module, ShortConvolution):
            return super().attention(module)

        def gated(projected: Node) -> Node:
            b, c, x = projected.chunk(3)
            return c * (b * x).through(Convolution(module.taps_KD))

        return [self.linear(module.in_proj), Graph(gated), self.linear(module.conv_proj)]


class Lfm2(Dense):
    settings: Lfm2Settings
    walker = _Walker

    def mixer(self, shape: Any, index: int) -> nn.Module:
        return Attention(shape) if index in shape.attention_layers else ShortConvolution(shape)

    def add_induction_head(self, weights: Mapping[str, Tensor], rarity_V: Tensor) -> None:
        induction.add_induction_head(weights, self.settings, rarity_V)

    def cache_kinds(self) -> list[type[KeyValueCache]]:
        return [KeyValueCache if isinstance(block.self_attn, Attention) else ConvolutionCache for block in self.blocks]

    def saved_name(self, name: str) -> str:
        name = super().saved_name(name)
        for ours, stock in SAVED_NAMES.items():
            name = name.replace(ours, stock)
        return name

    def export_weights(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`nn.Conv1d` has its weight as [D, 1, K]."""
        return super().export_weights(
            {name: one.T[:, None] if name.endswith("taps_KD") else one for name, one in state.items()}
        )

    def import_weights(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return super().import_weights({name: one[:, 0].T if one.ndim == 3 else one for name, one in saved.items()})

    def saved_config(self) -> dict[str, Any]:
        settings = self.settings
        config = stock_config(settings, self.embed_tokens.num_embeddings)
        kinds = ["full_attention" if index in settings.attention_layers else "conv" for index in range(settings.layers)]
        own = {"layer_types": kinds, "conv_L_cache": settings.conv_size, "conv_bias": False, "norm_eps": EPS}
        unread = ("hidden_act", "rms_norm_eps", "attention_bias", "head_dim")
        return {key: config[key] for key in config if key not in unread} | own | {"block_auto_adjust_ff_dim": False}


def build(settings: Lfm2Settings, tokenizer: Tokenizer) -> Lfm2:
    return Lfm2(settings, tokenizer.vocab_size)
