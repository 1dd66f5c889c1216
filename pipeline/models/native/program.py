"""Writes a program: a list of calls to kernels, and the buffers that they need. It mirrors kernels/program.h."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int32, c_void_p
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pipeline.errors import UnavailableError
from pipeline.models.native.weights import Weight, Weights

WIDEST_PANEL = 32
"""No CPU's kernels take more floats at a time."""


def padded(size: int) -> int:
    return size + -size % WIDEST_PANEL


def require(fits: bool, part: str) -> None:
    """The kernels trust their shapes."""
    if not fits:
        raise UnavailableError(f"the model's {part} has a shape that the native step doesn't know")


class _Value(ctypes.Structure):
    _fields_ = [(name, c_int32) for name in ("buffer", "first", "size", "subset")]


class _Instruction(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in ("kernel", "weight", "trained_rows", "data")),
        ("values", _Value * 7),
        ("integers", c_int32 * 7),
        ("real", c_float),
    ]


class Program(ctypes.Structure):
    _fields_ = [
        ("instructions", ctypes.POINTER(_Instruction)),
        ("buffer_sizes", ctypes.POINTER(c_int32)),
        *((name, c_int32) for name in ("length", "buffers", "subsets", "least_tokens")),
    ]

    @property
    def bytes_per_token(self) -> int:
        return 4 * sum(self.buffer_sizes[: self.buffers])


@dataclass(frozen=True)
class Value:
    """Some features of some tokens: an activation, or its gradient."""

    number: int
    first: int
    size: int
    subset: int = 0
    """Which tokens. 0 is all, and a kernel chooses those of any other subset as the program runs."""
    recompute: Callable[[], "Value"] | None = None
    """Writes the calls that compute it again, if that is cheaper than keeping it for the backward pass."""

    def part(self, first: int, size: int) -> "Value":
        return Value(self.number, self.first + first, size, self.subset)


@dataclass(frozen=True)
class Purpose:
    """What a program is written for."""

    training: bool = False
    """Turns dropout on."""
    decoding: bool = False
    checkpoints: bool = False
    """Whether the backward pass computes each residual branch again."""
    narrows: bool = False
    """Turns `OnNeededTokens` on."""
    tallies: bool = False
    """Whether the pass counts towards the model's `tallies`."""
    loops: int | None = None
    """For a `Looped` model. None is its default."""
    segments: int = 1
    """The most segments in a sequence, if the network has a `segment_length`."""


@dataclass
class Needs:
    """What the operations ask of the code that runs their program."""

    id_limits: dict[int, int] = field(default_factory=dict)
    """For each kind of id, the rows of its table."""
    has_dropout: bool = False
    shares_prefixes: bool = True
    """Whether sequences that begin alike may share those tokens."""
    segment_length: int | None = None
    """If the network takes a sequence a segment at a time."""
    planes: int = 0
    """Of the decoding cache. Each has the room of one head's key and value for each token."""
    state_size: int = 0
    """The floats of all recurrent states of one sequence in decoding."""


class _Call(NamedTuple):
    kernel: str
    values: Sequence[Value]
    weight: Weight | None
    trained_rows: Weight | None
    data: int | None
    integers: Sequence[int]
    real: float


