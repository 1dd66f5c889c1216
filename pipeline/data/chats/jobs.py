"""Reads the inputs that the stages for chats, preference pairs and problems have in common."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pipeline.config.data import ChatSettings
from pipeline.config.families import saved_settings
from pipeline.config.jobs import ChatJobSettings, RowLimitSettings
from pipeline.data.chats.selection import Selection
from pipeline.data.cleaning.contamination import benchmark_texts
from pipeline.engine.planning.declarations import Task
from pipeline.store.manifests import read_versioned
from pipeline.tokenization.chat import Chat

HELD_OUT = "val.jsonl"
TRAINING = "train.jsonl"
"""The training chats as text. They are written only if their answers are labels or JSON."""


def row_limits(task: Task[ChatJobSettings]) -> RowLimitSettings:
    """The model's context length, and whether it can pack. For a Hub model they come from its downloaded config."""
    if task.settings.model:
        return task.settings.model
    config = task.model("model")
    model = saved_settings(read_versioned(config, "snakelm")["model"], config.parent)
    return RowLimitSettings(max_seq_len=model.max_seq_len, can_pack=model.packs)


def read_selection(task: Task[Any], data: ChatSettings) -> Selection:
    """The holdout stage's selection, less the records that share n-grams with validation records or a benchmark."""
    sources = task.input_files("train", "documents.parquet")
    named = task.input_files("validation", "documents.parquet")
    selection = Selection.load(sources, named, task.input("holdout") / task.job.inputs["holdout"].part)
    selection.drop_overlaps(benchmark_texts(task.input_files("benchmark", "documents.parquet")), data.chat_clean)
    return selection


def write_chats(path: Path, chats: Iterable[Chat]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(chat) + "\n" for chat in chats)


def read_chats(path: Path) -> list[Chat]:
    return list(map(json.loads, path.read_bytes().splitlines()))
