"""Reads `data.chat_tokens`: lists of unshifted (ids, mask), saved with `torch.save`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pipeline.errors import UserError
from pipeline.tokenization.chat import TokenizedChat


def read_chat_tokens(path: Path, vocab_size: int) -> Iterator[TokenizedChat]:
    import torch

    try:
        examples = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Whatever the restricted unpickler meets.
        raise UserError(
            f"{path}: is not a torch file of plain lists and tensors ({type(error).__name__}). Other objects are "
            "never loaded."
        ) from None
    if not isinstance(examples, list | tuple):
        raise UserError(f"{path}: holds a {type(examples).__name__}, not a list of (ids, mask)")
    for number, example in enumerate(examples, 1):
        where = f"{path}: example {number}"
        try:
            ids, mask = (np.asarray(part) for part in example)
        except (TypeError, ValueError):
            raise UserError(f"{where} is not a pair (ids, mask)") from None
        if ids.ndim != 1 or ids.shape != mask.shape or (len(ids) and ids.dtype.kind not in "iu"):
            raise UserError(
                f"{where} needs whole-number ids and a mask of the same length, found {ids.shape} and {mask.shape}"
            )
        if not np.isin(mask, (0, 1)).all():
            raise UserError(f"{where} has a mask with values other than 0 and 1")
        outside = ids[(ids < 0) | (ids >= vocab_size)]
        if len(outside):
            raise UserError(
                f"{where} has id {outside[0]}, but the tokenizer has {vocab_size} ids. Name the one that made the file."
            )
        trained = mask.astype(bool)
        trained[:1] = False  # Nothing predicts the first token.
        yield TokenizedChat(ids, trained, (np.flatnonzero(trained & ~np.append(trained[1:], False)) + 1).tolist())