class ProgramWriter:
    def __init__(self, weights: Weights, purpose: Purpose, head_dim: int) -> None:
        """`head_dim` is that of RoPE, which all attention in a network has."""
        self.weights = weights
        self.purpose = purpose
        self.head_dim = head_dim
        self.needs = Needs()
        self.is_recomputing = False
        self.remembered: dict[Any, Value] = {}
        self.gradients: dict[int, dict[tuple[int, int], Value]] = defaultdict(dict)
        """What a `Tape` has so far of each value's gradient, by its number and then by `first` and `size`."""
        self._sizes: list[int] = []
        self._calls: list[_Call] = []
        self._subsets = 1
        self._memories = 1
        self._least_tokens = 0

    def __len__(self) -> int:
        return len(self._calls)

    def new(self, size: int, like: Value | None = None) -> Value:
        """A value for the same tokens as `like`, or for all."""
        self._sizes.append(size)
        return Value(len(self._sizes) - 1, 0, size, like.subset if like else 0)

    def new_in(self, subset: int, size: int) -> Value:
        return replace(self.new(size), subset=subset)

    def new_subsets(self, count: int = 1, least_tokens: int = 0) -> int:
        """Returns the number of the first. `least_tokens` is for a subset that may be larger than the batch."""
        self._least_tokens = max(self._least_tokens, least_tokens)
        self._subsets += count
        return self._subsets - count

    def new_planes(self, count: int) -> int:
        self.needs.planes += count
        return self.needs.planes - count

    def new_state(self, size: int, *, lasts: bool = False) -> int:
        """Room for a recurrence's state of so many floats. In the step, only one that `lasts` outlives its kernel."""
        self.needs.shares_prefixes = False
        self.needs.state_size += padded(size)
        if self.purpose.decoding:
            return self.needs.state_size - padded(size)
        return self.new_memory() if lasts else 0

    def new_memory(self) -> int:
        """The number of some memory of the step, which a kernel sizes itself."""
        self._memories += 1
        return self._memories - 1

    def call(
        self,
        kernel: str,
        *values: Value,
        weight: Weight | None = None,
        trained_rows: Weight | None = None,
        data: int | None = None,
        integers: Sequence[int] = (),
        real: float = 0.0,
    ) -> Value:
        """Calls the C++ function of this name. Returns the first of the values, which is what most kernels write.

        A kernel of an add-on is named `source.function`.
        """
        self._calls.append(_Call(kernel, values, weight, trained_rows, data, integers, real))
        return values[0]

    def add(self, y: Value, x: Value) -> Value:
        """In place."""
        return self.call("add", y, y, x, real=1)

    def copy(self, x: Value) -> Value:
        return self.call("scale", self.new(x.size, x), x, real=1)

    def new_rows(self, size: int, like: Value) -> Value:
        """A value with a token in each row, as decoding has them all."""
        return self.new(padded(size), like).part(0, size)

    def to_rows(self, x: Value) -> Value:
        return x if self.purpose.decoding else self.call("to_rows", self.new_rows(x.size, x), x)

    def from_rows(self, x: Value) -> Value:
        return x if self.purpose.decoding else self.call("from_rows", self.new(x.size, x), x)

    def finish(self) -> Program:
        """Gives each value a buffer from its first use to its last. The buffer that came free last is reused first."""
        last_uses = {value.number: index for index, call in enumerate(self._calls) for value in call.values}
        addresses = {name: self.weights.kernels.address(name) for name in {call.kernel for call in self._calls}}
        buffers: dict[int, int] = {}
        buffer_sizes: list[int] = []
        free: dict[int, list[int]] = defaultdict(list)
        instructions = (_Instruction * len(self._calls))()
        for index, (call, instruction) in enumerate(zip(self._calls, instructions, strict=True)):
            for value in call.values:
                size = self._sizes[value.number]
                if value.number not in buffers and free[size]:
                    buffers[value.number] = free[size].pop()
                elif value.number not in buffers:
                    buffers[value.number] = len(buffer_sizes)
                    buffer_sizes.append(size)
            for number in {value.number for value in call.values if last_uses[value.number] == index}:
                free[self._sizes[number]].append(buffers[number])
            instruction.values = tuple((buffers[one.number], one.first, one.size, one.subset) for one in call.values)
            instruction.kernel = addresses[call.kernel]
            instruction.weight = call.weight and call.weight.handle
            instruction.trained_rows = call.trained_rows and call.trained_rows.handle
            instruction.data = call.data
            instruction.integers = tuple(call.integers)
            instruction.real = call.real
        sizes = (c_int32 * len(buffer_sizes))(*buffer_sizes)
        return Program(instructions, sizes, len(instructions), len(sizes), self._subsets, self._least_tokens)
