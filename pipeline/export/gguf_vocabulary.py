"""Converts a `tokenizer.json` to llama.cpp's vocabulary: SentencePiece, or a byte-level BPE with a known pattern."""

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
    start = r"[^\r\n\p{L}\p{N}]?"
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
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
# GGUF has no `rstrip` flag for added tokens. If a model's name contains RSTRIP_NAME, llama.cpp sets the flag on all
# special tokens but the first three here, and it fails unless the vocabulary has all four.
RSTRIP_NAME = "phi3"
RSTRIP_TOKENS = ("<unk>", "<s>", "<|endoftext|>", "</s>")
TokenType = gguf.TokenType
Keys = gguf.Keys.Tokenizer


def _refuse(feature: str) -> NoReturn:
    raise UserError(
        f"export: llama.cpp would split text differently from this tokenizer, because of its {feature}. It knows "
        "SentencePiece's BPE, and byte-level ones with the pattern of GPT-2, Qwen, Llama 3, SmolLM, Tekken or GPT-4o."
    )


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of a normaliser or a pre-tokenizer, with nested sequences flattened."""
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


class GgufVocabulary:
    def __init__(self, description: dict[str, Any], size: int, *, space_prefix: bool = True) -> None:
        """`description` is the content of `tokenizer.json`, and `size` the rows of the model's embedding.

        `space_prefix=False` turns off SentencePiece's prefix space.
        """
        self._description = description
        model = description["model"]
        if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
            _refuse(f"{model['type']} model")
        self._merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
        normalisers = [step for step in _steps(description["normalizer"]) if step not in HARMLESS]
        splitters = _steps(description["pre_tokenizer"])
        self.pattern: str | None = None
        """llama.cpp's name for the pre-tokenizer's regex. None for SentencePiece."""
        self.space_prefix = False
        """Whether llama.cpp puts a space before the text, and after each special token."""
        if any(step["type"] == "ByteLevel" for step in splitters):
            if normalisers:
                _refuse("normalizer")
            self.pattern = _pattern_name(splitters)
        else:
            self.space_prefix = self._has_space_prefix(normalisers, splitters) and space_prefix
        self._list_tokens(size)
        rstrips = any(token["rstrip"] for token in description["added_tokens"])
        self.rstrips_markers = rstrips and set(RSTRIP_TOKENS) <= self.ids.keys()
        self._llama_cpp_tokenizer = self._emulate_llama_cpp()

    def _has_space_prefix(self, normalisers: list[dict[str, Any]], splitters: list[dict[str, Any]]) -> bool:
        """Whether a SentencePiece tokenizer adds a prefix space. Any other kind of tokenizer is refused."""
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
        self._kinds = [TokenType.UNUSED] * size
        for token, index in self._description["model"]["vocab"].items():
            self.tokens[index] = token
            self._kinds[index] = TokenType.BYTE if not self.pattern and BYTE.fullmatch(token) else TokenType.NORMAL
        for added in self._description["added_tokens"]:
            index = added["id"]
            token = added["content"]
            if added["special"]:
                self._kinds[index] = TokenType.CONTROL
            elif self.pattern or SPACE not in token or self.tokens[index] != token:  # Else it would print as "▁".
                self._kinds[index] = TokenType.USER_DEFINED
            self.tokens[index] = token
        self.ids = {token: index for index, token in enumerate(self.tokens)}

    def _emulate_llama_cpp(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that treats white space around special tokens as llama.cpp does."""
        added = []
        for token in self._description["added_tokens"]:
            rstrips = self.rstrips_markers and token["content"] not in RSTRIP_TOKENS[:3]
            added.append(token | {"normalized": False, "lstrip": False, "rstrip": rstrips, "single_word": False})
        changes: dict[str, Any] = {"added_tokens": added, "normalizer": None}
        if not self.pattern:
            steps = [LEADING_SPACE, SPACES_TO_PIECES] if self.space_prefix else [SPACES_TO_PIECES]
            changes |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
        return tokenizers.Tokenizer.from_str(json.dumps(self._description | changes))

    def is_marker(self, index: int) -> bool:
        """Whether this is an added token, which llama.cpp finds in a text before it splits the rest."""
        return self._kinds[index] in (TokenType.CONTROL, TokenType.USER_DEFINED)

    def is_special(self, index: int) -> bool:
        return bool(self._kinds[index] == TokenType.CONTROL)

    def encode(self, text: str) -> list[int]:
        """The token ids that llama.cpp gives the text, without the BOS that it may add."""
        return list(self._llama_cpp_tokenizer.encode(text, add_special_tokens=False).ids)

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
        """SentencePiece's scores, from the order of the merges: it first merges the pair whose union scores highest."""
        ranks: dict[str, int] = {}
        for merge in self._merges:
            ranks.setdefault(merge.replace(" ", "", 1), len(ranks))
        return [-float(ranks.get(token, len(ranks))) for token in self.tokens]

    def fields(self, pieces: str) -> dict[str, Any]:
        """The GGUF metadata. `pieces` names llama.cpp's SentencePiece implementation, of which `llama` needs scores."""
        fields = {Keys.LIST: self.tokens, Keys.TOKEN_TYPE: [int(kind) for kind in self._kinds]}
        if self.pattern:
            # llama.cpp needs at least one merge, and the `bytes` tokenizer has none. This one never applies.
            merges = self._merges or ["<|endoftext|> <|endoftext|>"]
            return fields | {Keys.MODEL: "gpt2", Keys.PRE: self.pattern, Keys.MERGES: merges}
        order = {Keys.SCORES: self._scores()} if pieces == "llama" else {Keys.MERGES: self._merges}
        return fields | order | {Keys.MODEL: pieces, Keys.ADD_PREFIX: self.space_prefix}
