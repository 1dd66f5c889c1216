"""Holds the frozen linear layers of a LoRA model in 8 or 4 bits, with a scale for each 64 weights.

NF4 is QLoRA's format (Dettmers et al., 2023), in the layout of bitsandbytes, whose kernel unpacks it on an NVIDIA GPU.
"""

from importlib.util import find_spec
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.models.hub.precision import PIECE, frozen_linear
from pipeline.models.native.stored import Stored

BLOCK = 64


def _nf4_codebook() -> Tensor:
    """Quantiles of the normal distribution: 7 below 0, 0 itself and 8 above, scaled to end at ±1."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.special.ndtri(torch.linspace(0.5, outermost, count + 1)) for count in (7, 8))
    codebook: Tensor = torch.cat([-below[1:].flip(0), above])
    return codebook / codebook[-1]


NF4 = _nf4_codebook()


def _unpack_with_bitsandbytes(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    state = QuantState(scales, torch.Size((len(scales), BLOCK)), blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    weight: Tensor = dequantize_4bit(codes.view(-1, 1), state)
    return weight


def _quantized(blocks: Tensor, kind: Literal["int8", "nf4"]) -> tuple[Tensor, Tensor]:
    """The codes and the scale of each block."""
    scales = blocks.abs().amax(1) / (127 if kind == "int8" else 1)
    blocks = blocks / scales.clamp(min=1e-30)[:, None]
    if kind == "int8":
        return blocks.round_().to(torch.int8), scales
    nearest = torch.zeros(blocks.shape, dtype=torch.uint8)
    for border in ((NF4[1:] + NF4[:-1]) / 2).tolist():  # `torch.bucketize` is several times as slow.
        nearest += (blocks > border).view(torch.uint8)
    return nearest[:, 0::2] << 4 | nearest[:, 1::2], scales


class QuantizedLinear(nn.Linear):
    """Its `weight` holds the codes."""

    scales: Tensor

    def quantize(self, kind: Literal["int8", "nf4"]) -> None:
        pieces = self.weight.detach().view(-1, BLOCK).split(PIECE // BLOCK)
        codes, scales = map(torch.cat, zip(*(_quantized(piece.float(), kind) for piece in pieces), strict=True))
        self.weight = nn.Parameter(codes.view(self.out_features, -1), requires_grad=False)
        self.register_buffer("scales", scales, persistent=False)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        codes = self.weight.view(len(self.scales), -1)
        if codes.dtype == torch.int8:
            weight = codes * self.scales[:, None]
        elif codes.is_cuda and find_spec("bitsandbytes"):
            weight = _unpack_with_bitsandbytes(codes, self.scales, dtype)
        else:
            pairs = torch.cartesian_prod(NF4, NF4).to(codes.device)
            weight = F.embedding(codes.int(), pairs).flatten(1).mul_(self.scales[:, None])
        return weight.view(self.out_features, self.in_features).to(dtype)

    def forward(self, input: Tensor) -> Tensor:
        return frozen_linear(input, self.dequantized, self.bias)

    def stored(self) -> Stored:
        return Stored(self.weight, self.out_features, self.in_features, self.scales, NF4)


def quantize_layers(blocks: nn.Module, kind: Literal["int8", "nf4"]) -> int:
    """Quantises each frozen linear layer whose rows are whole blocks. Returns how many there were."""
    layers: list[Any] = [
        layer
        for layer in blocks.modules()
        if isinstance(layer, nn.Linear) and not layer.weight.requires_grad and layer.in_features % BLOCK == 0
    ]
    for layer in layers:
        layer.__class__ = QuantizedLinear
        layer.quantize(kind)
    return len(layers)
