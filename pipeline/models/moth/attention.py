"""Moth's attention: one softmax over the global keys and the local keys, side by side.

The global keys and values cover the whole context, and `kv_group` layers share them. The local ones are each layer's
own, and cover a sliding window of W tokens. A recent token therefore appears twice in the softmax.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipeline.models.attention import KeyValueCache, apply_rope
from pipeline.models.kernels import causal_mask, masked_attention
from pipeline.models.moth.settings import MothSettings
from pipeline.models.norms import rms_norm
from pipeline.models.packing import Packing

KeysValues = tuple[Tensor, Tensor]
QUERY_BLOCK_SIZE = 512


@dataclass
class LayerCache:
    shared: KeyValueCache
    """The global keys and values. Only a layer that computes them fills this."""
    local: KeysValues | None = None
    """The local keys and values of the last W − 1 tokens."""

    def keep(self, rows: Tensor) -> None:
        self.shared.keep(rows)
        self.local = self.local and (self.local[0][rows], self.local[1][rows])


def _last_queries(q: Tensor, *keys_values: Tensor, window: int, global_mask: Tensor | None) -> Tensor:
    """Attention for queries that stand at the last positions of both the global and the local keys."""
    global_k, global_v, local_k, local_v = keys_values
    length = q.shape[2]
    global_mask = causal_mask(length, global_k.shape[2] - length, q.device) if global_mask is None else global_mask
    near = global_mask[..., -local_k.shape[2] :] & causal_mask(length, local_k.shape[2] - length, q.device, window)
    keys = torch.cat([global_k, local_k], dim=2)
    values = torch.cat([global_v, local_v], dim=2)
    return masked_attention(q, keys, values, torch.cat([global_mask, near], dim=-1))


def _by_blocks(q: Tensor, *keys_values: Tensor, window: int, global_mask: Tensor | None = None) -> Tensor:
    """Attention in blocks of queries, each with only the keys that it can see. `global_mask` masks the global keys."""
    length = q.shape[2]
    if length <= QUERY_BLOCK_SIZE:
        return _last_queries(q, *keys_values, window=window, global_mask=global_mask)
    cached_global, cached_local = (keys.shape[2] - length for keys in keys_values[::2])
    blocks = []
    for first in range(0, length, QUERY_BLOCK_SIZE):
        end = min(length, first + QUERY_BLOCK_SIZE)
        far = [x[:, :, : cached_global + end] for x in keys_values[:2]]
        near = [x[:, :, max(0, cached_local + first - window + 1) : cached_local + end] for x in keys_values[2:]]
        block_mask = None if global_mask is None else global_mask[..., first:end, : cached_global + end]
        block = partial(_last_queries, window=window, global_mask=block_mask)
        # Without recomputation, the keys and masks saved for the backward pass would grow with the length squared.
        if q.requires_grad:
            block = partial(checkpoint, block, use_reentrant=False)
        blocks.append(block(q[:, :, first:end], *far, *near))
    return torch.cat(blocks, dim=2)


def attend(q_BHTE: Tensor, shared: KeysValues, local: KeysValues, mask: Any, window: int) -> Tensor:
    """Attention over the global (`shared`) and the local keys. `mask` is a `Mask`, or FlexAttention's `BlockMask`."""
    if isinstance(mask, Packing):
        return mask.per_document(partial(_by_blocks, window=window), q_BHTE, *shared, *local)
    if mask is None or isinstance(mask, Tensor):
        return _by_blocks(q_BHTE, *shared, *local, window=window, global_mask=mask)
    from torch.nn.attention.flex_attention import flex_attention

    keys, values = (torch.cat(pair, dim=2) for pair in zip(shared, local, strict=True))
    attended: Any = flex_attention(q_BHTE, keys, values, block_mask=mask, enable_gqa=True)
    return attended


class GlobalLocalAttention(nn.Module):
    def __init__(self, settings: MothSettings, block: int) -> None:
        super().__init__()
        width = settings.width
        self.head_dim = settings.head_dim
        self.window = settings.swa_window
        keys_and_values = 2 * settings.n_kv_heads * settings.head_dim
        self.w_q = nn.Linear(width, settings.heads * settings.head_dim, bias=False)
        self.w_kv_local = nn.Linear(width, keys_and_values, bias=False)
        self.w_kv_global = nn.Linear(width, keys_and_values, bias=False) if block % settings.kv_group == 0 else None
        self.w_o = nn.Linear(settings.heads * settings.head_dim, width, bias=False)
        nn.init.zeros_(self.w_o.weight)

    def _keys_values(self, projected_BTM: Tensor, cos_sin: Tensor) -> KeysValues:
        keys, values = projected_BTM.unflatten(-1, (2, -1, self.head_dim)).unbind(2)
        return apply_rope(rms_norm(keys), cos_sin).to(values.dtype).transpose(1, 2), values.transpose(1, 2)

    def forward(
        self, h_BTD: Tensor, shared: KeysValues | None, cos_sin: Tensor, mask: Any, cache: LayerCache | None
    ) -> tuple[Tensor, KeysValues]:
        """Returns the output, and the global keys and values for the following layers of the group."""
        keys, values = self._keys_values(self.w_kv_local(h_BTD), cos_sin)
        if self.w_kv_global is not None or shared is None:
            assert self.w_kv_global is not None, "the first layer makes them"
            shared = self._keys_values(self.w_kv_global(h_BTD), cos_sin)
            shared = cache.shared.extend(*shared) if cache else shared
        if cache:
            if cache.local:
                keys = torch.cat([cache.local[0], keys], dim=2)
                values = torch.cat([cache.local[1], values], dim=2)
            oldest = max(0, keys.shape[2] - self.window + 1)
            cache.local = keys[:, :, oldest:], values[:, :, oldest:]
        queries = (
            apply_rope(rms_norm(self.w_q(h_BTD).unflatten(-1, (-1, self.head_dim))), cos_sin)
            .to(values.dtype)
            .transpose(1, 2)
        )
        y_BHTE = attend(queries, shared, (keys, values), mask, self.window)
        return self.w_o(y_BHTE.transpose(1, 2).flatten(2)), shared
