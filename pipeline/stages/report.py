"""Writes `report.html` from the manifests, the metrics and the scores."""

import json
import sys
from typing import Any

from pipeline.report.page import Run, render
from pipeline.store.atomic import read_json
from pipeline.store.manifests import add_counts, counts_by_source
from pipeline.store.runner import Task, main


def run(task: Task) -> dict[str, Any]:
    manifests = {name: task.manifest(name) for name in task.job.inputs}

    results = {name: name.partition("/")[0] for name in manifests}
    counts = {
        result: add_counts(manifests[name].get("counts", {}) for name in results if results[name] == result)
        for result in results.values()
    }
    trained = [name for name, manifest in manifests.items() if "best_step" in manifest]
    lines = {name: (task.input(name) / "metrics.jsonl").read_bytes().splitlines() for name in trained}
    sources = counts_by_source((task.job.settings["sources"].get(name), manifests[name]) for name in manifests)
    page = Run(
        counts=counts,
        sources={source: own for source, own in sources.items() if "read" in own},
        manifests={manifests[name]["stage"]: manifests[name] for name in trained},
        records={manifests[name]["stage"]: [json.loads(line) for line in lines[name]] for name in trained},
        scores=read_json(task.input("eval/0") / "metrics.json"),
        samples=read_json(task.input("eval/0") / "samples.json"),
    )
    (task.out / "report.html").write_text(render(page), encoding="utf-8")
    return {}


if __name__ == "__main__":
    sys.exit(main(run))
