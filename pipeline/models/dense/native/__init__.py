"""The dense decoder's native step. Each ctypes structure here mirrors a struct in the C++ beside this file."""

import ctypes
import weakref
from ctypes import c_float, c_int32, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.devices.native.library import Library
from pipeline.errors import UnavailableError
from pipeline.models.attention import check_length
from pipeline.models.dense.settings import DenseSettings
from pipeline.models.native import BackwardOptions, NativeStep, TokenIds
from pipeline.models.norms import EPS


class Shape(ctypes.Structure):
    _fields_ = [
        *((name, c_int32) for name in ("layers", "workers", "threads", "queries", "groups", "head_size")),
        *((name, c_int32) for name in ("qk_norm", "tied", "bf16")),
        *((name, c_float) for name in ("eps", "dropout", "input_dropout")),
        ("cos_sin", c_void_p),
    ]


class Parameter(ctypes.Structure):
    _fields_ = [("values", c_void_p), ("gradient", c_void_p), ("rows", c_int32), ("columns", c_int32)]


class NativeBatch(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in ("tokens", "targets", "documents", "draw_rates", "losses")),
        ("rows", c_int32),
        ("length", c_int32),
        ("weight", c_float),
        ("seed", c_uint32),
    ]


def _expected_shapes(settings: DenseSettings, vocab_size: int) -> dict[str, tuple[int, ...]]:
    """The shape of each parameter, in the order in which the C++ `Decoder` takes them."""
    width = settings.width
    size = settings.head_dim
    hidden = settings.intermediate_size
    head_norms = {"self_attn.q_norm": (size,), "self_attn.k_norm": (size,)} if settings.arch != "llama" else {}
    block = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (settings.heads * size, width),
        "self_attn.k_proj": (settings.kv_heads * size, width),
        "self_attn.v_proj": (settings.kv_heads * size, width),
        **head_norms,
        "self_attn.o_proj": (width, settings.heads * size),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    tables = ["embed_tokens"] if settings.tie_embeddings else ["embed_tokens", "lm_head"]
    shapes: dict[str, tuple[int, ...]] = {**dict.fromkeys(tables, (vocab_size, width)), "norm": (width,)}
    shapes |= {f"blocks.{layer}.{name}": shape for layer in range(settings.layers) for name, shape in block.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


class DenseStep(NativeStep):
    source = Path(__file__).with_name("step.cpp")

    @classmethod
    def check_parts(cls, model: Any) -> None:
        found = {name: tuple(weight.shape) for name, weight in model.trained_parameters().items()}
        expected = _expected_shapes(model.settings, found.get("embed_tokens.weight", (0,))[0])
        if other := sorted(dict(found.items() ^ expected.items())):
            raise UnavailableError(f"the model differs from the dense decoder in '{other[0]}'")
        cos_sin = dict(model.named_buffers()).get("rotary.cos_sin_TP2", torch.empty(0))
        if cos_sin.shape[1:] != (model.settings.head_dim // 2, 2):
            raise UnavailableError("the model differs from the dense decoder in its rotary positions")
        rates = {name: module.p for name, module in model.named_modules() if isinstance(module, torch.nn.Dropout)}
        sites = [f"blocks.{layer}.dropout" for layer in range(model.settings.layers)]
        if rates.keys() != {"input_dropout", *sites} or len({rates[site] for site in sites}) > 1:
            raise UnavailableError("the model differs from the dense decoder in its dropout")

    def __init__(self, model: Any, library: Library, *, workers: int, threads: int, bf16: bool) -> None:
        settings = model.settings
        self._library = library
        self._cos_sin = model.rotary.cos_sin_TP2.float().contiguous()
        weights = [model.get_parameter(name) for name in _expected_shapes(settings, 0)]
        self._memory = [(weight.data, weight.grad) for weight in weights]
        parameters = [
            Parameter(values.data_ptr(), gradient.data_ptr(), len(values), values[0].numel())
            for values, gradient in self._memory
        ]
        shape = Shape(
            layers=settings.layers,
            workers=workers,
            threads=threads,
            queries=settings.heads,
            groups=settings.kv_heads,
            head_size=settings.head_dim,
            qk_norm=settings.arch != "llama",
            tied=settings.tie_embeddings,
            bf16=bf16,
            eps=EPS,
            dropout=model.blocks[0].dropout.p,
            input_dropout=model.input_dropout.p,
            cos_sin=self._cos_sin.data_ptr(),
        )
        self._decoder = c_void_p()
        array = (Parameter * len(parameters))(*parameters)
        library.call("decoder_new", ctypes.byref(self._decoder), ctypes.byref(shape), array)
        weakref.finalize(self, library.call, "decoder_delete", self._decoder)

    def run(
        self,
        tokens_BT: TokenIds,
        documents_BT: TokenIds | None,
        targets_BT: TokenIds,
        learning: BackwardOptions | None = None,
    ) -> NDArray[np.float32]:
        rows, length = tokens_BT.shape
        check_length(length, len(self._cos_sin))
        losses_BT = np.zeros((rows, length), np.float32)
        given = {"tokens": tokens_BT, "targets": targets_BT, "documents": documents_BT}
        arrays = {name: np.ascontiguousarray(ids, np.int64) for name, ids in given.items() if ids is not None}
        batch = NativeBatch(
            **{name: ids.ctypes.data for name, ids in arrays.items()},
            losses=losses_BT.ctypes.data,
            rows=rows,
            length=length,
        )
        if learning:
            batch.weight = learning.weight
            batch.seed = learning.seed
            batch.draw_rates = None if learning.draw_rates_V is None else learning.draw_rates_V.data_ptr()
        self._library.call("decoder_run", self._decoder, ctypes.byref(batch), learning is not None)
        return losses_BT
