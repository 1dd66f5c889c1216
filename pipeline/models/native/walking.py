"""Lists the operations of a pre-norm decoder block whose modules have the usual names of `transformers`."""

from itertools import count
from typing import Any

from torch import nn

from pipeline.errors import UnavailableError
from pipeline.models.native.attention import Attention, Rope
from pipeline.models.native.linear import Linear, Projection
from pipeline.models.native.operations import Dropout, Norm, OnNeededTokens, Operation, Residual, Sequential, SwiGLU
from pipeline.models.native.stored import Stored


class Walker:
    """Turns modules into operations, as they are at this moment: a dropout in evaluation mode drops nothing."""

    def __init__(self, *, interleaved: bool) -> None:
        """`interleaved` is as in `Rope`."""
        self._interleaved = interleaved
        self._sites = count()

    def projection(self, layer: Any) -> Projection:
        if not isinstance(layer, nn.Linear):
            raise UnavailableError(f"the native step doesn't know the layer {type(layer).__name__}")
        return Projection(Stored.of(layer.weight), layer.bias)

    def linear(self, *layers: nn.Module) -> Linear:
        return Linear([self.projection(layer) for layer in layers])

    def dropout(self, module: nn.Module | None) -> Dropout:
        return Dropout(module.p if isinstance(module, nn.Dropout) and module.training else 0.0, next(self._sites))

    def norm(self, module: Any, first: int = 0, heads: int | None = None) -> Norm:
        return Norm(module.weight, module.eps if hasattr(module, "eps") else module.variance_epsilon, first, heads)

    def attention(self, module: Any) -> list[Operation]:
        qkv = self.linear(module.q_proj, module.k_proj, module.v_proj)
        heads, kv_heads, _ = (one.weight.rows // module.head_dim for one in qkv.projections)
        operations: list[Operation] = [qkv]
        if hasattr(getattr(module, "q_norm", None), "weight"):
            operations += [
                self.norm(module.q_norm, 0, heads),
                self.norm(module.k_norm, heads * module.head_dim, kv_heads),
            ]
        rope = Rope(heads + kv_heads, self._interleaved)
        return [*operations, rope, Attention(heads, module.head_dim), self.linear(module.o_proj)]

    def mlp(self, module: Any) -> list[Operation]:
        return [self.linear(module.gate_proj, module.up_proj), SwiGLU(), self.linear(module.down_proj)]

    def block(self, block: Any, *, is_last: bool = False) -> Sequential:
        def for_each_token(*operations: Operation) -> Operation:
            branch = Sequential([*operations, self.dropout(getattr(block, "dropout", None))])
            return OnNeededTokens(branch) if is_last else branch

        *mixing, output = self.attention(block.self_attn)
        attention = Sequential([self.norm(block.input_layernorm), *mixing, for_each_token(output)])
        mlp = for_each_token(self.norm(block.post_attention_layernorm), *self.mlp(block.mlp))
        return Sequential([Residual(attention), Residual(mlp)])
