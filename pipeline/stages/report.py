"""Writes `report.html` from the manifests, the metrics and the scores."""

import json
import sys
from typing import Any

from pipeline.report.page import Run, render
from pipeline.store.atomic import read_json
from pipeline.store.manifests import add_counts
from pipeline.store.runner import Task, main


def run(task: Task) -> dict[str, Any]:
    manifests = {name: task.manifest(name) for name in task.job.inputs}

    def summed(groups: dict[str, str]) -> dict[str, dict[str, Any]]:
        return {
            group: add_counts(manifests[name].get("counts", {}) for name in groups if groups[name] == group)
            for group in dict.fromkeys(groups.values())
        }

    trained = [name for name, manifest in manifests.items() if "best_step" in manifest]
    lines = {name: (task.input(name) / "metrics.jsonl").read_bytes().splitlines() for name in trained}
    sources = summed(task.job.settings["sources"])
    page = Run(
        counts=summed({name: name.partition("/")[0] for name in manifests}),
        sources={source: counts for source, counts in sources.items() if "read" in counts},
        manifests={manifests[name]["stage"]: manifests[name] for name in trained},
        records={manifests[name]["stage"]: [json.loads(line) for line in lines[name]] for name in trained},
        scores=read_json(task.input("eval/0") / "metrics.json"),
        samples=read_json(task.input("eval/0") / "samples.json"),
    )
    (task.out / "report.html").write_text(render(page), encoding="utf-8")
    return {}


if __name__ == "__main__":
    sys.exit(main(run))
