"""Runs a model over token sequences or packed rows, and returns their negative log-likelihoods (NLLs) in nats."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.data.batch import IGNORE, Batch
from pipeline.data.batches import RowDataset, validation_batches
from pipeline.evaluation.uncertainty import Estimate, ratio
from pipeline.models.base import ForwardOptions, LanguageModel
from pipeline.models.packing import Packing, document_lengths, rounded_up
from pipeline.tokenization.base import TokenIds, token_ids_of

CPU_BATCH_TOKENS = 4096
ACCELERATOR_BATCH_VALUES = 2**24
"""The size of a batch on an accelerator, as its tokens times the model's width."""


@dataclass(frozen=True)
class SequenceLoss:
    """The total loss of one chat or document."""

    nats: float
    tokens: int


def loss_per_token(losses: Sequence[SequenceLoss]) -> Estimate:
    return ratio([loss.nats for loss in losses], [loss.tokens for loss in losses])


def _on_accelerator(model: LanguageModel) -> bool:
    """Each new tensor shape is costly there, so batches are padded to a few shapes."""
    return model.device.type != "cpu"


def _batch_tokens(model: LanguageModel) -> int:
    if model.holds_logits or not _on_accelerator(model):
        return CPU_BATCH_TOKENS
    return ACCELERATOR_BATCH_VALUES // max(256, model.settings.width)


@torch.inference_mode()
def _token_nlls(model: LanguageModel, batch: Batch) -> NDArray[np.float64]:
    kept = batch if _on_accelerator(model) else batch.trimmed()
    tokens = torch.tensor(kept.inputs, device=model.device)
    documents = packing = None
    if kept.documents is not None:
        documents = torch.tensor(kept.documents, device=model.device)
        packing = Packing(documents, document_lengths(kept.documents, kept.unpadded_lengths))
    options = ForwardOptions("fused", few_shapes=_on_accelerator(model), packing=packing)
    kept_BT = model(tokens, documents, torch.tensor(kept.targets), options).nll_BT.cpu().double().numpy()
    nlls_BT = np.zeros(batch.inputs.shape[:2])
    nlls_BT[: len(kept_BT), : kept_BT.shape[1]] = kept_BT
    return nlls_BT


def row_nlls(model: LanguageModel, batch: Batch) -> NDArray[np.float64]:
    return _token_nlls(model, batch).sum(1)


def batches_by_length(
    model: LanguageModel, sequences: Sequence[TokenIds], first_targets: Sequence[int] | None = None
) -> Iterator[tuple[list[int], Batch]]:
    """Batches of sequences of similar length, each with the indices of its sequences. Padding rows may follow those.

    `first_targets` gives the position of each sequence's first scored token. By default that is its second token.
    """
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    while order:
        longest = sequences[order[0]]
        length = len(longest) - 1
        rows = len(order)
        if _on_accelerator(model):
            length = min(int(rounded_up(length)), model.settings.max_seq_len)
            rows = int(rounded_up(rows))
        rows = min(rows, max(1, _batch_tokens(model) // length))
        chosen, order = order[:rows], order[rows:]
        batch = Batch.blank(rows, length, longest.shape[1:], documents=False)
        for row, index in enumerate(chosen):
            first_target = first_targets[index] if first_targets else 1
            batch.put(row, 0, sequences[index], np.arange(len(sequences[index])) >= first_target)
        yield chosen, batch


def sequence_nlls(model: LanguageModel, sequences: Sequence[TokenIds]) -> NDArray[np.float64]:
    nlls = np.zeros(len(sequences))
    for chosen, batch in batches_by_length(model, sequences):
        nlls[chosen] = row_nlls(model, batch)[: len(chosen)]
    return nlls


def _batches_in_order(model: LanguageModel, rows: RowDataset, count: int) -> Iterator[Batch]:
    tokens = _batch_tokens(model)
    for batch in validation_batches(rows, count, max(1, min(count, tokens // rows.length))):
        yield from batch.split(tokens)  # A batch that holds a long row is wider than the others.


def sequence_losses(model: LanguageModel, rows: RowDataset, max_rows: int | None = None) -> list[SequenceLoss]:
    """The loss on the trained tokens of each chat in the rows, or of each row if they hold no chats."""
    losses: list[SequenceLoss] = []
    for batch in _batches_in_order(model, rows, min(len(rows), max_rows or len(rows))):
        is_target_BT = token_ids_of(batch.targets, 2) != IGNORE
        row_B1 = np.arange(len(batch))[:, None]
        # No row holds more chats than positions, so each chat of the batch gets its own number.
        chat_BT = row_B1 * (is_target_BT.shape[1] + 1) + (0 if batch.documents is None else batch.documents)
        _, chats = np.unique(np.broadcast_to(chat_BT, is_target_BT.shape)[is_target_BT], return_inverse=True)
        if len(chats):
            nats = np.bincount(chats, _token_nlls(model, batch)[is_target_BT])
            losses += map(SequenceLoss, nats.tolist(), np.bincount(chats).tolist())
    return losses


def mean_loss(model: LanguageModel, rows: RowDataset, max_rows: int | None = None) -> float:
    """Nats per trained token."""
    return loss_per_token(sequence_losses(model, rows, max_rows)).value


def log_probabilities(model: LanguageModel, rows: RowDataset) -> NDArray[np.float32]:
    """The log-probability of each row's trained tokens."""
    nlls = [row_nlls(model, replace(batch, documents=None)) for batch in _batches_in_order(model, rows, len(rows))]
    return -np.concatenate(nlls)[: len(rows)].astype(np.float32)
