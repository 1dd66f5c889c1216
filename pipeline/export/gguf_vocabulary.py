"""A `tokenizer.json` as llama.cpp holds it: a byte-level BPE, whose pattern it takes only by name, or SentencePiece."""

import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import gguf
import tokenizers

from pipeline.errors import UserError
from pipeline.tokenization.ranks import PATTERNS, token_to_bytes
from pipeline.tokenization.transformers_files import UNESCAPE

# tiktoken's own spelling of GPT-2's pattern, as `RankTokenizer` saves it.
TIKTOKEN_GPT2 = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++\z|\s+(?!\S)|\s"
LLAMA3 = PATTERNS["qwen2"].replace(r"|\p{N}|", r"|\p{N}{1,3}|")


def _cased(ending: str, digits: str) -> str:
    """A pattern that also splits where a capital follows a small letter."""
    start, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    rest = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return f"{start}{upper}*{lower}+{ending}|{start}{upper}+{lower}*{ending}|{digits}|{rest}"


PRE_TOKENIZERS = {
    (PATTERNS["qwen35"],): "qwen35",
    (PATTERNS["qwen2"],): "qwen2",
    (LLAMA3,): "llama-bpe",
    (PATTERNS["gpt2"],): "gpt-2",
    (TIKTOKEN_GPT2,): "gpt-2",
    ("Digits", PATTERNS["gpt2"]): "smollm",
    (_cased("", r"\p{N}"),): "tekken",
    (_cased("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"),): "gpt-4o",
}
SPACE = "▁"
SPACES_TO_PIECES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
LEADING_SPACE = {"type": "Prepend", "prepend": SPACE}
# NFC leaves nearly all text as it is.
HARMLESS = (UNESCAPE, {"type": "NFC"})
BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# GGUF cannot say that a marker swallows the white space after it. llama.cpp assumes so of a model with this in its
# name, for all markers but the first three here, and fails unless it has all four.
SWALLOWING_NAME = "phi3"
SWALLOWING_TOKENS = ("<unk>", "<s>", "<|endoftext|>", "</s>")
Kind = gguf.TokenType
Keys = gguf.Keys.Tokenizer


