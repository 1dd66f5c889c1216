"""Automatic differentiation, for the parts of a network that are no chain of operations, such as a gate.

A function of `Node`s reads like the PyTorch code that it mirrors. Running it writes the forward pass, and records on a
`Tape` how to write the backward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from torch import Tensor

from pipeline.models.native.operations import Activation, Backward, Narrow, Operation, Sequential, Widen
from pipeline.models.native.program import ProgramWriter, Value, require
from pipeline.models.native.stored import Stored, Table


class Tape:
    def __init__(self, program: ProgramWriter) -> None:
        self.program = program
        self._records: list[tuple[Value | None, Callable[..., object]]] = []

    def record(self, y: Value, backward: Callable[[Value], object]) -> "Node":
        """`backward` gets the gradient of y, and calls `add_gradient` for each input."""
        self._records.append((y, backward))
        return Node(self, y)

    def record_loss(self, backward: Callable[[], object]) -> None:
        self._records.append((None, backward))

    def add_gradient(self, x: Value, dx: Value) -> None:
        """The tape may overwrite `dx` from now on."""
        pieces = self.program.gradients[x.number]
        place = (x.first, x.size)
        pieces[place] = self.program.add(pieces[place], dx) if place in pieces else dx

    def take_gradient(self, y: Value) -> Value:
        """Puts it together from the gradients of its parts."""
        program = self.program
        known = program.gradients[y.number]
        places = sorted(place for place in known if y.first <= place[0] < y.first + y.size)
        pieces = {(first - y.first, size): known.pop((first, size)) for first, size in places}
        total = pieces.pop((0, y.size), None)
        bounds = [*(first for first, _ in pieces), y.size]
        is_tiling = total is None and bounds == list(accumulate((size for _, size in pieces), initial=0))
        total = total or (program.new(y.size, y) if is_tiling else program.call("clear", program.new(y.size, y)))
        for place, piece in pieces.items():
            if is_tiling:
                program.call("scale", total.part(*place), piece, real=1)
            else:
                program.add(total.part(*place), piece)
        return total

    def backward(self) -> None:
        for y, backward in reversed(self._records):
            backward(*([self.take_gradient(y)] if y else []))

    def lookup(self, table: Table, kinds: Sequence[int] = (0,)) -> "Node":
        """The table's rows for these kinds of id, side by side."""
        program = self.program
        weight = program.weights.table(table)
        trained_rows = program.weights.trained_rows(table)
        size = table.weight.columns
        y = program.new(len(kinds) * size)
        padding_id = -1 if table.padding_id is None else table.padding_id
        limits = program.needs.id_limits
        limits |= {kind: min(table.weight.rows, limits.get(kind, table.weight.rows)) for kind in kinds}

        def call(kernel: str, value: Value) -> None:
            for index, kind in enumerate(kinds):
                part = value.part(index * size, size)
                program.call(kernel, part, weight=weight, trained_rows=trained_rows, integers=[kind, padding_id])

        call("lookup", y)
        is_trained = weight.is_trained or trained_rows
        return self.record(y, partial(call, "lookup_gradient") if is_trained else lambda _: None)

    def rows_as_tokens(self, matrix: Tensor, beside: "Node") -> "Node":
        """Each row becomes a token that is in no sequence."""
        program = self.program
        weight = program.weights.plain(Stored.of(matrix))
        subset = program.new_subsets(least_tokens=weight.stack.rows)
        program.call("subsets.choose_new", beside.value, integers=[subset, weight.stack.rows])
        y = program.call("subsets.rows_as_tokens", program.new_in(subset, weight.stack.columns), weight=weight)
        return self.record(y, lambda dy: program.call("subsets.rows_as_tokens_gradient", dy, weight=weight))


