"""All scores and samples of the models of one run."""

import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file

from pipeline.config.outputs import SPLIT_OFF_SAMPLE, ScoringSettings
from pipeline.config.rl import AnsweringSettings
from pipeline.data.batch import IGNORE
from pipeline.data.batches import PackedChats, TokenWindows
from pipeline.data.token_files import TokenStream
from pipeline.evaluation import baselines
from pipeline.evaluation.answers import answer_chats, exact_match
from pipeline.evaluation.held_out import HeldOut, evenly_spaced, held_out_chats
from pipeline.evaluation.likelihood import log_probabilities, mean_loss, score_documents, sequence_losses
from pipeline.evaluation.rewarding import score_problems
from pipeline.evaluation.samples import Prompt, given_prompt, held_out_prompts, sample
from pipeline.evaluation.uncertainty import mean_with_error, ratio_error, seeded_sample
from pipeline.generation.text import summary
from pipeline.models.abilities import SupportsDiagnostics
from pipeline.models.folders import SavedModel
from pipeline.tokenization.base import NO_TEXT, ChatStyle, Tokenizer, token_ids_of
from pipeline.training.objectives import wins

ANSWERS_SHOWN = 8
DIAGNOSED = 32


def _preferences(saved: SavedModel, pairs: Path, reference: Path) -> dict[str, Any]:
    ours = log_probabilities(saved.model, PackedChats.of(pairs, "val")).reshape(-1, 2)
    gains = ours - load_file(reference / "reference.safetensors")["val"].reshape(-1, 2)
    return {
        **mean_with_error("preference_accuracy", wins(torch.from_numpy(gains[:, 0] - gains[:, 1])).tolist()),
        **mean_with_error("chosen_likelier", ours[:, 0] > ours[:, 1]),
        "pairs": len(ours),
    }


def trained_pieces(tokenizer: Tokenizer, chats: Path) -> list[tuple[str, bool]]:
    """The first held-out chat, as runs of text that are trained or not."""
    row = PackedChats.of(chats, "val").fetch([0], [0], 1)
    length = int((row.documents[0] == 1).sum()) if row.documents is not None else 0
    tokens = np.concatenate([row.inputs[0, :length], row.targets[0, length - 1 : length]])
    trained = np.concatenate([[False], token_ids_of(row.targets[0, :length]) != IGNORE])
    cuts = np.flatnonzero(np.diff(trained)) + 1
    return [
        (tokenizer.decode(run), bool(trained[at])) for at, run in zip([0, *cuts], np.split(tokens, cuts), strict=True)
    ]


def _token_loss(saved: SavedModel, path: Path, seq_len: int, most_windows: int | None) -> dict[str, Any]:
    """Without a tokenizer nothing tells where a document ends, so the windows run on."""
    windows = TokenWindows([TokenStream([path], saved.tokenizer)], [1.0], seq_len)
    nats, targets = sequence_losses(saved.model, windows, most_windows)
    return {
        "loss": float(nats.sum() / targets.sum()),
        "loss_standard_error": ratio_error(nats, targets),
        "tokens": int(targets.sum()),
        "seq_len": seq_len,
        "note": NO_TEXT,
    }


