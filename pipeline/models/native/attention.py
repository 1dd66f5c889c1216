"""Attention and RoPE."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from pipeline.models.native.graph import Node, Tape
from pipeline.models.native.operations import Backward, Operation
from pipeline.models.native.program import ProgramWriter, Value, require


class Span(IntEnum):
    """Which keys a query sees. It mirrors kernels/program.h."""

    CAUSAL = 0
    WINDOW = 1
    """The last few, with its own."""
    SEGMENT = 2
    """Those since its segment began."""
    ALL = 3
    """All, where they are in no sequence."""


class Keys(NamedTuple):
    stacked: Node
    """The keys of all heads, and then their values."""
    span: Span = Span.CAUSAL
    length: int = 0
    """Of a window or a segment."""


@dataclass(frozen=True)
class Rope(Operation):
    """Rotates the first so many heads, in place."""

    heads: int
    interleaved: bool = True
    """Whether it rotates the channels (2i, 2i + 1) of a head together, or (i, i + E/2)."""

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        size = program.head_dim
        require(self.heads * size <= x.size, "rotary embedding")

        def rotate(value: Value, direction: int) -> Value:
            program.call("rotate", value.part(0, self.heads * size), integers=(size, self.interleaved), real=direction)
            return replace(value, recompute=None)

        return rotate(x, 1), lambda dy: rotate(dy, -1)


def _attend(
    program: ProgramWriter, q: Value, kv: Value, span: Span = Span.CAUSAL, length: int = 0
) -> tuple[Value, Value, Callable[..., Value]]:
    """Returns the result, the logarithm of each softmax's total, and how to write the backward pass."""
    size = program.head_dim
    heads = q.size // size
    kv_heads = kv.size // (2 * size)
    require(q.size == heads * size and kv.size == 2 * kv_heads * size > 0 and heads % kv_heads == 0, "attention")
    program.needs.shares_prefixes &= span == Span.CAUSAL
    plane = program.new_planes(0 if span == Span.ALL else kv_heads)
    shape = (heads, kv_heads, size, program.weights.matmul.bf16, span, length, plane)
    log_totals = program.new(heads, q)
    y = program.call("attend", program.new(q.size, q), log_totals, q, kv, integers=shape)
    return y, log_totals, lambda *values: program.call("attend_backward", *values, q, kv, integers=shape)


@dataclass(frozen=True)
class Attention(Operation):
    """Causal grouped-query attention. Its input stacks the queries, the keys and the values."""

    heads: int
    head_dim: int

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        require(self.head_dim == program.head_dim, "rotary embedding")
        size = self.heads * self.head_dim
        y, log_totals, attend_backward = _attend(program, x.part(0, size), x.part(size, x.size - size))

        def backward(dy: Value) -> Value:
            dx = program.new(x.size, x)
            attend_backward(dx.part(0, size), dx.part(size, x.size - size), dy, y, log_totals)
            return dx

        return y, backward


def attend_jointly(q: Node, key_sets: Sequence[Keys]) -> Node:
    """Attention with one softmax over several sets of keys.

    Each set is attended to alone, and the results are weighted by their softmaxes' totals. Given the joint result and
    total, the usual backward pass of each set is then right as it is.
    """
    tape = q.tape
    program = tape.program
    parts = [_attend(program, q.value, keys.stacked.value, keys.span, keys.length) for keys in key_sets]
    unrecorded = Tape(program)
    results = [(Node(unrecorded, y), Node(unrecorded, log_totals)) for y, log_totals, _ in parts]
    y, log_totals = results[0]
    for own, own_log_totals in results[1:]:
        log_ratio = own_log_totals - log_totals
        y = y + (own - y) * log_ratio.apply("sigmoid")
        log_totals = log_totals + log_ratio.apply("softplus")

    def backward(dy: Value) -> None:
        for keys, (_, _, attend_backward) in zip(key_sets, parts, strict=True):
            kv = keys.stacked.value
            dq = program.new(q.size, q.value)
            dkv = program.new(kv.size, kv)
            attend_backward(dq, dkv, dy, y.value, log_totals.value)
            tape.add_gradient(q.value, dq)
            tape.add_gradient(kv, dkv)

    return tape.record(y.value, backward)
