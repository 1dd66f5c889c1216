"""Tokenizers whose tokens are rows of nine features, and a placeholder for token files that lack their tokenizer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from pipeline.config.syllables import FEATURES, VOCABULARIES, Feature, SyllableIdsSettings
from pipeline.errors import UserError
from pipeline.store.atomic import write_json
from pipeline.store.manifests import FORMAT_VERSION, read_versioned
from pipeline.tokenization.base import NO_TEXT, ChatStyle, Corpus, InvalidToken, TokenIds, Tokenizer


class RowTokenizer(Tokenizer):
    remedy = "Name the tokenizer that made the file."

    def __init__(self, sizes: Mapping[Feature, int], columns: Sequence[Feature] = FEATURES) -> None:
        """`columns` is the order of the features in its token files. A model takes them in the order of `FEATURES`."""
        self.sizes = {name: sizes[name] for name in FEATURES}
        self.columns = list(columns)
        self.vocab_size = sizes["syllable"]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(("<i4", (len(FEATURES),)))

    def to_model_order(self, tokens: TokenIds) -> TokenIds:
        return tokens[:, [self.columns.index(name) for name in FEATURES]]

    def check(self, tokens: TokenIds) -> InvalidToken | None:
        outside = np.argwhere((tokens < 0) | (tokens >= [self.sizes[name] for name in self.columns]))
        if not len(outside):
            return None
        row, column = outside[0].tolist()
        name = self.columns[column]
        ranges = ", ".join(f"{low} to {high}" for low, high in zip(tokens.min(0), tokens.max(0), strict=True))
        return InvalidToken(
            row,
            f"has {tokens[row, column]} in column {column + 1} of 9, which is read as {name}, with values from 0 to "
            f"{self.sizes[name] - 1}. The columns there range over {ranges}. {self.remedy}",
        )

    def token_file_metadata(self) -> dict[str, Any]:
        sizes = {key: self.sizes[name] for key, name in VOCABULARIES.items()}
        return {"vocab_sizes": sizes, "n_features": len(FEATURES), "feature_names": self.columns, "dtype": "int32"}


class SyllableIds(RowTokenizer):
    has_text = False
    remedy = (
        f"Give their order as tokenizer.columns, by default [{', '.join(FEATURES)}], "
        "and other sizes as in tokenizer.sizes: {position: 16}."
    )

    def __init__(self, settings: SyllableIdsSettings) -> None:
        super().__init__(settings.sizes, settings.columns)
        self._settings = settings
        self.special_ids = {}

    def encode(self, text: str) -> NoReturn:
        raise UserError(NO_TEXT)

    def decode_bytes(self, tokens: TokenIds | Sequence[int]) -> NoReturn:
        raise UserError(NO_TEXT)

    def marker(self, name: str) -> NoReturn:
        raise UserError(NO_TEXT)

    def token_file_metadata(self) -> dict[str, Any]:
        return super().token_file_metadata() | {"feature_sizes": self.sizes}

    def save(self, folder: Path, chat: ChatStyle | None = None) -> None:
        ours = {"format_version": FORMAT_VERSION, **self._settings.dump()}
        write_json(folder / "tokenizer_config.json", {"snakelm": ours})


def build(settings: SyllableIdsSettings, corpus: Corpus) -> SyllableIds:
    return SyllableIds(settings)


def load(folder: Path) -> SyllableIds:
    ours = read_versioned(folder / "tokenizer_config.json", "snakelm")
    return SyllableIds(SyllableIdsSettings(columns=ours["columns"], sizes=ours["sizes"]))
