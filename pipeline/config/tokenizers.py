"""Settings under `tokenizer:`, and the registry of tokenizer kinds."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat

from pipeline.config.base import Auto, choose
from pipeline.config.syllables import SyllableIdsSettings, SyllableSettings
from pipeline.config.tokenizer_base import TokenizerSettings


class BpeSettings(TokenizerSettings):
    """A byte-level BPE, trained on the training text."""

    module = "pipeline.tokenization.bpe"
    learns = True

    kind: Literal["bpe"] = "bpe"
    vocab_size: Annotated[int, Field(ge=265)] | Auto = "auto"
    """The number of tokens, with the 256 bytes and 9 special tokens. `auto` follows the corpus and time budget."""
    fill: bool = False
    """If the text has too few words for `vocab_size`, pad the vocabulary with unused tokens."""
    sample_mb: PositiveFloat = 100.0
    """The most text, in MB, that the tokenizer is trained on. It is a seeded sample."""

    def most_ids(self, minutes: float) -> int | None:
        """It has only three steps, so that most changes of the time budget keep the token files."""
        if self.vocab_size != "auto":
            return None
        return 8192 if minutes <= 4 else 16_384 if minutes <= 60 else 32_768


class BytesSettings(TokenizerSettings):
    """One id per byte."""

    module = "pipeline.tokenization.single_bytes"

    kind: Literal["bytes"] = "bytes"

    @property
    def suits_gguf(self) -> bool:
        return False


class TiktokenSettings(TokenizerSettings):
    """A tiktoken encoding, with our markers added after its ids."""

    module = "pipeline.tokenization.tiktoken_encodings"

    kind: Literal["tiktoken"] = "tiktoken"
    name: str = "gpt2"
    """An encoding such as gpt2 or o200k_base, or a local ranks file."""
    pattern: str = "gpt2"
    """For a ranks file, what splits text into words: gpt2, qwen2, qwen35 or a regular expression."""

    @property
    def suits_gguf(self) -> bool:
        return self.name not in ("cl100k_base", "o200k_base", "o200k_harmony")

    @property
    def location(self) -> str:
        return self.name


class HubTokenizerSettings(TokenizerSettings):
    """The `tokenizer.json` of a Hub model or a local folder, with our markers added."""

    module = "pipeline.tokenization.hub"

    kind: Literal["hub"] = "hub"
    name: str
    """A Hub model or a local folder."""
    revision: str | None = None
    """The Hub branch, tag or commit."""

    @property
    def location(self) -> str:
        return self.name


class ForeignSettings(TokenizerSettings):
    """The tokenizer that came with another tool's model."""

    module = "pipeline.tokenization.foreign"


DEFAULT_TOKENIZER = "bpe"
TOKENIZERS: dict[str, type[TokenizerSettings]] = {
    "bpe": BpeSettings,
    "bytes": BytesSettings,
    "tiktoken": TiktokenSettings,
    "hub": HubTokenizerSettings,
    "syllable": SyllableSettings,
}
SAVED_TOKENIZERS: dict[str, type[TokenizerSettings]] = {
    **TOKENIZERS,
    "foreign": ForeignSettings,
    "syllable_ids": SyllableIdsSettings,
}


def tokenizer_settings(values: Any) -> TokenizerSettings:
    return choose(values, "kind", TOKENIZERS, DEFAULT_TOKENIZER)


def saved_tokenizer_settings(values: Any) -> TokenizerSettings:
    return choose(values, "kind", SAVED_TOKENIZERS, DEFAULT_TOKENIZER)
