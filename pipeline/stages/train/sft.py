"""Supervised fine-tuning: cross-entropy on the assistant's tokens in the packed chats."""

import sys
from typing import Any

from pipeline.config.jobs import TrainingJobSettings
from pipeline.config.training import SftSettings
from pipeline.engine.planning.declarations import Task
from pipeline.stages.planning.training import training_stage
from pipeline.training.launch import main


class SftJobSettings(TrainingJobSettings):
    sft: SftSettings


def run(task: Task[SftJobSettings]) -> dict[str, Any]:
    # Snakemake imports this module to plan the run, so PyTorch is imported only here, when the job runs.
    from pipeline.data.batches import PackedChats
    from pipeline.training.objectives import CROSS_ENTROPY
    from pipeline.training.run import train_task

    chats = task.input("chats")
    return train_task(task, PackedChats.of(chats, "train"), PackedChats.of(chats, "val"), CROSS_ENTROPY)


STAGE = training_stage("sft", SftJobSettings, run)

if __name__ == "__main__":
    sys.exit(main(STAGE))  # Starts the job's processes, and calls `run` in each.
