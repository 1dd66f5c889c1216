"""Fine-tunes on the packed chats, or goes on from the last checkpoint."""

import sys
from typing import Any

from pipeline.config.training import SftSettings
from pipeline.data.batches import PackedChats
from pipeline.stages.training_job import main, stage_settings, train_job
from pipeline.store.atomic import read_json
from pipeline.store.runner import Task
from pipeline.tokenization.base import ChatStyle


def run(task: Task) -> dict[str, Any]:
    chats = task.input("chats")
    rows, held_out = (PackedChats.of(chats, side) for side in ("train", "val"))
    style = ChatStyle(**read_json(chats / "style.json"))
    return train_job(task, stage_settings(task.job, SftSettings), rows, held_out, chat=style)


if __name__ == "__main__":
    sys.exit(main(run))
