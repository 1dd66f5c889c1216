"""`kind: syllable`: a lossless tokenizer whose tokens are rows of nine features.

The token ids are the special tokens, then the 256 bytes, then the most common syllables. Decoding needs only the
columns syllable, case and space_before. The other columns describe the piece.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.config.syllables import FEATURES, SMALL_SIZES, SyllableSettings
from pipeline.store.atomic import read_json, write_json
from pipeline.store.hashing import hash_value
from pipeline.store.manifests import FORMAT_VERSION
from pipeline.tokenization.base import MARKERS, ChatStyle, Corpus, TokenIds
from pipeline.tokenization.syllabification import parts, syllabify
from pipeline.tokenization.syllable_ids import RowTokenizer

SYLLABLE, ONSET, NUCLEUS, CODA, POSITION, CASE, KIND, SPACE_BEFORE, WORD_END = range(9)
LETTERS, DIGIT, PUNCTUATION, WHITESPACE, OTHER_BYTE, SPECIAL = range(6)
NOT_APPLICABLE, EMPTY, RARE = range(3)
LAST_POSITION = SMALL_SIZES["position"] - 1
SPECIALS = ("<|pad|>", "<|bos|>", *MARKERS)
FIRST_BYTE = len(SPECIALS)

# Longer runs of letters are not words, and would make splitting quadratic.
_WORD = r"[A-Z]?[a-z]{1,64}|[A-Z]{1,64}(?![a-z])"
_WORDS = re.compile(_WORD)
_UNITS = re.compile(rf"( ?)({_WORD}|[^ \t-\r])|([ \t-\r])")
MOST_CACHED = 2**19


class _Cache(dict[Any, bytes]):
    """A cache whose hits cost one dictionary look-up, which is faster than `functools.lru_cache`."""

    def __init__(self, compute: Callable[[Any], bytes]) -> None:
        self._compute = compute

    def __missing__(self, key: Any) -> bytes:
        if len(self) >= MOST_CACHED:
            self.clear()
        self[key] = value = self._compute(key)
        return value


def _kind(piece: bytes) -> int:
    if piece.isalpha() or piece.isdigit() or piece.isspace():
        return LETTERS if piece.isalpha() else DIGIT if piece.isdigit() else WHITESPACE
    return PUNCTUATION if 33 <= piece[0] <= 126 else OTHER_BYTE


class SyllableTokenizer(RowTokenizer):
    def __init__(self, syllables: list[str], part_names: list[list[str]]) -> None:
        """`part_names` are the onsets, nuclei and codas that have ids of their own."""
        self._description = {"syllables": syllables, "parts": part_names}
        self.pieces = [name.encode() for name in SPECIALS] + [bytes([byte]) for byte in range(256)]
        self.pieces += [syllable.encode() for syllable in syllables]
        part_sizes = dict(zip(FEATURES[ONSET:POSITION], SyllableSettings.part_sizes, strict=True))
        super().__init__({"syllable": len(self.pieces), **part_sizes, **SMALL_SIZES})
        self.special_ids = {name: index for index, name in enumerate(SPECIALS)}
        self._ids = {piece: index for index, piece in enumerate(self.pieces) if index >= FIRST_BYTE}
        numbers = [{"": EMPTY} | {name: RARE + 1 + i for i, name in enumerate(names)} for names in part_names]
        self.table = np.zeros((self.vocab_size, len(FEATURES)), dtype="<i4")
        """For each token id, the features that don't depend on its context."""
        self.table[:, SYLLABLE] = np.arange(self.vocab_size)
        self.table[:, WORD_END] = 1
        for index, piece in enumerate(self.pieces):
            self.table[index, KIND] = SPECIAL if index < FIRST_BYTE else _kind(piece)
            if self.table[index, KIND] == LETTERS:
                own = parts(piece.decode().lower())
                self.table[index, ONSET:POSITION] = [
                    known.get(part, RARE) for known, part in zip(numbers, own, strict=True)
                ]
        self._rows = self.table.tolist()
        self._units = _Cache(self._unit)
        self._spaced = _Cache(lambda text: self._stretch(f" {text}"))

    def marker(self, name: str) -> TokenIds:
        return self.table[[self.special_ids[name]]]

    def _word(self, word: str) -> list[list[int]]:
        pieces = []
        for syllable in syllabify(word.lower()):
            rest = syllable.encode()
            while rest:  # A syllable without an id is split by longest match, down to letters.
                size = next(size for size in range(len(rest), 0, -1) if rest[:size] in self._ids)
                pieces.append(rest[:size])
                rest = rest[size:]
        rows = []
        start = 0
        for position, piece in enumerate(pieces):
            row = self._rows[self._ids[piece]].copy()
            written = word[start : start + len(piece)]
            row[POSITION] = min(position, LAST_POSITION)
            row[WORD_END] = position == len(pieces) - 1
            row[CASE] = 2 if len(written) > 1 and written.isupper() else int(written[0].isupper())
            rows.append(row)
            start += len(piece)
        return rows

    def _unit(self, found: tuple[str, str, str]) -> bytes:
        space, unit, blank = found
        if unit.isascii() and unit.isalpha():
            rows = self._word(unit)
        else:
            rows = [self._rows[FIRST_BYTE + byte].copy() for byte in (unit or blank).encode(errors="replace")]
        rows[0][SPACE_BEFORE] = len(space)
        return np.array(rows, dtype="<i4").tobytes()

    def _stretch(self, text: str) -> bytes:
        return b"".join(map(self._units.__getitem__, _UNITS.findall(text)))

    def encode(self, text: str) -> TokenIds:
        first, *rest = text.split(" ")
        return np.frombuffer(self._stretch(first) + b"".join(map(self._spaced.__getitem__, rest)), dtype=self.dtype)

    def decode_bytes(self, tokens: TokenIds | Sequence[int]) -> bytes:
        rows = np.asarray(tokens).reshape(-1, len(FEATURES))[:, [SYLLABLE, CASE, SPACE_BEFORE]].tolist()
        cases = (bytes, bytes.capitalize, bytes.upper)
        return b"".join(b" " * space + cases[case](self.pieces[index]) for index, case, space in rows)

    def piece(self, index: int) -> bytes:
        return self.pieces[index]

    def save(self, folder: Path, chat: ChatStyle | None = None) -> None:
        write_json(folder / "syllable_tokenizer.json", self._description)
        write_json(
            folder / "tokenizer_config.json", {"snakelm": {"format_version": FORMAT_VERSION, "kind": "syllable"}}
        )

    def token_file_metadata(self) -> dict[str, Any]:
        return super().token_file_metadata() | {"tokenizer_sha256": hash_value(self._description)}


