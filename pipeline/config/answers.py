"""What an answer is: the settings under `answers:`, and the format that a model folder keeps."""

import json
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import model_validator

from pipeline.config.base import BadKeyError, Settings
from pipeline.config.data import Strings

AnswerKind = Literal["label", "json", "text"]
CHAT_TEMPERATURE = 0.7
ANSWERS_FILE = "answers.json"
"""The `AnswerFormat` among the files of the stage `chats`."""

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", 'Field name "schema"')  # It hides a deprecated method of pydantic.

    class AnswerSettings(Settings):
        """What an answer is. A model for labels or JSON can write nothing else."""

        kind: Literal["auto", "label", "json", "text"] = "auto"
        """One of a set of labels, JSON, or free text. `auto` looks at the training chats, and in doubt takes `text`."""
        labels: Strings = ()
        """The labels. By default the answers of the training chats."""
        schema: dict[str, Any] | str | None = None  # type: ignore[assignment]
        """The JSON Schema of an answer, or its file. By default it is inferred from the training chats."""

        @model_validator(mode="after")
        def _one_kind(self) -> Self:
            if self.labels and self.declared_kind != "label":
                raise BadKeyError("labels", f"doesn't fit answers of the kind {self.declared_kind}")
            if self.schema is not None and self.declared_kind != "json":
                raise BadKeyError("schema", f"doesn't fit answers of the kind {self.declared_kind}")
            if not all(map(str.strip, self.labels)):
                raise BadKeyError("labels", "has an empty label")
            return self

        @property
        def declared_kind(self) -> AnswerKind | None:
            """The kind that the user gave, by its name or through `labels` or `schema`."""
            if self.kind != "auto":
                return self.kind
            return "label" if self.labels else None if self.schema is None else "json"


@dataclass(frozen=True)
class Calibration:
    """Platt scaling: the confidence is sigmoid(slope · logit(p) + intercept), for an answer of probability p."""

    slope: float = 1.0
    intercept: float = 0.0


@dataclass(frozen=True)
class AnswerFormat:
    """What a model's answers are, and how it was asked in training."""

    kind: AnswerKind = "text"
    labels: list[str] = field(default_factory=list)
    schema: dict[str, Any] | None = None
    copied_keys: list[str] = field(default_factory=list)
    """The JSON keys whose strings must be spans of the prompt."""
    is_declared: bool = False
    """Whether the user gave the kind. Only then does it hold after DPO and RL, whose answers may be of another."""
    max_tokens: int = 256
    """The limit of a prediction."""
    system: str | None = None
    """The system prompt that all training chats had. A chat without one gets it."""
    columns: list[dict[str, list[str]]] = field(default_factory=list)
    """The `columns` of each source of the training chats, without those of the answer."""
    calibration: Calibration = Calibration()

    @classmethod
    def read(cls, saved: dict[str, Any]) -> "AnswerFormat":
        return cls(**{**saved, "calibration": Calibration(**saved["calibration"])})

    @property
    def is_structured(self) -> bool:
        """Whether decoding is constrained."""
        return self.kind != "text"

    def temperature(self, for_text: float = CHAT_TEMPERATURE) -> float:
        """The default. Labels and JSON are decoded greedily, since sampling would only add mistakes."""
        return 0.0 if self.is_structured else for_text

    @cached_property
    def json_schema(self) -> str:
        """The schema as text, with its keys in their order."""
        return json.dumps(self.schema)
