"""All scores and samples of one model."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file

from pipeline.config.outputs import ScoringSettings
from pipeline.data.batches import IGNORE, PackedChats, TokenWindows
from pipeline.data.documents import read_documents
from pipeline.data.token_files import TokenStream
from pipeline.evaluation.answers import answer_chats
from pipeline.evaluation.likelihood import log_probabilities, mean_loss, score_documents
from pipeline.generation.sampling import Sampling
from pipeline.generation.text import Completion, chat_prompt, complete_together, summary, text_prompt
from pipeline.models.abilities import Diagnosing
from pipeline.models.folders import SavedModel
from pipeline.store.atomic import read_json
from pipeline.tokenization.base import NO_TEXT, Ids, Tokenizer, ids_of
from pipeline.tokenization.chat import Chat
from pipeline.training.objectives import wins

SAMPLE_TEMPERATURE = 0.7
ANSWERS_SHOWN = 8
DIAGNOSED = 32
# Ready-made validation files can be huge, and often have no separators.
MOST_READY_TOKENS = 2**20


@dataclass(frozen=True)
class HeldOut:
    """Any of them may be absent."""

    documents: Path | None
    tokens: Path | None
    """Stands in for the documents where the user gave only token files."""
    chats: Path | None
    pairs: Path | None = None
    reference: Path | None = None


def _token_documents(path: Path, tokenizer: Tokenizer) -> Iterator[tuple[Ids, int]]:
    tokens = TokenStream([path], tokenizer).read(0, MOST_READY_TOKENS)
    for piece in np.split(tokens, np.flatnonzero(ids_of(tokens) == tokenizer.end_of_text)):
        document = piece[ids_of(piece) != tokenizer.end_of_text]
        if len(document):
            yield document, len(tokenizer.decode_bytes(document))


def _documents(saved: SavedModel, held_out: HeldOut, most: int | None) -> Iterator[tuple[Ids, int]]:
    if held_out.documents:
        found = ((saved.tokenizer.encode(one.text), one.size) for one in read_documents(held_out.documents))
        yield from itertools.islice(found, most)
    elif held_out.tokens:
        yield from itertools.islice(_token_documents(held_out.tokens, saved.tokenizer), most)


def _sample(saved: SavedModel, prompt: str, sampling: Sampling) -> Completion:
    asked = Chat(messages=[{"role": "user", "content": prompt}])
    return Completion(saved, chat_prompt(saved, asked) if saved.training.chat else text_prompt(saved, prompt), sampling)


def _answers(saved: SavedModel, folder: Path, settings: ScoringSettings) -> list[dict[str, Any]]:
    lines = (folder / "val.jsonl").read_bytes().splitlines()
    count = min(len(lines), settings.max_chats)
    chats = [json.loads(lines[index * len(lines) // count]) for index in range(count)]
    reasons = read_json(folder / "style.json")["include_reasoning"]
    return answer_chats(saved, chats, settings.max_tokens, reasons=reasons)


def _preferences(saved: SavedModel, pairs: Path, reference: Path) -> dict[str, float]:
    ours = log_probabilities(saved.model, PackedChats.of(pairs, "val")).reshape(-1, 2)
    gains = ours - load_file(reference / "reference.safetensors")["val"].reshape(-1, 2)
    return {
        "preference_accuracy": float(wins(torch.from_numpy(gains[:, 0] - gains[:, 1])).mean()),
        "chosen_likelier": float((ours[:, 0] > ours[:, 1]).mean()),
        "pairs": len(ours),
    }


def trained_pieces(tokenizer: Tokenizer, chats: Path) -> list[tuple[str, bool]]:
    """The first held-out chat, as runs of text that are trained or not."""
    row = PackedChats.of(chats, "val").fetch([0], [0], 1)
    length = int((row.documents[0] == 1).sum()) if row.documents is not None else 0
    tokens = np.concatenate([row.inputs[0, :length], row.targets[0, length - 1 : length]])
    trained = np.concatenate([[False], ids_of(row.targets[0, :length]) != IGNORE])
    cuts = np.flatnonzero(np.diff(trained)) + 1
    return [
        (tokenizer.decode(run), bool(trained[at])) for at, run in zip([0, *cuts], np.split(tokens, cuts), strict=True)
    ]


def _token_loss(saved: SavedModel, path: Path, seq_len: int) -> dict[str, Any]:
    """Without a tokenizer nothing tells where a document ends, so the windows run on."""
    stream = TokenStream([path], saved.tokenizer)
    windows = TokenWindows([stream], [1.0], seq_len)
    count = min(len(windows), MOST_READY_TOKENS // seq_len)
    tokens = min(len(stream) - 1, count * seq_len)
    return {"loss": mean_loss(saved.model, windows, count), "tokens": tokens, "seq_len": seq_len, "note": NO_TEXT}


def evaluate(
    saved: SavedModel, held_out: HeldOut, settings: ScoringSettings, seed: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The scores, and the samples."""
    scores: dict[str, Any] = {}
    seq_len, answers = None if settings.seq_len == "auto" else settings.seq_len, []
    if held_out.tokens and not saved.tokenizer.has_text:
        scores = _token_loss(saved, held_out.tokens, seq_len or saved.training.seq_len)
        return scores, {"prompts": [], "answers": [], "trained_pieces": []}
    if held_out.documents or held_out.tokens:
        scores |= score_documents(saved, _documents(saved, held_out, settings.max_documents), seq_len)
    if held_out.chats:
        scores["chat_loss"] = mean_loss(saved.model, PackedChats.of(held_out.chats, "val"))
        answers = _answers(saved, held_out.chats, settings)
    if answers:
        for name, key in (("exact_match", "exact"), ("token_f1", "f1"), ("answers_ended", "ended")):
            scores[name] = sum(result[key] for result in answers) / len(answers)
        scores["chats_answered"] = len(answers)
    if held_out.pairs and held_out.reference and (saved.training.chat or not held_out.chats):
        scores |= _preferences(saved, held_out.pairs, held_out.reference)

    def some_loss() -> float:
        if "loss" in scores:
            return float(score_documents(saved, _documents(saved, held_out, DIAGNOSED), seq_len)["loss"])
        return mean_loss(saved.model, PackedChats.of(held_out.chats or held_out.pairs or Path(), "val"), DIAGNOSED)

    if isinstance(saved.model, Diagnosing):
        scores["diagnostics"] = saved.model.diagnose(some_loss)
    sampling = Sampling(settings.max_tokens, SAMPLE_TEMPERATURE, seed)
    samples = [_sample(saved, prompt, sampling) for prompt in settings.prompts]
    complete_together(saved, samples)
    scores["generation"] = summary([*samples, *(result.pop("completion") for result in answers)])
    return scores, {
        "prompts": [
            {"prompt": prompt, "text": one.text} for prompt, one in zip(settings.prompts, samples, strict=True)
        ],
        "answers": answers[:ANSWERS_SHOWN],
        "trained_pieces": trained_pieces(saved.tokenizer, held_out.chats) if held_out.chats else [],
    }