def _most_common(counts: Counter[str], most: int) -> list[str]:
    return sorted(counts, key=lambda name: (-counts[name], name))[:most]


def build(settings: SyllableSettings, corpus: Corpus) -> SyllableTokenizer:
    words: Counter[str] = Counter()
    for batch in corpus.sample(int(settings.sample_mb * 1e6)):
        words.update(_WORDS.findall("\n".join(batch)))
    syllables: Counter[str] = Counter()
    for word, count in words.items():
        for syllable in syllabify(word.lower()):
            syllables[syllable] += count
    longer = Counter({syllable: count for syllable, count in syllables.items() if len(syllable) > 1})
    kept = _most_common(longer, settings.vocab_size - FIRST_BYTE - 256)
    seen: list[Counter[str]] = [Counter(), Counter(), Counter()]
    for syllable in [*kept, *(syllable for syllable in syllables if len(syllable) == 1)]:
        for counts, part in zip(seen, parts(syllable), strict=True):
            counts[part] += syllables[syllable] if part else 0
    return SyllableTokenizer(
        kept, [_most_common(+own, size - RARE - 1) for own, size in zip(seen, settings.part_sizes, strict=True)]
    )


def load(folder: Path) -> SyllableTokenizer:
    description = read_json(folder / "syllable_tokenizer.json")
    return SyllableTokenizer(description["syllables"], description["parts"])
