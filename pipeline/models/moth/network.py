"""Moth's blocks and head. Its norms have no weights and its layers no biases, so every parameter is a matrix.

x ← x + Engram(x, n-grams)          (only in `engram_layers`)
x ← x + Attention(RMSNorm(x))
x ← x + down(ReLU(up(RMSNorm(x)))²)
logits = c · tanh(head(RMSNorm(x)) / c)
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.models.attention import KeyValueCache, RotaryEmbedding, positions_and_mask, reorder_rope_pairs
from pipeline.models.base import PLAIN, ForwardOptions, LanguageModel, Losses, Role
from pipeline.models.moth import flex, native
from pipeline.models.moth.attention import GlobalLocalAttention, KeysValues, LayerCache
from pipeline.models.moth.engram import Engram, compressed_ids, look_back
from pipeline.models.moth.settings import MothSettings
from pipeline.models.native.network import Network
from pipeline.models.norms import rms_norm
from pipeline.models.packing import Packing
from pipeline.tokenization.base import Tokenizer


@dataclass
class MothCache:
    layers: list[LayerCache]
    recent_BT: Tensor | None = None
    """The last compressed ids, for Engram."""


class ReluSquared(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        nn.init.zeros_(self.down.weight)

    def forward(self, h_BTD: Tensor) -> Tensor:
        return self.down(F.relu(self.up(h_BTD)).square())


class MothBlock(nn.Module):
    def __init__(self, settings: MothSettings, index: int) -> None:
        super().__init__()
        self.engram = Engram(settings, index) if index in settings.engram_layers else None
        self.attn = GlobalLocalAttention(settings, index)
        self.mlp = ReluSquared(settings.width, settings.hidden)

    def forward(
        self,
        x_BTD: Tensor,
        rows_BTM: Tensor | None,
        shared: KeysValues | None,
        cos_sin: Tensor,
        mask: Any,
        cache: LayerCache | None,
    ) -> tuple[Tensor, KeysValues]:
        if self.engram is not None:
            x_BTD = x_BTD + self.engram(x_BTD, rows_BTM)
        attended, shared = self.attn(rms_norm(x_BTD), shared, cos_sin, mask, cache)
        x_BTD = x_BTD + attended
        return x_BTD + self.mlp(rms_norm(x_BTD)), shared


class Moth(LanguageModel):
    settings: MothSettings
    cid_map: Tensor

    def __init__(self, settings: MothSettings, cid_map: Tensor) -> None:
        super().__init__()
        self.settings = settings
        self.runs_documents_apart = settings.engram_boundaries != "rows"
        self.register_buffer("cid_map", cid_map)
        self.rotary = RotaryEmbedding(settings.head_dim, settings.rope_base, settings.max_seq_len)
        self.embed = nn.Embedding(len(cid_map), settings.width)
        self.blocks = nn.ModuleList(MothBlock(settings, index) for index in range(settings.layers))
        self.head = nn.Linear(settings.width, len(cid_map), bias=False)
        nn.init.zeros_(self.head.weight)

    def ngram_ids(self, tokens_BT: Tensor, documents_BT: Tensor | None, cache: MothCache | None) -> Tensor:
        """[B, T, K]: the compressed ids of the last K tokens at each position."""
        ids_BT = self.cid_map[tokens_BT]
        reach = max(self.settings.engram_orders)
        by_rows = self.settings.engram_boundaries == "rows"
        pad_id = ids_BT.new_zeros(()) if by_rows else self.cid_map.max() + 1
        if cache:
            padding_B = cache.layers[0].shared.padding_B
            if cache.recent_BT is not None:
                ids_BT = torch.cat([cache.recent_BT, ids_BT], dim=1)
            elif padding_B is not None:
                ids_BT = ids_BT.where(torch.arange(ids_BT.shape[1], device=self.device) >= padding_B[:, None], pad_id)
            cache.recent_BT = ids_BT[:, -reach:]
        return look_back(ids_BT, None if by_rows else documents_BT, reach, pad_id)[:, -tokens_BT.shape[1] :]

    def hidden(
        self, tokens_BT: Tensor, documents_BT: Tensor | None, cache: MothCache | None, options: ForwardOptions = PLAIN
    ) -> Tensor:
        settings = self.settings
        positions = positions_and_mask(
            tokens_BT, documents_BT, cache.layers[0].shared if cache else None, options, settings.max_seq_len
        )
        cos_sin = self.rotary.at(positions)
        mask = positions.mask
        if options.compiled and flex.is_supported(tokens_BT.device, positions.length, settings.head_dim):
            mask = flex.block_mask(tokens_BT, mask if isinstance(mask, Packing) else None, settings.swa_window)
        recent_BTK = self.ngram_ids(tokens_BT, documents_BT, cache) if self.settings.engram_layers else None
        x_BTD = self.embed(tokens_BT)
        shared = None
        for index, block in enumerate(self.blocks):
            # The table is read outside the block, because a compiled block cannot give a sparse gradient.
            rows_BTM = (
                block.engram.read(recent_BTK) if isinstance(block.engram, Engram) and recent_BTK is not None else None
            )
            x_BTD, shared = options.run_block(
                block, x_BTD, rows_BTM, shared, cos_sin, mask, cache.layers[index] if cache else None
            )
        return rms_norm(x_BTD)

    def forward(
        self, tokens_BT: Tensor, documents_BT: Tensor | None, targets_BT: Tensor, options: ForwardOptions = PLAIN
    ) -> Losses:
        hidden_BTD = self.hidden(tokens_BT, documents_BT, None, options)
        return options.head_loss(hidden_BTD, self.head.weight, targets_BT, self.settings.logit_softcap)

    def logits(self, tokens_BT: Tensor, documents_BT: Tensor | None = None, cache: Any = None) -> Tensor:
        return self.state_logits(self.hidden(tokens_BT, documents_BT, cache))

    def states(self, tokens_BT: Tensor, cache: Any) -> Tensor:
        return self.hidden(tokens_BT, None, cache)

    def state_logits(self, states_BD: Tensor) -> Tensor:
        cap = self.settings.logit_softcap
        return cap * torch.tanh(self.head(states_BD).float() / cap)

    def new_cache(self) -> MothCache:
        return MothCache([LayerCache(KeyValueCache()) for _ in self.blocks])

    def padded_cache(self, padding_B: Tensor) -> MothCache:
        return MothCache([LayerCache(KeyValueCache(padding_B)) for _ in self.blocks])

    def keep_rows(self, cache: MothCache, rows: Tensor) -> None:
        cache.recent_BT = None if cache.recent_BT is None else cache.recent_BT[rows]
        for layer in cache.layers:
            layer.keep(rows)

    def native_network(self) -> Network:
        return native.network(self)

    def roles(self) -> dict[str, Role]:
        special = {"embed": Role.EMBEDDING, "head": Role.HEAD, "table": Role.TABLE}
        return {name: special.get(name.split(".")[-2], Role.HIDDEN) for name, _ in self.named_parameters()}

    def query_heads(self) -> dict[str, int]:
        return {f"blocks.{index}.attn.w_q.weight": self.settings.heads for index in range(len(self.blocks))}

    def _reorder_rope(self, weights: Mapping[str, Tensor], *, interleaved: bool) -> dict[str, Tensor]:
        reordered = dict(weights)
        size = self.settings.head_dim
        for name, weight in weights.items():
            if name.endswith("w_q.weight"):
                reordered[name] = reorder_rope_pairs(weight, size, interleaved=interleaved)
            elif name.endswith(("w_kv_local.weight", "w_kv_global.weight")):
                keys, values = weight.chunk(2)
                reordered[name] = torch.cat([reorder_rope_pairs(keys, size, interleaved=interleaved), values])
        return reordered

    def export_weights(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._reorder_rope(state, interleaved=False)

    def import_weights(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._reorder_rope(saved, interleaved=True)


def build(settings: MothSettings, tokenizer: Tokenizer) -> Moth:
    return Moth(settings, compressed_ids(tokenizer) if settings.engram_layers else torch.arange(tokenizer.vocab_size))
