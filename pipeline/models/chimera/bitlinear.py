"""BitLinear (BitNet b1.58): a float matrix that acts through its ternary rounding, and its 2-bit packing."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEAST_SCALE = 1e-5
SHIFTS = (6, 4, 2, 0)


def ternarise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The codes −1, 0 and +1, and each row's scale γ."""
    scale = weight.detach().abs().mean(1, keepdim=True).clamp_(min=LEAST_SCALE)
    return (weight.detach() / scale).clamp_(-1, 1).round_(), scale


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    """Exactly the value of `rounded`, with the gradient of `x`."""
    return rounded + (x - x.detach()) if torch.is_grad_enabled() else rounded


class BitLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int, std: float, *, quantize_activations: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs).normal_(std=std))
        self.quantize_activations = quantize_activations
        self._held: tuple[tuple[int, int], Tensor] | None = None

    def ternary(self) -> Tensor:
        """The matrix that acts. Only inference mode keeps it: decoding would round it again for every token."""
        if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled() or self.weight.is_inference():
            return _straight_through(self.weight, torch.mul(*ternarise(self.weight)))
        version = self.weight.data_ptr(), self.weight._version
        if self._held is None or self._held[0] != version:
            self._held = version, torch.mul(*ternarise(self.weight))
        return self._held[1]

    def forward(self, x: Tensor, ternary: Tensor | None = None) -> Tensor:
        """A caller that applies the layer several times can pass `ternary()`."""
        if self.quantize_activations:
            scale = 127 / x.detach().abs().amax(-1, keepdim=True).clamp(min=LEAST_SCALE)
            x = _straight_through(x, (x.detach() * scale).round().clamp(-128, 127) / scale)
        return F.linear(x, self.ternary() if ternary is None else ternary)


def pack(codes: Tensor) -> Tensor:
    """Four codes to a byte, the first in the top bits: 0 is 00, +1 is 01 and −1 is 10."""
    bits = F.pad(codes.long() % 3, (0, -codes.shape[1] % 4)).unflatten(1, (-1, 4))
    return (bits << torch.tensor(SHIFTS)).sum(-1).to(torch.uint8)


def unpack(packed: Tensor, in_features: int) -> Tensor:
    bits = (packed[..., None] >> torch.tensor(SHIFTS, dtype=torch.uint8) & 3).flatten(1)
    if (bits == 3).any():
        raise ValueError("a packed matrix holds the code 11, which stands for no weight")
    return ((bits == 1).float() - (bits == 2).float())[:, :in_features]


def latent(codes: Tensor, scale_R1: Tensor) -> Tensor:
    """Float weights that round to these codes and scales, so that a packed model is a model like any other."""
    return codes * (scale_R1.double() * codes.shape[1] / codes.abs().sum(1, keepdim=True).clamp(min=1)).float()
