"""Writes the problems of reinforcement learning, and checks that the rewards can judge them."""

import json
import logging
import sys
from functools import partial
from typing import Any

from pipeline.config.base import Settings, Unkeyed
from pipeline.config.data import ChatSettings
from pipeline.config.data_roles import PROBLEMS
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Result, Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning import estimates
from pipeline.stages.planning.roles import HOLDOUT_EDGES, role_inputs, role_parts
from pipeline.stages.planning.sources import SOURCE_STAGES
from pipeline.store.jobs import Job
from pipeline.store.manifests import add_counts, describe_dropped

log = logging.getLogger("pipeline.stages")


class ProblemsSettings(Settings):
    data: ChatSettings
    rewards: Unkeyed[tuple[str, ...]]
    """Used only to refuse, before any training, problems that these rewards cannot score. No output depends on it."""


def plan(variant: Variant) -> list[Job]:
    config = variant.config
    if not config.data.problems:
        return []
    inputs = role_inputs(variant, PROBLEMS)
    settings = ProblemsSettings(data=config.data.narrowed(ChatSettings), rewards=tuple(config.rl.reward))
    return [variant.add("problems", settings, inputs=inputs)]


def run(task: Task[ProblemsSettings]) -> dict[str, Any]:
    from pipeline.data.chats.jobs import HELD_OUT, read_selection
    from pipeline.data.cleaning.verdicts import Verdict, dropped
    from pipeline.rl.problems import MOST_DROPPED, Faults, Problem, describe_faults
    from pipeline.rl.rewards import unfit

    settings = task.settings
    selection = read_selection(task, settings.data)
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
    sources = (name for name in task.job.inputs if name.startswith(("train/", "validation/")))
    read = add_counts(task.manifest(name)["counts"] for name in sources)
    return {"counts": counts, "source_counts": by_source, "further_columns": list(read.get("unused_keys", {}))}


STAGE = Stage(
    name="problems",
    title="Splitting problems",
    settings=ProblemsSettings,
    plan=plan,
    run=run,
    reads=(*SOURCE_STAGES, "holdout"),
    side_edges=HOLDOUT_EDGES,
    publishes=Result(
        "problems",
        ("train.jsonl", "val.jsonl"),
        needs="needs data.problems in the config",
        parts=partial(role_parts, PROBLEMS),
    ),
    estimate=estimates.indexing,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
