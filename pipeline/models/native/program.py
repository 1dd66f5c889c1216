"""Writes a program: a list of calls to kernels, and the buffers that they need. It mirrors kernels/program.h."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_float, c_int32, c_void_p
from dataclasses import dataclass, replace
from typing import NamedTuple

from pipeline.models.native.weights import Weight, Weights


class _Value(ctypes.Structure):
    _fields_ = [(name, c_int32) for name in ("buffer", "first", "size")]


class _Instruction(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in ("kernel", "weight", "trained_rows")),
        ("values", _Value * 5),
        ("integers", c_int32 * 5),
        ("real", c_float),
        ("is_narrow", c_int32),
    ]


class Program(ctypes.Structure):
    _fields_ = [
        ("instructions", ctypes.POINTER(_Instruction)),
        ("buffer_sizes", ctypes.POINTER(c_int32)),
        ("length", c_int32),
        ("buffers", c_int32),
    ]

    @property
    def bytes_per_token(self) -> int:
        return 4 * sum(self.buffer_sizes[: self.buffers])


@dataclass(frozen=True)
class Value:
    """Some features of every token: an activation, or its gradient."""

    number: int
    first: int
    size: int
    recompute: Callable[[], "Value"] | None = None
    """Writes the calls that compute it again, if that is cheaper than keeping it for the backward pass."""

    def part(self, first: int, size: int) -> "Value":
        return replace(self, first=self.first + first, size=size, recompute=None)


class _Call(NamedTuple):
    kernel: str
    values: Sequence[Value]
    weight: Weight | None
    trained_rows: Weight | None
    integers: Sequence[int]
    real: float
    is_narrow: bool


class ProgramWriter:
    def __init__(
        self, weights: Weights, *, training: bool = False, checkpoints: bool = False, narrows: bool = False
    ) -> None:
        """`training` turns dropout on. With `checkpoints`, the backward pass computes each residual branch again.

        `narrows` turns `OnNeededTokens` on.
        """
        self.weights = weights
        self.training = training
        self.checkpoints = checkpoints
        self.narrows = narrows
        self._is_narrow = False
        self.cached_layers = 0
        """The number of attention layers so far, each of which has its part of the key-value cache."""
        self._sizes: list[int] = []
        self._calls: list[_Call] = []

    def __len__(self) -> int:
        return len(self._calls)

    def new(self, size: int) -> Value:
        self._sizes.append(size)
        return Value(len(self._sizes) - 1, 0, size)

    def call(
        self,
        kernel: str,
        *values: Value,
        weight: Weight | None = None,
        trained_rows: Weight | None = None,
        integers: Sequence[int] = (),
        real: float = 0.0,
    ) -> Value:
        """Calls the C++ function of this name. Returns the first of the values, which is what most kernels write."""
        self._calls.append(_Call(kernel, values, weight, trained_rows, integers, real, self._is_narrow))
        return values[0]

    @contextmanager
    def narrowed(self, x: Value) -> Iterator[Value]:
        """Gives the value for the needed tokens alone. The calls inside the `with` work only on those."""
        narrow = self.call("narrow", self.new(x.size), x)
        self._is_narrow = True
        yield narrow
        self._is_narrow = False

    def widened(self, narrow: Value) -> Value:
        """It is 0 for the tokens that are not needed."""
        return self.call("widen", self.new(narrow.size), narrow)

    def finish(self) -> Program:
        """Gives each value a buffer from its first use to its last. The buffer that came free last is reused first."""
        last_uses = {value.number: index for index, call in enumerate(self._calls) for value in call.values}
        buffers: dict[int, int] = {}
        buffer_sizes: list[int] = []
        free: dict[int, list[int]] = defaultdict(list)
        instructions = (_Instruction * len(self._calls))()
        for index, (call, instruction) in enumerate(zip(self._calls, instructions, strict=True)):
            for slot, value in enumerate(call.values):
                size = self._sizes[value.number]
                if value.number not in buffers and free[size]:
                    buffers[value.number] = free[size].pop()
                elif value.number not in buffers:
                    buffers[value.number] = len(buffer_sizes)
                    buffer_sizes.append(size)
                instruction.values[slot] = (buffers[value.number], value.first, value.size)
            for number in {value.number for value in call.values if last_uses[value.number] == index}:
                free[self._sizes[number]].append(buffers[number])
            instruction.kernel = self.weights.library.address(call.kernel)
            instruction.weight = call.weight and call.weight.handle
            instruction.trained_rows = call.trained_rows and call.trained_rows.handle
            instruction.integers = tuple(call.integers)
            instruction.real = call.real
            instruction.is_narrow = call.is_narrow
        sizes = (c_int32 * len(buffer_sizes))(*buffer_sizes)
        return Program(instructions, sizes, len(instructions), len(sizes))
