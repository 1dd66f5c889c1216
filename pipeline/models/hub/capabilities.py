"""Probes what a `transformers` model supports, by short forward passes on the CPU."""

from typing import Any

import torch
from torch import Tensor

from pipeline.models.hub.network import HubModel
from pipeline.models.hub.parts import logit_cap, text_model
from pipeline.models.hub.settings import HubSettings

LENGTH = 16
FAILURES = (TypeError, ValueError, RuntimeError, IndexError, AttributeError)
"""What a model raises for arguments that it doesn't support."""


def _agree(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and float((first - second).abs().max()) <= 1e-4 * float(first.abs().max())


@torch.enable_grad()
def _sees_first_half(model: Any, row_1T: Tensor, **inputs: Tensor) -> bool:
    """Whether the row's second half depends on its first half.

    This checks the gradient, which is exactly 0 behind a mask. Comparing logits would miss a weak convolution.
    """
    embedded = []

    def note(_layer: Any, _inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(note):
        hidden_1TD = text_model(model)(input_ids=row_1T, use_cache=False, **inputs)[0]
    [gradient_1TD] = torch.autograd.grad(hidden_1TD[:, LENGTH:].sum(), embedded[0])
    return bool(gradient_1TD[:, :LENGTH].any())


def _keeps_apart(model: Any, rows_BT: Tensor, alone_BTV: Tensor) -> bool:
    row_1T = rows_BT.view(1, -1)
    positions = torch.arange(LENGTH).repeat(2)[None]
    try:
        packed = model(input_ids=row_1T, position_ids=positions, use_cache=False).logits.view_as(alone_BTV)
        return _agree(alone_BTV, packed) and not _sees_first_half(model, row_1T, position_ids=positions)
    except FAILURES:
        return False


def _ignores_padding(model: Any, rows_BT: Tensor, alone_BTV: Tensor) -> bool:
    """Tries batched decoding: a left-padded prompt, a reordering of the cache's rows, and one more token."""
    row_1T = rows_BT.view(1, -1)
    settings = HubSettings(layers=1, width=1, keeps_apart=False, ignores_padding=True)
    ours = HubModel(settings, model, plain_head=False)
    cache = ours.padded_cache(torch.tensor([0, LENGTH]))
    assert cache is not None
    try:
        ours.logits(row_1T[:, :-1].expand(2, -1), cache=cache)
        ours.keep_rows(cache, torch.tensor([1, 0, 1]))
        last_V = ours.logits(row_1T[:, -1:].expand(3, -1), cache=cache)[0, -1]
        mask = (torch.arange(2 * LENGTH) >= LENGTH).long()[None]
        return _agree(alone_BTV[1, -1], last_V) and not _sees_first_half(model, row_1T, attention_mask=mask)
    except FAILURES:
        return False


@torch.no_grad()
def probe_capabilities(model: Any) -> dict[str, bool]:
    """Returns the fields of `HubSettings` that say what the model supports."""
    # The first half of a vocabulary has no placeholders for images, or only a few at its very start.
    vocab_size = model.get_input_embeddings().num_embeddings
    rows_BT = torch.randint(vocab_size // 4, vocab_size // 2, (2, LENGTH), generator=torch.Generator())
    alone_BTV = model(input_ids=rows_BT, use_cache=False).logits
    hidden_BTD = text_model(model)(input_ids=rows_BT, use_cache=False)[0]
    head = model.get_output_embeddings()
    cap = logit_cap(model)
    is_product = hidden_BTD.shape[-1] == head.weight.shape[1]
    if is_product:
        product_BTV = hidden_BTD @ head.weight.float().T
        is_product = _agree(alone_BTV, cap * torch.tanh(product_BTV / cap) if cap else product_BTV)
    return {
        "plain_head": is_product and not cap,
        "capped_head": is_product and bool(cap),
        "keeps_apart": _keeps_apart(model, rows_BT, alone_BTV),
        "ignores_padding": _ignores_padding(model, rows_BT, alone_BTV),
    }
