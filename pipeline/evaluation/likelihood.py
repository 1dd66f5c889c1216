"""Bits per byte and chat loss."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from pipeline.data.batches import Batch, Rows, validation_batches
from pipeline.errors import UserError
from pipeline.models.base import LanguageModel
from pipeline.models.folders import SavedModel
from pipeline.tokenization.base import END_OF_TEXT, Ids

BATCH_TOKENS = 4096


@torch.inference_mode()
def total_nll(model: LanguageModel, batch: Batch) -> float:
    documents = None if batch.documents is None else torch.from_numpy(batch.documents).to(model.device)
    losses = model(torch.from_numpy(batch.inputs).to(model.device), documents, torch.from_numpy(batch.targets))
    return float(losses.nll_BT.cpu().double().sum())


def _batches(windows: Iterator[Ids]) -> Iterator[Batch]:
    """Windows of like length share a batch, so that little of it is padding."""
    while pool := sorted(islice(windows, 1024), key=len, reverse=True):
        while pool:
            length = len(pool[0]) - 1
            rows = max(1, BATCH_TOKENS // length)
            chosen, pool = pool[:rows], pool[rows:]
            batch = Batch.blank(len(chosen), length, chosen[0].shape[1:], documents=False)
            for row, window in enumerate(chosen):
                batch.put(row, 0, window)
            yield batch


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

    nats = sum(total_nll(saved.model, batch) for batch in _batches(windows()))
    loss = nats / max(1, counts["tokens"])
    return {"bits_per_byte": nats / math.log(2) / max(1, counts["bytes"]), **counts, "loss": loss, "seq_len": seq_len}


def score_texts(saved: SavedModel, texts: Iterable[str], seq_len: int | None = None) -> dict[str, Any]:
    return score_documents(saved, ((saved.tokenizer.encode(text), len(text.encode())) for text in texts), seq_len)


def chat_loss(model: LanguageModel, chats: Rows) -> float:
    """Nats per trained token of all held-out chats."""
    nats, targets = 0.0, 0
    for batch in validation_batches(chats, len(chats), max(1, min(len(chats), BATCH_TOKENS // chats.length))):
        nats, targets = nats + total_nll(model, batch), targets + batch.target_count
    return nats / targets
