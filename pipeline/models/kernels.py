"""Calls PyTorch's attention in the forms for which each device has a kernel that never holds all scores."""

import torch
import torch.nn.functional as F
from torch import Tensor

LARGEST_FLASH_HEAD = 128  # Larger ones have a backward pass only on some cards.
# What the decoding kernel of a Mac's GPU takes: these head sizes, and so many queries.
METAL_HEADS = (64, 96, 128)
METAL_QUERIES = 8
FEWEST_PADDED_KEYS = 64


def has_flash(q: Tensor) -> bool:
    """Whether FlashAttention takes such queries: in half precision, on Ampere or later."""
    fits = q.dtype.itemsize == 2 and q.shape[-1] % 8 == 0 and q.shape[-1] <= LARGEST_FLASH_HEAD
    return fits and q.is_cuda and torch.version.hip is None and torch.cuda.get_device_capability(q.device)[0] >= 8


def has_varlen(q: Tensor) -> bool:
    return has_flash(q) and torch.backends.cuda.is_flash_attention_available()


def _for_each_query_head(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x[:, :, None].expand(-1, -1, heads // x.shape[1], *x.shape[2:]).flatten(1, 2)


def compiles_each_shape(q_BHTE: Tensor) -> bool:
    """Where its decoding kernel doesn't apply, a Mac's GPU compiles and keeps a graph for each number of keys."""
    return q_BHTE.is_mps and (q_BHTE.shape[3] not in METAL_HEADS or q_BHTE.shape[2] > METAL_QUERIES)


def _with_few_lengths(k_BHSE: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """With hidden keys up to a power of two. They are copied into place, since `F.pad` is a graph of its own there."""
    count = k_BHSE.shape[2]
    padded = max(FEWEST_PADDED_KEYS, 1 << (count - 1).bit_length())

    def longer(x: Tensor, axis: int) -> Tensor:
        result = x.new_zeros(*x.shape[:axis], padded, *x.shape[axis + 1 :])
        result.narrow(axis, 0, count).copy_(x)
        return result

    visible = torch.ones(1, 1, 1, count, dtype=torch.bool, device=v.device) if mask is None else mask
    return longer(k_BHSE, 2), longer(v, 2), longer(visible, 3)


def masked_attention(
    q_BHTE: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None = None, dropout: float = 0.0
) -> Tensor:
    """Without a mask it is causal, and a lone query sees all keys. A mask is the same for all heads."""
    rows, heads, length, size = q_BHTE.shape
    groups = k.shape[1]
    if length == 1:  # The query heads of one group take the place of positions.
        grouped = q_BHTE.reshape(rows, groups, -1, size)
        if compiles_each_shape(grouped):
            k, v, mask = _with_few_lengths(k, v, mask)
        return F.scaled_dot_product_attention(grouped, k, v, mask, dropout, scale=scale).reshape(rows, heads, 1, -1)
    if not (q_BHTE.is_cpu or (mask is None and has_flash(q_BHTE))):  # The other fused kernels know no groups.
        k = _for_each_query_head(k, heads)
        v = _for_each_query_head(v, heads)
    return F.scaled_dot_product_attention(
        q_BHTE, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=k.shape[1] < heads
    )


def varlen_attention(
    q_NHE: Tensor, k: Tensor, v: Tensor, borders: Tensor, longest: int, scale: float | None, window: int | None
) -> Tensor:
    """Causal, within the documents that lie between neighbouring `borders`."""
    from torch.nn.attention.varlen import varlen_attn

    heads = q_NHE.shape[1]
    q, k, v = (_for_each_query_head(x, heads).contiguous() for x in (q_NHE, k, v))  # torch 2.11's takes no groups.
    reach = (-1 if window is None else window - 1, 0)
    attended = varlen_attn(q, k, v, borders, borders, longest, longest, scale=scale, window_size=reach)
    assert isinstance(attended, Tensor), "nothing else was asked for"
    return attended


def visibility(length: int, start: int, device: torch.device, window: int | None = None) -> Tensor:
    """[1, 1, length, start + length]: which positions each of the last `length` sees."""
    positions = torch.arange(start + length, device=device)
    distances = positions[start:, None] - positions
    return (distances >= 0 if window is None else (distances >= 0) & (distances < window))[None, None]
