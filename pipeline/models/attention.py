"""What attention needs in any family: rotary positions, the mask and the cache."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.errors import UserError
from pipeline.models.base import ForwardOptions
from pipeline.models.kernels import masked_attention, visibility
from pipeline.models.packing import Band, Packing

Mask = Tensor | Packing | Band | None
"""None is causal attention. The kernels without a mask are the fast ones."""


class Places(NamedTuple):
    """Where the tokens of a pass stand, and what they see."""

    start: int
    length: int
    positions_BT: Tensor | None
    """None where all rows count on from `start`."""
    mask: Mask


def check_length(length: int, longest: int) -> None:
    if length > longest:
        raise UserError(f"a sequence of {length} tokens exceeds the model's max_seq_len of {longest}")


class Rotary(nn.Module):
    """RoPE (Su et al.): pair i of a head's channels turns by the angle position · base^(−2i/E)."""

    turns_TP2: Tensor

    def __init__(self, head_dim: int, base: float, max_seq_len: int) -> None:
        super().__init__()
        frequencies = 1.0 / base ** (torch.arange(0, head_dim, 2).float() / head_dim)
        angles = torch.outer(torch.arange(max_seq_len).float(), frequencies)
        self.register_buffer("turns_TP2", torch.stack([angles.cos(), angles.sin()], dim=-1), persistent=False)

    def forward(self, start: int, length: int) -> Tensor:
        check_length(start + length, len(self.turns_TP2))
        return self.turns_TP2[start : start + length, None]

    def at(self, places: Places) -> Tensor:
        if places.positions_BT is None:
            return self(places.start, places.length)
        return self.turns_TP2[places.positions_BT][:, :, None]


def rotate(x_BTHE: Tensor, turns: Tensor) -> Tensor:
    """A pair is two neighbouring channels, so that its turn is one complex product."""
    pairs = x_BTHE.to(turns.dtype).unflatten(-1, (-1, 2))
    if x_BTHE.device.type in ("cpu", "cuda") and not torch.compiler.is_compiling():
        return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns)).flatten(-2)
    (u, v), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
    return torch.stack([u * cos - v * sin, u * sin + v * cos], dim=-1).flatten(-2)


def pair_order(weight: Tensor, head_dim: int, *, neighbours: bool) -> Tensor:
    """Reorder each head's rows between our pairs (2i, 2i + 1) and those of saved files, (i, i + E/2)."""
    halves = (2, head_dim // 2) if neighbours else (head_dim // 2, 2)
    return weight.unflatten(0, (-1, *halves)).transpose(1, 2).flatten(0, 2)


class KeyValueCache:
    """One layer's keys and values, in buffers that double when they are full."""

    def __init__(self, padding_B: Tensor | None = None) -> None:
        """Each row begins with so many places that nothing sees."""
        self.length = 0
        self.padding_B = padding_B
        self._buffer: Tensor | None = None

    def extend(self, keys_BHTE: Tensor, values_BHTE: Tensor) -> tuple[Tensor, Tensor]:
        """Append, and return all so far."""
        rows, heads, count, size = keys_BHTE.shape
        start, self.length = self.length, self.length + count
        if self._buffer is None or self.length > self._buffer.shape[3]:
            grown = values_BHTE.new_empty(2, rows, heads, 2 * self.length, size)
            if self._buffer is not None:
                grown[:, :, :, :start] = self._buffer[:, :, :, :start]
            self._buffer = grown
        self._buffer[0, :, :, start : self.length], self._buffer[1, :, :, start : self.length] = keys_BHTE, values_BHTE
        return self._buffer[0, :, :, : self.length], self._buffer[1, :, :, : self.length]

    def keep(self, rows: Tensor) -> None:
        self._buffer = None if self._buffer is None else self._buffer[:, rows]
        self.padding_B = None if self.padding_B is None else self.padding_B[rows]


def locate(
    x_BT: Tensor, documents_BT: Tensor | None, cache: KeyValueCache | None, options: ForwardOptions, longest: int
) -> Places:
    """`cache` is that of any layer, and `longest` the model's `max_seq_len`."""
    length = x_BT.shape[1]
    start = cache.length if cache else 0
    if cache and cache.padding_B is not None:
        positions_BS = torch.arange(start + length, device=x_BT.device) - cache.padding_B[:, None]
        if start:  # A row that has ended stays in the batch for a while, and may run past the longest position.
            mask = visibility(length, start, x_BT.device) & (positions_BS >= 0)[:, None, None]
            return Places(start, length, positions_BS[:, start:].clamp(max=longest - 1), mask)
        documents_BT = (positions_BS >= 0).long()
    check_length(start + length, longest)
    if documents_BT is not None:
        packing = Band(documents_BT, options.reach) if options.reach else options.packing_of(documents_BT)
        return Places(start, length, packing.positions_BT, packing)
    return Places(start, length, None, visibility(length, start, x_BT.device) if start and length > 1 else None)


def attend(q_BTHE: Tensor, k: Tensor, v: Tensor, mask: Mask, cache: KeyValueCache | None) -> Tensor:
    """Causal grouped-query attention."""
    q, k, v = (tensor.to(v.dtype).transpose(1, 2) for tensor in (q_BTHE, k, v))
    if cache:
        k, v = cache.extend(k, v)
    attended = mask.attend(q, k, v) if isinstance(mask, (Packing, Band)) else masked_attention(q, k, v, mask)
    return attended.transpose(1, 2)
