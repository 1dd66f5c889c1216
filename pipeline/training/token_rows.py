"""LoRA also trains the embedding rows of some tokens: new chat markers, and the added tokens that the data holds.

A checkpoint stores those rows in the order of their token ids. A run that continues another may have other data, so
it trains the rows of both runs, and moves each stored row to its new place.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pipeline.errors import UserError
from pipeline.models.base import LanguageModel
from pipeline.training.checkpoints import RunNote
from pipeline.training.spec import TrainingSpec

ROWS_NAME = "trainable_tokens_delta"
"""peft's name for those rows. It is part of the names of their optimiser state too."""


def trained_token_ids(model: LanguageModel) -> list[int]:
    """In the order of their rows. Empty without LoRA."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, ROWS_NAME)]
    return next((list(token_ids) for layer in layers for token_ids in layer.token_indices.values()), [])


def match_token_rows(
    stored: Mapping[str, Tensor], fresh: Mapping[str, Tensor], spec: TrainingSpec, model: LanguageModel
) -> dict[str, Tensor]:
    """The `stored` tensors of the earlier run, in the shapes of this run's `fresh` state, which fills new rows."""
    matched = dict(stored)
    token_ids = trained_token_ids(model)
    if not token_ids:
        return matched
    assert spec.earlier
    stored_ids = RunNote.beside(spec.earlier.states()[-1]).trained_token_ids
    if stored_ids is None:  # Before release 0.3.0 they were not recorded.
        stored_ids = token_ids
    places = [token_ids.index(token_id) for token_id in stored_ids]
    for name, tensor in stored.items():
        if ROWS_NAME not in name or not tensor.ndim:
            continue
        if len(tensor) != len(places):
            raise UserError(
                f"{spec.stage}.continue_from: the data of {spec.earlier.id} had other added tokens, and its release "
                f"did not record which. Use the same data, or start from a copy of its model with {spec.stage}.init."
            )
        matched[name] = fresh[name].clone()
        matched[name][places] = tensor
    # AdamW names a group's step count after the group's first weight, and that may be a layer of new rows.
    if step_count := [tensor for name, tensor in stored.items() if name.endswith("/count")]:
        matched |= {name: step_count[0] for name in fresh if name.endswith("/count")}
    return matched
