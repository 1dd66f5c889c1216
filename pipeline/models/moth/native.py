"""Moth's operations for the native kernels. `network.py` is the definition."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipeline.models.moth.engram import LEAST_AGREEMENT, Engram
from pipeline.models.native.attention import Keys, Rope, Span, attend_jointly
from pipeline.models.native.graph import Graph, Node, Remember
from pipeline.models.native.linear import Linear
from pipeline.models.native.network import Head, Network
from pipeline.models.native.operations import Activation, Norm, Operation, Residual, Sequential
from pipeline.models.native.stored import Stored, Table
from pipeline.models.norms import EPS


def _norm(size: int, heads: int | None = None) -> Norm:
    return Norm(torch.ones(size), EPS, heads=heads)


def _engram(engram: Engram, first_kind: int, x: Node) -> Node:
    """x is normalised."""
    table = Table(Stored.of(engram.table.weight), is_sparse=True)
    rows = x.tape.lookup(table, range(first_kind, first_kind + len(engram.sizes_S)))
    keys, values = rows.through(Linear.of(engram.w_k.weight, engram.w_v.weight), _norm(x.size, heads=1)).chunk(2)
    agreement = (x * keys).sum() * x.size**-0.5
    return agreement.apply("signed_root", LEAST_AGREEMENT).apply("sigmoid") * values


def _rotated(head_dim: int, heads: int, *weights: Tensor) -> Sequential:
    """Projections, whose first so many heads are queries or keys."""
    return Sequential([Linear.of(*weights), _norm(head_dim, heads), Rope(heads)])


def _attention(attn: Any, shared: Remember, h: Node) -> Node:
    sizes = [attn.w_q.out_features, attn.w_kv_local.out_features]
    heads = (sizes[0] + sizes[1] // 2) // attn.head_dim
    queries, local = h.through(_rotated(attn.head_dim, heads, attn.w_q.weight, attn.w_kv_local.weight)).split(*sizes)
    return attend_jointly(queries, [Keys(shared.on(h.tape)), Keys(local, Span.WINDOW, attn.window)])


def network(model: Any) -> Network:
    settings = model.settings
    norm = _norm(settings.width)
    engrams = [block.engram for block in model.blocks if block.engram is not None]
    operations: list[Operation] = []
    for block in model.blocks:
        attn = block.attn
        if block.engram is not None:
            first_kind = 1 + engrams.index(block.engram) * settings.slots
            operations.append(Residual(Sequential([norm, Graph(partial(_engram, block.engram, first_kind))])))
        if attn.w_kv_global is not None:
            shared = Remember(Sequential([norm, _rotated(attn.head_dim, settings.n_kv_heads, attn.w_kv_global.weight)]))
            operations.append(shared)
        attention = Sequential([norm, Graph(partial(_attention, attn, shared)), Linear.of(attn.w_o.weight)])
        up, down = (Linear.of(layer.weight) for layer in (block.mlp.up, block.mlp.down))
        mlp = Sequential([norm, up, Activation("relu_squared"), down])
        operations += [Residual(attention), Residual(mlp)]

    def ids_and_targets(tokens_BT: Tensor, documents_BT: Tensor | None, targets_BT: Tensor) -> tuple[Tensor, Tensor]:
        recent_BTK = model.ngram_ids(tokens_BT, documents_BT, None)
        addresses = [engram.addresses(recent_BTK) for engram in engrams]
        return torch.cat([tokens_BT[..., None], *addresses], dim=-1), targets_BT

    cos_sin = model.rotary.cos_sin_TP2.float().contiguous()
    return Network(
        Table(Stored.of(model.embed.weight)),
        Sequential([*operations, norm]),
        [Head(Table(Stored.of(model.head.weight)), soft_cap=settings.logit_softcap)],
        lambda _: cos_sin,
        ids_and_targets=ids_and_targets if engrams else None,
    )
