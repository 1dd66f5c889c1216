"""Writes preference pairs as rows: the prompt with its chosen answer, and in the next row with its rejected one."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from pipeline.data.chats.lengths import warn_too_long
from pipeline.data.chats.packing import RenderedRecord, RowLayout, RowLengths, Spool, write_rows
from pipeline.data.chats.rendering import Renderer, count_one
from pipeline.data.documents import Document
from pipeline.errors import UserError

Counts = Sequence[dict[str, dict[str, int]]]
"""The counts of each source. The pairs that are left out are added under `dropped`."""


def spool_pairs(path: Path, pairs: Iterable[tuple[int, Document]], renderer: Renderer, counts: Counts) -> Spool:
    def rendered() -> Iterator[RenderedRecord]:
        for source, document in pairs:
            pair = json.loads(document.text)
            sides = renderer.render_pair(source, document.origin, pair, pair | {"messages": pair["rejected"]})
            if sides and np.array_equal(sides[0].tokens, sides[1].tokens):
                count_one(counts[source], "dropped", "equal answers")
            else:
                yield from (RenderedRecord(source, document.origin, [side]) for side in sides)

    return Spool(path, rendered())


def write_pairs(spool: Spool, lengths: RowLengths, context: int, stem: Path, counts: Counts) -> int:
    """Returns the number of pairs written. A pair that is too long is dropped, as truncation could change its point."""
    side = "held-out" if stem.name == "val" else "training"
    fit = spool.fit(lengths.limit)
    whole = (fit.lengths == spool.lengths).reshape(-1, 2).all(1)
    too_long = spool.origins(~whole.repeat(2))[::2]
    warn_too_long(too_long, f"{side} pair", "left out", lengths.limit, context, "dpo")
    if not whole.any():
        raise UserError(
            f"data.preferences: no {side} pair is left. Add pairs with other prompts, or raise dpo.seq_len or "
            "data.chat_validation_fraction."
        )
    for source in spool.sources[::2][~whole].tolist():
        count_one(counts[source], "dropped", "too long")
    layout: RowLayout = {}
    for chosen in (2 * np.flatnonzero(whole)).tolist():
        length = lengths.for_sequence(fit.lengths[chosen : chosen + 2].max())
        layout.setdefault(length, []).extend([[chosen], [chosen + 1]])
    write_rows(spool, fit, layout, lengths.default, stem)
    return int(whole.sum())
