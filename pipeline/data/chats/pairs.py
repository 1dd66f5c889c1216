"""From preference pairs to rows: each chosen answer with its prompt, and in the next row the rejected one."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from pipeline.data.chats.packing import Spool, write_rows
from pipeline.data.chats.rendering import Renderer, count_one
from pipeline.data.documents import Document
from pipeline.errors import UserError
from pipeline.tokenization.chat import Rendered

Counts = Sequence[dict[str, dict[str, int]]]
"""Of each source. What is left out is added under `dropped`."""


def spool_pairs(path: Path, pairs: Iterable[tuple[int, Document]], renderer: Renderer, counts: Counts) -> Spool:
    def rendered() -> Iterator[tuple[int, list[Rendered]]]:
        for source, document in pairs:
            pair = json.loads(document.text)
            sides = renderer.render_pair(source, document.origin, pair, pair | {"messages": pair["rejected"]})
            if sides and np.array_equal(sides[0].tokens, sides[1].tokens):
                count_one(counts[source], "dropped", "equal answers")
            else:
                yield from ((source, [side]) for side in sides)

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
        count_one(counts[source], "dropped", "too long")
    write_rows(spool, fit, np.flatnonzero(whole.repeat(2))[:, None].tolist(), seq_len, stem)
    return int(whole.sum())
