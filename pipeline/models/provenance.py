"""The `training` section of a model folder's config."""

from dataclasses import dataclass

from pipeline.tokenization.base import ChatStyle


@dataclass(frozen=True)
class Training:
    """What a folder says of how its weights came about."""

    stage: str
    step: int
    tokens: int
    val_loss: float | None
    """None for a model that came from elsewhere."""
    seq_len: int
    """The pretraining length: the default window for scoring."""
    chat: ChatStyle | None
