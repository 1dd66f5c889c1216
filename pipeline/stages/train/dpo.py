"""Direct preference optimisation, against the log-probabilities that the `reference` stage has stored."""

import sys
from typing import Any

from pipeline.config.jobs import TrainingJobSettings
from pipeline.config.training import DpoSettings
from pipeline.engine.planning.declarations import Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning.training import add_training, training_stage
from pipeline.store.jobs import Job
from pipeline.training.launch import main


class DpoJobSettings(TrainingJobSettings):
    dpo: DpoSettings


def plan(variant: Variant) -> Job:
    inputs = {"pairs": variant.jobs("preferences")[0].ref(), "reference": variant.jobs("reference")[0].ref()}
    return add_training(variant, "dpo", inputs)


def run(task: Task[DpoJobSettings]) -> dict[str, Any]:
    from safetensors.numpy import load_file

    from pipeline.data.batches import PackedChats, PreferencePairs
    from pipeline.training.objectives import preference
    from pipeline.training.run import train_task

    pairs = task.input("pairs")
    reference = load_file(task.input("reference") / "reference.safetensors")
    return train_task(
        task,
        PreferencePairs(PackedChats.of(pairs, "train"), reference["train"]),
        # A reference that `keep` took from release 0.1.0 has only `val`, and no precision.
        PreferencePairs(PackedChats.of(pairs, "val"), reference.get("policy_val", reference["val"])),
        preference(task.settings.dpo.beta),
        precision=task.manifest("reference").get("precision", "fp32"),
    )


STAGE = training_stage("dpo", DpoJobSettings, run, plan=plan, reads=("reference",), side_edges=("reference",))

if __name__ == "__main__":
    sys.exit(main(STAGE))
