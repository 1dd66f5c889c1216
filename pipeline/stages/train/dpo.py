"""Trains on the preference pairs, or goes on from the last checkpoint."""

import sys
from typing import Any

from pipeline.config.jobs import TrainingJobSettings
from pipeline.config.training import DpoSettings
from pipeline.engine.planning.declarations import Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning import estimates
from pipeline.stages.planning.continuing import check_continuation
from pipeline.stages.planning.training import add_training, training_result
from pipeline.store.atomic import read_json
from pipeline.store.jobs import Job
from pipeline.training.launch import main


class DpoJobSettings(TrainingJobSettings):
    dpo: DpoSettings

    @property
    def training(self) -> DpoSettings:
        return self.dpo


def plan(variant: Variant) -> list[Job]:
    if "dpo" not in variant.config.stages:
        return []
    inputs = {"pairs": variant.jobs("preferences")[0].ref(), "reference": variant.jobs("reference")[0].ref()}
    return [add_training(variant, "dpo", inputs)]


def run(task: Task[DpoJobSettings]) -> dict[str, Any]:
    from safetensors.numpy import load_file

    from pipeline.data.batches import PackedChats, PreferencePairs
    from pipeline.tokenization.base import ChatStyle
    from pipeline.training.objectives import preference
    from pipeline.training.run import train_task

    pairs = task.input("pairs")
    reference = load_file(task.input("reference") / "reference.safetensors")
    return train_task(
        task,
        PreferencePairs(PackedChats.of(pairs, "train"), reference["train"]),
        # A reference that `keep` took from release 0.1.0 has only `val`, and no precision.
        PreferencePairs(PackedChats.of(pairs, "val"), reference.get("policy_val", reference["val"])),
        chat=ChatStyle(**read_json(pairs / "style.json")),
        objective=preference(task.settings.dpo.beta),
        precision=task.manifest("reference").get("precision", "fp32"),
    )


STAGE = Stage(
    name="dpo",
    title="DPO",
    settings=DpoJobSettings,
    plan=plan,
    run=run,
    reads=("sft", "adopt", "preferences", "reference"),
    side_edges=("reference",),
    publishes=training_result("dpo", "needs data.preferences, and no rl.init, in the config"),
    check=check_continuation,
    trains=True,
    gpu=True,
    threads=None,
    estimate=estimates.training,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
