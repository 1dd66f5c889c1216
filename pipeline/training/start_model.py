"""Loads the model that a training stage starts from, with new adapters under LoRA."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from pipeline.config.answers import ANSWERS_FILE, AnswerFormat, Calibration
from pipeline.config.families import LORA_MODULE, saved_settings
from pipeline.config.jobs import TrainingJobSettings
from pipeline.config.training import LoraSettings, TrainSettings
from pipeline.data.seeding import stream_seed
from pipeline.engine.planning.declarations import Task
from pipeline.models.folders import SavedModel, TrainingInfo, load_model
from pipeline.store.atomic import read_json, read_json_or_empty
from pipeline.store.entries import Entry, run_note
from pipeline.store.manifests import read_versioned
from pipeline.store.runs import find_run
from pipeline.tokenization.base import ChatStyle, load_tokenizer


def load_start(
    folder: Path,
    changes: Mapping[str, Any],
    settings: TrainSettings,
    seed: int = 0,
    base: str | None = None,
    *,
    chats: bool = False,
    added_words: Sequence[int] = (),
) -> SavedModel:
    """Loads a model folder for training, with `changes` to its settings.

    Under LoRA it gets new adapters, which name `base` as their base model. `chats` prepares it to learn the chat
    format. `added_words` are the ids of added tokens whose embeddings it is to learn, even under LoRA.
    """
    if isinstance(settings.lora, LoraSettings):
        lora = importlib.import_module(LORA_MODULE)
        seed = stream_seed(seed, "adapters")
        return lora.load_with_lora(folder, changes, settings.lora, seed, base, chats=chats, added_words=added_words)
    start = load_model(folder, changes, to_train=True)
    start.model.float()  # A large model is loaded in its saved precision.
    if chats:
        start.model.prepare_for_chats(start.tokenizer)
        start.model.prepare_words(start.tokenizer, added_words)
    return start


def _parent_info(task: Task[TrainingJobSettings]) -> TrainingInfo:
    return TrainingInfo.read(read_versioned(task.model("parent") / "config.json", "snakelm")["training"])


def context_length(task: Task[TrainingJobSettings]) -> int:
    """The `max_seq_len` of the job's model, without loading it."""
    if task.settings.model:
        return task.settings.model.max_seq_len
    parent = task.model("parent")
    return saved_settings(read_versioned(parent / "config.json", "snakelm")["model"], parent).max_seq_len


def answer_format(task: Task[TrainingJobSettings]) -> AnswerFormat | None:
    """What the answers of the job's model are. It is not yet calibrated.

    Chats bring their own format. DPO and RL may teach other answers, so they keep the parent's labels or schema only
    if the user declared them.
    """
    if "chats" in task.job.inputs:
        found = read_json_or_empty(task.input("chats") / ANSWERS_FILE)
        return AnswerFormat.read(found) if found else None
    inherited = _parent_info(task).answers if chat_style(task) else None
    if inherited and inherited.is_structured and not inherited.is_declared:
        return AnswerFormat(columns=inherited.columns)
    return inherited and replace(inherited, calibration=Calibration())


def chat_style(task: Task[TrainingJobSettings]) -> ChatStyle | None:
    """How the chats that a job trains on are laid out. None for a job that trains on plain text.

    Tokenised chats and pairs come with their style. Problems are tokenised only during training, so they take the
    style of the parent model, or else that of the config.
    """
    if "problems" in task.job.inputs:
        return _parent_info(task).chat or ChatStyle(include_reasoning=task.job.settings.get("include_reasoning", False))
    style_files = (task.input(name) / "style.json" for name in task.job.inputs)
    return next((ChatStyle(**read_json(path)) for path in style_files if path.exists()), None)


def _inherited_token_ids(task: Task[TrainingJobSettings]) -> list[int]:
    """Under LoRA, the tokens whose embeddings were trained by the `continue_from` run. See `token_rows.py`."""
    settings = task.settings.training
    if not (settings.lora and settings.continue_from):
        return []
    # A run that has checkpoints of its own no longer needs those of the earlier run.
    states = Entry.of(task.store, task.job).checkpoints or find_run(task.store, settings.continue_from).states()
    return read_json_or_empty(run_note(states[-1])).get("trained_token_ids") or []


def _added_words(task: Task[TrainingJobSettings]) -> list[int]:
    """The ids of the tokenizer's added tokens that the job trains on. Many models have hundreds that no chat holds."""
    added = list(load_tokenizer(task.model("parent")).added_words)
    if not added or chat_style(task) is None:
        return added
    found = set(added) & set(_inherited_token_ids(task))
    for name in task.job.inputs:
        for path in task.input(name).glob("train*.safetensors"):
            rows = load_file(path)
            found.update(np.intersect1d(added, np.union1d(rows["inputs"], rows["targets"])).tolist())
    return sorted(found)


def load_parent(task: Task[TrainingJobSettings]) -> SavedModel:
    """The model that a job starts from, ready to train."""
    job = task.settings
    chats = "chats" in task.job.inputs
    added = _added_words(task) if job.training.lora or chats else []
    folder = task.model("parent")
    return load_start(folder, job.model_changes, job.training, job.seed, job.base, chats=chats, added_words=added)
