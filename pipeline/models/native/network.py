"""A model as the native code sees it: an embedding, a list of operations, and output heads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from pipeline.models.native.graph import Node, Tape
from pipeline.models.native.operations import Operation
from pipeline.models.native.program import ProgramWriter, Purpose, require
from pipeline.models.native.stored import Table
from pipeline.models.native.weights import Weights


@dataclass(frozen=True)
class Head:
    """An output head with its cross-entropy."""

    table: Table
    soft_cap: float = 0.0
    name: str | None = None
    """Under which its loss is logged."""
    auxiliary_weight: float | None = None
    """For a head that is no part of the likelihood: the weight of its loss in training."""
    before: Operation | None = None
    """Makes its input from the hidden state."""


@dataclass(frozen=True)
class Network:
    embedding: Table | Callable[[Tape], Node]
    body: Operation
    heads: Sequence[Head]
    """The first predicts the token id."""
    cos_sin: Callable[[int], Tensor]
    """RoPE's cosines and sines for at least so many positions, or for all that the model has, as [T, E/2, 2]."""
    trial_length: int | None = None
    """Limits the sequence on which it is compared with the model, if nothing in the model can change further on.

    It is 0 for bare weights, which have no code of their own to be compared with.
    """
    ids_and_targets: Callable[[Tensor, Tensor | None, Tensor], tuple[Tensor, Tensor]] | None = None
    """For a network with several kinds of id or several heads. From a batch's tokens, documents and targets, it makes
    the ids that `Tape.lookup` reads and each head's targets, both with the kind or the head as their last axis."""
    token_sizes: Sequence[int] = ()
    """If a token is a row of features: how many values each has."""

    def writer(self, weights: Weights, purpose: Purpose) -> ProgramWriter:
        return ProgramWriter(weights, purpose, 2 * self.cos_sin(1).shape[1])

    def hidden_states(self, program: ProgramWriter) -> Node:
        """Writes the pass from the ids to the heads' input."""
        tape = Tape(program)
        x = tape.lookup(self.embedding) if isinstance(self.embedding, Table) else self.embedding(tape)
        return x.through(self.body)

    def write_losses(self, program: ProgramWriter) -> Tape:
        """Writes the forward pass of the step. The tape then writes the backward pass."""
        hidden = self.hidden_states(program)
        for number, head in enumerate(self.heads):
            _write_loss(hidden.through(head.before) if head.before else hidden, head, number)
        return hidden.tape


def _write_loss(x: Node, head: Head, number: int) -> None:
    program = x.tape.program
    require(x.size == head.table.weight.columns, "head")

    def call(kernel: str, *values: Node, transposed: bool) -> None:
        program.call(
            kernel,
            *(node.value for node in values),
            weight=program.weights.matrix([head.table.weight], transposed=transposed),
            trained_rows=program.weights.trained_rows(head.table),
            integers=[number],
            real=head.soft_cap,
        )

    def backward() -> None:
        dx = Node(x.tape, program.new(x.size))
        call("head_backward", dx, x, transposed=True)
        x.tape.add_gradient(x.value, dx.value)

    call("head", x, transposed=False)
    x.tape.record_loss(backward)
