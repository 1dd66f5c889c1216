"""The default dropout and weight decay of a new model that trains for several epochs, and would otherwise overfit.

They were tuned on 250 kB of tiny Shakespeare's training part, with a vocabulary of 512, 2 layers and one seed. The
figures below are nats per character. At width 96 and 20 epochs, cutting each epoch's rows at new places saved 0.012.
"""

import math
from dataclasses import dataclass

from pipeline.config.model import ModelSettings
from pipeline.config.training import FromScratchSettings
from pipeline.training.spec import ResolvedSettings, TrainingSpec

WEIGHT_DECAY_FROM_EPOCHS = 2  # Weight decay saved 0.001 at 2 epochs, and 0.021 at 4.
FEWEST_WEIGHT_DECAY_STEPS = 40
LONG_DECAY_FROM_EPOCHS = 10
# Dropout grows with the logarithm of epochs × √(parameters / tokens), from this value on. At width 64 any did harm.
# At width 96 and 20 epochs, 0.1 saved 0.014 on the blocks and 0.025 on the embeddings. 70 kB for 40 epochs took 0.2.
DROPOUT_FROM = 12
MOST_DROPOUT = 0.4
AUGMENTED_EPOCHS = 11
"""So many epochs of augmented chats count as one, since they repeat less."""


@dataclass(frozen=True)
class Regularisation:
    weight_decay_steps: float | None = None
    """The timescale over which weight decay makes an update fade: one epoch (Wang and Aitchison, 2024)."""
    dropout: float | None = None
    """None leaves the model's own dropout as it is."""
    decay_fraction: float = 0.5


def _dropout(settings: FromScratchSettings, model: ModelSettings, epochs: float, tokens: int) -> float | None:
    if not model.takes_dropout or settings.lora:
        return None
    if settings.dropout != "auto":
        return settings.dropout
    if getattr(model, "dropout", 0) or epochs <= WEIGHT_DECAY_FROM_EPOCHS:
        return None
    exposure = epochs * math.sqrt(model.parameters(0) / tokens)
    return round(min(MOST_DROPOUT, 0.1 * math.log(exposure / DROPOUT_FROM)), 2) if exposure > DROPOUT_FROM else None


def plan_regularisation(spec: TrainingSpec, model: ModelSettings, resolved: ResolvedSettings) -> Regularisation:
    if not isinstance(spec.settings, FromScratchSettings):
        return Regularisation()
    train = spec.train
    epochs = resolved.last_position / len(train) if spec.start is None else 0
    epoch_steps = max(FEWEST_WEIGHT_DECAY_STEPS, len(train) / resolved.global_batch)
    epochs_per_repeat = AUGMENTED_EPOCHS if train.is_augmented else 1
    repeats = epochs / epochs_per_repeat
    return Regularisation(
        weight_decay_steps=epoch_steps * epochs_per_repeat if repeats > WEIGHT_DECAY_FROM_EPOCHS else None,
        dropout=_dropout(spec.settings, model, repeats, len(train) * train.length),
        decay_fraction=0.8 if epochs >= LONG_DECAY_FROM_EPOCHS else 0.5,
    )
