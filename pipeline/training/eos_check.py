"""Warns when fine-tuning has not taught a model to end its answers, which a falling loss doesn't show."""

import logging
import math
from dataclasses import replace

import numpy as np

from pipeline.data.batch import IGNORE, Batch
from pipeline.tokenization.base import token_ids_of
from pipeline.training.objectives import CROSS_ENTROPY
from pipeline.training.trainer import Trainer

KEYED = False

log = logging.getLogger(__name__)

LEAST_CHANCE = 0.1


def _with_only_these_targets(batch: Batch, ids: list[int]) -> Batch:
    targets = batch.targets.copy()
    targets[~np.isin(token_ids_of(targets, 2), ids)] = IGNORE
    return replace(batch, targets=targets)


def eos_probability(trainer: Trainer) -> float | None:
    """The geometric mean of the eos token's probability at the ends of the validation answers. None without chats.

    All processes call this together. It leaves the best weights in the back end.
    """
    spec = trainer.spec
    history = trainer.history
    if spec.chat is None or spec.objective is not CROSS_ENTROPY or not spec.tokenizer.has_text:
        return None
    stops = spec.tokenizer.stop_ids(chat=True)
    batches = [_with_only_these_targets(batch, stops) for batch in trainer.validation_batches()]
    if not spec.distributed.any(any(batch.count for batch in batches))[0]:
        return None
    if history.best["step"] != history.step:
        best = {f"model/{name}": weight for name, weight in trainer.checkpoints.load_best().items()}
        trainer.backend.load_state_dict(trainer.backend.state_dict() | best)
    return math.exp(-trainer.backend.evaluate(batches)["loss"])


def warn_if_eos_is_unlikely(stage: str, chance: float) -> None:
    if chance < LEAST_CHANCE:
        log.warning(
            f"Warning: the model's answers will often not end: where a held-out answer does, it gives the end token "
            f"a chance of only {chance:.1%}. Train for longer, or raise {stage}.lr."
        )
