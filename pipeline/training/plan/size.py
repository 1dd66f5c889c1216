"""The size of a new model whose config gives neither a shape nor a time budget. It follows the text."""

import math

from pipeline.config.base import merged
from pipeline.config.families import model_settings
from pipeline.config.model import ModelSettings
from pipeline.training.spec import TrainingSpec

PARAMETERS_PER_TOKEN = 2.0
"""Of the blocks. docs/training.md has the trials."""
MOST_EPOCHS = 16


def ladder(spec: TrainingSpec) -> list[ModelSettings]:
    """The family's shapes from small to large, each with the model keys that the user gave."""
    rungs = spec.model.ladder(spec.train.length) or [{}]
    return [model_settings(merged(rung, spec.fixed_keys or {})) for rung in rungs]


def nearest(shapes: list[ModelSettings], parameters: float) -> ModelSettings:
    """By the ratio of their blocks' parameters."""
    return min(shapes, key=lambda shape: abs(math.log(shape.parameters(0) / parameters)))


def shape_for_text(spec: TrainingSpec) -> ModelSettings:
    """The family's default shape is the largest, so that much text doesn't start a run of weeks."""
    if spec.fixed_keys is None:
        return spec.model
    smaller = [shape for shape in ladder(spec) if shape.parameters(0) < spec.model.parameters(0)]
    return nearest([*smaller, spec.model], PARAMETERS_PER_TOKEN * len(spec.train) * spec.train.length)


def default_epochs(spec: TrainingSpec, shape: ModelSettings) -> float:
    """A model that is smaller for its little text spends a part of the time that this saves on more epochs."""
    if spec.fixed_keys is None:
        return spec.settings.usual_epochs
    shrinkage = max(1, spec.model.parameters(0) / shape.parameters(0))
    return min(MOST_EPOCHS, spec.settings.usual_epochs * math.sqrt(shrinkage))
