"""Splits every data role, and keeps each held-out or benchmark prompt out of the training records of all roles."""

import json
import sys
from pathlib import Path
from typing import Any

from pipeline.config.base import Settings
from pipeline.config.data import ChatSettings
from pipeline.config.data_roles import CHAT_BENCHMARKS, TEXT_BENCHMARKS, TRAINED_CHAT_ROLES
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.errors import UserError
from pipeline.stages.planning import estimates
from pipeline.stages.planning.roles import role_sources
from pipeline.stages.planning.sources import SOURCE_STAGES, plan_sources, source_inputs
from pipeline.stages.planning.tasks import task_sources
from pipeline.store.jobs import Job


class HoldoutSettings(Settings):
    data: ChatSettings
    roles: tuple[str, ...]


def plan(variant: Variant) -> list[Job]:
    data = variant.config.data
    roles = [role for role in TRAINED_CHAT_ROLES if getattr(data, role.name)]
    if not roles:
        return []
    inputs = source_inputs("tasks", task_sources(variant))
    inputs |= source_inputs(
        "benchmark", plan_sources(variant, TEXT_BENCHMARKS) + plan_sources(variant, CHAT_BENCHMARKS)
    )
    for role in roles:
        train, named = role_sources(variant, role)
        inputs |= source_inputs(f"train/{role.name}", train) | source_inputs(f"validation/{role.name}", named)
    settings = HoldoutSettings(data=data.narrowed(ChatSettings), roles=tuple(role.name for role in roles))
    return [variant.add("holdout", settings, inputs=inputs)]


def run(task: Task[HoldoutSettings]) -> dict[str, Any]:
    import numpy as np

    from pipeline.data.chats.selection import Selection
    from pipeline.data.cleaning.contamination import benchmark_texts
    from pipeline.data.cleaning.prompts import benchmark_hashes, held_out_hashes
    from pipeline.data.cleaning.verdicts import Verdict
    from pipeline.data.documents import read_documents

    def files(edge: str) -> list[Path]:
        return task.input_files(edge, "documents.parquet")

    data = task.settings.data
    items = (json.loads(document.text) for path in files("tasks") for document in read_documents(path))
    benchmark_prompts = benchmark_hashes(items, benchmark_texts(files("benchmark")))
    selections = {}
    for role in task.settings.roles:
        named = files(f"validation/{role}")
        selection = Selection.deduplicated(files(f"train/{role}"), named, data.chat_clean, task.work / role)
        # Before the split, since the validation records choose the weights.
        selection.drop_prompts(benchmark_prompts, Verdict.BENCHMARK_PROMPT, stock_too=True)
        if not named:
            selection.split_off_validation(data)
        selections[role] = selection

    held_out = np.concatenate([held_out_hashes(one.chats(Verdict.VALIDATION)) for one in selections.values()])
    for role, selection in selections.items():
        selection.drop_prompts(held_out, Verdict.PROMPT_HELD_OUT)
        left_out = selection.count(Verdict.BENCHMARK_PROMPT) + selection.count(Verdict.PROMPT_HELD_OUT)
        if left_out and not selection.count(Verdict.TRAIN):
            raise UserError(
                f"data.{role}: nothing is left to train on, since {left_out:,} records ask what a validation or "
                "benchmark file asks. Train on other prompts than those that are scored."
            )
        selection.save(task.out / role)
    return {}


STAGE = Stage(
    name="holdout",
    title="Holding out prompts",
    settings=HoldoutSettings,
    plan=plan,
    run=run,
    reads=SOURCE_STAGES,
    estimate=estimates.indexing,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
