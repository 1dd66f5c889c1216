"""Scores one model on the benchmark tasks, through lm-evaluation-harness."""

import logging
import sys
from typing import Any

from pipeline.data.documents import read_documents
from pipeline.evaluation.adapter import Adapter
from pipeline.evaluation.tasks import file_tasks, harness_tasks, run_tasks
from pipeline.models.folders import load_model
from pipeline.runtime import Runtime
from pipeline.store.atomic import write_json
from pipeline.store.runner import Task, main

log = logging.getLogger("pipeline.stages")


def run(task: Task) -> dict[str, Any]:
    runtime, settings = Runtime.start(task.job.options["device"], "fp32", task.threads), task.job.settings["eval"]
    tasks = harness_tasks(settings["tasks"], task.input("data")) if settings["tasks"] else {"tasks": {}, "groups": {}}
    items = (read_documents(folder / "documents.parquet") for folder in task.inputs("items"))
    tasks["tasks"] |= file_tasks(items, taken=tasks["tasks"])
    saved = load_model(task.model("model"))
    saved.model.to(runtime.device)
    scores = run_tasks(Adapter(saved), tasks, settings["task_limit"], settings["shots"])
    for name, own in scores.items():
        log.info(f"{saved.training.stage}: {name} {own['metric']} {own['score']:.3f}")
    write_json(task.out / "scores.json", scores)
    return {"device": runtime.name}


if __name__ == "__main__":
    sys.exit(main(run))
