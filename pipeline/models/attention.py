"""What attention needs in any family: rotary positions, the mask and the cache."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.errors import UserError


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


def visibility(length: int, start: int, documents_BT: Tensor | None, device: torch.device) -> Tensor:
    """Which of the first `start + length` positions each of the last `length` sees: earlier ones of its document."""
    positions = torch.arange(start + length, device=device)
    causal = (positions[start:, None] >= positions)[None, None]
    return (
        causal if documents_BT is None else causal & (documents_BT[:, None, :, None] == documents_BT[:, None, None, :])
    )


def needed_mask(length: int, start: int, documents_BT: Tensor | None, device: torch.device) -> Tensor | None:
    """None where `attend` can do without one: the kernels without a mask are the fast ones."""
    plain = documents_BT is None and (start == 0 or length == 1)
    return None if plain else visibility(length, start, documents_BT, device)


class KeyValueCache:
    """One layer's keys and values, in buffers that double when they are full."""

    def __init__(self) -> None:
        self.length = 0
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


def attend(q_BTHE: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cache: KeyValueCache | None) -> Tensor:
    """Causal grouped-query attention."""
    q, k, v = (tensor.to(v.dtype).transpose(1, 2) for tensor in (q_BTHE, k, v))
    if cache:
        k, v = cache.extend(k, v)
    causal, grouped = mask is None and q.shape[2] > 1, k.shape[1] < q.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped).transpose(1, 2)
