"""Trains on the preference pairs, or goes on from the last checkpoint."""

import sys
from typing import Any

from safetensors.numpy import load_file

from pipeline.config.training import DpoSettings
from pipeline.data.batches import PackedChats, PreferencePairs
from pipeline.stages.training_job import main, stage_settings, train_job
from pipeline.store.atomic import read_json
from pipeline.store.runner import Task
from pipeline.tokenization.base import ChatStyle
from pipeline.training.objectives import preference


def run(task: Task) -> dict[str, Any]:
    pairs, reference = task.input("pairs"), load_file(task.input("reference") / "reference.safetensors")
    rows, held_out = (PreferencePairs(PackedChats.of(pairs, side), reference[side]) for side in ("train", "val"))
    settings, style = stage_settings(task.job, DpoSettings), ChatStyle(**read_json(pairs / "style.json"))
    return train_job(task, settings, rows, held_out, chat=style, objective=preference(settings.beta))


if __name__ == "__main__":
    sys.exit(main(run))
