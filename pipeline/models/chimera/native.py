"""Chimera's operations for the native kernels. Each function mirrors the module that it is given."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any

import torch
from torch import nn

from pipeline.errors import UnavailableError
from pipeline.models.attention import RotaryEmbedding
from pipeline.models.chimera.bitlinear import BitLinear, row_scales
from pipeline.models.chimera.deltanet import GatedDeltaNet
from pipeline.models.chimera.experts import Experts, TernarySwiGLU
from pipeline.models.chimera.loop import Loop, untrained_loops
from pipeline.models.chimera.memory import MAX_ERROR
from pipeline.models.chimera.mlstm import GATE_CAP, MatrixLstm
from pipeline.models.chimera.settings import MINI_CHUNK
from pipeline.models.chimera.span_knot import SpanKnot
from pipeline.models.chimera.titans import LARGEST_STEP, ROPE_BASE, Titans
from pipeline.models.native.attention import Keys, Rope, Span, attend_jointly
from pipeline.models.native.graph import Graph, Node
from pipeline.models.native.linear import Linear, Projection
from pipeline.models.native.network import Head, Network
from pipeline.models.native.operations import Norm, Operation, Residual, Sequential, SwiGLU
from pipeline.models.native.recurrences import Convolution, NeuralMemory, linear_attention, scan
from pipeline.models.native.stored import Stored, Table

TRIAL_LENGTH = 72
"""It takes a sequence into its second segment under the usual window. Each token risks a near tie between experts."""


def _ternary(*layers: BitLinear) -> Linear:
    return Linear([Projection(replace(Stored.of(layer.weight), ternary_scales=row_scales)) for layer in layers])


def _norm(module: Any) -> Norm:
    return Norm(module.weight, module.eps)


def _layer_norm(module: nn.LayerNorm, x: Node) -> Node:
    size = len(module.weight)
    y = (x - x.sum(x.size // size) * (1 / size)).through(_norm(module))
    return y if module.bias is None else y + module.bias


def _swiglu(module: TernarySwiGLU) -> Sequential:
    return Sequential([_ternary(module.gate_proj, module.up_proj), SwiGLU(), _ternary(module.down_proj)])


def _delta_net(mixer: GatedDeltaNet, x: Node) -> Node:
    size = len(mixer.norm.weight)
    inner = mixer.heads * size
    qkv, gate = x.through(_ternary(mixer.q_proj, mixer.k_proj, mixer.v_proj, mixer.g_proj)).split(3 * inner, inner)
    q, k, v = qkv.through(Convolution(mixer.conv)).apply("silu").chunk(3)
    a, b = x.through(Linear.of(mixer.w_a, mixer.w_b, exact=True)).chunk(2)
    log_decay = -(x.constant(mixer.A_log).apply("exp") * (a + mixer.dt_bias).apply("softplus"))
    q = q.through(Norm.to_length(size, size**-0.5))
    o = linear_attention(q, k.through(Norm.to_length(size)), v, log_decay, b.apply("sigmoid"), delta_rule=True)
    return (o.through(_norm(mixer.norm)) * gate.apply("silu")).through(_ternary(mixer.o_proj))


def _span_knot(mixer: SpanKnot, x: Node) -> Node:
    o = _delta_net(mixer, x)
    logit = o.through(Linear.of(mixer.w_span, exact=True))
    summary = scan(o * logit.apply("sigmoid"), (-logit).apply("sigmoid"))
    return o + summary.through(_ternary(mixer.span_proj)) * mixer.span_gain


def _matrix_lstm(mixer: MatrixLstm, x: Node) -> Node:
    """The gates are capped, so float32 holds the memory without the stabiliser."""
    layers = (mixer.q_proj, mixer.k_proj, mixer.v_proj, mixer.g_proj)
    q, k, v, gate = x.through(_ternary(*layers)).split(*(len(layer.weight) for layer in layers))
    q = q * (q.size / mixer.heads) ** -0.5
    gates = x.through(Linear.of(mixer.w_i, mixer.w_f, exact=True)).chunk(2)
    i, f = (
        ((own + bias) * (1 / GATE_CAP)).apply("tanh") * GATE_CAP
        for own, bias in zip(gates, (mixer.b_i, mixer.b_f), strict=True)
    )
    strength = i.apply("exp")
    read = linear_attention(q, k, v, -(-f).apply("softplus"), strength, delta_rule=False)
    normaliser = (scan(k * strength, f.apply("sigmoid")) * q).sum(mixer.heads)
    h = _layer_norm(mixer.norm, read * normaliser.apply("reciprocal", 1))
    return (gate.apply("sigmoid") * h).through(_ternary(mixer.o_proj))


def _titans(mixer: Titans, x: Node) -> Node:
    memory = NeuralMemory(x.tape.program, list(mixer.start), mixer.window, MINI_CHUNK, MAX_ERROR)
    unit = Norm.to_length(len(mixer.norm.weight))
    rope = Rope(mixer.heads)
    keys_values = _ternary(mixer.k_proj, mixer.v_proj)
    persistent = Keys(x.tape.rows_as_tokens(mixer.slots, x).through(keys_values), Span.ALL)

    def segment(own: Node) -> Node:
        h = memory.recall(own.through(_ternary(mixer.recall_q), unit)).through(_ternary(mixer.recall_o))
        recent = [Keys(one.through(keys_values, rope), Span.SEGMENT, mixer.window) for one in (h, own)]
        y = attend_jointly(own.through(_ternary(mixer.q_proj), rope), [persistent, *recent])
        alpha, eta, theta = (y.through(Linear.of(mixer.gate_weight, exact=True)) + mixer.gate_bias).chunk(3)
        step_size = theta.apply("sigmoid") * (-eta).apply("sigmoid") * LARGEST_STEP
        qkv = y.through(_ternary(mixer.write_q, mixer.write_k, mixer.write_v), unit)
        read = memory.memorise(qkv, (-alpha).apply("sigmoid"), eta.apply("sigmoid"), step_size)
        return (y * read.through(_norm(mixer.norm)).apply("sigmoid")).widened()

    return reduce(add, map(segment, x.segments(mixer.window))).through(_ternary(mixer.o_proj))


MIXERS: dict[type, Callable[[Any, Node], Node]] = {
    GatedDeltaNet: _delta_net,
    SpanKnot: _span_knot,
    MatrixLstm: _matrix_lstm,
    Titans: _titans,
}


def _experts(mixture: Experts, x: Node) -> Node:
    """Each expert multiplies all its tokens at once."""
    scores = x.through(Linear.of(mixture.router, exact=True)).apply("sigmoid")
    is_chosen, selections = scores.route(mixture.bias, mixture.top_k, mixture.load)
    chosen = scores * is_chosen
    shares = (chosen * chosen.sum().apply("reciprocal", 1e-12)).chunk(len(selections))
    experts: Any = mixture.routed
    outputs = (
        (x.through(select, _swiglu(expert)) * share.through(select)).widened()
        for expert, select, share in zip(experts, selections, shares, strict=True)
    )
    y = reduce(add, outputs)
    return y if mixture.shared is None else y + x.through(_swiglu(mixture.shared))


def _loop(loop: Loop, layers: Operation, default_loops: int, x: Node) -> Node:
    loops = x.tape.program.purpose.loops or default_loops
    delta = x.constant(loop.dt_bias).apply("softplus")
    decay = (-(delta * x.constant(loop.A_log).apply("exp"))).apply("exp")
    injected = delta * _layer_norm(loop.norm, x).through(Linear.of(loop.B))
    h = None
    for iteration in range(loops):
        is_trained = iteration >= untrained_loops(loops)
        own_decay, own_injected = (node if is_trained else node.detached() for node in (decay, injected))
        h = (own_injected * 1.0 if h is None else own_injected + own_decay * h).through(layers)  # In place.
    assert h is not None, "there is at least one loop"
    return h.through(Linear.of(loop.exit))


def network(model: Any) -> Network:
    settings = model.settings
    if settings.quantize_activations:
        raise UnavailableError("the native step has no quantize_activations")

    def layers(span: tuple[int, int]) -> Sequential:
        branches: list[list[Operation]] = []
        for index in range(span[0], span[1] + 1):
            block = model.blocks[index]
            branches.append([_norm(block.mixer_norm), Graph(partial(MIXERS[type(block.mixer)], block.mixer))])
            if block.ffn is None:
                mixture = model.experts[str(index)]
                branches.append([_norm(mixture.norm), Graph(partial(_experts, mixture))])
            else:
                branches.append([_norm(block.ffn[0]), _swiglu(block.ffn[1])])
        return Sequential([Residual(Sequential(branch)) for branch in branches])

    looping = settings.looping
    loop = Graph(partial(_loop, model.loop, layers(looping.loop), model.loops))
    window = settings.titans.local_window_size
    in_segment = torch.arange(settings.max_seq_len) % window
    cos_sin = RotaryEmbedding(settings.head_dim, ROPE_BASE, window).cos_sin_TP2.float()[in_segment]
    return Network(
        Table(Stored.of(model.embedding)),
        Sequential([layers(looping.prelude), loop, layers(looping.coda), _norm(model.norm)]),
        [Head(Table(Stored.of(model.head_VD)))],
        lambda _: cos_sin,
        TRIAL_LENGTH,
    )
