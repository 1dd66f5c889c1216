"""The parts of attention that all families share: RoPE, the attention mask and the KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.errors import UserError
from pipeline.models.base import ForwardOptions
from pipeline.models.kernels import causal_mask, masked_attention
from pipeline.models.packing import BandedAttention, Packing

Mask = Tensor | Packing | BandedAttention | None
"""None means plain causal attention, for which the kernels are fastest."""


class PositionsAndMask(NamedTuple):
    """The position ids and the attention mask of one forward pass."""

    start: int
    """The number of tokens that are already in the cache."""
    length: int
    positions_BT: Tensor | None
    """The position ids. None if every row simply counts up from `start`."""
    mask: Mask


def check_length(length: int, max_seq_len: int) -> None:
    if length > max_seq_len:
        raise UserError(f"a sequence of {length} tokens exceeds the model's max_seq_len of {max_seq_len}")


class RotaryEmbedding(nn.Module):
    """RoPE (Su et al., 2021): pair i of a head's E channels is rotated by the angle position · base^(−2i/E)."""

    cos_sin_TP2: Tensor

    def __init__(self, head_dim: int, base: float, max_seq_len: int) -> None:
        super().__init__()
        frequencies = 1.0 / base ** (torch.arange(0, head_dim, 2).float() / head_dim)
        angles = torch.outer(torch.arange(max_seq_len).float(), frequencies)
        self.register_buffer("cos_sin_TP2", torch.stack([angles.cos(), angles.sin()], dim=-1), persistent=False)

    def forward(self, start: int, length: int) -> Tensor:
        """The cosines and sines of `length` positions from `start` on, as [T, 1, E/2, 2]."""
        check_length(start + length, len(self.cos_sin_TP2))
        return self.cos_sin_TP2[start : start + length, None]

    def at(self, positions: PositionsAndMask) -> Tensor:
        """The cosines and sines for a pass whose rows may be packed or padded."""
        if positions.positions_BT is None:
            return self(positions.start, positions.length)
        return self.cos_sin_TP2[positions.positions_BT][:, :, None]


def apply_rope(x_BTHE: Tensor, cos_sin: Tensor) -> Tensor:
    """Rotates interleaved pairs of channels, (2i, 2i + 1), so that each rotation is one complex product."""
    pairs = x_BTHE.to(cos_sin.dtype).unflatten(-1, (-1, 2))
    if x_BTHE.device.type in ("cpu", "cuda") and not torch.compiler.is_compiling():
        return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(cos_sin)).flatten(-2)
    u, v = pairs.unbind(-1)
    cos, sin = cos_sin.unbind(-1)
    return torch.stack([u * cos - v * sin, u * sin + v * cos], dim=-1).flatten(-2)


def reorder_rope_pairs(weight: Tensor, head_dim: int, *, interleaved: bool) -> Tensor:
    """Reorders each head's rows to our `interleaved` pairs (2i, 2i + 1), or to the saved files' (i, i + E/2)."""
    halves = (2, head_dim // 2) if interleaved else (head_dim // 2, 2)
    return weight.unflatten(0, (-1, *halves)).transpose(1, 2).flatten(0, 2)


class KeyValueCache:
    """One layer's keys and values, in buffers that double when they are full."""

    def __init__(self, padding_B: Tensor | None = None) -> None:
        """`padding_B` is the left padding of each row, which attention masks out."""
        self.length = 0
        self.padding_B = padding_B
        self._buffer: Tensor | None = None

    def extend(self, keys_BHTE: Tensor, values_BHTE: Tensor) -> tuple[Tensor, Tensor]:
        """Appends the new keys and values, and returns all that are cached."""
        rows, heads, count, size = keys_BHTE.shape
        start = self.length
        self.length += count
        if self._buffer is None or self.length > self._buffer.shape[3]:
            grown = values_BHTE.new_empty(2, rows, heads, 2 * self.length, size)
            if self._buffer is not None:
                grown[:, :, :, :start] = self._buffer[:, :, :, :start]
            self._buffer = grown
        self._buffer[0, :, :, start : self.length] = keys_BHTE
        self._buffer[1, :, :, start : self.length] = values_BHTE
        return self._buffer[0, :, :, : self.length], self._buffer[1, :, :, : self.length]

    def keep(self, rows: Tensor) -> None:
        self._buffer = None if self._buffer is None else self._buffer[:, rows]
        self.padding_B = None if self.padding_B is None else self.padding_B[rows]


def positions_and_mask(
    x_BT: Tensor, documents_BT: Tensor | None, cache: KeyValueCache | None, options: ForwardOptions, max_seq_len: int
) -> PositionsAndMask:
    """Works out the position ids and the mask for plain, packed or left-padded rows. `cache` is any layer's."""
    length = x_BT.shape[1]
    start = cache.length if cache else 0
    if cache and cache.padding_B is not None:
        positions_BS = torch.arange(start + length, device=x_BT.device) - cache.padding_B[:, None]
        if start:  # A finished row stays in the batch for a while, so its position can pass max_seq_len.
            mask = causal_mask(length, start, x_BT.device) & (positions_BS >= 0)[:, None, None]
            return PositionsAndMask(start, length, positions_BS[:, start:].clamp(max=max_seq_len - 1), mask)
        documents_BT = (positions_BS >= 0).long()
    check_length(start + length, max_seq_len)
    if documents_BT is not None:
        packing = BandedAttention(documents_BT, options.reach) if options.reach else options.packing_of(documents_BT)
        return PositionsAndMask(start, length, packing.positions_BT, packing)
    return PositionsAndMask(
        start, length, None, causal_mask(length, start, x_BT.device) if start and length > 1 else None
    )


def attend(q_BTHE: Tensor, k: Tensor, v: Tensor, mask: Mask, cache: KeyValueCache | None) -> Tensor:
    """Causal grouped-query attention."""
    q, k, v = (tensor.to(v.dtype).transpose(1, 2) for tensor in (q_BTHE, k, v))
    if cache:
        k, v = cache.extend(k, v)
    attended = mask.attend(q, k, v) if isinstance(mask, (Packing, BandedAttention)) else masked_attention(q, k, v, mask)
    return attended.transpose(1, 2)
