"""The operations that mix tokens without attention: a short convolution, and recurrences."""

import math
from dataclasses import dataclass

from torch import Tensor

from pipeline.models.native.graph import Node, concatenate
from pipeline.models.native.operations import Backward, Operation
from pipeline.models.native.program import ProgramWriter, Value, padded, require
from pipeline.models.native.stored import Stored


@dataclass(frozen=True)
class Convolution(Operation):
    """A causal depthwise convolution. The weight has a row for each tap, and the last one is for the token itself."""

    weight_KD: Tensor

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        require(self.weight_KD.shape[1:] == (x.size,) and not x.subset, "convolution")
        weight = program.weights.plain(Stored.of(self.weight_KD))
        plane = program.new_planes(math.ceil(x.size / (2 * padded(program.head_dim))))
        rows = program.to_rows(x)
        y = program.call("convolve", program.new_rows(x.size, x), rows, weight=weight, integers=[plane])

        def backward(dy: Value) -> Value:
            dx = program.new_rows(x.size, x)
            return program.from_rows(program.call("convolve_backward", dx, program.to_rows(dy), rows, weight=weight))

        return program.from_rows(y), backward


@dataclass(frozen=True)
class _LinearAttention(Operation):
    shape: tuple[int, int, int, bool]

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        heads, key_size, value_size, _ = self.shape
        require(x.size == heads * (2 * key_size + value_size + 2), "linear attention")
        rows = program.to_rows(x)
        y, errors = (program.new_rows(heads * value_size, x) for _ in range(2))
        state = program.new_state(heads * key_size * padded(value_size))
        program.call("recurrences.linear_attention", y, errors, rows, integers=[*self.shape, state])

        def backward(dy: Value) -> Value:
            values = (program.new_rows(x.size, x), program.to_rows(dy), errors, rows)
            return program.from_rows(
                program.call("recurrences.linear_attention_backward", *values, integers=self.shape)
            )

        return program.from_rows(y), backward


def linear_attention(q: Node, k: Node, v: Node, log_decay: Node, beta: Node, *, delta_rule: bool) -> Node:
    """S ← α·S + β·k·eᵀ and o = Sᵀ·q for each head, where e is v − α·Sᵀ·k under the delta rule, and else v."""
    heads = beta.size
    shape = (heads, k.size // heads, v.size // heads, delta_rule)
    return concatenate(q, k, v, log_decay, beta).through(_LinearAttention(shape))


class _Scan(Operation):
    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        rows = program.to_rows(x)
        size = x.size // 2
        y = program.call("recurrences.scan", program.new_rows(size, x), rows, integers=[program.new_state(size)])

        def backward(dy: Value) -> Value:
            dx = program.new_rows(x.size, x)
            return program.from_rows(program.call("recurrences.scan_backward", dx, program.to_rows(dy), y, rows))

        return program.from_rows(y), backward


def scan(x: Node, decay: Node) -> Node:
    """s ← decay ⊙ s + x"""
    return concatenate(x, decay.repeat(x.size)).through(_Scan())


class NeuralMemory:
    """An MLP for each head that learns as it reads. kernels/memory.cpp has its equations.

    In each of a sequence's `segments`, `recall` comes first and then `memorise`.
    """

    CHUNK = 16
    LARGEST_HEAD = 128
    STATE_PARTS = 4

    def __init__(self, program: ProgramWriter, start: list[Tensor], segment: int, chunk: int, limit: float) -> None:
        """`start` has each layer's initial weights for all heads. An error counts as at most `limit`."""
        inner, size = start[0].shape
        fits = size <= self.LARGEST_HEAD and size % 2 == 0 and len(start) <= 2
        require(fits and chunk == self.CHUNK and segment % chunk == 0, "neural memory")
        self._program = program
        self._inner = inner
        self._weight = program.weights.plain(*map(Stored.of, start))
        self._limit = limit
        states = program.new_state(self.STATE_PARTS * len(start) * inner * padded(size), lasts=True)
        for_backward = [program.new_memory(), program.new_memory()] if program.purpose.training else []
        self._integers = [inner // size, size, segment, states, *for_backward]

    def _run(self, kernel: str, x: Node) -> Node:
        program = self._program

        def call(name: str, size: int, *inputs: Value) -> Value:
            y = program.new_rows(size, x.value)
            program.call(name, y, *inputs, weight=self._weight, integers=self._integers, real=self._limit)
            return program.from_rows(y)

        def backward(dy: Value) -> None:
            x.tape.add_gradient(x.value, call(f"{kernel}_backward", x.size, program.to_rows(dy), rows))

        rows = program.to_rows(x.value)
        return x.tape.record(call(kernel, self._inner, rows), backward)

    def recall(self, q: Node) -> Node:
        """What the memory returned for q as the segment began."""
        require(q.size == self._inner, "neural memory")
        return self._run("memory.recall", q)

    def memorise(self, qkv: Node, keep: Node, eta: Node, theta: Node) -> Node:
        """Learns each k and v, and returns what the memory then gives for q."""
        inputs = concatenate(qkv, keep, eta, theta)
        require(inputs.size == 3 * (self._inner + self._integers[0]), "neural memory")
        return self._run("memory.memorise", inputs)
