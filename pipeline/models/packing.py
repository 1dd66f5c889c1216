"""Attention for packed rows, which hold several documents each. It costs only what the documents cost alone."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pipeline.devices.transfer import to_device
from pipeline.models.kernels import causal_mask, has_varlen, masked_attention, varlen_attention

Array = NDArray[np.int64]
MIN_BUCKET = 16


def rounded_up(counts: Any) -> Array:
    """Rounds each count up to the next of 1, 2, 3, 4, 6, 8, 12, 16, …"""
    powers = 2 ** np.ceil(np.log2(counts)).astype(np.int64)
    return np.where(4 * counts <= 3 * powers, 3 * powers // 4, powers)


def document_lengths(documents_BT: Array, used_B: Array | None = None) -> Array:
    """The length of every document in a batch, row after row.

    `used_B` is each row's length without its padding. The padding is counted as short documents, which are cheap.
    """
    begins = np.ones(documents_BT.shape, dtype=bool)
    begins[:, 1:] = documents_BT[:, 1:] != documents_BT[:, :-1]
    if used_B is not None:
        beyond = np.arange(documents_BT.shape[1]) - used_B[:, None]
        begins = np.where(beyond < 0, begins, beyond % MIN_BUCKET == 0)
    return np.diff(np.flatnonzero(begins), append=begins.size)


def shifted(x_BTD: Tensor) -> Tensor:
    """Each position gets the values of the one before it, and the first gets zeros."""
    return F.pad(x_BTD[:, :-1], (0, 0, 1, 0))


def _uncompiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keeps a function out of `torch.compile`, which would otherwise recompile for each batch's document lengths."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


class _Buckets(NamedTuple):
    """Documents grouped by similar length, each right-padded to the length of its bucket."""

    shapes: list[tuple[int, int]]
    """The number of documents in each bucket, and their padded length."""
    sources: Tensor
    """For each position in the buckets, the index of its token in the flattened batch."""
    slots: Tensor
    """For each token in the flattened batch, its position in the buckets."""


class Packing:
    """The document boundaries of a batch. They are computed on the host, so that no layer waits for the device."""

    def __init__(self, documents_BT: Tensor, lengths: Array | None = None) -> None:
        self.documents_BT = documents_BT
        self._lengths = document_lengths(documents_BT.cpu().numpy()) if lengths is None else lengths
        self._starts = np.cumsum(self._lengths) - self._lengths
        self._device = documents_BT.device
        self.host_positions_BT = self._positions_in_documents().reshape(documents_BT.shape)
        self.positions_BT = to_device(self.host_positions_BT, self._device)
        """The position ids, which restart at 0 in each document."""

    def _positions_in_documents(self) -> Array:
        return np.arange(self._lengths.sum()) - self._starts.repeat(self._lengths)

    def previous(self, x_BTD: Tensor) -> Tensor:
        """Each token gets the values of the one before it, and a document's first gets zeros."""
        return shifted(x_BTD) * (self.positions_BT > 0)[..., None]

    @cached_property
    def _buckets(self) -> _Buckets:
        padded = np.minimum(rounded_up(np.maximum(self._lengths, MIN_BUCKET)), self.documents_BT.shape[1])
        shapes = []
        sources: list[Array] = []
        first_slots = np.zeros_like(self._starts)
        for length in np.unique(padded).tolist():
            members = np.flatnonzero(padded == length)
            first_slots[members] = sum(map(len, sources)) + length * np.arange(len(members))
            if self._device.type != "cpu":  # Each new shape has a cost on an accelerator.
                members = np.resize(members, int(rounded_up(len(members))))
            offsets = np.minimum(np.arange(length), self._lengths[members, None] - 1)
            sources.append((self._starts[members, None] + offsets).ravel())
            shapes.append((len(members), length))
        slots = first_slots.repeat(self._lengths) + self.host_positions_BT.ravel()
        return _Buckets(shapes, to_device(np.concatenate(sources), self._device), to_device(slots, self._device))

    @cached_property
    def _cu_seqlens(self) -> Tensor:
        return to_device(np.cumsum([0, *self._lengths], dtype=np.int32), self._device)

    def _per_document(self, kernel: Callable[..., Tensor], *tensors_BHTE: Tensor) -> Tensor:
        if len(self._lengths) == len(self.documents_BT):
            return kernel(*tensors_BHTE)
        shapes, sources, slots = self._buckets
        sizes = [count * length for count, length in shapes]
        parts = [x.transpose(1, 2).flatten(0, 1).index_select(0, sources).split(sizes) for x in tensors_BHTE]
        results = [
            kernel(*(x.unflatten(0, shape).transpose(1, 2) for x in group)).transpose(1, 2).flatten(0, 1)
            for shape, *group in zip(shapes, *parts, strict=True)
        ]
        return torch.cat(results).index_select(0, slots).unflatten(0, self.documents_BT.shape).transpose(1, 2)

    def per_document(self, kernel: Callable[..., Tensor], *tensors_BHTE: Tensor) -> Tensor:
        """Runs a causal attention `kernel` that knows nothing of packing, with one document in each of its rows."""
        return _uncompiled(self._per_document)(kernel, *tensors_BHTE)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None, dropout: float
    ) -> Tensor:
        if dropout or v.shape[-1] != q.shape[-1] or not has_varlen(q):
            return self._per_document(partial(_windowed, scale=scale, window=window, dropout=dropout), q, k, v)
        q_NHE, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        attended = varlen_attention(q_NHE, k, v, self._cu_seqlens, int(self._lengths.max()), scale, window)
        return attended.unflatten(0, self.documents_BT.shape).transpose(1, 2)

    def attend(
        self,
        q_BHTE: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None = None,
        window: int | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """Causal attention within each document: by FlashAttention's varlen kernel if possible, or else in buckets."""
        return _uncompiled(self._attend)(q_BHTE, k, v, scale, window, dropout)


def _windowed(q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None, dropout: float) -> Tensor:
    length = q.shape[2]
    mask = causal_mask(length, 0, q.device, window) if window and window < length else None
    return masked_attention(q, k, v, mask, scale, dropout)


class BandedAttention:
    """Attention within documents in fixed shapes, for a back end that traces the pass, such as JAX.

    A row is cut into blocks as long as the longest document. Each block of queries sees itself and the block before.
    """

    positions_BT = None

    def __init__(self, documents_BT: Tensor, reach: int) -> None:
        """`reach` is the length of the longest document."""
        length = documents_BT.shape[1]
        self._size = reach if 2 * reach < length else length
        self._before = self._size if self._size < length else 0
        ids = documents_BT[:, None, :, None] + 1  # Padding gets the id 0.
        self._follows_BT1 = shifted(ids[:, 0]) == ids[:, 0]
        same = self._blocks(ids) == self._with_previous(ids).mT
        self._mask = same & causal_mask(self._size, self._before, documents_BT.device)

    def previous(self, x_BTD: Tensor) -> Tensor:
        return shifted(x_BTD) * self._follows_BT1

    def _blocks(self, x_BHTE: Tensor) -> Tensor:
        filled = F.pad(x_BHTE, (0, 0, 0, -x_BHTE.shape[2] % self._size))
        return filled.unflatten(2, (-1, self._size)).transpose(1, 2).flatten(0, 1)

    def _with_previous(self, x_BHTE: Tensor) -> Tensor:
        if not self._before:
            return self._blocks(x_BHTE)
        length = x_BHTE.shape[2]
        earlier = F.pad(x_BHTE, (0, 0, self._size, 0))[:, :, : length + -length % self._size]
        return torch.cat([self._blocks(earlier), self._blocks(x_BHTE)], dim=2)

    def attend(self, q_BHTE: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, _, length, _ = q_BHTE.shape
        attended = masked_attention(self._blocks(q_BHTE), self._with_previous(k), self._with_previous(v), self._mask)
        return attended.unflatten(0, (rows, -1)).transpose(1, 2).flatten(2, 3)[:, :, :length]
