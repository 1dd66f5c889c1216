"""Moth's blocks and head. No norm has a gain and no layer a bias, so every parameter is a matrix."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.models.attention import KeyValueCache, Rotary, locate, pair_order
from pipeline.models.base import PLAIN, ForwardOptions, LanguageModel, Losses, Role
from pipeline.models.moth import flex
from pipeline.models.moth.attention import Attention, KeysValues, LayerCache
from pipeline.models.moth.engram import Engram, compressed_ids, look_back
from pipeline.models.moth.settings import MothSettings
from pipeline.models.norms import unit
from pipeline.models.packing import Packing
from pipeline.tokenization.base import Tokenizer


@dataclass
class Cache:
    layers: list[LayerCache]
    recent_BT: Tensor | None = None
    """The last compressed ids, for Engram."""


class ReluSquared(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden, bias=False), nn.Linear(hidden, width, bias=False)
        nn.init.zeros_(self.down.weight)

    def forward(self, h_BTD: Tensor) -> Tensor:
        return self.down(F.relu(self.up(h_BTD)).square())


class Block(nn.Module):
    def __init__(self, settings: MothSettings, index: int) -> None:
        super().__init__()
        self.engram = Engram(settings, index) if index in settings.engram_layers else None
        self.attn = Attention(settings, index)
        self.mlp = ReluSquared(settings.width, settings.hidden)

    def forward(
        self,
        x_BTD: Tensor,
        rows_BTM: Tensor | None,
        shared: KeysValues | None,
        turns: Tensor,
        mask: Any,
        cache: LayerCache | None,
    ) -> tuple[Tensor, KeysValues]:
        if self.engram is not None:
            x_BTD = x_BTD + self.engram(x_BTD, rows_BTM)
        attended, made = self.attn(unit(x_BTD), shared, turns, mask, cache)
        x_BTD = x_BTD + attended
        return x_BTD + self.mlp(unit(x_BTD)), made


class Moth(LanguageModel):
    settings: MothSettings
    cid_map: Tensor

    def __init__(self, settings: MothSettings, cid_map: Tensor) -> None:
        super().__init__()
        self.settings = settings
        self.runs_documents_apart = settings.engram_boundaries != "rows"
        self.register_buffer("cid_map", cid_map)
        self.rotary = Rotary(settings.head_dim, settings.rope_base, settings.max_seq_len)
        self.embed = nn.Embedding(len(cid_map), settings.width)
        self.blocks = nn.ModuleList(Block(settings, index) for index in range(settings.layers))
        self.head = nn.Linear(settings.width, len(cid_map), bias=False)
        nn.init.zeros_(self.head.weight)

    def _recent(self, tokens_BT: Tensor, documents_BT: Tensor | None, cache: Cache | None) -> Tensor:
        ids_BT = self.cid_map[tokens_BT]
        reach = max(self.settings.engram_orders)
        by_rows = self.settings.engram_boundaries == "rows"
        nothing = ids_BT.new_zeros(()) if by_rows else self.cid_map.max() + 1
        if cache:
            padding_B = cache.layers[0].shared.padding_B
            if cache.recent_BT is not None:
                ids_BT = torch.cat([cache.recent_BT, ids_BT], dim=1)
            elif padding_B is not None:
                ids_BT = ids_BT.where(torch.arange(ids_BT.shape[1], device=self.device) >= padding_B[:, None], nothing)
            cache.recent_BT = ids_BT[:, -reach:]
        return look_back(ids_BT, None if by_rows else documents_BT, reach, nothing)[:, -tokens_BT.shape[1] :]

    def hidden(
        self, tokens_BT: Tensor, documents_BT: Tensor | None, cache: Cache | None, options: ForwardOptions = PLAIN
    ) -> Tensor:
        settings = self.settings
        places = locate(
            tokens_BT, documents_BT, cache.layers[0].shared if cache else None, options, settings.max_seq_len
        )
        turns = self.rotary.at(places)
        mask = places.mask
        if options.compiled and flex.suits(tokens_BT.device, places.length, settings.head_dim):
            mask = flex.block_mask(tokens_BT, mask if isinstance(mask, Packing) else None, settings.swa_window)
        recent_BTK = self._recent(tokens_BT, documents_BT, cache) if self.settings.engram_layers else None
        x_BTD, shared = self.embed(tokens_BT), None
        for index, block in enumerate(self.blocks):
            # The table is read outside the block, because a compiled block cannot give a sparse gradient.
            found = (
                block.engram.read(recent_BTK) if isinstance(block.engram, Engram) and recent_BTK is not None else None
            )
            x_BTD, shared = options.run_block(
                block, x_BTD, found, shared, turns, mask, cache.layers[index] if cache else None
            )
        return unit(x_BTD)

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

    def new_cache(self) -> Cache:
        return Cache([LayerCache(KeyValueCache()) for _ in self.blocks])

    def padded_cache(self, padding_B: Tensor) -> Cache:
        return Cache([LayerCache(KeyValueCache(padding_B)) for _ in self.blocks])

    def keep_rows(self, cache: Cache, rows: Tensor) -> None:
        cache.recent_BT = None if cache.recent_BT is None else cache.recent_BT[rows]
        for layer in cache.layers:
            layer.keep(rows)

    def roles(self) -> dict[str, Role]:
        special = {"embed": Role.EMBEDDING, "head": Role.HEAD, "table": Role.TABLE}
        return {name: special.get(name.split(".")[-2], Role.HIDDEN) for name, _ in self.named_parameters()}

    def query_heads(self) -> dict[str, int]:
        return {f"blocks.{index}.attn.w_q.weight": self.settings.heads for index in range(len(self.blocks))}

    def _reordered(self, weights: Mapping[str, Tensor], *, neighbours: bool) -> dict[str, Tensor]:
        reordered, size = dict(weights), self.settings.head_dim
        for name, weight in weights.items():
            if name.endswith("w_q.weight"):
                reordered[name] = pair_order(weight, size, neighbours=neighbours)
            elif name.endswith(("w_kv_local.weight", "w_kv_global.weight")):
                keys, values = weight.chunk(2)
                reordered[name] = torch.cat([pair_order(keys, size, neighbours=neighbours), values])
        return reordered

    def export_weights(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._reordered(state, neighbours=False)

    def import_weights(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._reordered(saved, neighbours=True)


def build(settings: MothSettings, tokenizer: Tokenizer) -> Moth:
    return Moth(settings, compressed_ids(tokenizer) if settings.engram_layers else torch.arange(tokenizer.vocab_size))
