"""Calls PyTorch's attention so that every device gets a fused kernel, which never materialises all scores."""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_FLASH_HEAD_DIM = 128  # Larger ones have a backward pass only on some cards.
# The limits of the decoding kernel on a Mac's GPU.
METAL_HEAD_DIMS = (64, 96, 128)
METAL_MAX_QUERIES = 8
MIN_PADDED_KEYS = 64


def has_flash(q: Tensor) -> bool:
    """Whether FlashAttention accepts these queries. It needs half precision, and an Ampere card or a later one."""
    fits = q.dtype.itemsize == 2 and q.shape[-1] % 8 == 0 and q.shape[-1] <= MAX_FLASH_HEAD_DIM
    return fits and q.is_cuda and torch.version.hip is None and torch.cuda.get_device_capability(q.device)[0] >= 8


def has_varlen(q: Tensor) -> bool:
    return has_flash(q) and torch.backends.cuda.is_flash_attention_available()


def _repeat_kv(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x[:, :, None].expand(-1, -1, heads // x.shape[1], *x.shape[2:]).flatten(1, 2)


def compiles_each_shape(q_BHTE: Tensor) -> bool:
    """Whether a Mac's GPU would compile a graph for each number of keys, as it does without its decoding kernel."""
    return q_BHTE.is_mps and (q_BHTE.shape[3] not in METAL_HEAD_DIMS or q_BHTE.shape[2] > METAL_MAX_QUERIES)


def _pad_keys(k_BHSE: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Pads the keys and values to a power of two and masks the padding, so that decoding has few distinct shapes.

    They are copied into a longer tensor, because `F.pad` would itself be compiled for each shape on a Mac.
    """
    count = k_BHSE.shape[2]
    padded = max(MIN_PADDED_KEYS, 1 << (count - 1).bit_length())

    def longer(x: Tensor, axis: int) -> Tensor:
        result = x.new_zeros(*x.shape[:axis], padded, *x.shape[axis + 1 :])
        result.narrow(axis, 0, count).copy_(x)
        return result

    visible = torch.ones(1, 1, 1, count, dtype=torch.bool, device=v.device) if mask is None else mask
    return longer(k_BHSE, 2), longer(v, 2), longer(visible, 3)


def masked_attention(
    q_BHTE: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None = None, dropout: float = 0.0
) -> Tensor:
    """Grouped-query attention. Without a mask it is causal, and a single query sees all keys.

    A mask applies to all heads alike.
    """
    rows, heads, length, size = q_BHTE.shape
    groups = k.shape[1]
    if length == 1:  # When decoding, the query heads of one KV head are treated as positions.
        grouped = q_BHTE.reshape(rows, groups, -1, size)
        if compiles_each_shape(grouped):
            k, v, mask = _pad_keys(k, v, mask)
        return F.scaled_dot_product_attention(grouped, k, v, mask, dropout, scale=scale).reshape(rows, heads, 1, -1)
    if not (q_BHTE.is_cpu or (mask is None and has_flash(q_BHTE))):  # The other fused kernels lack GQA.
        k = _repeat_kv(k, heads)
        v = _repeat_kv(v, heads)
    return F.scaled_dot_product_attention(
        q_BHTE, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=k.shape[1] < heads
    )


def varlen_attention(
    q_NHE: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_length: int, scale: float | None, window: int | None
) -> Tensor:
    """Causal FlashAttention within each document. `cu_seqlens` has the cumulative lengths of the documents."""
    from torch.nn.attention.varlen import varlen_attn

    heads = q_NHE.shape[1]
    q, k, v = (_repeat_kv(x, heads).contiguous() for x in (q_NHE, k, v))  # torch 2.11's kernel lacks GQA.
    reach = (-1 if window is None else window - 1, 0)
    attended = varlen_attn(q, k, v, cu_seqlens, cu_seqlens, max_length, max_length, scale=scale, window_size=reach)
    assert isinstance(attended, Tensor), "nothing else was asked for"
    return attended


def causal_mask(length: int, start: int, device: torch.device, window: int | None = None) -> Tensor:
    """A boolean mask [1, 1, length, start + length] for queries at the last `length` positions.

    With a `window`, each query sees only that many keys, its own included.
    """
    positions = torch.arange(start + length, device=device)
    distances = positions[start:, None] - positions
    return (distances >= 0 if window is None else (distances >= 0) & (distances < window))[None, None]
