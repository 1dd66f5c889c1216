"""Chooses the sequence length of the packed rows, and warns about the chats or pairs that don't fit."""

import bisect
import logging
from collections.abc import Sequence

import numpy as np

from pipeline.config.data_roles import DATA_ROLES
from pipeline.config.training_stages import TRAINING_STAGES
from pipeline.data.chats.packing import RowLengths, Spool
from pipeline.errors import UserError

log = logging.getLogger(__name__)

MAX_LOST_TARGETS = 0.2
"""The share of the trainable tokens that the user's `seq_len` may cut off before that is an error."""
MAX_DROPPED_CHATS = 0.5
"""The share of the chats that may exceed the model's context before that is an error."""
FEW_CHATS = 2000
"""Fewer chats with labels or JSON get shorter rows, because a model learns those better in many small steps."""
ALIGNMENT = 16
MAX_LISTED = 5


def _aligned(length: float) -> int:
    return int(-(-length // ALIGNMENT) * ALIGNMENT)


def default_length(needed: Sequence[int], share: float = 0.99) -> int:
    """The length that this share of the sequences fit in, ignoring those of over twice the 90th percentile.

    A step is a number of rows. If a few outliers set the length, every step would be as costly as they are, and a
    small set would be packed into a handful of steps.
    """
    bound = min(np.quantile(needed, share, method="higher"), 2 * np.quantile(needed, 0.9, method="lower"))
    return _aligned(max(length for length in needed if length <= bound))


def _check_context(train: Spool, context: int, key: str) -> None:
    whole = train.per_chat(train.lengths)
    left_out = (whole > 0) & (train.per_chat(train.fit(context).lengths) == 0)
    if left_out.sum() > MAX_DROPPED_CHATS * (whole > 0).sum():
        raise UserError(
            f"{key}: {left_out.sum() / (whole > 0).sum():.0%} of the records are longer than the model's context of "
            f"{context:,} tokens, starting with {train.origins(left_out)[0]}. Shorten them, or take a model with a "
            f"longer context. For a new model, set model.max_seq_len: {_aligned(train.lengths.max() - 1)}."
        )


def _check_limit(train: Spool, asked: int, context: int, stage: str) -> None:
    """Refuses a `seq_len` that loses too many of the trainable tokens that fit the model's context."""
    possible = train.fit(context).targets.sum()
    lost = 1 - train.fit(asked).targets.sum() / possible
    if lost > MAX_LOST_TARGETS:
        enough = bisect.bisect_left(range(context), 0.99 * possible, key=lambda length: train.fit(length).targets.sum())
        raise UserError(
            f"{stage}.seq_len: sequences of {asked} tokens would lose {lost:.0%} of the chats' trainable tokens. "
            f"Set {stage}.seq_len: {min(context, _aligned(enough))}, or remove the key."
        )


def choose_lengths(
    train: Spool, asked: int | str, context: int, stage: str = "sft", *, is_structured: bool = False
) -> RowLengths:
    """`asked` is the stage's `seq_len`. `auto` keeps all that fits the model's `context`; a number fixes every row."""
    key = DATA_ROLES[TRAINING_STAGES[stage].role].key
    if not len(train.lengths):
        raise UserError(f"{key}: cleaning leaves nothing to train on. Are the same records also held out?")
    if not train.lengths.any():
        raise UserError(
            f"{key}: no chat has a trainable token. A chat needs an assistant's turn with text or a tool call."
        )
    _check_context(train, context, key)
    if isinstance(asked, int):
        _check_limit(train, asked, context, stage)
        return RowLengths(asked, asked)
    fitted = train.fit(context).lengths
    needed = (fitted[fitted > 0] - 1).tolist()
    share = 0.8 if is_structured and len(needed) < FEW_CHATS else 0.99
    return RowLengths(min(context, default_length(needed, share)), context)


def warn_too_long(origins: Sequence[str], kind: str, outcome: str, limit: int, context: int, stage: str) -> None:
    """`kind` is a noun such as "held-out chat", and `outcome` what was done with them, such as "left out"."""
    if not origins:
        return
    subject = f"1 {kind} is" if len(origins) == 1 else f"{len(origins):,} {kind}s are"
    bound = f"the model's context of {limit:,} tokens" if limit == context else f"{stage}.seq_len of {limit:,} tokens"
    named = ", ".join(origins[:MAX_LISTED])
    if len(origins) > MAX_LISTED:
        named += f" and {len(origins) - MAX_LISTED:,} more (see the stage's log)"
        log.debug(f"{outcome}: {', '.join(origins)}")
    log.warning(f"Warning: {subject} longer than {bound}, and {outcome}: {named}")
