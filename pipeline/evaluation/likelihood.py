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
from pipeline.tokenization.base import END_OF_TEXT, Ids

BATCH_TOKENS = 4096


@torch.inference_mode()
def row_nlls(model: LanguageModel, batch: Batch) -> NDArray[np.float64]:
    kept, nlls = batch.trimmed(), np.zeros(len(batch))
    tokens, targets = torch.tensor(kept.inputs, device=model.device), torch.tensor(kept.targets)
    documents = None if kept.documents is None else torch.tensor(kept.documents, device=model.device)
    nlls[: len(kept)] = model(tokens, documents, targets, ForwardOptions("fused")).nll_BT.cpu().double().sum(1).numpy()
    return nlls


def batched(sequences: Sequence[Ids], firsts: Sequence[int] | None = None) -> Iterator[tuple[list[int], Batch]]:
    """Sequences of like length share a batch, so that little of it is padding. `firsts` are their first targets."""
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    while order:
        longest = sequences[order[0]]
        rows = max(1, BATCH_TOKENS // (len(longest) - 1))
        chosen, order = order[:rows], order[rows:]
        batch = Batch.blank(len(chosen), len(longest) - 1, longest.shape[1:], documents=False)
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
        nats += sum(float(row_nlls(saved.model, batch).sum()) for _, batch in batched(pool))
    loss = nats / max(1, counts["tokens"])
    return {"bits_per_byte": nats / math.log(2) / max(1, counts["bytes"]), **counts, "loss": loss, "seq_len": seq_len}


def score_texts(saved: SavedModel, texts: Iterable[str], seq_len: int | None = None) -> dict[str, Any]:
    return score_documents(saved, ((saved.tokenizer.encode(text), len(text.encode())) for text in texts), seq_len)


def _in_order(rows: Rows, count: int) -> Iterator[Batch]:
    return validation_batches(rows, count, max(1, min(count, BATCH_TOKENS // rows.length)))


def mean_loss(model: LanguageModel, rows: Rows, most_rows: int | None = None) -> float:
    """Nats per trained token."""
    nats, targets = 0.0, 0
    for batch in _in_order(rows, min(len(rows), most_rows or len(rows))):
        nats, targets = nats + float(row_nlls(model, batch).sum()), targets + batch.target_count
    return nats / targets


def log_probabilities(model: LanguageModel, rows: Rows) -> NDArray[np.float32]:
    """Of each row's trained tokens."""
    nlls = [row_nlls(model, replace(batch, documents=None)) for batch in _in_order(rows, len(rows))]
    return -np.concatenate(nlls)[: len(rows)].astype(np.float32)
