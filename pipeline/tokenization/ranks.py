"""A byte-level BPE given by ranked byte strings. tiktoken encodes, and `tokenizer.json` stores it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import regex
import tiktoken

from pipeline.store.atomic import read_json
from pipeline.store.manifests import read_versioned
from pipeline.tokenization.base import MARKERS, ChatStyle, TokenIds, Tokenizer
from pipeline.tokenization.transformers_files import UNESCAPE, any_of, save_for_transformers

# Qwen's patterns give each digit a token of its own, and llama.cpp knows them.
# Qwen3.5's also keeps combining marks, such as the vowels of Hindi and Thai, in their words.
PATTERNS = {
    "qwen35": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|"
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "qwen2": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
}

# tiktoken's regular expressions overflow their stack on a longer run of white space.
_LONGEST_RUN = 100_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_LONGEST_RUN},}}")


def _byte_characters() -> list[str]:
    """GPT-2's printable stand-in for each byte, as `tokenizer.json` spells tokens."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = iter(range(0x100, 0x200))
    return [chr(byte if byte in printable else next(others)) for byte in range(256)]


_CHARACTERS = _byte_characters()
_BYTES = {ord(character): byte for byte, character in enumerate(_CHARACTERS)}


def bytes_to_token(token: bytes) -> str:
    return token.decode("latin-1").translate(_CHARACTERS)


def token_to_bytes(spelling: str) -> bytes:
    return spelling.translate(_BYTES).encode("latin-1")


def can_be_phrase(text: str, pattern: str) -> bool:
    """Whether the text needs an added token to be one token, and other tools would read and decode it as we do.

    `tokenizers` takes a token whose characters all stand in for bytes as those bytes. And a `<` may begin a marker.
    """
    decodes = text.isascii() or not all(ord(character) in _BYTES for character in text)
    return decodes and text.isprintable() and "<" not in text and len(regex.findall(pattern, text)) > 1


class RankTokenizer(Tokenizer):
    def __init__(
        self,
        kind: str,
        ranks: dict[bytes, int],
        pattern: str,
        specials: dict[str, int] | None = None,
        phrases: dict[str, int] | None = None,
    ) -> None:
        """Each of our special tokens that is not in `specials` gets a new id after all the others.

        `phrases` are added tokens that are not special: they are found in any text, before the pattern splits it.
        """
        self._phrases = dict(phrases or {})
        self._kind = kind
        self._ranks = ranks
        self._pattern = pattern
        self.special_ids = dict(specials or {})
        self.vocab_size = max([*ranks.values(), *self.special_ids.values(), *self._phrases.values()]) + 1
        for marker in MARKERS:
            if marker not in self.special_ids:
                self.special_ids[marker] = self.vocab_size
                self.vocab_size += 1
        self._encoding = tiktoken.Encoding(
            kind, pat_str=pattern, mergeable_ranks=ranks, special_tokens=self.special_ids | self._phrases
        )
        self._known = {*ranks.values(), *self.special_ids.values(), *self._phrases.values()}
        self._phrase = re.compile(f"({any_of(self._phrases).pattern})")

    def encode(self, text: str) -> TokenIds:
        first, *rest = self._phrase.split(text) if self._phrases else [text]
        if not rest:
            return self._merged(text)
        parts = [self._merged(first)]
        for phrase, after in zip(rest[::2], rest[1::2], strict=True):
            parts.append(np.array([self._phrases[phrase]], np.uint32))
            if after:
                parts.append(self._merged(after))
        return np.concatenate(parts)

    def _merged(self, text: str) -> TokenIds:
        if len(text) > _LONGEST_RUN and _LONG_RUN.search(text):
            return np.concatenate(
                [self._merged(text[at : at + _LONGEST_RUN]) for at in range(0, len(text), _LONGEST_RUN)]
            )
        return self._encoding.encode_to_numpy(text, disallowed_special=())

    def decode_bytes(self, tokens: TokenIds | Sequence[int]) -> bytes:
        # Some encodings leave ids unused, and a model can still sample those.
        return self._encoding.decode_bytes([token for token in np.asarray(tokens).tolist() if token in self._known])

    def _merges(self) -> list[list[str]]:
        """The BPE merges that encode as tiktoken does: every way to join two tokens, ordered by the result."""
        ranks = self._ranks
        return [
            [bytes_to_token(token[:cut]), bytes_to_token(token[cut:])]
            for token in sorted(ranks, key=ranks.__getitem__)
            for cut in range(1, len(token))
            if token[:cut] in ranks and token[cut:] in ranks
        ]

    def save(self, folder: Path, chat: ChatStyle | None = None) -> None:
        # To the regular expressions of `tokenizers`, `{1,3}+` repeats and `$` is any line's end.
        pattern = self._pattern.replace("{1,3}+", "{1,3}").replace(r"\s++$", r"\s++\z")
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
        added = dict(sorted((self._phrases | self.special_ids).items(), key=lambda item: item[1]))
        vocab = {bytes_to_token(token): rank for token, rank in sorted(self._ranks.items(), key=lambda item: item[1])}
        description: dict[str, Any] = {
            "version": "1.0",
            "added_tokens": [
                {"id": index, "content": name, **flags, "special": name in self.special_ids}
                for name, index in added.items()
            ],
            "normalizer": UNESCAPE,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
            "decoder": byte_level,
            "model": {"type": "BPE", "ignore_merges": True, "vocab": vocab | added, "merges": self._merges()},
        }
        save_for_transformers(folder, description, {"kind": self._kind, "pattern": self._pattern}, chat)


def load(folder: Path) -> RankTokenizer:
    ours = read_versioned(folder / "tokenizer_config.json", "snakelm")
    description = read_json(folder / "tokenizer.json")
    added = {token["content"]: token["id"] for token in description["added_tokens"]}
    specials = {token["content"]: token["id"] for token in description["added_tokens"] if token["special"]}
    phrases = {text: index for text, index in added.items() if text not in specials}
    ranks = {token_to_bytes(token): rank for token, rank in description["model"]["vocab"].items() if token not in added}
    return RankTokenizer(ours["kind"], ranks, ours["pattern"], specials, phrases)
