"""From rendered chats to the files of `results/chats`, with the checks that stop a run that could not learn."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.chats.packing import Array, Fit, Spool, arrange, write_rows
from pipeline.data.seeding import mix, stream_seed
from pipeline.errors import UserError

MOST_LOST = 0.2
ALIGNMENT = 16


def _aligned(length: float) -> int:
    return int(-(-length // ALIGNMENT) * ALIGNMENT)


def choose_length(train: Spool, asked: int | str, longest: int, stage: str = "sft") -> int:
    """The asked length, or the one that 99% of the chats fit. Refuses one that loses too much."""
    if not train.lengths.any():
        raise UserError(
            "data.chats: no chat has a trainable token. A chat needs an assistant's turn with text or a tool call."
        )
    if isinstance(asked, int):
        seq_len = asked
    else:
        most_chats = np.quantile(train.lengths[train.lengths > 0] - 1, 0.99, method="higher")
        seq_len = min(longest, _aligned(max(most_chats, train.length_that_keeps(1 - MOST_LOST))))
    lost = 1 - train.fit(seq_len).targets.sum() / train.fit(None).targets.sum()
    if lost > MOST_LOST:
        fitting = _aligned(train.length_that_keeps(0.99))
        remedy = f"Set {stage}.seq_len: {fitting}" + (f" and model.max_seq_len: {fitting}" if fitting > longest else "")
        raise UserError(
            f"{stage}.seq_len: rows of {seq_len} tokens would lose {lost:.0%} of the chats' trainable tokens. {remedy}."
        )
    return seq_len


def _weighted(spool: Spool, fit: Fit, weights: Sequence[float], seed: int) -> Array:
    """Each chat as often as its source's weight says. A fraction takes a seeded share of the source."""
    chosen = []
    for source, weight in enumerate(weights):
        chats = np.flatnonzero((fit.lengths > 0) & (spool.sources == source))
        order = chats[np.argsort(mix(chats, stream_seed(seed, "chat mixing")))]
        chosen.append(np.resize(order, max(min(1, len(chats)), round(weight * len(chats)))))
    return np.concatenate(chosen)


def account(spool: Spool, seq_len: int, source: int) -> dict[str, Any]:
    """What fitting to the row length did to one source's chats."""
    whole, fitted = (spool.per_chat(lengths, source) for lengths in (spool.lengths, spool.fit(seq_len).lengths))
    dropped = {"no trainable token": int((whole == 0).sum()), "too long": int(((whole > 0) & (fitted == 0)).sum())}
    return {
        "kept": int((fitted > 0).sum()),
        "dropped": {reason: count for reason, count in dropped.items() if count},
        "cut": int(((fitted > 0) & (fitted < whole)).sum()),
    }


def prepare(
    train: Spool, held_out: Spool, weights: Sequence[float], seq_len: int, out: Path, *, seed: int, pack: bool
) -> dict[str, Any]:
    train_fit, held_fit = train.fit(seq_len), held_out.fit(seq_len)
    if not held_fit.lengths.any():
        raise UserError(
            "data.chats: no held-out chat is left for validation. Add chats with other prompts, raise "
            f"data.chat_validation_fraction, or name data.chat_validation with answers that fit {seq_len} tokens."
        )
    chats, salt = _weighted(train, train_fit, weights, seed), stream_seed(seed, "packing")
    rows = arrange(train_fit, chats, seq_len, seed=salt, pack=pack)
    held_rows = arrange(held_fit, np.flatnonzero(held_fit.lengths), seq_len, seed=salt, pack=pack)
    write_rows(train, train_fit, rows, seq_len, out / "train")
    write_rows(held_out, held_fit, held_rows, seq_len, out / "val")

    return {
        "train_chats": int((train.per_chat(train_fit.lengths) > 0).sum()),
        "validation_chats": int((held_out.per_chat(held_fit.lengths) > 0).sum()),
        "seq_len": seq_len,
        "rows": len(rows),
        "tokens": int((train_fit.lengths[chats] - 1).sum()),
        "trained_tokens": int(train_fit.targets[chats].sum()),
        "lost_trained_tokens": int(train.fit(None).targets.sum() - train_fit.targets.sum()),
    }
