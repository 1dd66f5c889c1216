"""The `training` section of a model folder's `config.json`: how its weights were made."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.config.answers import AnswerFormat
from pipeline.tokenization.base import ChatStyle


@dataclass(frozen=True)
class Lineage:
    """The base model and the data sets that a model was made from, by their names on the Hub."""

    base_model: str | None = None
    licence: dict[str, Any] = field(default_factory=dict)
    """The base model's licence, under the keys of a model card."""
    datasets: list[str] = field(default_factory=list)

    def trained_on(self, datasets: Iterable[str]) -> "Lineage":
        return replace(self, datasets=list(dict.fromkeys([*self.datasets, *datasets])))


@dataclass(frozen=True)
class TrainingInfo:
    """The stage and step at which a folder's weights were saved, and what they were trained on."""

    stage: str
    step: int
    tokens: int
    val_loss: float | None
    """None for a model that was trained elsewhere, or was chosen by its reward."""
    seq_len: int
    """The pretraining length: the default window for scoring."""
    chat: ChatStyle | None
    precision: str = "fp32"
    """The precision in which the weights are stored."""
    lineage: Lineage = field(default_factory=Lineage)
    longest_seq_len: int = 0
    """The length of the longest rows in any stage of its training. 0 where that is unknown, as in older folders."""
    answers: AnswerFormat | None = None
    """None for a model that was not fine-tuned on chats, and in older folders. Its answers are free text."""

    @classmethod
    def read(cls, saved: Mapping[str, Any]) -> "TrainingInfo":
        chat = ChatStyle(**saved["chat"]) if saved["chat"] else None
        answers = AnswerFormat.read(saved["answers"]) if saved.get("answers") else None
        return cls(**{**saved, "chat": chat, "lineage": Lineage(**saved.get("lineage", {})), "answers": answers})
