"""The basic operations from which a family composes its native network. Each writes the kernel calls of both passes.

`forward` returns its result, and a function that writes the backward pass: it is given the result's gradient, which it
may overwrite, and returns the input's. A gradient's name is its value's with a d in front.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pipeline.models.native.program import ProgramWriter, Value, require
from pipeline.models.native.stored import Stored

Backward = Callable[[Value], Value]


def again(x: Value) -> Value:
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
    """x + branch(x), in place. The branch begins with a `Norm`, and ends with a `Linear`, `Dropout` or `Graph`."""

    branch: Operation

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        checkpoint = program.copy(x) if program.purpose.checkpoints else None
        y, branch_backward = self.branch.forward(program, x)
        require(y.size == x.size, "residual branch")

        def backward(dy: Value) -> Value:
            program.is_recomputing = True
            own = self.branch.forward(program, checkpoint)[1] if checkpoint else branch_backward
            return program.add(dy, own(dy))

        return program.add(x, y), backward


@dataclass(frozen=True)
class Narrow(Operation):
    """Keeps only the tokens of a subset."""

    subset: int

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        y = program.call("narrow", program.new_in(self.subset, x.size), x)
        return y, lambda dy: Widen().forward(program, dy)[0]


@dataclass(frozen=True)
class Widen(Operation):
    """From a subset back to all tokens. The others get 0."""

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        return program.call("widen", program.new(x.size), x), lambda dy: Narrow(x.subset).forward(program, dy)[0]


@dataclass(frozen=True)
class OnNeededTokens(Operation):
    """A part of the last block that treats each token alone. Only the head reads its results, and only for targets."""

    branch: Operation

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        if not program.purpose.narrows:
            return self.branch.forward(program, x)
        subset = program.new_subsets()
        program.call("choose_needed", x, integers=[subset])
        return Sequential([Narrow(subset), self.branch, Widen()]).forward(program, x)


@dataclass(frozen=True)
class Dropout(Operation):
    rate: float
    site: int
    """A number that no other dropout of the model has, so that their masks are independent."""

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        program.needs.has_dropout |= self.rate > 0

        def drop(value: Value) -> Value:
            if not (self.rate and program.purpose.training):
                return value
            return program.call("dropout", program.new(value.size, value), value, integers=[self.site], real=self.rate)

        return replace(drop(x), recompute=x.recompute and (lambda: drop(again(x)))), drop


@dataclass(frozen=True)
class Norm(Operation):
    """RMSNorm, of each run of features that is as long as its weight.

    With `heads`, it works in place, on that many runs from the feature `first` on.
    """

    weight: Tensor
    eps: float
    first: int = 0
    heads: int | None = None

    @classmethod
    def to_length(cls, size: int, length: float = 1.0) -> "Norm":
        """Scales each run to this Euclidean length, as `F.normalize` does."""
        return cls(torch.full((size,), length * size**-0.5), 1e-24 / size)

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        weight = program.weights.plain(Stored.of(self.weight))
        runs = self.heads or x.size // len(self.weight)
        size = runs * len(self.weight)
        require(self.weight.ndim == 1 and (self.first + size <= x.size if self.heads else size == x.size), "norm")
        y = x if self.heads else program.new(size, x)
        unit = program.new(size, x)
        factors = program.new(runs, x)
        parts = (y.part(self.first, size), unit, factors, x.part(self.first, size))
        program.call("norm", *parts, weight=weight, real=self.eps)

        def recompute() -> Value:
            return program.call("norm_again", program.new(size, x), unit, weight=weight)

        def backward(dy: Value) -> Value:
            if weight.is_trained:
                program.call("vector_gradient", dy.part(self.first, size), unit, weight=weight)
            program.call("norm_backward", dy.part(self.first, size), unit, factors, weight=weight)
            return dy

        return y if self.heads else replace(y, recompute=recompute), backward


@dataclass(frozen=True)
class SwiGLU(Operation):
    """SiLU(gate) ⊙ up. Its input stacks the two."""

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        require(x.size % 2 == 0, "MLP")
        size = x.size // 2

        def compute() -> Value:
            return program.call("swiglu", program.new(size, x), x.part(0, size), x.part(size, size))

        return replace(compute(), recompute=compute), lambda dy: program.call("swiglu_backward", x, dy)


@dataclass(frozen=True)
class Activation(Operation):
    """One of the functions in kernels/functions.cpp."""

    name: str
    floor: float = 0.0

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        def compute() -> Value:
            return program.call(f"functions.apply_{self.name}", program.new(x.size, x), x, real=self.floor)

        def backward(dy: Value) -> Value:
            return program.call(f"functions.reverse_{self.name}", dy, x, real=self.floor)

        return replace(compute(), recompute=compute), backward