def _refuse(trait: str) -> NoReturn:
    raise UserError(
        f"export: llama.cpp would split text differently from this tokenizer, because of its {trait}. It knows "
        "SentencePiece's BPE, and byte-level ones with the pattern of GPT-2, Qwen, Llama 3, SmolLM, Tekken or GPT-4o."
    )


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Of a normaliser or a pre-tokenizer."""
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    return [step for inner in part.get("normalizers") or part.get("pretokenizers", []) for step in _steps(inner)]


def _pattern_name(splitters: list[dict[str, Any]]) -> str:
    steps = []
    for step in splitters:
        if step["type"] == "Split" and (step["behavior"] == "Isolated" or step["invert"]):
            steps.append(step["pattern"].get("Regex"))
        elif step["type"] != "ByteLevel" or step["add_prefix_space"]:
            steps.append(step["type"])
        elif step.get("use_regex", True):
            steps.append(PATTERNS["gpt2"])
    if tuple(steps) not in PRE_TOKENIZERS:
        _refuse("pre_tokenizer")
    return PRE_TOKENIZERS[tuple(steps)]


class Vocabulary:
    def __init__(self, description: dict[str, Any], size: int, *, space_prefix: bool = True) -> None:
        """`size` counts the model's spare ids too. `space_prefix` counts only for a tokenizer that has one."""
        self._description = description
        model = description["model"]
        if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
            _refuse(f"{model['type']} model")
        self._merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
        normalisers = [step for step in _steps(description["normalizer"]) if step not in HARMLESS]
        splitters = _steps(description["pre_tokenizer"])
        self.pattern: str | None = None
        """llama.cpp's name of it. SentencePiece has none."""
        self.space_prefix = False
        """llama.cpp puts a space before the text, and after each marker."""
        if any(step["type"] == "ByteLevel" for step in splitters):
            if normalisers:
                _refuse("normalizer")
            self.pattern = _pattern_name(splitters)
        else:
            self.space_prefix = self._has_space_prefix(normalisers, splitters) and space_prefix
        self._list_tokens(size)
        swallows = any(token["rstrip"] for token in description["added_tokens"])
        self.swallows_space = swallows and set(SWALLOWING_TOKENS) <= self.ids.keys()
        self._imitation = self._imitate()

    def _has_space_prefix(self, normalisers: list[dict[str, Any]], splitters: list[dict[str, Any]]) -> bool:
        """Of a SentencePiece tokenizer. Any other is refused."""
        model = self._description["model"]
        if not model.get("byte_fallback"):
            _refuse("lack of byte_fallback")
        if not normalisers and [step["type"] for step in splitters] == ["Metaspace"]:
            spans_words = any(SPACE in piece[1:] for piece in model["vocab"])
            if splitters[0]["replacement"] != SPACE or (splitters[0]["split"] and spans_words):
                _refuse("pre_tokenizer")
            return bool(splitters[0]["prepend_scheme"] != "never")
        if normalisers not in ([SPACES_TO_PIECES], [LEADING_SPACE, SPACES_TO_PIECES]):
            _refuse("normalizer")
        if any(step.get("pattern") != SPACES_TO_PIECES["pattern"] for step in splitters):  # No space is left by then.
            _refuse("pre_tokenizer")
        return LEADING_SPACE in normalisers

    def _list_tokens(self, size: int) -> None:
        self.tokens = [f"[PAD{index}]" for index in range(size)]
        self._kinds = [Kind.UNUSED] * size
        for token, index in self._description["model"]["vocab"].items():
            self.tokens[index] = token
            self._kinds[index] = Kind.BYTE if not self.pattern and BYTE.fullmatch(token) else Kind.NORMAL
        for added in self._description["added_tokens"]:
            index, token = added["id"], added["content"]
            if added["special"]:
                self._kinds[index] = Kind.CONTROL
            elif self.pattern or SPACE not in token or self.tokens[index] != token:  # Else it would print as "▁".
                self._kinds[index] = Kind.USER_DEFINED
            self.tokens[index] = token
        self.ids = {token: index for index, token in enumerate(self.tokens)}

    def _imitate(self) -> tokenizers.Tokenizer:
        """The tokenizer with llama.cpp's treatment of white space around markers."""
        added = []
        for token in self._description["added_tokens"]:
            swallows = self.swallows_space and token["content"] not in SWALLOWING_TOKENS[:3]
            added.append(token | {"normalized": False, "lstrip": False, "rstrip": swallows, "single_word": False})
        changes: dict[str, Any] = {"added_tokens": added, "normalizer": None}
        if not self.pattern:
            steps = [LEADING_SPACE, SPACES_TO_PIECES] if self.space_prefix else [SPACES_TO_PIECES]
            changes |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
        return tokenizers.Tokenizer.from_str(json.dumps(self._description | changes))

    def is_marker(self, index: int) -> bool:
        """llama.cpp finds it in a text before it splits the rest."""
        return self._kinds[index] in (Kind.CONTROL, Kind.USER_DEFINED)

    def is_special(self, index: int) -> bool:
        return bool(self._kinds[index] == Kind.CONTROL)

    def encode(self, text: str) -> list[int]:
        """As llama.cpp does, without a BOS of its own."""
        return list(self._imitation.encode(text, add_special_tokens=False).ids)

    def spell(self, ids: Sequence[int]) -> str:
        """The text for which llama.cpp gives these ids, if any."""
        pieces = []
        starts = True
        for index in ids:
            token = self.tokens[index]
            if self.is_marker(index):
                pieces.append(token.encode())
            elif self.pattern:
                pieces.append(token_to_bytes(token))
            elif byte := BYTE.fullmatch(token):
                pieces.append(bytes.fromhex(byte[1]))
            else:
                token = token.removeprefix(SPACE) if starts and self.space_prefix else token
                pieces.append(token.replace(SPACE, " ").encode())
            starts = self.is_marker(index)
        return b"".join(pieces).decode(errors="replace")

    def _scores(self) -> list[float]:
        """SentencePiece joins first the two pieces whose union scores highest, so the order of merges gives them."""
        ranks: dict[str, int] = {}
        for merge in self._merges:
            ranks.setdefault(merge.replace(" ", "", 1), len(ranks))
        return [-float(ranks.get(token, len(ranks))) for token in self.tokens]

    def fields(self, pieces: str) -> dict[str, Any]:
        """`pieces` is llama.cpp's tokenizer for a SentencePiece vocabulary. Only `llama` joins pieces by scores."""
        fields = {Keys.LIST: self.tokens, Keys.TOKEN_TYPE: [int(kind) for kind in self._kinds]}
        if self.pattern:
            # llama.cpp needs a list, and the `bytes` tokenizer has none. No text has these two side by side.
            merges = self._merges or ["<|endoftext|> <|endoftext|>"]
            return fields | {Keys.MODEL: "gpt2", Keys.PRE: self.pattern, Keys.MERGES: merges}
        order = {Keys.SCORES: self._scores()} if pieces == "llama" else {Keys.MERGES: self._merges}
        return fields | order | {Keys.MODEL: pieces, Keys.ADD_PREFIX: self.space_prefix}
