"""All scores and samples of one model."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.config.root import EvalSettings
from pipeline.data.batches import PackedChats
from pipeline.data.documents import read_documents
from pipeline.data.token_files import TokenStream
from pipeline.evaluation.answers import answer_chats
from pipeline.evaluation.likelihood import chat_loss, score_documents, score_texts
from pipeline.generation.sampling import Sampling, answer, continue_text
from pipeline.models.folders import SavedModel
from pipeline.store.atomic import read_json
from pipeline.tokenization.base import Ids, Tokenizer, ids_of
from pipeline.tokenization.chat import Chat

SAMPLE_TEMPERATURE = 0.7
ANSWERS_SHOWN = 8
# Ready-made validation files can be huge, and often have no separators.
MOST_READY_TOKENS = 2**20


@dataclass(frozen=True)
class HeldOut:
    """Any of them may be absent."""

    documents: Path | None
    tokens: Path | None
    """Stands in for the documents where the user gave only token files."""
    chats: Path | None


def _token_documents(path: Path, tokenizer: Tokenizer) -> Iterator[tuple[Ids, int]]:
    tokens = TokenStream([path], tokenizer).read(0, MOST_READY_TOKENS)
    for piece in np.split(tokens, np.flatnonzero(ids_of(tokens) == tokenizer.end_of_text)):
        document = piece[ids_of(piece) != tokenizer.end_of_text]
        if len(document):
            yield document, len(tokenizer.decode_bytes(document))


def _sample(saved: SavedModel, prompt: str, sampling: Sampling) -> dict[str, str]:
    if saved.training.chat:
        return {
            "prompt": prompt,
            "text": answer(saved, Chat(messages=[{"role": "user", "content": prompt}]), sampling).text,
        }
    return {"prompt": prompt, "text": continue_text(saved, prompt, sampling).text}


def evaluate(
    saved: SavedModel, held_out: HeldOut, settings: EvalSettings, seed: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The scores, and the samples."""
    scores: dict[str, Any] = {}
    seq_len = None if settings.seq_len == "auto" else settings.seq_len
    if held_out.documents:
        texts = (document.text for document in read_documents(held_out.documents))
        scores |= score_texts(saved, itertools.islice(texts, settings.max_documents), seq_len)
    elif held_out.tokens:
        documents = _token_documents(held_out.tokens, saved.tokenizer)
        scores |= score_documents(saved, itertools.islice(documents, settings.max_documents), seq_len)
    answers = []
    if held_out.chats:
        scores["chat_loss"] = chat_loss(saved.model, PackedChats(sorted(held_out.chats.glob("val*.safetensors"))))
        lines = (held_out.chats / "val.jsonl").read_bytes().splitlines()
        count = min(len(lines), settings.max_chats)
        chats = [json.loads(lines[index * len(lines) // count]) for index in range(count)]
        reasons = read_json(held_out.chats / "style.json")["include_reasoning"]
        answers = answer_chats(saved, chats, settings.max_tokens, reasons=reasons)
    if answers:
        scores["exact_match"] = sum(result["exact"] for result in answers) / len(answers)
        scores["token_f1"] = sum(result["f1"] for result in answers) / len(answers)
        scores["chats_answered"] = len(answers)
    sampling = Sampling(settings.max_tokens, SAMPLE_TEMPERATURE, seed)
    return scores, {
        "prompts": [_sample(saved, prompt, sampling) for prompt in settings.prompts],
        "answers": answers[:ANSWERS_SHOWN],
    }
