"""Renders the training and the held-out chats to disk, from text or from the user's own tokens."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.data.chats.packing import RenderedRecord, Spool
from pipeline.data.chats.pretokenised import read_chat_tokens
from pipeline.data.chats.rendering import Renderer
from pipeline.data.chats.selection import Selection
from pipeline.data.cleaning.verdicts import Verdict, dropped
from pipeline.tokenization.base import Tokenizer


class Spooled(NamedTuple):
    train: Spool
    held_out: Spool
    counts: list[dict[str, Any]]
    """Of each source so far."""


def spool_tokens(train_file: Path, held_out_file: Path, tokenizer: Tokenizer, work: Path) -> Spooled:
    def records(path: Path) -> Iterator[RenderedRecord]:
        for number, chat in enumerate(read_chat_tokens(path, tokenizer.vocab_size), 1):
            yield RenderedRecord(0, f"{path.name} example {number}", [chat])

    train, held_out = (Spool(work / path.name, records(path)) for path in (train_file, held_out_file))
    return Spooled(train, held_out, [{"read": len(train.lengths) + len(held_out.lengths)}])


def spool_chats(selection: Selection, tokenizer: Tokenizer, work: Path, *, reasons: bool) -> Spooled:
    counts = [{"dropped": dropped(own)} for own in selection.verdicts] + [{"dropped": {}} for _ in selection.named]
    renderer = Renderer(tokenizer, counts, reasons=reasons)

    def rendered(verdict: Verdict) -> Iterator[RenderedRecord]:
        for source, document in selection.documents(verdict):
            for parts in renderer.render(source, document.origin, json.loads(document.text)):
                yield RenderedRecord(source, document.origin, parts)

    train = Spool(work / "train", rendered(Verdict.TRAIN))
    held_out = Spool(work / "val", rendered(Verdict.VALIDATION))
    renderer.report()
    return Spooled(train, held_out, counts)
