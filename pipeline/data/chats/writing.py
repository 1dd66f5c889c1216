"""Mixes and packs the tokenised chats into the files of `results/chats`, and counts what was truncated."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.chats.lengths import warn_too_long
from pipeline.data.chats.packing import Array, FittedChats, RowLengths, Spool, arrange, write_rows
from pipeline.data.seeding import mix, stream_seed
from pipeline.errors import UserError


def _weighted(spool: Spool, fit: FittedChats, weights: Sequence[float], seed: int) -> Array:
    """Repeats each chat by its source's weight. A weight of 0.5 takes a seeded half of the source."""
    chosen = []
    for source, weight in enumerate(weights):
        chats = np.flatnonzero((fit.lengths > 0) & (spool.sources == source))
        order = chats[np.argsort(mix(chats, stream_seed(seed, "chat mixing")))]
        chosen.append(np.resize(order, max(min(1, len(chats)), round(weight * len(chats)))))
    return np.concatenate(chosen)


def truncation_counts(spool: Spool, limit: int, source: int) -> dict[str, Any]:
    """How many of one source's chats are kept, dropped and truncated at `limit` tokens."""
    whole = spool.per_chat(spool.lengths, source)
    fitted = spool.per_chat(spool.fit(limit).lengths, source)
    dropped = {"no trainable token": int((whole == 0).sum()), "too long": int(((whole > 0) & (fitted == 0)).sum())}
    return {
        "kept": int((fitted > 0).sum()),
        "dropped": {reason: count for reason, count in dropped.items() if count},
        "cut": int(((fitted > 0) & (fitted < whole)).sum()),
    }


def warn_about_long_chats(spool: Spool, limit: int, context: int, kind: str) -> None:
    whole = spool.per_chat(spool.lengths)
    fitted = spool.per_chat(spool.fit(limit).lengths)
    outcomes = {
        "left out": (whole > 0) & (fitted == 0),
        "truncated after the last turn that fits": (fitted > 0) & (fitted < whole),
    }
    for outcome, chosen in outcomes.items():
        warn_too_long(spool.origins(chosen), kind, outcome, limit, context, "sft")


def write_training(
    train: Spool, weights: Sequence[float], lengths: RowLengths, out: Path, *, seed: int, pack: bool
) -> dict[str, Any]:
    """Returns the counts for the manifest."""
    fit = train.fit(lengths.limit)
    chats = _weighted(train, fit, weights, seed)
    layout = arrange(fit, chats, lengths, seed=stream_seed(seed, "packing"), pack=pack)
    write_rows(train, fit, layout, lengths.default, out / "train")
    return {
        "train_chats": int((train.per_chat(fit.lengths) > 0).sum()),
        "seq_len": lengths.default,
        "rows": sum(map(len, layout.values())),
        "long_rows": sum(len(rows) for length, rows in layout.items() if length > lengths.default),
        "positions": sum(length * len(rows) for length, rows in layout.items()),
        "tokens": int((fit.lengths[chats] - 1).sum()),
        "trained_tokens": int(fit.targets[chats].sum()),
        "lost_trained_tokens": int(train.fit(None).targets.sum() - fit.targets.sum()),
    }


def write_validation(held_out: Spool, lengths: RowLengths, out: Path, *, seed: int, pack: bool) -> dict[str, Any]:
    """Returns the counts for the manifest."""
    fit = held_out.fit(lengths.limit)
    if not fit.lengths.any():
        raise UserError(
            "data.chats: no held-out chat is left for validation. Add chats with other prompts, raise "
            f"data.chat_validation_fraction, or name data.chat_validation with answers that fit {lengths.limit} tokens."
        )
    layout = arrange(fit, np.flatnonzero(fit.lengths), lengths, seed=stream_seed(seed, "packing"), pack=pack)
    write_rows(held_out, fit, layout, lengths.default, out / "val")
    return {"validation_chats": int((held_out.per_chat(fit.lengths) > 0).sum())}
