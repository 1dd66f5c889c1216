"""Luna's operations for the native kernels. `network.py` is the definition."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.config.syllables import FEATURES
from pipeline.models.base import IGNORE
from pipeline.models.native.graph import Graph, Node, Tape, concatenate
from pipeline.models.native.network import Head, Network
from pipeline.models.native.stored import Stored, Table
from pipeline.models.native.walking import Walker
from pipeline.tokenization import syllable as columns

NEXT_SYLLABLE = len(FEATURES)
"""The kind of id that follows a token's features."""


def _lookup(tape: Tape, layer: nn.Embedding, kind: int) -> Node:
    return tape.lookup(Table(Stored.of(layer.weight)), [kind])


def _head_tables(model: Any) -> list[Table]:
    stored = [Stored.of(head.weight) for head in model.heads]
    if model.settings.fuse_output_heads:
        firsts = accumulate(model.head_sizes, initial=0)
        stored = [
            replace(stored[0], first_row=at, rows=size) for at, size in zip(firsts, model.head_sizes, strict=False)
        ]
    return list(map(Table, stored))


def network(model: Any, head_columns: tuple[int, ...], auxiliary_weight: float) -> Network:
    walker = Walker(interleaved=True)
    dropout = walker.dropout(model.dropout)

    def embed(tape: Tape) -> Node:
        identity = _lookup(tape, model.syllable, columns.SYLLABLE)
        parts = [_lookup(tape, part, columns.ONSET + index) for index, part in enumerate(model.parts)]
        sound = concatenate(*parts).through(walker.linear(model.sound))
        gate = concatenate(identity, sound).through(walker.linear(model.gate)).apply("sigmoid")
        x = sound + gate * (identity - sound)
        for index, feature in enumerate(model.features):
            x = x + _lookup(tape, feature, columns.POSITION + index)
        return x.through(dropout)

    def flags_input(hidden: Node) -> Node:
        both = concatenate(hidden, _lookup(hidden.tape, model.syllable, NEXT_SYLLABLE))
        return both.through(walker.linear(model.flags_hidden)).apply("silu")

    def ids_and_targets(rows_BT9: Tensor, _: Tensor | None, targets_BT9: Tensor) -> tuple[Tensor, Tensor]:
        syllables_BT1 = targets_BT9[..., [columns.SYLLABLE]]
        targets = torch.cat([targets_BT9[..., head_columns], model.flags_of(targets_BT9)[..., None]], dim=-1)
        return torch.cat([rows_BT9, syllables_BT1.clamp(min=0)], dim=-1), targets.masked_fill(
            syllables_BT1 == IGNORE, IGNORE
        )

    share = auxiliary_weight / (len(head_columns) - 1)
    heads = [
        Head(table, name=FEATURES[column], auxiliary_weight=None if column == columns.SYLLABLE else share)
        for column, table in zip(head_columns, _head_tables(model), strict=True)
    ]
    heads.append(Head(Table(Stored.of(model.flags_out.weight)), name="flags", before=Graph(flags_input)))
    body, cos_sin = model.native_stack(walker)
    return Network(embed, body, heads, cos_sin, ids_and_targets=ids_and_targets, token_sizes=model.sizes)
