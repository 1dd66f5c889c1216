"""The operations from which a family composes its native network. Each writes the kernel calls of both passes.

`forward` returns its result, and a function that writes the backward pass: it is given the result's gradient, which it
may overwrite, and returns the input's. A gradient's name is its value's with a d in front.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from torch import Tensor

from pipeline.errors import UnavailableError
from pipeline.models.native.program import ProgramWriter, Value
from pipeline.models.native.stored import Stored, Table

Backward = Callable[[Value], Value]
ADD = (1,)
"""The `integers` of a product that is added to its result."""


def _require(fits: bool, part: str) -> None:
    """The kernels trust their shapes."""
    if not fits:
        raise UnavailableError(f"the model's {part} has a shape that the native step doesn't know")


def _again(x: Value) -> Value:
    return x.recompute() if x.recompute else x


class Operation(ABC):
    @abstractmethod
    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]: ...


@dataclass(frozen=True)
class Sequential(Operation):
    operations: Sequence[Operation]

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        backwards = []
        for operation in self.operations:
            x, own = operation.forward(program, x)
            backwards.append(own)

        def backward(dy: Value) -> Value:
            for own in reversed(backwards):
                dy = own(dy)
            return dy

        return x, backward


@dataclass(frozen=True)
class Residual(Operation):
    """x + branch(x), in place. The branch begins with a `Norm`, and ends with a `Linear` and maybe a `Dropout`."""

    branch: Operation

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        checkpoint = program.call("scale", program.new(x.size), x, real=1) if program.checkpoints else None
        y, branch_backward = self.branch.forward(program, x)
        _require(y.size == x.size, "residual branch")

        def backward(dy: Value) -> Value:
            own = self.branch.forward(program, checkpoint)[1] if checkpoint else branch_backward
            return program.call("add", dy, own(dy))

        return program.call("add", x, y), backward


@dataclass(frozen=True)
class OnNeededTokens(Operation):
    """A part of the last block that treats each token alone. Only the head reads its results, and only for targets."""

    branch: Operation

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        if not program.narrows:
            return self.branch.forward(program, x)
        with program.narrowed(x) as narrow:
            y, branch_backward = self.branch.forward(program, narrow)

        def backward(dy: Value) -> Value:
            with program.narrowed(dy) as narrow:
                dx = branch_backward(narrow)
            return program.widened(dx)

        return program.widened(y), backward


@dataclass(frozen=True)
class Dropout(Operation):
    rate: float
    site: int
    """A number that no other dropout of the model has, so that their masks are independent."""

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        def drop(value: Value) -> Value:
            if not (self.rate and program.training):
                return value
            return program.call("dropout", program.new(value.size), value, integers=[self.site], real=self.rate)

        return replace(drop(x), recompute=x.recompute and (lambda: drop(_again(x)))), drop


@dataclass(frozen=True)
class Norm(Operation):
    """RMSNorm. With `heads`, it normalises that many heads from the feature `first` on, each alone and in place."""

    weight: Tensor
    eps: float
    first: int = 0
    heads: int | None = None

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        weight = program.weights.plain(Stored.of(self.weight))
        size = (self.heads or 1) * len(self.weight)
        _require(self.weight.ndim == 1 and (self.first + size <= x.size if self.heads else size == x.size), "norm")
        y = x if self.heads else program.new(size)
        unit = program.new(size)
        factors = program.new(self.heads or 1)
        parts = (y.part(self.first, size), unit, factors, x.part(self.first, size))
        program.call("norm", *parts, weight=weight, real=self.eps)

        def recompute() -> Value:
            return program.call("norm_again", program.new(size), unit, weight=weight)

        def backward(dy: Value) -> Value:
            if weight.is_trained:
                program.call("vector_gradient", dy.part(self.first, size), unit, weight=weight)
            program.call("norm_backward", dy.part(self.first, size), unit, factors, weight=weight)
            return dy

        return y if self.heads else replace(y, recompute=recompute), backward


@dataclass(frozen=True)
class Adapter:
    """LoRA: it adds scale · B·A·dropout(x)."""

    a: Stored
    b: Stored
    scale: float
    dropout: Dropout


@dataclass(frozen=True)
class Projection:
    weight: Stored
    bias: Tensor | None = None
    adapter: Adapter | None = None


@dataclass(frozen=True)
class _Adapters:
    """Adapters of one `Linear` that have the same input, so that their A matrices are one product."""

    adapters: Sequence[Adapter]
    firsts: Sequence[int]
    """The first feature of the result that each adds to."""

    def add_to(self, program: ProgramWriter, y: Value, x: Value) -> Callable[[Value, Value, Value], None]:
        dropout = self.adapters[0].dropout
        scale = self.adapters[0].scale
        a = program.weights.adapter([adapter.a for adapter in self.adapters])
        low = program.call("linear", program.new(a.stack.rows), dropout.forward(program, x)[0], weight=a)
        program.call("scale", low, low, real=scale)
        low_firsts = accumulate((adapter.a.rows for adapter in self.adapters), initial=0)
        bs = [
            (program.weights.adapter([adapter.b]), (first, adapter.b.rows), (low_first, adapter.a.rows))
            for adapter, first, low_first in zip(self.adapters, self.firsts, low_firsts, strict=False)
        ]
        for b, features, ranks in bs:
            program.call("linear", y.part(*features), low.part(*ranks), weight=b, integers=ADD)

        def backward(dx: Value, dy: Value, x: Value) -> None:
            dlow = program.new(low.size)
            for b, features, ranks in bs:
                program.call("linear_gradient", dy.part(*features), low.part(*ranks), weight=b)
                program.call("linear_backward", dlow.part(*ranks), dy.part(*features), weight=b)
            program.call("scale", dlow, dlow, real=scale)
            dropped, drop = dropout.forward(program, x)
            program.call("linear_gradient", dlow, dropped, weight=a)
            if dropout.rate:
                program.call("add", dx, drop(program.call("linear_backward", program.new(x.size), dlow, weight=a)))
            else:
                program.call("linear_backward", dx, dlow, weight=a, integers=ADD)

        return backward


@dataclass(frozen=True)
class Linear(Operation):
    """Linear layers with the same input, as one product. Their results are stacked."""

    projections: Sequence[Projection]

    def _placed(self) -> list[tuple[Projection, int]]:
        firsts = accumulate((one.weight.rows for one in self.projections), initial=0)
        return list(zip(self.projections, firsts, strict=False))

    def _adapters(self) -> list[_Adapters]:
        groups: dict[object, list[tuple[Adapter, int]]] = {}
        for projection, first in self._placed():
            if adapter := projection.adapter:
                groups.setdefault(adapter.dropout if adapter.dropout.rate else adapter.scale, []).append(
                    (adapter, first)
                )
        return [_Adapters(*zip(*group, strict=True)) for group in groups.values()]

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        parts = [projection.weight for projection in self.projections]
        _require(all(part.columns == x.size for part in parts), "linear layer")
        weight = program.weights.matrix(parts)
        y = program.call("linear", program.new(weight.stack.rows), x, weight=weight)
        biases = [
            (program.weights.plain(Stored.of(one.bias)), (first, one.weight.rows))
            for one, first in self._placed()
            if one.bias is not None
        ]
        for bias, features in biases:
            program.call("add_bias", y.part(*features), weight=bias)
        adapter_backwards = [adapters.add_to(program, y, x) for adapters in self._adapters()]

        def backward(dy: Value) -> Value:
            dx = program.new(x.size)
            program.call("linear_backward", dx, dy, weight=program.weights.matrix(parts, transposed=True))
            inputs = _again(x) if weight.is_trained or adapter_backwards else x
            if weight.is_trained:
                program.call("linear_gradient", dy, inputs, weight=weight)
            for bias, features in biases:
                if bias.is_trained:
                    program.call("vector_gradient", dy.part(*features), weight=bias)
            for adapter_backward in adapter_backwards:
                adapter_backward(dx, dy, inputs)
            return dx

        return y, backward


@dataclass(frozen=True)
class Attention(Operation):
    """Causal grouped-query attention with RoPE. Its input stacks the queries, the keys and the values."""

    heads: int
    kv_heads: int
    head_dim: int
    interleaved: bool
    """Whether RoPE rotates the channels (2i, 2i + 1) of a head together, or (i, i + E/2)."""

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        size = self.head_dim
        _require(x.size == (self.heads + 2 * self.kv_heads) * size and self.heads % self.kv_heads == 0, "attention")
        shape = (self.heads, self.kv_heads, size, program.weights.matmul.bf16, program.cached_layers)
        program.cached_layers += 1

        def rotate(qkv: Value, direction: int) -> Value:
            queries_and_keys = qkv.part(0, (self.heads + self.kv_heads) * size)
            program.call("rotate", queries_and_keys, integers=(size, self.interleaved), real=direction)
            return qkv

        log_totals = program.new(self.heads)
        y = program.call("attend", program.new(self.heads * size), log_totals, rotate(x, 1), integers=shape)

        def backward(dy: Value) -> Value:
            return rotate(
                program.call("attend_backward", program.new(x.size), dy, y, log_totals, x, integers=shape), -1
            )

        return y, backward


@dataclass(frozen=True)
class SwiGLU(Operation):
    """SiLU(gate) ⊙ up. Its input stacks the two."""

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        _require(x.size % 2 == 0, "MLP")

        def compute() -> Value:
            return program.call("swiglu", program.new(x.size // 2), x)

        return replace(compute(), recompute=compute), lambda dy: program.call("swiglu_backward", x, dy)


@dataclass(frozen=True)
class Network:
    """A model as the native code sees it: a lookup, a list of operations, and an output head."""

    embedding: Table
    body: Sequential
    head: Table
    cos_sin: Callable[[int], Tensor]
    """RoPE's cosines and sines for at least so many positions, or for all that the model has, as [T, E/2, 2]."""
    trial_length: int | None = None
    """Limits the sequence on which it is compared with the model, if nothing in the model can change further on.

    It is 0 for bare weights, which have no code of their own to be compared with.
    """

    def flat(self, operation: Operation | None = None) -> list[Operation]:
        """All operations that contain no others."""
        operation = operation or self.body
        if isinstance(operation, Sequential):
            return [leaf for part in operation.operations for leaf in self.flat(part)]
        return self.flat(operation.branch) if isinstance(operation, Residual | OnNeededTokens) else [operation]

    @property
    def has_dropout(self) -> bool:
        linears = [one for one in self.flat() if isinstance(one, Linear)]
        adapters = [one.adapter for linear in linears for one in linear.projections if one.adapter]
        operations = [*self.flat(), *(adapter.dropout for adapter in adapters)]
        return any(isinstance(one, Dropout) and one.rate for one in operations)

    def hidden_states(self, program: ProgramWriter) -> tuple[Value, Callable[[Value], None]]:
        """Writes the pass from the token ids to the head's input."""
        rotated = (
            self.cos_sin(1).shape[1:] == (one.head_dim // 2, 2) for one in self.flat() if isinstance(one, Attention)
        )
        _require(all(rotated), "rotary embedding")
        table = program.weights.plain(self.embedding.weight)
        trained_rows = program.weights.trained_rows(self.embedding)
        x = program.call("lookup", program.new(table.stack.columns), weight=table, trained_rows=trained_rows)
        hidden, body_backward = self.body.forward(program, x)
        _require(hidden.size == self.head.weight.columns, "head")

        def backward(dhidden: Value) -> None:
            dx = body_backward(dhidden)
            if table.is_trained or trained_rows:
                padding_id = -1 if self.embedding.padding_id is None else self.embedding.padding_id
                program.call("lookup_gradient", dx, weight=table, trained_rows=trained_rows, integers=[padding_id])

        return hidden, backward
