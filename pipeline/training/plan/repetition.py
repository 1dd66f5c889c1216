"""The defaults of a new model that sees its text several times, and would otherwise learn it by heart.

They were tuned on 250 kB of tiny Shakespeare's training part, with 512 ids, 2 layers and one seed. The figures
below are nats per character. At width 96 and 20 epochs, cutting each epoch's rows at new places saved 0.012.
"""

import math
from dataclasses import dataclass

from pipeline.config.model import ModelSettings
from pipeline.config.training import PretrainSettings, TrainSettings
from pipeline.data.batches import RowDataset
from pipeline.training.spec import ResolvedSettings

FORGETS_FROM_EPOCHS = 2  # Weight decay saved 0.001 at 2 epochs, and 0.021 at 4.
SHORTEST_MEMORY = 40
LONG_DECAY_FROM_EPOCHS = 10
# Dropout grows with the logarithm of epochs × √(parameters / tokens), from this value on. At width 64 any did harm.
# At width 96 and 20 epochs, 0.1 saved 0.014 on the blocks and 0.025 on the embeddings. 70 kB for 40 epochs took 0.2.
DROPOUT_FROM = 12
MOST_DROPOUT = 0.4


@dataclass(frozen=True)
class Repetition:
    memory_steps: float | None = None
    """Weight decay should forget an update within about so many steps: one epoch (Wang and Aitchison, 2024)."""
    dropout: float | None = None
    """None leaves the model's own."""
    decay_fraction: float = 0.5


def _dropout(settings: PretrainSettings, model: ModelSettings, epochs: float, tokens: int) -> float | None:
    if not model.takes_dropout or settings.lora:
        return None
    if settings.dropout != "auto":
        return settings.dropout
    if getattr(model, "dropout", 0) or epochs <= FORGETS_FROM_EPOCHS:
        return None
    exposure = epochs * math.sqrt(model.parameters(0) / tokens)
    return round(min(MOST_DROPOUT, 0.1 * math.log(exposure / DROPOUT_FROM)), 2) if exposure > DROPOUT_FROM else None


def plan_repetition(
    settings: TrainSettings, model: ModelSettings, train: RowDataset, resolved: ResolvedSettings, *, new: bool
) -> Repetition:
    if not isinstance(settings, PretrainSettings):
        return Repetition()
    epochs = resolved.last_position / len(train) if new else 0
    return Repetition(
        memory_steps=max(SHORTEST_MEMORY, len(train) / resolved.global_batch) if epochs > FORGETS_FROM_EPOCHS else None,
        dropout=_dropout(settings, model, epochs, len(train) * train.length),
        decay_fraction=0.8 if epochs >= LONG_DECAY_FROM_EPOCHS else 0.5,
    )
