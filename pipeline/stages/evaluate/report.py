"""Writes `report.html` and `tables/`. Of the data stages it reads only the manifests, so their files may be pruned."""

import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.config.base import Settings, Unkeyed
from pipeline.config.jobs import RunOutlineSettings
from pipeline.config.outputs import ReportSettings
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Result, Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.report.sharing import shareable_config
from pipeline.stages.planning.sources import numbered
from pipeline.store.jobs import Job, Ref

_READS = ("evaluate", "clean")


class ReportJobSettings(Settings):
    report: ReportSettings
    runs: tuple[RunOutlineSettings, ...]
    stages: Unkeyed[tuple[str, ...]]
    """All stages, in the order of the pipeline."""
    config: Unkeyed[dict[str, Any]]
    lists_earlier: Unkeyed[bool] = True


def _values(run: Variant, keys: Iterable[str]) -> dict[str, Any]:
    def sources(key: str) -> str | None:
        origin = re.compile(rf"{re.escape(key)}\.\d+\.(path|hub|synthetic)")
        named = (value for name, value in run.values.items() if value and origin.fullmatch(name))
        return ", ".join(shareable_config(value, text=True) for value in named) or None

    return {key: run.changes.get(key, run.values[key] if key in run.values else sources(key)) for key in keys}


def _differing(runs: Mapping[str, Variant]) -> dict[str, dict[str, Any]]:
    """Each run's values of the keys that differ, whether an experiment or a family's defaults set them."""
    keys = dict.fromkeys(key for run in runs.values() for key in run.changes)
    for run in runs.values():
        model = run.setup.model
        for name, stage in run.config.stages.items():
            keys |= dict.fromkeys(f"{name}.{key}" for key in model.section_defaults(name, stage.optimizer))
    values = {name: _values(run, keys) for name, run in runs.items()}
    varied = [key for key in keys if len({str(own[key]) for own in values.values()}) > 1]
    return {name: {key: own[key] for key in varied} for name, own in values.items()}


def _inputs(variant: Variant, prefix: str) -> tuple[dict[str, Ref], dict[str, str]]:
    """Every job of a run as an input, named after its result. Also the data source of each input that has one."""
    jobs = variant.graph.ancestors(job.key for stage in _READS for job in variant.jobs(stage))
    inputs: dict[str, Ref] = {}
    sources: dict[str, str] = {}
    for result in variant.results.values():
        if all(part.key in jobs for part in result.parts):
            for number, part in enumerate(result.parts):
                name = f"{prefix}/{result.name}/{number}"
                inputs[name] = jobs[part.key].ref("" if result.concludes and not part.source else "metrics.jsonl")
                if part.source:
                    sources[name] = part.source
    listed = {ref.key for ref in inputs.values()}
    others = (job for key, job in jobs.items() if key not in listed)
    return inputs | numbered(f"{prefix}/other", others, "metrics.jsonl"), sources


def plan(variant: Variant) -> list[Job]:
    report = variant.config.report
    inputs: dict[str, Ref] = {}
    runs = []
    for number, (name, differing) in enumerate(_differing(variant.runs).items()):
        failure = variant.failures.get(name)
        own, sources = ({}, {}) if failure else _inputs(variant.runs[name], str(number))
        inputs |= own
        shown = shareable_config(differing, text=report.include_text)
        runs.append(RunOutlineSettings(name=name, settings=shown, sources=sources, failure=failure))
    config = {key: value for key, value in variant.raw.values.items() if key != "custom"}
    settings = ReportJobSettings(
        report=report,
        runs=tuple(runs),
        stages=tuple(variant.planners),
        config=shareable_config(config, text=report.include_text),
        lists_earlier=not variant.name,  # The smoke test compares with nothing.
    )
    return [variant.add("report", settings, inputs=inputs)]


def run(task: Task[ReportJobSettings]) -> dict[str, Any]:
    from pipeline.report.page import write_report
    from pipeline.report.runs import read_run

    settings = task.settings
    runs = [read_run(task, f"{number}/", outline, settings.stages) for number, outline in enumerate(settings.runs)]
    write_report(task.out, runs, settings.report, settings.config, task.store if settings.lists_earlier else None)
    return {}


STAGE = Stage(
    name="report",
    title="Report",
    settings=ReportJobSettings,
    plan=plan,
    run=run,
    reads=_READS,
    publishes=Result(
        "report",
        ("report.html", "tables/runs.csv"),
        further_files=r"tables/\w+\.csv",
        captions={"report.html": ("Report", "report"), "runs.csv": ("Report", "runs")},
    ),
    local=True,
    compares=True,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
