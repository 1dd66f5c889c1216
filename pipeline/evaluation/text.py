"""The loss on documents, and bits per byte."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.config.metrics import DOCUMENT_LOSSES, TOKEN_LOSSES
from pipeline.data.batches import TokenWindows
from pipeline.data.token_files import TokenStream
from pipeline.errors import UserError
from pipeline.evaluation.held_out import EncodedDocument
from pipeline.evaluation.likelihood import SequenceLoss, sequence_losses, sequence_nlls
from pipeline.evaluation.scoring import Outputs, OutputsByKind, compute_scores, identify
from pipeline.evaluation.uncertainty import Estimate, ratio
from pipeline.models.folders import SavedModel
from pipeline.store.hashing import hash_file
from pipeline.tokenization.base import END_OF_TEXT, NO_TEXT, TokenIds

WINDOWS_AT_ONCE = 1024
"""So many windows are held in memory, and sorted into batches by their length."""


@dataclass(frozen=True)
class TextLoss(SequenceLoss):
    bytes: float


class _Window(NamedTuple):
    document: int
    token_ids: TokenIds
    """The first is only context. All others are targets."""


def bits_per_byte(losses: Sequence[TextLoss]) -> Estimate:
    return ratio([loss.nats / math.log(2) for loss in losses], [loss.bytes for loss in losses])


def document_outputs(
    saved: SavedModel, documents: Iterable[EncodedDocument], seq_len: int | None = None, total: int | None = None
) -> OutputsByKind:
    """Scores each document alone, after the end-of-text token. `total` is the size of the set that they are from.

    Each token is a target exactly once, in windows of `seq_len` that don't overlap.
    """
    seq_len = seq_len or saved.training.seq_len
    max_seq_len = saved.model.settings.max_seq_len
    if seq_len > max_seq_len:
        raise UserError(f"a window of {seq_len} tokens exceeds the model's max_seq_len of {max_seq_len}")
    sizes: list[int] = []
    text_hash = hashlib.sha256()
    token_hash = hashlib.sha256()

    def windows() -> Iterator[_Window]:
        for number, (token_ids, text) in enumerate(documents):
            sizes.append(len(text))
            text_hash.update(text)
            token_hash.update(token_ids.astype(np.int64).tobytes())
            sequence = np.concatenate([saved.tokenizer.marker(END_OF_TEXT), token_ids])
            for start in range(0, len(token_ids), seq_len):
                yield _Window(number, sequence[start : start + seq_len + 1])

    owners: list[int] = []
    lengths: list[int] = []
    nats: list[float] = []
    pending = windows()
    while pool := list(islice(pending, WINDOWS_AT_ONCE)):
        owners += [window.document for window in pool]
        lengths += [len(window.token_ids) - 1 for window in pool]
        nats += sequence_nlls(saved.model, [window.token_ids for window in pool]).tolist()

    losses = _per_document(owners, nats, lengths, sizes) if len(sizes) > 1 else _per_window(nats, lengths, sum(sizes))
    same_text = identify(text_hash.hexdigest(), sizes, seq_len)
    same_tokens = identify(same_text, token_hash.hexdigest())
    return {
        DOCUMENT_LOSSES: Outputs(losses, same_text, len(sizes), total, {"bytes": sum(sizes), "seq_len": seq_len}),
        TOKEN_LOSSES: Outputs(losses, same_tokens, sum(lengths)),
    }


def _per_document(owners: list[int], nats: list[float], lengths: list[int], sizes: list[int]) -> list[TextLoss]:
    """Adds up the windows of each document."""
    documents = np.array(owners, dtype=np.int64)
    document_nats = np.bincount(documents, nats, len(sizes)).tolist()
    document_tokens = np.bincount(documents, lengths, len(sizes)).astype(np.int64).tolist()
    return list(map(TextLoss, document_nats, document_tokens, sizes))


def _per_window(nats: list[float], lengths: list[int], size: int) -> list[TextLoss]:
    """A single document gives no standard error, so its windows count as documents. They share its bytes."""
    bytes_per_token = size / max(1, sum(lengths))
    return [TextLoss(loss, length, length * bytes_per_token) for loss, length in zip(nats, lengths, strict=True)]


def token_file_outputs(saved: SavedModel, path: Path, seq_len: int, max_windows: int | None) -> OutputsByKind:
    """For a model without a tokenizer. Documents cannot be told apart then, so the windows run through the file."""
    windows = TokenWindows([TokenStream([path], saved.tokenizer)], [1.0], seq_len)
    losses = sequence_losses(saved.model, windows, max_windows)
    tokens = sum(loss.tokens for loss in losses)
    measured_on = identify(hash_file(path), tokens, seq_len)
    return {TOKEN_LOSSES: Outputs(losses, measured_on, tokens, details={"seq_len": seq_len, "note": NO_TEXT})}


def score_texts(saved: SavedModel, texts: Iterable[str], seq_len: int | None = None) -> dict[str, Any]:
    """The numbers that `snakelm score` prints."""
    documents = (EncodedDocument(saved.tokenizer.encode(text), text.encode()) for text in texts)
    scores = compute_scores(document_outputs(saved, documents, seq_len))
    return {name: value for name, value in scores.items() if name != "measured_on"}
