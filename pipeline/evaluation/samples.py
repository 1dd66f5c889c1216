"""The samples of `samples.json`: choosing their prompts, and generating from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import regex

from pipeline.config.answers import CHAT_TEMPERATURE
from pipeline.config.outputs import AUTO_PROMPTS
from pipeline.data.batches import PackedChats
from pipeline.evaluation.held_out import HeldOut, evenly_spaced
from pipeline.evaluation.packed_chats import chats_in_row
from pipeline.generation.sampling import Sampling
from pipeline.generation.text import Completion, chat_prompt, complete_together, text_prompt
from pipeline.models.folders import SavedModel
from pipeline.tokenization.base import TokenIds, Tokenizer
from pipeline.tokenization.chat import Chat

ANSWERS_SHOWN = 8
OPENING_BYTES = 64
"""The length of a prompt that is taken from a document. Unlike words, bytes mean about the same in every script."""
MAX_CANDIDATES = 1000
PLACEHOLDER = "placeholder"


@dataclass(frozen=True)
class Prompt:
    text: str
    chat_ids: TokenIds | None = None
    """Its token ids as a user's message, if it is given in that form."""
    text_ids: TokenIds | None = None
    """Its token ids as the start of a document, if it is given in that form."""


def _as_message(saved: SavedModel, text: str) -> TokenIds:
    return chat_prompt(saved, Chat(messages=[{"role": "user", "content": text}]))


def opening(document: bytes, size: int = OPENING_BYTES) -> str:
    """At most the document's first `size` bytes, cut after a word. With no space nearby, it is cut after a letter."""
    text = document.decode(errors="ignore").lstrip() + " "
    cut = len(text[:size].encode()[:size].decode(errors="ignore"))
    ends = [letter.start() for letter in regex.finditer(r"\X", text[: cut + 1])]
    word_ends = [end for end in ends if end > cut // 2 and text[end].isspace()]
    return text[: max(word_ends or ends, default=0)].rstrip()


def _openings(saved: SavedModel, held_out: HeldOut) -> list[Prompt]:
    size = min(OPENING_BYTES, saved.model.settings.max_seq_len // 2)
    documents = held_out.texts(saved.tokenizer, MAX_CANDIDATES)
    texts = list(dict.fromkeys(filter(None, (opening(document, size) for document in documents))))
    prose = [text for text in texts if "\n" not in text]  # The others are mostly titles and tables of contents.
    texts = prose if len(prose) >= AUTO_PROMPTS else texts
    chosen = (texts[index] for index in evenly_spaced(len(texts), AUTO_PROMPTS))
    return [Prompt(text, text_ids=text_prompt(saved, text)) for text in chosen]


def _questions(saved: SavedModel, folder: Path) -> list[Prompt]:
    """Read from the packed rows, since pairs and pretokenised chats are stored in no other form."""
    rows = PackedChats.of(folder, "val")
    before, _, after = saved.tokenizer.decode(_as_message(saved, PLACEHOLDER)).partition(PLACEHOLDER)
    prompts = {}
    for index in evenly_spaced(len(rows), AUTO_PROMPTS):
        chat = next(chats_in_row(rows, index))
        tokens = chat.token_ids[: np.argmax(chat.trained)]
        text = saved.tokenizer.decode(tokens).removeprefix(before).removesuffix(after)
        prompts[text] = Prompt(text, chat_ids=tokens)
    return list(prompts.values())


def held_out_prompts(saved: SavedModel, held_out: HeldOut) -> list[Prompt]:
    """The first words of some validation documents. Without documents, the questions of some held-out chats."""
    chats = held_out.chats or held_out.pairs
    return _openings(saved, held_out) or (_questions(saved, chats) if chats else [])


def given_prompt(saved: SavedModel, text: str) -> Prompt:
    """A prompt from `eval.prompts` may be a question or the start of a text, so a chat model gets it in both forms."""
    return Prompt(text, _as_message(saved, text) if saved.training.chat else None, text_prompt(saved, text))


def sample(
    saved: SavedModel, prompts: Sequence[Prompt], max_tokens: int, seed: int
) -> tuple[list[dict[str, Any]], list[Completion]]:
    """The entries of `samples.json`, and their completions."""
    forms = []
    for index, prompt in enumerate(prompts):
        # With one seed for all, a small model would write the same phrases after each prompt.
        sampling = Sampling(max_tokens, CHAT_TEMPERATURE, (seed + index) % 2**63)
        given = ((prompt.chat_ids, saved.training.answers), (prompt.text_ids, None))
        forms.append([Completion(saved, tokens, sampling, answers) for tokens, answers in given if tokens is not None])
    completions = [completion for own in forms for completion in own]
    complete_together(saved, completions)
    entries = [
        {"prompt": prompt.text, "format": "text" if prompt.chat_ids is None else "chat"}
        | dict(zip(("text", "continuation"), (completion.text for completion in own), strict=False))
        for prompt, own in zip(prompts, forms, strict=True)
    ]
    return entries, completions


def trained_pieces(tokenizer: Tokenizer, folder: Path) -> list[tuple[str, bool]]:
    """The first held-out chat as pieces of text, each with whether it is trained."""
    chat = next(chats_in_row(PackedChats.of(folder, "val"), 0))
    return [(tokenizer.decode(token_ids), trained) for token_ids, trained in chat.runs()]
