"""Scores every answer of the preference pairs once, so that DPO needs no second model in memory."""

import sys
from typing import Any

from safetensors.numpy import save_file

from pipeline.data.batches import PackedChats
from pipeline.evaluation.likelihood import log_probabilities
from pipeline.models.folders import load_model
from pipeline.runtime import Runtime
from pipeline.store.runner import Task, main


def run(task: Task) -> dict[str, Any]:
    runtime = Runtime.start(task.job.options["device"], "fp32", task.threads)
    model = load_model(task.model("model")).model.to(runtime.device)
    sides = {side: log_probabilities(model, PackedChats.of(task.input("pairs"), side)) for side in ("train", "val")}
    save_file(sides, task.out / "reference.safetensors")
    return {"device": runtime.name}


if __name__ == "__main__":
    sys.exit(main(run))
