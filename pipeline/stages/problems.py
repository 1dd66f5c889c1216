"""Cleans and splits the problems of reinforcement learning."""

import json
import logging
import sys
from typing import Any

from pipeline.config.base import Settings, Unkeyed
from pipeline.config.data import ChatSettings
from pipeline.stages.planning import estimates
from pipeline.stages.planning.sources import (
    SOURCE_STAGES,
    PlannedSource,
    benchmark_inputs,
    plan_sources,
    source_inputs,
    source_parts,
)
from pipeline.store.jobs import Job
from pipeline.store.manifests import add_counts, describe_dropped
from pipeline.store.publishing import Part
from pipeline.workflow.declarations import Result, Stage, Task
from pipeline.workflow.runner import main
from pipeline.workflow.variant import Variant

log = logging.getLogger("pipeline.stages")


class ProblemsSettings(Settings):
    data: ChatSettings
    rewards: Unkeyed[tuple[str, ...]]
    """Only to refuse unfit problems before any training. In the key, another reward would repeat the fine-tuning."""


def _sources(variant: Variant) -> tuple[list[PlannedSource], list[PlannedSource]]:
    data = variant.config.data
    train = plan_sources(variant, data.problems, "data.problems", "problems")
    return train, plan_sources(variant, data.problem_validation, "data.problem_validation", "problems")


def plan(variant: Variant) -> list[Job]:
    config = variant.config
    if not config.data.problems:
        return []
    train, named = _sources(variant)
    inputs = (
        source_inputs("train", train) | source_inputs("validation", named) | benchmark_inputs(variant, "chat_clean")
    )
    settings = ProblemsSettings(data=config.data.narrowed(ChatSettings), rewards=tuple(config.rl.reward))
    return [variant.add("problems", settings, inputs=inputs)]


def run(task: Task[ProblemsSettings]) -> dict[str, Any]:
    from pipeline.data.chats.jobs import HELD_OUT, read_selection
    from pipeline.data.cleaning.verdicts import Verdict, dropped
    from pipeline.problems.rewards import unfit
    from pipeline.problems.sets import MOST_DROPPED, Faults, Problem, describe_faults

    settings = task.settings
    selection = read_selection(task, settings.data)
    if selection.named:
        selection.leave_out(selection.chats(Verdict.VALIDATION), settings.data.seed)
    by_source: list[dict[str, Any]] = [{"kept": 0, "dropped": dropped(own)} for own in selection.verdicts]
    by_source += [{"kept": 0, "dropped": {}} for _ in selection.named]

    def write(verdict: Verdict, name: str, side: str, most_unfit: float) -> int:
        count = 0
        faults: Faults = {}
        with (task.out / name).open("w", encoding="utf-8") as file:
            for source, document in selection.documents(verdict):
                stored = json.loads(document.text) | {"origin": document.origin}
                file.write(json.dumps(stored, ensure_ascii=False) + "\n")
                by_source[source]["kept"] += 1
                count += 1
                if fault := unfit(Problem.of(stored), settings.rewards):
                    faults.setdefault(fault, []).append(document.origin)
        describe_faults(faults, count - sum(map(len, faults.values())), side, most_unfit)
        return count

    sizes = {"train_problems": write(Verdict.TRAIN, "train.jsonl", "training", MOST_DROPPED)}
    sizes["validation_problems"] = write(Verdict.VALIDATION, HELD_OUT, "held-out", 1)
    counts = add_counts([*by_source, sizes])
    log.info(
        f"{counts['train_problems']:,} problems, {counts['validation_problems']:,} held out"
        f"{describe_dropped(counts['dropped'])}"
    )
    read = add_counts(task.manifest(name)["counts"] for name in task.job.inputs if not name.startswith("benchmark"))
    return {"counts": counts, "source_counts": by_source, "further_columns": list(read.get("unused_keys", {}))}


def _parts(variant: Variant) -> list[Part]:
    train, named = _sources(variant)
    return [*source_parts(train + named), Part(variant.jobs("problems")[0].entry_name)]


STAGE = Stage(
    name="problems",
    title="Splitting problems",
    settings=ProblemsSettings,
    plan=plan,
    run=run,
    reads=SOURCE_STAGES,
    publishes=Result("problems", ("train.jsonl", "val.jsonl"), needs="needs data.problems in the config", parts=_parts),
    estimate=estimates.indexing,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
