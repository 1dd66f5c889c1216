"""Linear layers, with their biases and LoRA's adapters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from pipeline.models.native.operations import Backward, Dropout, Operation, again
from pipeline.models.native.program import ProgramWriter, Value, require
from pipeline.models.native.stored import Stored

ADD = (1,)
"""The `integers` of a product that is added to its result."""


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
        a = program.weights.exact([adapter.a for adapter in self.adapters])
        low = program.call("linear", program.new(a.stack.rows, x), dropout.forward(program, x)[0], weight=a)
        program.call("scale", low, low, real=scale)
        low_firsts = accumulate((adapter.a.rows for adapter in self.adapters), initial=0)
        bs = [
            (program.weights.exact([adapter.b]), (first, adapter.b.rows), (low_first, adapter.a.rows))
            for adapter, first, low_first in zip(self.adapters, self.firsts, low_firsts, strict=False)
        ]
        for b, features, ranks in bs:
            program.call("linear", y.part(*features), low.part(*ranks), weight=b, integers=ADD)

        def backward(dx: Value, dy: Value, x: Value) -> None:
            dlow = program.new(low.size, x)
            for b, features, ranks in bs:
                program.call("linear_gradient", dy.part(*features), low.part(*ranks), weight=b)
                program.call("linear_backward", dlow.part(*ranks), dy.part(*features), weight=b)
            program.call("scale", dlow, dlow, real=scale)
            dropped, drop = dropout.forward(program, x)
            program.call("linear_gradient", dlow, dropped, weight=a)
            if dropout.rate:
                program.add(dx, drop(program.call("linear_backward", program.new(x.size, x), dlow, weight=a)))
            else:
                program.call("linear_backward", dx, dlow, weight=a, integers=ADD)

        return backward


@dataclass(frozen=True)
class Linear(Operation):
    """Linear layers with the same input, as one product. Their results are stacked."""

    projections: Sequence[Projection]
    exact: bool = False
    """Whether it multiplies in float32 in any precision, as a router or a gate should."""

    @classmethod
    def of(cls, *weights: Tensor, exact: bool = False) -> "Linear":
        return cls([Projection(Stored.of(weight)) for weight in weights], exact)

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
        require(all(part.columns == x.size for part in parts), "linear layer")
        weight = program.weights.exact(parts) if self.exact else program.weights.matrix(parts)
        if weight.codes is None:
            y = program.call("linear", program.new(weight.stack.rows, x), x, weight=weight)
        else:
            rounds = 1 if program.weights.matmul.int8 else 2
            values = (program.new_rows(weight.stack.rows, x), program.to_rows(x))
            kernel = "ternary.ternary_linear"
            y = program.from_rows(program.call(kernel, *values, weight=weight, data=weight.codes, integers=[rounds]))
        biases = [
            (program.weights.plain(Stored.of(one.bias)), (first, one.weight.rows))
            for one, first in self._placed()
            if one.bias is not None
        ]
        for bias, features in biases:
            program.call("add_bias", y.part(*features), weight=bias)
        adapter_backwards = [adapters.add_to(program, y, x) for adapters in self._adapters()]

        def backward(dy: Value) -> Value:
            transposed = weight if self.exact else program.weights.matrix(parts, transposed=True)
            dx = program.call("linear_backward", program.new(x.size, x), dy, weight=transposed)
            inputs = again(x) if weight.is_trained or adapter_backwards else x
            if weight.is_trained:
                program.call("linear_gradient", dy, inputs, weight=weight)
            for bias, features in biases:
                if bias.is_trained:
                    program.call("vector_gradient", dy.part(*features), weight=bias)
            for adapter_backward in adapter_backwards:
                adapter_backward(dx, dy, inputs)
            return dx

        return y, backward
