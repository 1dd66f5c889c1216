"""Settings of the tokenizers whose tokens are rows of nine features."""

import math
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, field_validator, model_validator

from pipeline.config.tokenizer_base import TokenizerSettings
from pipeline.errors import UserError
from pipeline.store.atomic import read_json

Feature = Literal["syllable", "onset", "nucleus", "coda", "position", "case", "kind", "space_before", "word_end"]
FEATURES: tuple[Feature, ...] = get_args(Feature)
# The keys of `vocab_sizes` in the `config.json` beside token files.
VOCABULARIES: dict[str, Feature] = {"syllables": "syllable", "onsets": "onset", "nuclei": "nucleus", "codas": "coda"}
SMALL_SIZES: dict[Feature, int] = {"position": 8, "case": 3, "kind": 6, "space_before": 2, "word_end": 2}
# One head predicts these together.
FLAGS: tuple[Feature, ...] = ("case", "space_before", "word_end")
MOST_FLAG_CLASSES = 4096


class SyllableIdsSettings(TokenizerSettings):
    """Stands in for the tokenizer of token files that came without it."""

    module = "pipeline.tokenization.syllable_ids"
    has_text = False
    token_files = ("train_tokens", "val_tokens", ".dat")
    kept_with_tokens = True
    files = ("tokenizer_config.json",)

    kind: Literal["syllable_ids"] = "syllable_ids"
    columns: tuple[Feature, ...]
    sizes: dict[Feature, PositiveInt]

    @model_validator(mode="after")
    def _flags_are_few(self) -> Self:
        if (classes := math.prod(self.sizes[name] for name in FLAGS)) > MOST_FLAG_CLASSES:
            raise ValueError(f"{', '.join(FLAGS)} have {classes:,} combinations, of at most {MOST_FLAG_CLASSES:,}")
        return self


class SyllableSettings(TokenizerSettings):
    """English syllables and bytes, as rows of nine features. It is trained on the training text."""

    module = "pipeline.tokenization.syllable"
    learns = True
    token_files = SyllableIdsSettings.token_files
    kept_with_tokens = True
    files = ("tokenizer_config.json", "syllable_tokenizer.json")
    part_sizes: ClassVar[tuple[int, int, int]] = (96, 48, 256)
    """How many onsets, nuclei and codas have an id. Rarer ones share one."""

    kind: Literal["syllable"] = "syllable"
    vocab_size: int = Field(8192, ge=267)
    """The number of tokens, with the 256 bytes and 11 special tokens."""
    sample_mb: PositiveFloat = 100.0
    """The most text, in MB, that the tokenizer is trained on. It is a seeded sample."""
    columns: tuple[Feature, ...] | None = None
    """For token files without their tokenizer: the nine features, in the order of the files' columns."""
    sizes: dict[Feature, PositiveInt] | None = None
    """For such files: how many values a feature has, such as `{position: 4}`. It overrides `config.json`."""

    @field_validator("columns")
    @classmethod
    def _each_once(cls, columns: tuple[Feature, ...] | None) -> tuple[Feature, ...] | None:
        if columns is not None and sorted(columns) != sorted(FEATURES):
            raise ValueError(f"must name each of these once: {', '.join(FEATURES)}")
        return columns

    def stand_in(self, folder: Path) -> SyllableIdsSettings | None:
        if (folder / self.files[1]).exists():
            if self.columns or self.sizes:
                raise UserError(f"tokenizer: {folder} has its tokenizer, which fixes columns and sizes. Remove them.")
            return None
        path = folder / "config.json"
        try:
            described = dict(read_json(path)) if path.exists() else {}
        except (ValueError, TypeError) as error:
            raise UserError(f"{path}: is not a JSON object: {error}") from None
        stated = described["vocab_sizes"] if isinstance(described.get("vocab_sizes"), dict) else {}
        sizes: dict[Feature, Any] = {name: stated.get(key) for key, name in VOCABULARIES.items()} | SMALL_SIZES
        sizes |= described.get("feature_sizes", {}) | (self.sizes or {})
        if missing := [key for key, name in VOCABULARIES.items() if sizes[name] is None]:
            raise UserError(
                f"data.tokens: {folder} has no {self.files[1]}, so it needs a config.json whose vocab_sizes "
                f"has {', '.join(missing)}. Or give them as tokenizer.sizes."
            )
        try:
            return SyllableIdsSettings(columns=self.columns or described.get("feature_names", FEATURES), sizes=sizes)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"]))
            raise UserError(f"{path} and tokenizer.sizes: {where} {fault['msg']}") from None
