"""Samples to read: their prompts, and what a model makes of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import regex

from pipeline.config.outputs import AUTO_PROMPTS
from pipeline.data.batch import IGNORE
from pipeline.data.batches import PackedChats
from pipeline.evaluation.held_out import HeldOut, evenly_spaced
from pipeline.generation.sampling import Sampling
from pipeline.generation.text import Completion, chat_prompt, complete_together, text_prompt
from pipeline.models.folders import SavedModel
from pipeline.tokenization.base import TokenIds, token_ids_of
from pipeline.tokenization.chat import Chat

TEMPERATURE = 0.7
OPENING_BYTES = 64
"""Bytes say about as much in one script as in another, and characters or words don't."""
MOST_CANDIDATES = 1000
PLACEHOLDER = "placeholder"


@dataclass(frozen=True)
class Prompt:
    text: str
    asked: TokenIds | None = None
    """Its tokens as a user's message."""
    opened: TokenIds | None = None
    """Its tokens as the start of a document."""


def _as_message(saved: SavedModel, text: str) -> TokenIds:
    return chat_prompt(saved, Chat(messages=[{"role": "user", "content": text}]))


def opening(document: bytes, size: int = OPENING_BYTES) -> str:
    """At most its first `size` bytes, up to the end of a word, or of a letter and its marks where no space is near."""
    text = document.decode(errors="ignore").lstrip() + " "
    cut = len(text[:size].encode()[:size].decode(errors="ignore"))
    ends = [letter.start() for letter in regex.finditer(r"\X", text[: cut + 1])]
    word_ends = [end for end in ends if end > cut // 2 and text[end].isspace()]
    return text[: max(word_ends or ends, default=0)].rstrip()


def _openings(saved: SavedModel, held_out: HeldOut) -> list[Prompt]:
    size = min(OPENING_BYTES, saved.model.settings.max_seq_len // 2)
    documents = held_out.texts(saved.tokenizer, MOST_CANDIDATES)
    texts = list(dict.fromkeys(filter(None, (opening(document, size) for document in documents))))
    running = [text for text in texts if "\n" not in text]  # The others are mostly titles and tables of contents.
    texts = running if len(running) >= AUTO_PROMPTS else texts
    chosen = (texts[index] for index in evenly_spaced(len(texts), AUTO_PROMPTS))
    return [Prompt(text, opened=text_prompt(saved, text)) for text in chosen]


def _questions(saved: SavedModel, folder: Path) -> list[Prompt]:
    """From the rows, since pairs and chats that came as tokens are stored in no other form."""
    rows = PackedChats.of(folder, "val")
    before, _, after = saved.tokenizer.decode(_as_message(saved, PLACEHOLDER)).partition(PLACEHOLDER)
    prompts = {}
    for index in evenly_spaced(len(rows), AUTO_PROMPTS):
        row = rows.fetch([index], [0], 1)
        tokens = row.inputs[0, : np.argmax(token_ids_of(row.targets[0]) != IGNORE) + 1]
        text = saved.tokenizer.decode(tokens).removeprefix(before).removesuffix(after)
        prompts[text] = Prompt(text, asked=tokens)
    return list(prompts.values())


def held_out_prompts(saved: SavedModel, held_out: HeldOut) -> list[Prompt]:
    """The openings of validation documents, or without any, what held-out chats ask."""
    chats = held_out.chats or held_out.pairs
    return _openings(saved, held_out) or (_questions(saved, chats) if chats else [])


def given_prompt(saved: SavedModel, text: str) -> Prompt:
    """Nothing tells whether it is a question or an opening, so a run with a chat model puts it as both."""
    return Prompt(text, _as_message(saved, text) if saved.training.chat else None, text_prompt(saved, text))


def sample(
    saved: SavedModel, prompts: Sequence[Prompt], max_tokens: int, seed: int
) -> tuple[list[dict[str, Any]], list[Completion]]:
    """The entries of `samples.json`, and their completions."""
    forms = []
    for index, prompt in enumerate(prompts):
        # With one seed for all, a small model would write the same phrases after each prompt.
        sampling = Sampling(max_tokens, TEMPERATURE, (seed + index) % 2**63)
        given = (tokens for tokens in (prompt.asked, prompt.opened) if tokens is not None)
        forms.append([Completion(saved, tokens, sampling) for tokens in given])
    completions = [completion for own in forms for completion in own]
    complete_together(saved, completions)
    entries = [
        {"prompt": prompt.text, "format": "text" if prompt.asked is None else "chat"}
        | dict(zip(("text", "continuation"), (completion.text for completion in own), strict=False))
        for prompt, own in zip(prompts, forms, strict=True)
    ]
    return entries, completions