class Suite:
    """Puts the same prompts in the same format to every model of a run, so that their scores and samples compare."""

    def __init__(
        self,
        held_out: HeldOut,
        settings: ScoringSettings,
        seed: int,
        style: ChatStyle | None,
        answering: AnsweringSettings | None = None,
        *,
        named: Collection[str] = (),
        chat_count: int | None = None,
    ) -> None:
        """`style` is that in which the run's last model takes chats, if it does.

        `named` has `chats` and `problems` if the user named those held-out sets, which no default then caps.
        """
        self._chat_count = chat_count
        self._most_chats = settings.max_chats or (None if "chats" in named else SPLIT_OFF_SAMPLE)
        self._most_sampled = None if "problems" in named else SPLIT_OFF_SAMPLE
        self._held_out = held_out
        self._settings = settings
        self._seed = seed
        self._style = style
        self._answering = answering
        self._seq_len = None if settings.seq_len == "auto" else settings.seq_len
        # The models share their shape and their tokenizer, so the first one stands for all in these.
        self._text_baselines: dict[str, float] = {}
        self._commonest_answer: str | None = None

    def _score_text(self, saved: SavedModel) -> dict[str, Any]:
        held_out, tokenizer, most = self._held_out, saved.tokenizer, self._settings.max_documents
        scores = score_documents(saved, held_out.encoded(tokenizer, most), self._seq_len)
        if most and most < (total := held_out.document_count(tokenizer)):
            scores["documents_out_of"] = total
        if not self._text_baselines and scores["bytes"]:
            loss = baselines.untrained_loss(saved, held_out.encoded(tokenizer, most), scores["seq_len"], self._seed)
            self._text_baselines = {
                "xz": baselines.xz_bits_per_byte(held_out.texts(tokenizer, most), scores["bytes"]),
                "untrained": loss / math.log(2) * scores["tokens"] / scores["bytes"],
            }
        return scores

    def _score_chats(self, saved: SavedModel, folder: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The scores, and the answers."""
        nats, targets = sequence_losses(saved.model, PackedChats.of(folder, "val"))
        scores = {
            "chat_loss": float(nats.sum() / targets.sum()),
            "chat_loss_standard_error": ratio_error(nats, targets),
            "chats": self._chat_count,
            "chat_tokens": int(targets.sum()),
        }
        chats = held_out_chats(folder)
        chosen = [chats[index] for index in seeded_sample(len(chats), self._most_chats)]
        answers = answer_chats(saved, chosen, self._settings.max_tokens)
        if not answers:
            return scores, []
        for name, key in (("exact_match", "exact"), ("token_f1", "f1"), ("answers_ended", "ended")):
            scores |= mean_with_error(name, (answer[key] for answer in answers))
        scores["chats_answered"] = len(answers)
        if len(answers) < len(chats):
            scores["chats_answered_out_of"] = len(chats)
        return scores, answers

    def _commonest_is_right(self, tokenizer: Tokenizer, chats: Path, answers: list[dict[str, Any]]) -> float:
        if self._commonest_answer is None:
            self._commonest_answer = baselines.commonest_answer(tokenizer, chats)
        return sum(exact_match(self._commonest_answer, one["reference"]) for one in answers) / len(answers)

    def _sample_prompts(self, saved: SavedModel) -> list[Prompt]:
        if self._settings.prompts == "auto":
            return held_out_prompts(saved, self._held_out)
        return [given_prompt(saved, text) for text in self._settings.prompts]

    def _some_loss(self, saved: SavedModel) -> float:
        held_out = self._held_out
        if held_out.documents or held_out.tokens:
            return float(score_documents(saved, held_out.encoded(saved.tokenizer, DIAGNOSED), self._seq_len)["loss"])
        return mean_loss(saved.model, PackedChats.of(held_out.chats or held_out.pairs or Path(), "val"), DIAGNOSED)

    def evaluate(self, saved: SavedModel, *, is_base: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
        """The scores, and the samples. A model that `is_base` is only pretrained, and is spared the problems."""
        held_out, settings = self._held_out, self._settings
        if held_out.tokens and not saved.tokenizer.has_text:
            scores = _token_loss(
                saved, held_out.tokens, self._seq_len or saved.training.seq_len, settings.max_documents
            )
            return scores, {"prompts": [], "answers": [], "trained_pieces": []}
        prompted = replace(saved, training=replace(saved.training, chat=self._style))
        scores = self._score_text(saved) if held_out.documents or held_out.tokens else {}
        beside = dict(self._text_baselines)
        answers: list[dict[str, Any]] = []
        if held_out.chats:
            of_chats, answers = self._score_chats(prompted, held_out.chats)
            scores |= of_chats
        if held_out.chats and answers:
            beside["commonest_answer"] = self._commonest_is_right(saved.tokenizer, held_out.chats, answers)
        if beside:
            scores["baselines"] = beside
        if held_out.pairs and held_out.reference and (saved.training.chat or not held_out.chats):
            scores |= _preferences(saved, held_out.pairs, held_out.reference)
        attempts: list[dict[str, Any]] = []
        if held_out.problems and self._answering and not is_base:
            rewards, attempts = score_problems(
                prompted, held_out.problems, self._answering, settings.max_problems, self._most_sampled, self._seed
            )
            scores |= rewards
        if isinstance(saved.model, SupportsDiagnostics) and (
            held_out.documents or held_out.tokens or held_out.chats or held_out.pairs
        ):
            scores["diagnostics"] = saved.model.diagnose(lambda: self._some_loss(saved))
        prompts, completions = sample(prompted, self._sample_prompts(prompted), settings.max_tokens, self._seed)
        scores["generation"] = summary([*completions, *(result.pop("completion") for result in answers)])
        return scores, {
            "prompts": prompts,
            "answers": [answers[index] for index in evenly_spaced(len(answers), ANSWERS_SHOWN)],
            **({"problems": attempts} if attempts else {}),
            "commonest_answer": self._commonest_answer,
            "trained_pieces": trained_pieces(saved.tokenizer, held_out.chats) if held_out.chats else [],
        }
