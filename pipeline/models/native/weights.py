"""Hands a model's weights to the C++ code. The structures here mirror those in kernels/weights.h."""

import ctypes
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int32, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.devices.native.library import Library
from pipeline.errors import UnavailableError
from pipeline.models.native.kernels import KernelSet
from pipeline.models.native.stored import Stored, Table

FORMATS = (torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.uint8)
ALIGNMENT = 64


@dataclass(frozen=True)
class Matmul:
    """The numbers in which the kernels multiply. Their results are always float32."""

    bf16: bool = False
    int16: bool = False
    """Whether the weights multiply in int16. Attention doesn't, since its products are too small to gain."""
    int8: bool = False
    """Whether frozen matrices multiply in 8 bits. It lets ternary ones do so too, where there is no backward pass."""

    @property
    def numbers(self) -> int:
        """As in devices/native/operands.h."""
        return 2 if self.int16 else int(self.bf16)


class _Tensor(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in ("values", "scales", "codebook", "row_scales", "gradient")),
        *((name, c_int32) for name in ("rows", "format")),
    ]


class _Stack(ctypes.Structure):
    _fields_ = [
        ("parts", ctypes.POINTER(_Tensor)),
        ("token_ids", ctypes.POINTER(c_int32)),
        ("bytes", c_void_p * 2),
        *((name, c_int32) for name in ("rows", "columns", "numbers", "stays_packed", "is_sparse")),
    ]


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _aligned(memory: NDArray[np.uint8]) -> int:
    return memory.ctypes.data + -memory.ctypes.data % ALIGNMENT


def _tensor(part: Stored, row_scales: Tensor | None) -> _Tensor:
    values = part.values
    if not (values.is_cpu and values.is_contiguous() and values.dtype in FORMATS):
        raise UnavailableError(f"the kernels cannot read a weight in {values.dtype} on {values.device}")
    gradient = None if values.grad is None or values.grad.is_sparse else values.grad[part.first_row :]
    addresses = map(_address, (values[part.first_row :], part.scales, part.codebook, row_scales, gradient))
    return _Tensor(*addresses, part.rows, FORMATS.index(values.dtype))


_QUANTISED: weakref.WeakValueDictionary[Any, NDArray[np.uint8]] = weakref.WeakValueDictionary()
"""The 8-bit copies that are in use. In reinforcement learning, the step, the reference and decoding share them."""


class Weight:
    """Matrices with the same columns, stacked into one. It keeps their memory alive while the C++ code may read it."""

    def __init__(self, library: Library, parts: Sequence[Stored], workers: int, token_ids: Sequence[int] = ()) -> None:
        self.parts = parts
        self._library = library
        self._memory: list[Any] = [(part.values.data, part.values.grad) for part in parts]
        self._row_scales = [torch.empty(part.rows, 1) if part.ternary_scales else None for part in parts]
        self.codes: int | None = None
        """The address of a ternary matrix's 2-bit codes, if its products use them."""
        self.stack = _Stack(
            parts=(_Tensor * len(parts))(*map(_tensor, parts, self._row_scales)),
            token_ids=(c_int32 * len(token_ids))(*token_ids),
            rows=sum(part.rows for part in parts),
            columns=parts[0].columns,
        )
        self.handle = c_void_p()
        library.call("weight_new", ctypes.byref(self.handle), ctypes.byref(self.stack), workers)
        weakref.finalize(self, library.call, "weight_delete", self.handle)

    @property
    def is_trained(self) -> bool:
        return any(part.is_trained for part in self.parts)

    @property
    def is_ternary(self) -> bool:
        return all(part.ternary_scales for part in self.parts)

    def find_scales(self) -> None:
        for part, scales in zip(self.parts, self._row_scales, strict=True):
            if part.ternary_scales and scales is not None:
                scales.copy_(part.ternary_scales(part.values))

    def make_room_for_codes(self, ternary: Library) -> None:
        size = c_int64()
        ternary.call("packed_size", ctypes.byref(size), self.handle)
        self._memory.append(np.empty(size.value + ALIGNMENT, np.uint8))
        self.codes = _aligned(self._memory[-1])

    def collect_sparse_gradient(self) -> None:
        count = c_int64()
        self._library.call("sparse_rows", self.handle, ctypes.byref(count))
        rows = torch.empty(1, count.value, dtype=torch.int64)
        values = torch.empty(count.value, self.stack.columns)
        addresses = (c_void_p(rows.data_ptr()), c_void_p(values.data_ptr()))
        self._library.call("collect_sparse", self.handle, *addresses, ctypes.byref(count))
        table = self.parts[0].values
        table.grad = torch.sparse_coo_tensor(
            rows[:, : count.value], values[: count.value], table.shape, is_coalesced=True, check_invariants=False
        )

    def quantise(self, threads: int, *, transposed: bool) -> None:
        """From now on, products with this matrix or with its transpose are in 8 bits."""
        stack = self.stack
        key = (self._library.target, transposed, *(part.values.data_ptr() for part in self.parts))
        memory = _QUANTISED.get(key)
        is_new = memory is None
        if memory is None:
            size = c_int64()
            shape = (stack.columns, stack.rows) if transposed else (stack.rows, stack.columns)
            self._library.call("quantised_size", ctypes.byref(size), *shape)
            memory = _QUANTISED[key] = np.empty(size.value + ALIGNMENT, np.uint8)
        self._memory.append(memory)
        stack.bytes[transposed] = _aligned(memory)
        if is_new:
            self._library.call("weight_quantise", self.handle, transposed, threads)


