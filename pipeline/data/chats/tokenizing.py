"""Tokenises the training and the validation chats into spools, or reads the user's own token files into them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.config.answers import AnswerFormat
from pipeline.data.answers.spelling import spelled_chat
from pipeline.data.chats.packing import RenderedRecord, Spool
from pipeline.data.chats.rendering import Renderer
from pipeline.data.chats.selection import Selection
from pipeline.data.cleaning.verdicts import Verdict, dropped
from pipeline.errors import UserError
from pipeline.tokenization.base import Tokenizer
from pipeline.tokenization.chat import TokenizedChat


class Spooled(NamedTuple):
    train: Spool
    held_out: Spool
    counts: list[dict[str, Any]]
    """For each source, what has been read and dropped so far."""


def _read_chat_tokens(path: Path, vocab_size: int) -> Iterator[TokenizedChat]:
    """Reads a file of `data.chat_tokens`: a list of unshifted (token ids, loss mask), saved with `torch.save`."""
    import torch

    try:
        examples = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # The restricted unpickler raises many kinds.
        raise UserError(
            f"{path}: is not a torch file of plain lists and tensors ({type(error).__name__}). Other objects are "
            "never loaded."
        ) from None
    if not isinstance(examples, list | tuple):
        raise UserError(f"{path}: holds a {type(examples).__name__}, not a list of (ids, mask)")
    for number, example in enumerate(examples, 1):
        where = f"{path}: example {number}"
        try:
            token_ids, mask = (np.asarray(part) for part in example)
        except (TypeError, ValueError):
            raise UserError(f"{where} is not a pair (ids, mask)") from None
        are_integers = not token_ids.size or token_ids.dtype.kind in "iu"
        if token_ids.ndim != 1 or token_ids.shape != mask.shape or not are_integers:
            shapes = f"{token_ids.shape} and {mask.shape}"
            raise UserError(f"{where} needs whole-number ids and a mask of the same length, found {shapes}")
        if not np.isin(mask, (0, 1)).all():
            raise UserError(f"{where} has a mask with values other than 0 and 1")
        outside = token_ids[(token_ids < 0) | (token_ids >= vocab_size)]
        if len(outside):
            raise UserError(
                f"{where} has id {outside[0]}, but the tokenizer has {vocab_size} ids. Name the one that made the file."
            )
        trained = mask.astype(bool)
        trained[:1] = False  # The first token is never a target.
        yield TokenizedChat(token_ids, trained, (np.flatnonzero(trained & ~np.append(trained[1:], False)) + 1).tolist())


def spool_tokens(train_file: Path, held_out_file: Path, tokenizer: Tokenizer, work: Path) -> Spooled:
    def records(path: Path) -> Iterator[RenderedRecord]:
        for number, chat in enumerate(_read_chat_tokens(path, tokenizer.vocab_size), 1):
            yield RenderedRecord(0, f"{path.name} example {number}", [chat])

    train, held_out = (Spool(work / path.name, records(path)) for path in (train_file, held_out_file))
    return Spooled(train, held_out, [{"read": len(train.lengths) + len(held_out.lengths)}])


def spool_chats(
    selection: Selection, tokenizer: Tokenizer, work: Path, answers: AnswerFormat, *, include_reasoning: bool
) -> Spooled:
    counts = [{"dropped": dropped(own)} for own in selection.verdicts] + [{"dropped": {}} for _ in selection.named]
    renderer = Renderer(tokenizer, counts, include_reasoning=include_reasoning)

    def rendered(verdict: Verdict) -> Iterator[RenderedRecord]:
        for source, document in selection.documents(verdict):
            chat = spelled_chat(json.loads(document.text), answers)
            for parts in renderer.render(source, document.origin, chat):
                yield RenderedRecord(source, document.origin, parts)

    train = Spool(work / "train", rendered(Verdict.TRAIN))
    held_out = Spool(work / "val", rendered(Verdict.VALIDATION))
    renderer.report()
    return Spooled(train, held_out, counts)
