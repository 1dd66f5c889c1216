"""Writes `report.html` and `tables/` from the manifests, the metrics and the scores."""

import sys
from typing import Any

from pipeline.config.outputs import ReportSettings
from pipeline.report.page import write_report
from pipeline.report.runs import read_runs
from pipeline.store.runner import Task, main


def run(task: Task) -> dict[str, Any]:
    write_report(task.out, read_runs(task), ReportSettings(**task.job.settings["report"]), task.job.options)
    return {}


if __name__ == "__main__":
    sys.exit(main(run))
