"""The tokenizer seam."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pipeline.config.tokenizer_base import TokenizerSettings
from pipeline.config.tokenizers import SAVED_TOKENIZERS
from pipeline.store.manifests import read_versioned

TokenIds = NDArray[np.integer[Any]]
"""[n] ids, or [n, features] rows whose first feature is the id."""

END_OF_TEXT = "<|endoftext|>"
TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
THINKING, THINKING_END = "<|thinking|>", "<|/thinking|>"
TOOLS, TOOLS_END = "<|tools|>", "<|/tools|>"
TOOL_CALL, TOOL_CALL_END = "<|tool_call|>", "<|/tool_call|>"
MARKERS = (END_OF_TEXT, TURN_START, TURN_END, THINKING, THINKING_END, TOOLS, TOOLS_END, TOOL_CALL, TOOL_CALL_END)
NO_TEXT = (
    "this model's token files came without their tokenizer. Generation and bits per byte need it, "
    "so the model has only a loss per token."
)


def token_ids_of(tokens: TokenIds, axes: int = 1) -> TokenIds:
    """The ids alone, of tokens that are laid out along so many axes."""
    return tokens if tokens.ndim == axes else tokens[..., 0]


@dataclass(frozen=True)
class Corpus:
    """The training text, for a tokenizer that learns from it."""

    size: int
    """In bytes."""
    sample: Callable[[int], Iterator[list[str]]]
    """Batches of a seeded sample of at most about so many bytes."""
    threads: int = 1
    most_ids: int | None = None
    """Under `size: auto`, what the time budget can train."""


@dataclass(frozen=True)
class ChatStyle:
    """How a model was fine-tuned, which its saved tokenizer has to reflect."""

    include_reasoning: bool = False


class Fault(NamedTuple):
    place: int
    problem: str


class ChatTemplate(Protocol):
    def render(self, chat: Any, *, include_reasoning: bool) -> list[Any]:
        """As `chat.render_parts`."""

    def render_prompt(self, chat: Any, *, include_reasoning: bool) -> TokenIds: ...

    def left_out(self, chat: Any, *, include_reasoning: bool) -> set[str]:
        """What of a chat that it can render is lost, such as "the tools"."""

    def split_reasoning(self, text: str, prompt: str | None = None, *, growing: bool = False) -> list[str]:
        """Of an answer as the model writes it: the reasoning, if there is any, and the content.

        `prompt` is the end of the text before it, which may have opened the reasoning. None stands for a usual one.
        """


class Tokenizer(ABC):
    """Markers enter only by id: `encode` treats their spelling as ordinary text."""

    vocab_size: int
    special_ids: dict[str, int]
    has_text = True
    """False where only the ids are known, and not what they spell."""
    template: "ChatTemplate | None" = None
    """A layout of chats that came with the tokenizer, and replaces ours."""
    added_words: Sequence[int] = ()
    """The ids of the tokens that were added to the learnt vocabulary, and are no markers."""

    @abstractmethod
    def encode(self, text: str) -> TokenIds: ...

    @abstractmethod
    def decode_bytes(self, tokens: TokenIds | Sequence[int]) -> bytes:
        """Markers decode to their spelling."""

    @abstractmethod
    def save(self, folder: Path, chat: ChatStyle | None = None) -> None: ...

    def marker(self, name: str) -> TokenIds:
        """One marker as a sequence of one token."""
        return np.array([self.special_ids[name]], dtype=np.int64)

    def stop_ids(self, *, chat: bool) -> list[int]:
        """The tokens that end an answer or a document, the usual one first."""
        return [self.special_ids[marker] for marker in ((TURN_END, END_OF_TEXT) if chat else (END_OF_TEXT,))]

    def bos_ids(self) -> TokenIds:
        """What `transformers` puts before a text with this tokenizer."""
        return self.marker(END_OF_TEXT)[:0]

    def chat_bos_ids(self) -> TokenIds:
        """What stands before a chat in our layout."""
        return self.marker(END_OF_TEXT)[:0]

    def encode_in_chat(self, text: str) -> TokenIds:
        """Text between two markers. Some tokenizers spell the start of a whole text differently."""
        return self.encode(text)

    def all_special_ids(self) -> set[int]:
        """The tokens that are no text."""
        return set(self.special_ids.values())

    def piece(self, index: int) -> bytes:
        """What one id spells."""
        return self.decode_bytes([index])

    def check(self, tokens: TokenIds) -> Fault | None:
        """The first token of a file that this tokenizer cannot have made."""
        index = int(np.argmax(tokens >= self.vocab_size))
        if tokens[index] < self.vocab_size:
            return None
        lacks = f"which the tokenizer of {self.vocab_size} ids lacks. Name the tokenizer that made the file."
        return Fault(index, f"has id {tokens[index]}, {lacks}")

    def to_model_order(self, tokens: TokenIds) -> TokenIds:
        """From the form in a token file to the one that a model takes."""
        return tokens

    def token_file_metadata(self) -> dict[str, Any]:
        """What a `config.json` beside its token files says, if their format has one."""
        return {}

    def decode(self, tokens: TokenIds | Sequence[int]) -> str:
        return self.decode_bytes(tokens).decode(errors="replace")

    @property
    def end_of_text(self) -> int:
        return self.special_ids[END_OF_TEXT]

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of one token in a token file."""
        return np.dtype("<u2" if self.vocab_size <= 2**16 else "<u4")


def build_tokenizer(settings: TokenizerSettings, corpus: Corpus) -> Tokenizer:
    tokenizer: Tokenizer = importlib.import_module(settings.module).build(settings, corpus)
    return tokenizer


def load_tokenizer(folder: Path) -> Tokenizer:
    kind = read_versioned(folder / "tokenizer_config.json", "snakelm")["kind"]
    tokenizer: Tokenizer = importlib.import_module(SAVED_TOKENIZERS[kind].module).load(folder)
    return tokenizer
