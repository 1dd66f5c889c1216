"""From preference pairs to rows: each chosen answer with its prompt, and in the next row the rejected one."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.chats.packing import Spool, write_rows
from pipeline.errors import UserError
from pipeline.tokenization.base import Tokenizer
from pipeline.tokenization.chat import Rendered, render

Counts = Sequence[dict[str, dict[str, int]]]
"""Of each source. What is left out is added under `dropped`."""


def _drop(counts: Counts, source: int, reason: str) -> None:
    counts[source]["dropped"][reason] = counts[source]["dropped"].get(reason, 0) + 1


def spool_pairs(
    path: Path, pairs: Iterable[tuple[int, Any]], tokenizer: Tokenizer, counts: Counts, *, reasons: bool
) -> Spool:
    def rendered() -> Iterator[tuple[int, Rendered]]:
        for source, pair in pairs:
            chats = pair, pair | {"messages": pair["rejected"]}
            sides = [render(tokenizer, chat, include_reasoning=reasons) for chat in chats]
            if np.array_equal(sides[0].tokens, sides[1].tokens):
                _drop(counts, source, "equal answers")
            else:
                yield from ((source, side) for side in sides)

    return Spool(path, rendered())


def write_pairs(spool: Spool, seq_len: int, stem: Path, counts: Counts) -> int:
    """Returns how many were kept. Half an answer is no preference, so none is cut."""
    fit = spool.fit(seq_len)
    whole = (fit.lengths == spool.lengths).reshape(-1, 2).all(1)
    if not whole.any():
        side = "held-out" if stem.name == "val" else "training"
        raise UserError(
            f"data.preferences: no {side} pair is left. Add pairs with other prompts, or raise dpo.seq_len or "
            "data.chat_validation_fraction."
        )
    for source in spool.sources[::2][~whole].tolist():
        _drop(counts, source, "too long")
    write_rows(spool, fit, np.flatnonzero(whole.repeat(2))[:, None].tolist(), seq_len, stem)
    return int(whole.sum())
