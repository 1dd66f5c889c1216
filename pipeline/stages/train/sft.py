"""Fine-tunes on the packed chats, or goes on from the last checkpoint."""

import sys
from typing import Any

from pipeline.config.jobs import TrainingJobSettings
from pipeline.config.training import SftSettings
from pipeline.engine.planning.declarations import Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning import estimates
from pipeline.stages.planning.continuing import check_continuation
from pipeline.stages.planning.training import add_training, training_result
from pipeline.store.atomic import read_json
from pipeline.store.jobs import Job
from pipeline.training.launch import main


class SftJobSettings(TrainingJobSettings):
    sft: SftSettings

    @property
    def training(self) -> SftSettings:
        return self.sft


def plan(variant: Variant) -> list[Job]:
    if "sft" not in variant.config.stages:
        return []
    return [add_training(variant, "sft", {"chats": variant.jobs("chats")[0].ref()})]


def run(task: Task[SftJobSettings]) -> dict[str, Any]:
    from pipeline.data.batches import PackedChats
    from pipeline.tokenization.base import ChatStyle
    from pipeline.training.run import train_task

    chats = task.input("chats")
    style = ChatStyle(**read_json(chats / "style.json"))
    return train_task(task, PackedChats.of(chats, "train"), PackedChats.of(chats, "val"), chat=style)


STAGE = Stage(
    name="sft",
    title="Fine-tuning",
    settings=SftJobSettings,
    plan=plan,
    run=run,
    reads=("pretrain", "adopt", "chats"),
    publishes=training_result("sft", "needs data.chats, and no later init, in the config"),
    check=check_continuation,
    trains=True,
    gpu=True,
    threads=None,
    estimate=estimates.training,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
