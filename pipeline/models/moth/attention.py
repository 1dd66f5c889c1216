"""One softmax over [global keys | local keys]. A recent token therefore appears twice."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.models.attention import KeyValueCache, rotate, visibility
from pipeline.models.moth.settings import MothSettings
from pipeline.models.norms import unit

KeysValues = tuple[Tensor, Tensor]


@dataclass
class LayerCache:
    shared: KeyValueCache = field(default_factory=KeyValueCache)
    """Filled only by a layer that makes global keys and values."""
    local: KeysValues | None = None
    """The last W − 1 entries."""


def dense_mask(length: int, start: int, window: int, documents_BT: Tensor | None, device: torch.device) -> Tensor:
    """For SDPA. With a cache, the local keys begin at most W − 1 positions before `start`."""
    seen = visibility(length, start, documents_BT, device)
    positions = torch.arange(start + length, device=device)
    near = seen & (positions[start:, None] - positions < window)
    return torch.cat([seen, near[..., max(0, start - window + 1) :]], dim=-1)


def block_mask(rows: int, length: int, window: int, documents_BT: Tensor | None, device: torch.device) -> Any:
    """The same for FlexAttention, which skips the blocks that are all hidden. It has no backward pass on a CPU."""
    from torch.nn.attention.flex_attention import create_block_mask

    def sees(row: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
        key = slot % length
        visible = (key <= query) & ((slot < length) | (query - key < window))
        return visible if documents_BT is None else visible & (documents_BT[row, query] == documents_BT[row, key])

    return create_block_mask(sees, rows, None, length, 2 * length, device=device)


@cache
def _flex(compiled: bool) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=False) if compiled else flex_attention


def attend(q_BHTE: Tensor, k_BHSE: Tensor, v_BHSE: Tensor, mask: Any) -> Tensor:
    if isinstance(mask, Tensor):
        return F.scaled_dot_product_attention(q_BHTE, k_BHSE, v_BHSE, mask, enable_gqa=True)
    kernel = _flex(q_BHTE.is_cuda and not torch.compiler.is_compiling())
    return kernel(q_BHTE, k_BHSE, v_BHSE, block_mask=mask, enable_gqa=True)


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
        y_BHTE = attend(queries, torch.cat([shared[0], keys], dim=2), torch.cat([shared[1], values], dim=2), mask)
        return self.w_o(y_BHTE.transpose(1, 2).flatten(2)), shared
