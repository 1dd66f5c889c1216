"""One softmax over [global keys | local keys]. A recent token therefore appears twice."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipeline.models.attention import KeyValueCache, rotate
from pipeline.models.kernels import masked_attention, visibility
from pipeline.models.moth.settings import MothSettings
from pipeline.models.norms import unit
from pipeline.models.packing import Packing

KeysValues = tuple[Tensor, Tensor]
QUERIES_AT_ONCE = 512


@dataclass
class LayerCache:
    shared: KeyValueCache
    """Filled only by a layer that makes global keys and values."""
    local: KeysValues | None = None
    """The last W − 1 entries."""

    def keep(self, rows: Tensor) -> None:
        self.shared.keep(rows)
        self.local = self.local and (self.local[0][rows], self.local[1][rows])


def _last_queries(q: Tensor, *keys_values: Tensor, window: int, seen: Tensor | None) -> Tensor:
    """The queries are those of the last global keys, and of the last local ones."""
    global_k, global_v, local_k, local_v = keys_values
    length = q.shape[2]
    seen = visibility(length, global_k.shape[2] - length, q.device) if seen is None else seen
    near = seen[..., -local_k.shape[2] :] & visibility(length, local_k.shape[2] - length, q.device, window)
    keys = torch.cat([global_k, local_k], dim=2)
    values = torch.cat([global_v, local_v], dim=2)
    return masked_attention(q, keys, values, torch.cat([seen, near], dim=-1))


def _by_blocks(q: Tensor, *keys_values: Tensor, window: int, seen: Tensor | None = None) -> Tensor:
    """Each block of queries takes only the keys that it can see. `seen` is the mask of the global keys."""
    length = q.shape[2]
    if length <= QUERIES_AT_ONCE:
        return _last_queries(q, *keys_values, window=window, seen=seen)
    cached_global, cached_local = (keys.shape[2] - length for keys in keys_values[::2])
    blocks = []
    for first in range(0, length, QUERIES_AT_ONCE):
        end = min(length, first + QUERIES_AT_ONCE)
        far = [x[:, :, : cached_global + end] for x in keys_values[:2]]
        near = [x[:, :, max(0, cached_local + first - window + 1) : cached_local + end] for x in keys_values[2:]]
        own = None if seen is None else seen[..., first:end, : cached_global + end]
        block = partial(_last_queries, window=window, seen=own)
        # Kept for the backward pass, the blocks' keys and masks would grow with the length squared.
        if q.requires_grad:
            block = partial(checkpoint, block, use_reentrant=False)
        blocks.append(block(q[:, :, first:end], *far, *near))
    return torch.cat(blocks, dim=2)


def attend(q_BHTE: Tensor, shared: KeysValues, local: KeysValues, mask: Any, window: int) -> Tensor:
    """`mask` is a `Mask`, or FlexAttention's."""
    if isinstance(mask, Packing):
        return mask.apart(partial(_by_blocks, window=window), q_BHTE, *shared, *local)
    if mask is None or isinstance(mask, Tensor):
        return _by_blocks(q_BHTE, *shared, *local, window=window, seen=mask)
    from torch.nn.attention.flex_attention import flex_attention

    keys, values = (torch.cat(pair, dim=2) for pair in zip(shared, local, strict=True))
    attended: Any = flex_attention(q_BHTE, keys, values, block_mask=mask, enable_gqa=True)
    return attended


class Attention(nn.Module):
    def __init__(self, settings: MothSettings, block: int) -> None:
        super().__init__()
        width, self.head_dim, self.window = settings.width, settings.head_dim, settings.swa_window
        keys_and_values = 2 * settings.n_kv_heads * settings.head_dim
        self.w_q = nn.Linear(width, settings.heads * settings.head_dim, bias=False)
        self.w_kv_local = nn.Linear(width, keys_and_values, bias=False)
        self.w_kv_global = nn.Linear(width, keys_and_values, bias=False) if block % settings.kv_group == 0 else None
        self.w_o = nn.Linear(settings.heads * settings.head_dim, width, bias=False)
        nn.init.zeros_(self.w_o.weight)

    def _keys_values(self, projected_BTM: Tensor, turns: Tensor) -> KeysValues:
        keys, values = projected_BTM.unflatten(-1, (2, -1, self.head_dim)).unbind(2)
        return rotate(unit(keys), turns).to(values.dtype).transpose(1, 2), values.transpose(1, 2)

    def forward(
        self, h_BTD: Tensor, shared: KeysValues | None, turns: Tensor, mask: Any, cache: LayerCache | None
    ) -> tuple[Tensor, KeysValues]:
        """Also returns the global keys and values, for the following layers of its group."""
        keys, values = self._keys_values(self.w_kv_local(h_BTD), turns)
        if self.w_kv_global is not None or shared is None:
            assert self.w_kv_global is not None, "the first layer makes them"
            shared = self._keys_values(self.w_kv_global(h_BTD), turns)
            shared = cache.shared.extend(*shared) if cache else shared
        if cache:
            if cache.local:
                keys, values = torch.cat([cache.local[0], keys], dim=2), torch.cat([cache.local[1], values], dim=2)
            oldest = max(0, keys.shape[2] - self.window + 1)
            cache.local = keys[:, :, oldest:], values[:, :, oldest:]
        queries = (
            rotate(unit(self.w_q(h_BTD).unflatten(-1, (-1, self.head_dim))), turns).to(values.dtype).transpose(1, 2)
        )
        y_BHTE = attend(queries, shared, (keys, values), mask, self.window)
        return self.w_o(y_BHTE.transpose(1, 2).flatten(2)), shared
