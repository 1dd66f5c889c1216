"""Fine-tunes on the packed chats, or goes on from the last checkpoint."""

import sys
from typing import Any

from pipeline.config.training import SftSettings
from pipeline.data.batches import PackedChats
from pipeline.models.folders import load_model
from pipeline.stages.training_job import init_model, stage_settings
from pipeline.store.atomic import read_json
from pipeline.store.runner import Task, main
from pipeline.tokenization.base import ChatStyle
from pipeline.training.assembly import Assignment
from pipeline.training.run import train


def run(task: Task) -> dict[str, Any]:
    job, chats = task.job, task.input("chats")
    start = init_model(job) or load_model(task.input("parent") / "model")
    assignment = Assignment(
        stage=job.stage,
        settings=stage_settings(job, SftSettings),
        shape={},
        start=start,
        tokenizer=start.tokenizer,
        train=PackedChats(sorted(chats.glob("train*.safetensors"))),
        validation=PackedChats(sorted(chats.glob("val*.safetensors"))),
        seed=job.settings["seed"],
        chat=ChatStyle(**read_json(chats / "style.json")),
    )
    return train(assignment, job.options["device"], task.threads, task.out, task.work)


if __name__ == "__main__":
    sys.exit(main(run))
