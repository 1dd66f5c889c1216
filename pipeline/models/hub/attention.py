"""Attention per document inside a model of `transformers`, which by itself builds a dense mask for packed rows."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from pipeline.models.packing import Packing

NAME = "snakelm_sdpa"


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, packing: Packing | None = None, **options: Any
) -> tuple[Tensor, None]:
    if packing is None:
        return _STOCK(module, q, k, v, mask, **options)
    # Autocast leaves the rotated queries and keys in float32, and FlashAttention would then be passed over.
    arguments = options.get("scaling"), options.get("sliding_window"), options.get("dropout", 0.0)
    return packing.attend(q.to(v.dtype), k.to(v.dtype), v, *arguments).transpose(1, 2).contiguous(), None


_STOCK = AttentionInterface()["sdpa"]
AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])


class _Probe(Packing):
    """Notes the window that each layer asks for."""

    def __init__(self) -> None:
        super().__init__(torch.tensor([[1, 1, 2, 2]]))
        self.windows: list[int | None] = []

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None, dropout: float
    ) -> Tensor:
        self.windows.append(window)
        return super()._attend(q, k, v, scale, window, 0.0)


@torch.no_grad()
def _passes_everything_on(model: Any) -> bool:
    """Some layers drop the arguments that they don't know, and some have their window only in the mask."""
    config = model.config
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    windows = {"full_attention": None, "sliding_attention": getattr(config, "sliding_window", None)}
    probe = _Probe()
    try:
        model.base_model(input_ids=probe.documents_BT, use_cache=False, **packed_arguments(probe))
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False
    return probe.windows == [windows.get(kind, kind) for kind in kinds]


def take_over_attention(model: Any) -> bool:
    """Of a model on the host that can run FlashAttention, and so needs no mask. Returns whether it did."""
    able = model.is_backend_compatible() and model._supports_flash_attn and not model.config.sub_configs
    if able and model.config._attn_implementation == "sdpa":
        model.set_attn_implementation(NAME)
        if not _passes_everything_on(model):
            model.set_attn_implementation("sdpa")
    return bool(model.config._attn_implementation == NAME)


def packed_arguments(packing: Packing) -> dict[str, Any]:
    """Given a mask with four axes, `transformers` builds none."""
    unused = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=packing.positions_BT.device)
    return {"position_ids": packing.positions_BT, "attention_mask": unused, "packing": packing}
