"""The whole config, and the checks that span its sections."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
    ValidationError,
    model_validator,
)

from pipeline.config.base import Auto, BadKeyError, Settings
from pipeline.config.data import DataSettings, Strings
from pipeline.config.models import ModelSettings, model_settings
from pipeline.config.tokenizers import TOKENIZERS, TokenizerSettings, tokenizer_settings
from pipeline.config.training import Length, PretrainSettings, SftSettings

DEVICES = ("auto", "cpu", "cuda", "xpu", "mps")


def _known_device(name: str) -> str:
    if name not in DEVICES and not re.fullmatch(r"(cuda|xpu):\d+", name):
        raise ValueError(f"unknown device '{name}'. Choose from: {', '.join(DEVICES)}.")
    return name


class EvalSettings(Settings):
    """Evaluation of the trained models."""

    seq_len: Length | Auto = "auto"
    """The window for bits per byte. `auto` is the pretraining length."""
    max_documents: PositiveInt | None = None
    """A cap on the validation documents that are scored."""
    max_chats: PositiveInt = 100
    """A cap on the held-out chats that are answered."""
    max_tokens: PositiveInt = 64
    """The length of a sample, and the cap on an answer unless its reference is longer."""
    prompts: Strings = ("Once upon a time",)
    """Prompts for the samples in the report."""


class Config(Settings):
    """A snakelm run. Only `data` is needed."""

    seed: NonNegativeInt = 0
    """Governs initial weights, batch order and dropout."""
    device: Annotated[str, AfterValidator(_known_device)] = "auto"
    """cpu, cuda, xpu or mps. `auto` takes the first present of cuda, xpu, mps and cpu."""
    keep: Literal["pretrain", "sft"] | None = None
    """Keep this stage's stored model, and all that led to it, although the code has changed since."""
    data: DataSettings = DataSettings()
    """The text and the chats."""
    model: Annotated[SerializeAsAny[ModelSettings], BeforeValidator(model_settings)]
    """The model's family and shape."""
    tokenizer: Annotated[SerializeAsAny[TokenizerSettings], BeforeValidator(tokenizer_settings)]
    """How text becomes ids."""
    pretrain: PretrainSettings
    """Pretraining."""
    sft: SftSettings
    """Fine-tuning on chats."""
    eval: EvalSettings = EvalSettings()
    """Evaluation."""

    @model_validator(mode="before")
    @classmethod
    def _apply_model_defaults(cls, values: Any) -> Any:
        """Put the family's and the preset's defaults under the user's keys."""
        if not isinstance(values, Mapping):
            return values
        values = {"model": {}, "tokenizer": {}, "pretrain": {}, "sft": {}} | {
            key: value for key, value in values.items() if value is not None or key not in cls.model_fields
        }
        try:
            model = model_settings(values["model"])
        except (ValidationError, ValueError):
            return values  # Field validation reports it, with its place.
        for section in ("tokenizer", "pretrain", "sft"):
            if not isinstance(values[section], Mapping):
                continue
            defaults = model.section_defaults(section)
            if section == "tokenizer":
                kind = str(values[section].get("kind", model.tokenizers[0]))
                known = TOKENIZERS[kind].model_fields if kind in TOKENIZERS else {}
                defaults = {key: value for key, value in defaults.items() if key in known} | {"kind": kind}
            values[section] = defaults | dict(values[section])
        return values

    @model_validator(mode="after")
    def _sections_fit(self) -> Self:
        data, model = self.data, self.model
        if self.sft.init and not data.has_chats:
            raise BadKeyError("sft.init", "needs data.chats to fine-tune on")
        if self.sft.init and self.pretrain.init:
            raise BadKeyError("sft.init", "skips pretraining, so pretrain.init would do nothing; give only one")
        if not (data.text or data.tokens or self.sft.init):
            raise BadKeyError("data.text", "is missing. Name your text, for example data: {text: corpus/}")
        if self.tokenizer.kind not in model.tokenizers:
            fitting = ", ".join(model.tokenizers)
            raise BadKeyError("tokenizer.kind", f"'{self.tokenizer.kind}' doesn't fit {model.arch}. Use {fitting}.")
        if data.chat_tokens and self.tokenizer.kept_with_tokens:
            raise BadKeyError(
                "data.chat_tokens", f"holds single ids, and a {self.tokenizer.kind} token is a row of features"
            )
        brings_tokenizer = self.init or (data.tokens and self.tokenizer.kept_with_tokens)
        if (data.tokens or data.chat_tokens) and self.tokenizer.learns and not brings_tokenizer:
            raise BadKeyError(
                "tokenizer", "must name the tokenizer that made the token files, such as {kind: tiktoken, name: gpt2}"
            )
        if model.size == "auto" and not self.pretrain.minutes and not self.init:
            raise BadKeyError("model.size", "'auto' fits the model to a time, so it needs pretrain.minutes")
        for name, section in (("pretrain", self.pretrain), ("sft", self.sft), ("eval", self.eval)):
            if isinstance(section.seq_len, int) and section.seq_len > model.max_seq_len and not self.init:
                raise BadKeyError(
                    f"{name}.seq_len", f"{section.seq_len} exceeds model.max_seq_len ({model.max_seq_len})"
                )
        return self

    @property
    def init(self) -> str | None:
        """The model folder that the first training stage starts from."""
        return self.sft.init or self.pretrain.init