class Weights:
    """All weights of one model, each only once however many kernels use it."""

    def __init__(self, kernels: KernelSet, matmul: Matmul, *, threads: int, workers: int = 1) -> None:
        """The step packs the weights that are `stays_packed` before a pass."""
        self.kernels = kernels
        self.matmul = matmul
        self.threads = threads
        self._workers = workers
        self._packs = not kernels.is_decoding
        self._known: dict[tuple[object, ...], Weight] = {}

    @property
    def all(self) -> list[Weight]:
        return list(self._known.values())

    def plain(self, *parts: Stored, token_ids: Sequence[int] = ()) -> Weight:
        """A weight that is only read: a vector, or an embedding."""
        key = tuple((id(part.values), part.first_row) for part in parts)
        if key not in self._known:
            self._known[key] = Weight(self.kernels.library, parts, self._workers, token_ids)
        return self._known[key]

    def table(self, table: Table) -> Weight:
        weight = self.plain(table.weight)
        weight.stack.is_sparse = table.is_sparse
        return weight

    def matrix(self, parts: Sequence[Stored], *, transposed: bool = False) -> Weight:
        weight = self.plain(*parts)
        weight.stack.numbers = self.matmul.numbers
        if weight.is_ternary and (self.matmul.int8 or self.kernels.is_decoding):
            if weight.codes is None:
                weight.make_room_for_codes(self.kernels.add_on("ternary"))
        elif not self.matmul.int8 or weight.is_trained:
            weight.stack.stays_packed = self._packs and self._workers > 1
        elif not weight.stack.bytes[transposed]:
            weight.quantise(self.threads, transposed=transposed)
        return weight

    def exact(self, parts: Sequence[Stored]) -> Weight:
        """A thin matrix. It multiplies in float32, since rounding its operands would take longer than the product."""
        weight = self.plain(*parts)
        weight.stack.stays_packed = self._packs
        return weight

    def trained_rows(self, table: Table) -> Weight | None:
        return self.plain(table.trained_rows, token_ids=table.trained_ids) if table.trained_rows else None

    def round_ternary(self) -> None:
        """Brings the scales and the codes of the ternary matrices up to date."""
        for weight in self.all:
            weight.find_scales()
        if coded := [weight for weight in self.all if weight.codes is not None]:
            ternary = self.kernels.add_on("ternary")
            with ThreadPoolExecutor(self.threads) as pool:
                list(pool.map(lambda one: ternary.call("pack_ternary", one.handle, c_void_p(one.codes)), coded))
