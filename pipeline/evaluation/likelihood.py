"""Likelihoods: of documents, in bits per byte, and of the trained tokens of rows."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.data.batch import IGNORE, Batch
from pipeline.data.batches import RowDataset, validation_batches
from pipeline.errors import UserError
from pipeline.evaluation.uncertainty import ratio_error
from pipeline.models.base import ForwardOptions, LanguageModel
from pipeline.models.folders import SavedModel
from pipeline.models.packing import Packing, document_lengths, rounded_up
from pipeline.tokenization.base import END_OF_TEXT, TokenIds, token_ids_of

CPU_BATCH_TOKENS = 4096
ACCELERATOR_BATCH_VALUES = 2**24
"""Tokens times the model's width."""


def _few_shapes(model: LanguageModel) -> bool:
    return model.device.type != "cpu"


def _batch_tokens(model: LanguageModel) -> int:
    if model.holds_logits or not _few_shapes(model):
        return CPU_BATCH_TOKENS
    return ACCELERATOR_BATCH_VALUES // max(256, model.settings.width)


@torch.inference_mode()
def _token_nlls(model: LanguageModel, batch: Batch) -> NDArray[np.float64]:
    kept = batch if _few_shapes(model) else batch.trimmed()
    tokens = torch.tensor(kept.inputs, device=model.device)
    documents = packing = None
    if kept.documents is not None:
        documents = torch.tensor(kept.documents, device=model.device)
        packing = Packing(documents, document_lengths(kept.documents, kept.used))
    options = ForwardOptions("fused", few_shapes=_few_shapes(model), packing=packing)
    kept_BT = model(tokens, documents, torch.tensor(kept.targets), options).nll_BT.cpu().double().numpy()
    nlls_BT = np.zeros(batch.inputs.shape[:2])
    nlls_BT[: len(kept_BT), : kept_BT.shape[1]] = kept_BT
    return nlls_BT


def row_nlls(model: LanguageModel, batch: Batch) -> NDArray[np.float64]:
    return _token_nlls(model, batch).sum(1)