@dataclass(frozen=True)
class Node:
    """A value on a tape. In arithmetic, each feature of the smaller operand stands for a run of the larger one's."""

    tape: Tape
    value: Value

    @property
    def size(self) -> int:
        return self.value.size

    def _call(self, kernel: str, size: int, *inputs: Value, real: float = 0.0) -> Value:
        program = self.tape.program
        return program.call(kernel, program.new(size, self.value), *inputs, real=real)

    def _then(self, y: Value, backward: Backward) -> "Node":
        return self.tape.record(y, lambda dy: self.tape.add_gradient(self.value, backward(dy)))

    def through(self, *operations: Operation) -> "Node":
        """If the first works in place, nothing else may read this node."""
        return self._then(*Sequential(operations).forward(self.tape.program, self.value))

    def apply(self, function: str, floor: float = 0.0) -> "Node":
        return self.through(Activation(function, floor))

    def split(self, *sizes: int) -> list["Node"]:
        require(sum(sizes) == self.size, "projection")
        firsts = accumulate(sizes, initial=0)
        return [Node(self.tape, self.value.part(first, size)) for first, size in zip(firsts, sizes, strict=False)]

    def chunk(self, count: int) -> list["Node"]:
        return self.split(*[self.size // count] * count)

    def repeat(self, size: int) -> "Node":
        if size == self.size:
            return self
        require(size % self.size == 0, "gate")
        return self._then(self._call("repeat", size, self.value), lambda dy: self._call("sum_runs", self.size, dy))

    def sum(self, runs: int = 1) -> "Node":
        """Cuts the features into so many runs, and sums each."""
        require(self.size % runs == 0, "gate")
        return self._then(self._call("sum_runs", runs, self.value), lambda dy: self._call("repeat", self.size, dy))

    def constant(self, vector: Tensor) -> "Node":
        """A vector of weights, for each of this node's tokens."""
        program = self.tape.program
        weight = program.weights.plain(Stored.of(vector))
        y = program.call("add_bias", self._call("clear", len(vector)), weight=weight)
        return self.tape.record(y, lambda dy: program.call("vector_gradient", dy, weight=weight))

    def _with(self, other: "Node | Tensor") -> tuple[Value, Value]:
        other = other if isinstance(other, Node) else self.constant(other)
        size = max(self.size, other.size)
        return self.repeat(size).value, other.repeat(size).value

    def _plus(self, other: "Node | Tensor", sign: float) -> "Node":
        a, b = self._with(other)

        def backward(dy: Value) -> None:
            self.tape.add_gradient(b, self._call("scale", b.size, dy, real=sign))
            self.tape.add_gradient(a, dy)

        return self.tape.record(self._call("add", a.size, a, b, real=sign), backward)

    def __add__(self, other: "Node | Tensor") -> "Node":
        return self._plus(other, 1)

    def __sub__(self, other: "Node") -> "Node":
        return self._plus(other, -1)

    def __neg__(self) -> "Node":
        return self * -1.0

    def __mul__(self, other: "Node | Tensor | float") -> "Node":
        program = self.tape.program
        if isinstance(other, int | float):
            y = self._call("scale", self.size, self.value, real=other)
            return self._then(y, lambda dy: program.call("scale", dy, dy, real=other))
        a, b = self._with(other)

        def backward(dy: Value) -> None:
            self.tape.add_gradient(b, self._call("times", b.size, dy, a))
            self.tape.add_gradient(a, program.call("times", dy, dy, b))

        return self.tape.record(self._call("times", a.size, a, b), backward)

    def detached(self) -> "Node":
        """The same value on a tape that is thrown away, so that nothing computed from it has a backward pass."""
        return Node(Tape(self.tape.program), self.value)

    def widened(self) -> "Node":
        return self.through(Widen())

    def segments(self, length: int) -> Iterator["Node"]:
        """The first so many tokens of each sequence, then the next, and so on. Decoding has one segment at a time."""
        program = self.tape.program
        program.needs.segment_length = length
        for index in [-1] if program.purpose.decoding else range(program.purpose.segments):
            subset = program.new_subsets()
            program.call("subsets.choose_segment", self.value, integers=[subset, length, index])
            yield self.through(Narrow(subset))

    def route(self, bias: Tensor, top: int, load: Tensor) -> tuple["Node", list[Narrow]]:
        """Gives each token to the `top` experts by these scores plus the bias, and counts them in `load`.

        Returns 1 for each chosen expert and 0 for the others, and for each expert how to take its tokens.
        """
        program = self.tape.program
        first = program.new_subsets(self.size)
        is_chosen = program.call(
            "subsets.route",
            program.new(self.size),
            self.value,
            weight=program.weights.plain(Stored.of(bias)),
            data=load.data_ptr() if program.purpose.tallies and not program.is_recomputing else None,
            integers=[first, top],
        )
        return Node(self.tape, is_chosen), [Narrow(first + expert) for expert in range(self.size)]


def concatenate(*nodes: Node) -> Node:
    tape = nodes[0].tape
    y = tape.program.new(sum(node.size for node in nodes), nodes[0].value)
    places = list(zip(accumulate((node.size for node in nodes), initial=0), nodes, strict=False))
    for first, node in places:
        tape.program.call("scale", y.part(first, node.size), node.value, real=1)

    def backward(dy: Value) -> None:
        for first, node in places:
            tape.add_gradient(node.value, dy.part(first, node.size))

    return tape.record(y, backward)


@dataclass(frozen=True)
class Graph(Operation):
    function: Callable[[Node], Node]

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        tape = Tape(program)
        y = self.function(Node(tape, x)).value

        def backward(dy: Value) -> Value:
            tape.add_gradient(y, program.copy(dy))  # A `Residual` still needs dy.
            tape.backward()
            return tape.take_gradient(x)

        return y, backward


@dataclass(frozen=True, eq=False)
class Remember(Operation):
    """Passes its input on, and computes something from it for later blocks, such as keys and values that they share."""

    branch: Operation

    def forward(self, program: ProgramWriter, x: Value) -> tuple[Value, Backward]:
        y, branch_backward = self.branch.forward(program, x)
        program.remembered[self] = y
        return x, lambda dx: program.add(dx, branch_backward(Tape(program).take_gradient(y)))

    def on(self, tape: Tape) -> Node:
        return Node(tape, tape.program.remembered[self])
