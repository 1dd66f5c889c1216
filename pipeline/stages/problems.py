"""Cleans and splits the problems of reinforcement learning."""

import json
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pipeline.config.base import Settings
from pipeline.config.data import ChatSettings
from pipeline.errors import UserError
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

if TYPE_CHECKING:
    from pipeline.data.documents import Document

log = logging.getLogger("pipeline.stages")


class ProblemsSettings(Settings):
    data: ChatSettings
    needs_answers: bool
    needs_numbers: bool
    reads_columns: bool
    """A reward of the user's own may use any column."""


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
    settings = ProblemsSettings(
        data=config.data.narrowed(ChatSettings),
        needs_answers=not {"exact", "number"}.isdisjoint(config.rl.reward),
        needs_numbers="number" in config.rl.reward,
        reads_columns=bool(config.rl.own_rewards),
    )
    return [variant.add("problems", settings, inputs=inputs)]


def _usable(
    documents: Iterator[tuple[int, "Document"]], settings: ProblemsSettings, counts: list[dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    from pipeline.data.chats.rendering import count_one
    from pipeline.problems.attempts import MOST_DROPPED
    from pipeline.problems.rewards import final_number
    from pipeline.problems.sets import Problem

    total = 0
    faults: dict[str, list[str]] = {}
    for total, (source, document) in enumerate(documents, 1):  # noqa: B007
        stored = json.loads(document.text) | {"origin": document.origin}
        problem = Problem.of(stored)
        if not problem.prompt.strip():
            fault = "without a prompt"
        elif settings.needs_answers and problem.expected is None:
            fault = "without an answer"
        elif settings.needs_numbers and final_number(problem.expected or "") is None:
            fault = "without a number in the answer"
        else:
            counts[source]["kept"] += 1
            yield stored
            continue
        count_one(counts[source], "dropped", fault)
        faults.setdefault(fault, []).append(document.origin)
    for fault, origins in faults.items():
        message = f"{origins[0]}: {len(origins):,} of {total:,} problems are {fault}, starting with this one"
        if len(origins) > MOST_DROPPED * total:
            raise UserError(f"{message}. Name the columns, as in columns: {{answer: label}}, or set another rl.reward.")
        log.warning(f"Warning: {message}. They are dropped.")


def run(task: Task[ProblemsSettings]) -> dict[str, Any]:
    from pipeline.data.chats.jobs import HELD_OUT, read_selection
    from pipeline.data.cleaning.verdicts import Verdict, dropped
    from pipeline.problems.sets import write_problems

    settings = task.settings
    selection = read_selection(task, settings.data)
    if selection.named:
        selection.leave_out(selection.chats(Verdict.VALIDATION), settings.data.seed)
    by_source = [{"kept": 0, "dropped": dropped(own)} for own in selection.verdicts]
    by_source += [{"kept": 0, "dropped": {}} for _ in selection.named]
    sizes = {
        f"{verdict.name.lower()}_problems": write_problems(
            task.out / name, _usable(selection.documents(verdict), settings, by_source)
        )
        for verdict, name in ((Verdict.TRAIN, "train.jsonl"), (Verdict.VALIDATION, HELD_OUT))
    }
    if not all(sizes.values()):
        raise UserError("data.problems: needs a prompt to train on, and another to hold out. Add problems.")
    read = add_counts(task.manifest(name)["counts"] for name in task.job.inputs if not name.startswith("benchmark"))
    if not settings.reads_columns and (unused := read.get("unused_keys")):
        log.warning(
            f"Warning: only a reward of your own would use the problems' {', '.join(list(unused)[:8])}. "
            "To show a column to the model, give the source columns: {context: NAME}"
        )
    counts = add_counts([*by_source, sizes])
    log.info(
        f"{counts['train_problems']:,} problems, {counts['validation_problems']:,} held out"
        f"{describe_dropped(counts['dropped'])}"
    )
    return {"counts": counts, "source_counts": by_source}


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
