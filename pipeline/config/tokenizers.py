"""Settings under `tokenizer:`, and the registry of tokenizer kinds."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat

from pipeline.config.base import Auto, Settings, choose


class TokenizerSettings(Settings):
    """What planning needs to know about a kind of tokenizer."""

    module: ClassVar[str]
    """Has `build(settings, corpus)` and `load(folder)`."""
    learns: ClassVar[bool] = False
    """Whether it is trained on the text."""

    token_files: ClassVar[tuple[str, str, str]] = ("train", "val", ".bin")
    """The stems of its training and validation token files, and their suffix."""
    kept_with_tokens: ClassVar[bool] = False
    """Whether a folder of its token files holds the tokenizer too."""
    files: ClassVar[tuple[str, ...]] = ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja")
    """What it is saved as."""

    kind: str

    @property
    def location(self) -> str | None:
        """The name or local path that it is taken from."""
        return None


class BpeSettings(TokenizerSettings):
    """A byte-level BPE, trained on the training text."""

    module = "pipeline.tokenization.bpe"
    learns = True

    kind: Literal["bpe"] = "bpe"
    vocab_size: Annotated[int, Field(ge=265)] | Auto = "auto"
    """The number of ids, with the 256 bytes and 9 markers. `auto` follows the corpus size."""
    sample_mb: PositiveFloat = 100.0
    """The cap on the seeded sample of text that it learns from."""


class BytesSettings(TokenizerSettings):
    """One id per byte."""

    module = "pipeline.tokenization.single_bytes"

    kind: Literal["bytes"] = "bytes"


class TiktokenSettings(TokenizerSettings):
    """A tiktoken encoding, with our markers added after its ids."""

    module = "pipeline.tokenization.named"

    kind: Literal["tiktoken"] = "tiktoken"
    name: str = "gpt2"
    """An encoding such as gpt2 or o200k_base, or a local ranks file."""
    pattern: str = "gpt2"
    """For a ranks file, what splits text into words: gpt2, qwen2 or a regular expression."""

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


class SyllableSettings(TokenizerSettings):
    """English syllables and bytes, as rows of nine features. It is trained on the training text."""

    module = "pipeline.tokenization.syllable"
    learns = True
    token_files = ("train_tokens", "val_tokens", ".dat")
    kept_with_tokens = True
    files = ("tokenizer_config.json", "syllable_tokenizer.json")
    part_sizes: ClassVar[tuple[int, int, int]] = (96, 48, 256)
    """How many onsets, nuclei and codas have an id. Rarer ones share one."""

    kind: Literal["syllable"] = "syllable"
    vocab_size: int = Field(8192, ge=267)
    """The number of ids, with the 256 bytes and 11 markers."""
    sample_mb: PositiveFloat = 100.0
    """The cap on the seeded sample of text that it learns from."""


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
SAVED_TOKENIZERS = TOKENIZERS | {"foreign": ForeignSettings}


def tokenizer_settings(values: Any) -> TokenizerSettings:
    return choose(values, "kind", TOKENIZERS, DEFAULT_TOKENIZER)
