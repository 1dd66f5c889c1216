"""The `training` section of a model folder's config."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.tokenization.base import ChatStyle


@dataclass(frozen=True)
class Lineage:
    """What a model was made from, as the Hub names it."""

    base_model: str | None = None
    licence: dict[str, Any] = field(default_factory=dict)
    """The base model's, under the keys of a model card."""
    datasets: list[str] = field(default_factory=list)

    def trained_on(self, datasets: Iterable[str]) -> "Lineage":
        return replace(self, datasets=list(dict.fromkeys([*self.datasets, *datasets])))


@dataclass(frozen=True)
class TrainingInfo:
    """What a folder says of how its weights came about."""

    stage: str
    step: int
    tokens: int
    val_loss: float | None
    """None for a model that came from elsewhere, or was chosen by its reward."""
    seq_len: int
    """The pretraining length: the default window for scoring."""
    chat: ChatStyle | None
    precision: str = "fp32"
    """Of the weights that it came with, or was saved in."""
    lineage: Lineage = field(default_factory=Lineage)

    @classmethod
    def read(cls, saved: Mapping[str, Any]) -> "TrainingInfo":
        chat = ChatStyle(**saved["chat"]) if saved["chat"] else None
        return cls(**{**saved, "chat": chat, "lineage": Lineage(**saved.get("lineage", {}))})
