"""Registers our attention function with `transformers`, in place of its SDPA.

`transformers` builds a dense mask for packed rows. For other rows it passes grouped heads to kernels that lack GQA, so
that PyTorch falls back to a kernel that materialises all scores.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from pipeline.models.kernels import masked_attention
from pipeline.models.packing import Packing

NAME = "snakelm_sdpa"


def _is_plainly_causal(module: Any, q: Tensor, k: Tensor, mask: Any, options: dict[str, Any]) -> bool:
    """Whether this call is plain causal attention, or a decoding step whose mask only hides some keys."""
    if options.get("position_bias") is not None or options.get("softcap") is not None:
        return False
    if mask is not None:
        return bool(mask.dtype == torch.bool and mask.shape[1:] == (1, q.shape[2], k.shape[2]) and q.shape[2] == 1)
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    return bool(is_causal) and q.shape[2] in (1, k.shape[2])


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, packing: Packing | None = None, **options: Any
) -> tuple[Tensor, None]:
    if packing is None and not _is_plainly_causal(module, q, k, attention_mask, options):
        return _HF_SDPA(module, q, k, v, attention_mask, **options)
    if packing and attention_mask is not None and attention_mask.numel() > 1:
        raise ValueError("this layer makes a mask of its own, which attention per document would ignore")
    # Autocast leaves the rotated queries and keys in float32, and FlashAttention would then be passed over.
    q = q.to(v.dtype)
    k = k.to(v.dtype)
    scale = options.get("scaling")
    dropout = options.get("dropout", 0.0)
    if packing is None:
        attended = masked_attention(q, k, v, attention_mask, scale, dropout)
    else:
        attended = packing.attend(q, k, v, scale, options.get("sliding_window"), dropout)
    return attended.transpose(1, 2).contiguous(), None


_HF_SDPA = AttentionInterface()["sdpa"]
AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])


class _Probe(Packing):
    """A tiny packing that records the sliding window that each layer asks for."""

    def __init__(self) -> None:
        super().__init__(torch.tensor([[1, 1, 2, 2]]))
        self.windows: list[int | None] = []

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None, dropout: float
    ) -> Tensor:
        self.windows.append(window)
        return super()._attend(q, k, v, scale, window, 0.0)


@torch.no_grad()
def _supports_packed_attention(model: Any) -> bool:
    """Whether every layer passes our packing on to the attention function, with its right window.

    Some layers drop the arguments that they don't know, and some have their window or bias only in the mask.
    """
    config = model.config
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    windows = {"full_attention": None, "sliding_attention": getattr(config, "sliding_window", None)}
    probe = _Probe()
    try:
        packed = model(input_ids=probe.documents_BT, use_cache=False, **packed_arguments(probe))[0]
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False
    if probe.windows != [windows.get(kind, kind) for kind in kinds]:
        return False
    alone = model(input_ids=probe.documents_BT.view(2, 2), use_cache=False)[0].view_as(packed)
    return bool((packed - alone).abs().max() <= 1e-3 * alone.abs().max())


def take_over_attention(model: Any, *, packs: bool) -> bool:
    """Switches a text model on the CPU to our attention. Returns whether packed rows then need no dense mask."""
    if model.get_correct_attn_implementation(None) != "sdpa":
        return False
    model.set_attn_implementation(NAME)
    return packs and model.is_backend_compatible() and _supports_packed_attention(model)


def packed_arguments(packing: Packing) -> dict[str, Any]:
    """The model's arguments for packed rows. The dummy 4D mask stops `transformers` from building a real one."""
    unused = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=packing.positions_BT.device)
    return {"position_ids": packing.positions_BT, "attention_mask": unused, "packing": packing}
