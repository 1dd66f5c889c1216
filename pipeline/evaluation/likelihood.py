"""Likelihoods: of documents, in bits per byte, and of the trained tokens of rows."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.data.batches import Batch, Rows, validation_batches
from pipeline.errors import UserError
from pipeline.models.base import ForwardOptions, LanguageModel
from pipeline.models.folders import SavedModel
from pipeline.models.packing import Packing, document_lengths, rounded_up
from pipeline.tokenization.base import END_OF_TEXT, Ids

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
def row_nlls(model: LanguageModel, batch: Batch) -> NDArray[np.float64]:
    kept = batch if _few_shapes(model) else batch.trimmed()
    tokens = torch.tensor(kept.inputs, device=model.device)
    documents = packing = None
    if kept.documents is not None:
        documents = torch.tensor(kept.documents, device=model.device)
        packing = Packing(documents, document_lengths(kept.documents, kept.used))
    options = ForwardOptions("fused", few_shapes=_few_shapes(model), packing=packing)
    nlls = np.zeros(len(batch))
    nlls[: len(kept)] = (
        model(tokens, documents, torch.tensor(kept.targets), options).nll_BT.cpu().double().sum(1).numpy()
    )
    return nlls


def batched(
    model: LanguageModel, sequences: Sequence[Ids], firsts: Sequence[int] | None = None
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


def score_documents(
    saved: SavedModel, documents: Iterable[tuple[Ids, int]], seq_len: int | None = None
) -> dict[str, Any]:
    """Each document, given as its tokens and its size in bytes, is scored alone after the end-of-text token.

    Each of its tokens is a target exactly once, in windows of `seq_len` that don't overlap.
    """
    seq_len = seq_len or saved.training.seq_len
    if seq_len > saved.model.settings.max_seq_len:
        raise UserError(
            f"a window of {seq_len} tokens exceeds the model's max_seq_len of {saved.model.settings.max_seq_len}"
        )
    counts = {"bytes": 0, "documents": 0, "tokens": 0}

    def windows() -> Iterator[Ids]:
        for tokens, size in documents:
            for name, amount in (("bytes", size), ("documents", 1), ("tokens", len(tokens))):
                counts[name] += amount
            whole = np.concatenate([saved.tokenizer.marker(END_OF_TEXT), tokens])
            yield from (whole[start : start + seq_len + 1] for start in range(0, len(tokens), seq_len))

    nats, pending = 0.0, windows()
    while pool := list(islice(pending, 1024)):
        nats += sum(float(row_nlls(saved.model, batch).sum()) for _, batch in batched(saved.model, pool))
    loss = nats / max(1, counts["tokens"])
    return {"bits_per_byte": nats / math.log(2) / max(1, counts["bytes"]), **counts, "loss": loss, "seq_len": seq_len}


def score_texts(saved: SavedModel, texts: Iterable[str], seq_len: int | None = None) -> dict[str, Any]:
    return score_documents(saved, ((saved.tokenizer.encode(text), len(text.encode())) for text in texts), seq_len)


def _in_order(model: LanguageModel, rows: Rows, count: int) -> Iterator[Batch]:
    tokens = _batch_tokens(model)
    for batch in validation_batches(rows, count, max(1, min(count, tokens // rows.length))):
        yield from batch.split(tokens)  # One with a long row is wider.


def mean_loss(model: LanguageModel, rows: Rows, most_rows: int | None = None) -> float:
    """Nats per trained token."""
    nats, targets = 0.0, 0
    for batch in _in_order(model, rows, min(len(rows), most_rows or len(rows))):
        nats, targets = nats + float(row_nlls(model, batch).sum()), targets + batch.target_count
    return nats / targets


def log_probabilities(model: LanguageModel, rows: Rows) -> NDArray[np.float32]:
    """Of each row's trained tokens."""
    nlls = [row_nlls(model, replace(batch, documents=None)) for batch in _in_order(model, rows, len(rows))]
    return -np.concatenate(nlls)[: len(rows)].astype(np.float32)
