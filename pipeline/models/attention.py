"""What attention needs in any family: rotary positions, the mask and the cache."""

import torch
from torch import Tensor, nn

from pipeline.errors import UserError


class Rotary(nn.Module):
    """RoPE (Su et al.). Channel i pairs with i + E/2, at the angle position · base^(−2i/E)."""

    cos_TE: Tensor
    sin_TE: Tensor

    def __init__(self, head_dim: int, base: float, max_seq_len: int) -> None:
        super().__init__()
        frequencies = 1.0 / base ** (torch.arange(0, head_dim, 2).float() / head_dim)
        angles = torch.outer(torch.arange(max_seq_len).float(), frequencies)
        self.register_buffer("cos_TE", angles.cos(), persistent=False)
        self.register_buffer("sin_TE", angles.sin(), persistent=False)

    def forward(self, start: int, length: int) -> tuple[Tensor, Tensor]:
        if start + length > len(self.cos_TE):
            raise UserError(
                f"a sequence of {start + length} tokens exceeds the model's max_seq_len of {len(self.cos_TE)}"
            )
        return self.cos_TE[start : start + length, None], self.sin_TE[start : start + length, None]


def rotate(x_BTHE: Tensor, angles: tuple[Tensor, Tensor]) -> Tensor:
    (u, v), (cos, sin) = x_BTHE.chunk(2, dim=-1), angles
    return torch.cat([u * cos - v * sin, u * sin + v * cos], dim=-1)


def visibility(length: int, start: int, documents_BT: Tensor | None, device: torch.device) -> Tensor:
    """Which of the first `start + length` positions each of the last `length` sees: earlier ones of its document."""
    positions = torch.arange(start + length, device=device)
    causal = (positions[start:, None] >= positions)[None, None]
    return (
        causal if documents_BT is None else causal & (documents_BT[:, None, :, None] == documents_BT[:, None, None, :])
    )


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
