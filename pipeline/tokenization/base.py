"""The interface that every tokenizer implements, and the special tokens ("markers") of our chat format."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pipeline.config.tokenizer_base import TokenizerSettings
from pipeline.config.tokenizers import SAVED_TOKENIZERS
from pipeline.store.manifests import read_versioned

TokenIds = NDArray[np.integer[Any]]
"""[n] token ids, or [n, features] rows whose first feature is the token id."""

END_OF_TEXT = "<|endoftext|>"
TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
THINKING = "<|thinking|>"
THINKING_END = "<|/thinking|>"
TOOLS = "<|tools|>"
TOOLS_END = "<|/tools|>"
TOOL_CALL = "<|tool_call|>"
TOOL_CALL_END = "<|/tool_call|>"
MARKERS = (END_OF_TEXT, TURN_START, TURN_END, THINKING, THINKING_END, TOOLS, TOOLS_END, TOOL_CALL, TOOL_CALL_END)
NO_TEXT = (
    "this model's token files came without their tokenizer. Generation and bits per byte need it, "
    "so the model has only a loss per token."
)


def token_ids_of(tokens: TokenIds, axes: int = 1) -> TokenIds:
    """Drops the other features of tokens that are rows. `axes` is 1 for a sequence, and 2 for a batch."""
    return tokens if tokens.ndim == axes else tokens[..., 0]


@dataclass(frozen=True)
class Corpus:
    """The training text, for a tokenizer that learns from it."""

    size: int
    """In bytes."""
    sample: Callable[[int], Iterator[list[str]]]
    """Yields batches of texts: a seeded sample of at most about this many bytes."""
    threads: int = 1
    most_ids: int | None = None
    """Under `size: auto`, the largest vocabulary that the time budget can train."""
    phrases: Sequence[str] = ()
    """Texts that should each be one token, such as labels. The commonest come first."""


@dataclass(frozen=True)
class ChatStyle:
    """How a model was fine-tuned, which its saved tokenizer has to reflect."""

    include_reasoning: bool = False


class InvalidToken(NamedTuple):
    """A token in a user's token file that the tokenizer cannot have produced, with its index."""

    place: int
    problem: str


class ChatTemplate(Protocol):
    """A chat template that came with another model's tokenizer."""

    def render(self, chat: Any, *, include_reasoning: bool) -> list[Any]:
        """Tokenises a chat for training, as `chat.render_parts` describes."""

    def render_prompt(self, chat: Any, *, include_reasoning: bool) -> TokenIds: ...

    def left_out(self, chat: Any, *, include_reasoning: bool) -> set[str]:
        """Names the parts of a chat that the template silently omits, such as "the tools"."""

    def split_reasoning(self, text: str, prompt: str | None = None, *, growing: bool = False) -> list[str]:
        """Splits a generated answer into its reasoning, if it has any, and its content.

        `prompt` is the end of the text before the answer, which may have opened the reasoning. None means the
        template's usual generation prompt. `growing` says that the answer is still being streamed.
        """


class Tokenizer(ABC):
    """Special tokens are only ever inserted by id: `encode` treats their spelling as ordinary text."""

    vocab_size: int
    special_ids: dict[str, int]
    has_text = True
    """False if only the token ids are known, and not the text that they stand for."""
    template: "ChatTemplate | None" = None
    """The chat template that came with the tokenizer. It replaces our ChatML."""
    added_words: Sequence[int] = ()
    """The ids of the tokens that a user added to the vocabulary, such as labels."""

    @abstractmethod
    def encode(self, text: str) -> TokenIds: ...

    @abstractmethod
    def decode_bytes(self, tokens: TokenIds | Sequence[int]) -> bytes:
        """Special tokens decode to their spelling."""

    @abstractmethod
    def save(self, folder: Path, chat: ChatStyle | None = None) -> None: ...

    def marker(self, name: str) -> TokenIds:
        """A special token, as a sequence of length one."""
        return np.array([self.special_ids[name]], dtype=np.int64)

    def stop_ids(self, *, chat: bool) -> list[int]:
        """The EOS token ids, which end an answer or a document. The usual one comes first."""
        return [self.special_ids[marker] for marker in ((TURN_END, END_OF_TEXT) if chat else (END_OF_TEXT,))]

    def bos_ids(self) -> TokenIds:
        """The BOS tokens that `transformers` puts before a text with this tokenizer. It may be empty."""
        return self.marker(END_OF_TEXT)[:0]

    def chat_bos_ids(self) -> TokenIds:
        """The BOS tokens before a chat in our ChatML. It may be empty."""
        return self.marker(END_OF_TEXT)[:0]

    def encode_in_chat(self, text: str) -> TokenIds:
        """Encodes text that follows a special token. Some tokenizers encode the very start of a text differently."""
        return self.encode(text)

    def all_special_ids(self) -> set[int]:
        """The ids of all special tokens, which are hidden from generated text."""
        return set(self.special_ids.values())

    def piece(self, index: int) -> bytes:
        """The bytes that one token id stands for."""
        return self.decode_bytes([index])

    @cached_property
    def pieces(self) -> list[bytes]:
        """The `piece` of every token id."""
        return [self.piece(index) for index in range(self.vocab_size)]

    def check(self, tokens: TokenIds) -> InvalidToken | None:
        """Finds the first token of a token file that this tokenizer cannot have produced."""
        index = int(np.argmax(tokens >= self.vocab_size))
        if tokens[index] < self.vocab_size:
            return None
        lacks = f"which the tokenizer of {self.vocab_size} ids lacks. Name the tokenizer that made the file."
        return InvalidToken(index, f"has id {tokens[index]}, {lacks}")

    def to_model_order(self, tokens: TokenIds) -> TokenIds:
        """Reorders the features of a token file's rows as the model expects them. Plain token ids are unchanged."""
        return tokens

    def token_file_metadata(self) -> dict[str, Any]:
        """The content of the `config.json` beside its token files. It is empty if their format has no such file."""
        return {}

    def decode(self, tokens: TokenIds | Sequence[int]) -> str:
        return self.decode_bytes(tokens).decode(errors="replace")

    @property
    def end_of_text(self) -> int:
        """The id of the EOS token that separates documents."""
        return self.special_ids[END_OF_TEXT]

    @property
    def has_plain_ids(self) -> bool:
        """Whether a token is a single id, and not a row of features."""
        return self.marker(END_OF_TEXT).ndim == 1

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of one token in a token file."""
        return np.dtype("<u2" if self.vocab_size <= 2**16 else "<u4")


def build_tokenizer(settings: TokenizerSettings, corpus: Corpus) -> Tokenizer:
    tokenizer: Tokenizer = importlib.import_module(settings.module).build(settings, corpus)
    return tokenizer


def load_tokenizer(folder: Path) -> Tokenizer:
    kind = read_versioned(folder / "tokenizer_config.json", "snakelm")["kind"]
    tokenizer: Tokenizer = importlib.import_module(SAVED_TOKENIZERS[kind].module).load(folder)
    return tokenizer