def batched(
    model: LanguageModel, sequences: Sequence[TokenIds], firsts: Sequence[int] | None = None
) -> Iterator[tuple[list[int], Batch]]:
    """Sequences of like length share a batch, which may have further rows. `firsts` are their first targets."""
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    while order:
        longest = sequences[order[0]]
        length = len(longest) - 1
        rows = len(order)
        if _few_shapes(model):
            length = min(int(rounded_up(length)), model.settings.max_seq_len)
            rows = int(rounded_up(rows))
        rows = min(rows, max(1, _batch_tokens(model) // length))
        chosen, order = order[:rows], order[rows:]
        batch = Batch.blank(rows, length, longest.shape[1:], documents=False)
        for row, index in enumerate(chosen):
            batch.put(row, 0, sequences[index], np.arange(len(sequences[index])) >= (firsts[index] if firsts else 1))
        yield chosen, batch


def _sequence_nlls(model: LanguageModel, sequences: Sequence[TokenIds]) -> NDArray[np.float64]:
    nlls = np.zeros(len(sequences))
    for chosen, batch in batched(model, sequences):
        nlls[chosen] = row_nlls(model, batch)[: len(chosen)]
    return nlls


def _text_scores(nats: list[float], lengths: list[int], owners: list[int], sizes: list[int]) -> dict[str, Any]:
    """From each window's loss, tokens and document, and each document's bytes."""
    tokens = sum(lengths)
    size = sum(sizes)
    if len(sizes) > 1:
        documents = np.array(owners, dtype=np.int64)
        by_document = np.bincount(documents, nats, len(sizes))
        loss_error = ratio_error(by_document, np.bincount(documents, lengths, len(sizes)))
        bits_error = ratio_error(by_document / math.log(2), sizes)
    else:  # One document has no spread, so its windows stand in for documents.
        loss_error = ratio_error(nats, lengths)
        bits_error = loss_error and loss_error / math.log(2) * tokens / size
    return {
        "bits_per_byte": sum(nats) / math.log(2) / max(1, size),
        "bits_per_byte_standard_error": bits_error,
        "bytes": size,
        "documents": len(sizes),
        "tokens": tokens,
        "loss": sum(nats) / max(1, tokens),
        "loss_standard_error": loss_error,
    }


def score_documents(
    saved: SavedModel, documents: Iterable[tuple[TokenIds, int]], seq_len: int | None = None
) -> dict[str, Any]:
    """Each document, given as its tokens and its size in bytes, is scored alone after the end-of-text token.

    Each of its tokens is a target exactly once, in windows of `seq_len` that don't overlap.
    """
    seq_len = seq_len or saved.training.seq_len
    if seq_len > saved.model.settings.max_seq_len:
        raise UserError(
            f"a window of {seq_len} tokens exceeds the model's max_seq_len of {saved.model.settings.max_seq_len}"
        )
    sizes: list[int] = []
    owners: list[int] = []
    lengths: list[int] = []

    def windows() -> Iterator[TokenIds]:
        for tokens, size in documents:
            sizes.append(size)
            whole = np.concatenate([saved.tokenizer.marker(END_OF_TEXT), tokens])
            for start in range(0, len(tokens), seq_len):
                owners.append(len(sizes) - 1)
                lengths.append(min(seq_len, len(tokens) - start))
                yield whole[start : start + seq_len + 1]

    nats: list[float] = []
    pending = windows()
    while pool := list(islice(pending, 1024)):
        nats += _sequence_nlls(saved.model, pool).tolist()
    return _text_scores(nats, lengths, owners, sizes) | {"seq_len": seq_len}


def score_texts(saved: SavedModel, texts: Iterable[str], seq_len: int | None = None) -> dict[str, Any]:
    return score_documents(saved, ((saved.tokenizer.encode(text), len(text.encode())) for text in texts), seq_len)


def _in_order(model: LanguageModel, rows: RowDataset, count: int) -> Iterator[Batch]:
    tokens = _batch_tokens(model)
    for batch in validation_batches(rows, count, max(1, min(count, tokens // rows.length))):
        yield from batch.split(tokens)  # One with a long row is wider.


def sequence_losses(
    model: LanguageModel, rows: RowDataset, most_rows: int | None = None
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """The nats and the trained tokens of each chat in the rows, or of each row where they hold no chats."""
    nats = []
    targets = []
    for batch in _in_order(model, rows, min(len(rows), most_rows or len(rows))):
        is_target_BT = token_ids_of(batch.targets, 2) != IGNORE
        row_B1 = np.arange(len(batch))[:, None]
        # No row holds more chats than positions, so each chat of the batch gets its own number.
        chat_BT = row_B1 * (is_target_BT.shape[1] + 1) + (0 if batch.documents is None else batch.documents)
        _, chats = np.unique(np.broadcast_to(chat_BT, is_target_BT.shape)[is_target_BT], return_inverse=True)
        if len(chats):
            nats.append(np.bincount(chats, _token_nlls(model, batch)[is_target_BT]))
            targets.append(np.bincount(chats))
    return np.concatenate(nats, dtype=np.float64), np.concatenate(targets)


def mean_loss(model: LanguageModel, rows: RowDataset, most_rows: int | None = None) -> float:
    """Nats per trained token."""
    nats, targets = sequence_losses(model, rows, most_rows)
    return float(nats.sum() / targets.sum())


def log_probabilities(model: LanguageModel, rows: RowDataset) -> NDArray[np.float32]:
    """Of each row's trained tokens."""
    nlls = [row_nlls(model, replace(batch, documents=None)) for batch in _in_order(model, rows, len(rows))]
    return -np.concatenate(nlls)[: len(rows)].astype(np.float32)
