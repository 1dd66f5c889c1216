"""Downloads the data of the harness's tasks, so that scoring needs no network."""

import sys
from typing import Any

from pipeline.evaluation.tasks import harness_tasks
from pipeline.store.runner import Task, main


def run(task: Task) -> dict[str, Any]:
    return {"counts": {"tasks": len(harness_tasks(task.job.settings["tasks"], task.out, download=True)["tasks"])}}


if __name__ == "__main__":
    sys.exit(main(run))
