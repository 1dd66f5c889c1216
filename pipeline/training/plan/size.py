"""The size of a new model whose config gives neither a shape nor a time budget. It depends on the amount of text."""

import math

from pipeline.config.base import merged
from pipeline.config.families import DEFAULT_FAMILY, model_settings
from pipeline.config.model import ModelSettings
from pipeline.training.spec import TrainingSpec

PARAMETERS_PER_TOKEN = 2.0
"""Parameters of the blocks per token of text.

On children's books with one seed, this rule beat 4 layers of width 256 at 53,000 tokens (2.273 against 2.354 bits per
byte, for a quarter of the FLOPs) and tied it at 160,000 (1.903 against 1.894, for half).
"""
MOST_TIMED_PARAMETERS = 2_000_000
"""In the blocks of a `TIMED_FAMILY` model that no `arch` asked for. Larger ones were not compared with the default."""
MOST_EPOCHS = 16
# On augmented chats, a new model's parameters and the positions of its run are these factors times the root of an
# epoch's positions. They give BANKING77 2 × 128 for 53 epochs, and SNIPS 3 × 128 for 35.
AUGMENTED_PARAMETERS = 540
AUGMENTED_POSITIONS = 29_000
AUGMENTED_STEP_POSITIONS = 2400
MOST_AUGMENTED_EPOCHS = 100
PLENTY_OF_POSITIONS = 900_000
"""With fewer, a trained model gets more epochs to learn labels or JSON: 3 for BANKING77, and 5 for 770 of its rows."""
FEWEST_STEPS = 16
"""In an epoch, unless the usual batch has fewer."""


def ladder(spec: TrainingSpec) -> list[ModelSettings]:
    """The shapes to choose from, from small to large, each with the model keys that the user gave."""
    given = spec.fixed_keys or {}

    def shapes(model: ModelSettings) -> list[ModelSettings]:
        rungs = model.ladder(spec.train.length) or [{}]
        return [model_settings(merged({"arch": model.arch, **rung}, given)) for rung in rungs]

    if "arch" in given:
        return shapes(spec.model)
    small = [shape for shape in shapes(spec.model) if shape.block_parameters <= MOST_TIMED_PARAMETERS]
    usual = shapes(model_settings({"arch": DEFAULT_FAMILY}))
    return small + [shape for shape in usual if shape.block_parameters > MOST_TIMED_PARAMETERS]


def nearest(shapes: list[ModelSettings], parameters: float) -> ModelSettings:
    """The shape whose blocks come closest to this many parameters, by ratio."""
    return min(shapes, key=lambda shape: abs(math.log(shape.block_parameters / parameters)))


def shape_for_text(spec: TrainingSpec) -> ModelSettings:
    """The shape is never larger than the family's default, so that a large corpus doesn't start a run of weeks."""
    if spec.fixed_keys is None:
        return spec.model
    smaller = [shape for shape in ladder(spec) if shape.parameters(0) < spec.model.parameters(0)]
    positions = len(spec.train) * spec.train.length
    wanted = AUGMENTED_PARAMETERS * positions**0.5 if spec.train.is_augmented else PARAMETERS_PER_TOKEN * positions
    return nearest([*smaller, spec.model], wanted)


def default_batch(spec: TrainingSpec) -> int:
    """The global batch size. Chats for labels or JSON are short, and a step on a few would be mostly the optimiser."""
    if not (spec.free_batch and spec.train.is_augmented):
        return spec.rows
    return max(spec.rows, min(round(AUGMENTED_STEP_POSITIONS / spec.train.length), len(spec.train) // FEWEST_STEPS))


def default_epochs(spec: TrainingSpec, shape: ModelSettings) -> float:
    """Less data gets more epochs. Where it got a smaller model too, the time which that saves pays for them."""
    if spec.train.is_augmented and spec.start is None:
        epochs = round(AUGMENTED_POSITIONS / math.sqrt(len(spec.train) * spec.train.length))
        return max(spec.settings.usual_epochs, min(MOST_AUGMENTED_EPOCHS, epochs))
    if spec.learns_labels_or_json and spec.start:
        scarcity = max(1, PLENTY_OF_POSITIONS / (len(spec.train) * spec.train.length))
        return min(MOST_EPOCHS, round(spec.settings.usual_epochs * scarcity**0.25))
    if spec.fixed_keys is None:
        return spec.settings.usual_epochs
    shrinkage = max(1, spec.model.parameters(0) / shape.parameters(0))
    return min(MOST_EPOCHS, spec.settings.usual_epochs * math.sqrt(shrinkage))
