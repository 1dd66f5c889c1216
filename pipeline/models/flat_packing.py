"""Runs a PyTorch model on a `FlatBatch`, so that padding costs nothing and a shared prefix is computed once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.devices.transfer import to_device
from pipeline.models.base import IGNORE, ForwardOptions, LanguageModel, Losses
from pipeline.models.flat_batch import Array, FlatBatch, Sequences, ranges
from pipeline.models.packing import Packing
from pipeline.models.trials import TRIAL_IDS, on_trial


def _documents(lengths: Array, device: torch.device) -> Tensor:
    return to_device(np.repeat(np.arange(len(lengths)), lengths)[None], device)


class FlatPacking(Packing):
    """The model sees the flat list as one row. Only inside attention does each sequence get a copy of its prefix."""

    def __init__(self, flat: FlatBatch, device: torch.device) -> None:
        starts, lengths, shared = flat.sequences
        super().__init__(_documents(lengths - shared, device), lengths - shared)
        self.host_positions_BT = flat.positions[None]
        self.positions_BT = to_device(self.host_positions_BT, device)
        self._places = torch.from_numpy(flat.places)
        self._parents = to_device(flat.parents, device)
        self._unshared = Packing(_documents(lengths, device), lengths)
        self._copies = to_device(flat.indices[ranges(starts, lengths)], device)
        self._originals = to_device(ranges(lengths.cumsum() - lengths + shared, lengths - shared), device)

    def previous(self, x_BTD: Tensor) -> Tensor:
        return x_BTD[:, self._parents] * (self._parents >= 0)[:, None]

    def _per_document(self, kernel: Callable[..., Tensor], *tensors_BHTE: Tensor) -> Tensor:
        copied = (x.index_select(2, self._copies) for x in tensors_BHTE)
        return self._unshared.per_document(kernel, *copied).index_select(2, self._originals)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
        q, k, v = (x.index_select(2, self._copies) for x in (q, k, v))
        return self._unshared.attend(q, k, v, *options).index_select(2, self._originals)

    def run(self, model: LanguageModel, tokens_BT: Tensor, targets_BT: Tensor, options: ForwardOptions) -> Losses:
        """The losses of the batch that was flattened, in its own shape."""
        places = self._places.to(tokens_BT.device)
        targets_1N = targets_BT.flatten()[self._places][None]
        exits_BT = options.early_exits_BT
        exits_1N = None if exits_BT is None else exits_BT.flatten()[places][None]
        options = replace(options, packing=self, early_exits_BT=exits_1N)
        losses = model(tokens_BT.flatten()[places][None], self.documents_BT, targets_1N, options)
        nll_BT = losses.nll_BT.new_zeros(tokens_BT.numel()).index_copy(0, places, losses.nll_BT[0])
        return replace(losses, nll_BT=nll_BT.view_as(tokens_BT))


@torch.no_grad()
def runs_flat(model: LanguageModel, *, share: bool) -> bool:
    """Whether a flat batch has the losses of its rows. It doesn't if tokens also meet outside attention."""
    generator = torch.Generator().manual_seed(0)
    tokens_BT, targets_BT = torch.randint(
        TRIAL_IDS, (2, 3, min(8, model.settings.max_seq_len // 3)), generator=generator
    )
    tokens_BT[:, :3] = tokens_BT[0, :3].clone()
    targets_BT[:, :3] = targets_BT[1, -1] = IGNORE
    sequences = Sequences.with_targets(tokens_BT.numpy(), None, targets_BT.numpy() != IGNORE, share=share)
    if not len(sequences.starts):
        return False
    options = ForwardOptions("recomputed")
    with on_trial(model, generator):
        flat = FlatPacking(FlatBatch(sequences, tokens_BT.numel()), model.device).run(
            model, tokens_BT, targets_BT, options
        )
        rows = model(tokens_BT, None, targets_BT, options)
    return torch.allclose(flat.nll_BT, rows.nll_BT, atol=1e-4) and torch.allclose(flat.total, rows.total, atol=1e-3)
