"""Downloads the data of lm-evaluation-harness tasks, so that scoring needs no network."""

import sys
from typing import Any

from pipeline.config.base import Settings
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning.tasks import EVAL_EXTRA, harness_names
from pipeline.store.jobs import Job


class FetchTasksSettings(Settings):
    tasks: tuple[str, ...]


def plan(variant: Variant) -> list[Job]:
    names = harness_names(variant.config.eval)
    return [variant.add("fetch_tasks", FetchTasksSettings(tasks=names), extras=EVAL_EXTRA)] if names else []


def run(task: Task[FetchTasksSettings]) -> dict[str, Any]:
    from pipeline.evaluation.tasks import harness_tasks

    return {"counts": {"tasks": len(harness_tasks(task.settings.tasks, task.out, download=True)["tasks"])}}


STAGE = Stage(name="fetch_tasks", title="Fetching tasks", settings=FetchTasksSettings, plan=plan, run=run, local=True)


if __name__ == "__main__":
    sys.exit(main(STAGE))
