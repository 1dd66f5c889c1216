"""Finds the preference pairs that DPO will hold out, so that fine-tuning can leave their prompts out."""

import sys
from typing import Any

from pipeline.config.base import Settings
from pipeline.config.data import ChatSettings
from pipeline.stages.planning import estimates
from pipeline.stages.planning.sources import SOURCE_STAGES, benchmark_inputs, pair_sources, source_inputs
from pipeline.store.jobs import Job
from pipeline.workflow.declarations import Stage, Task
from pipeline.workflow.runner import main
from pipeline.workflow.variant import Variant


class HeldOutPairsSettings(Settings):
    data: ChatSettings


def plan(variant: Variant) -> list[Job]:
    data = variant.config.data
    if not (data.preferences and data.chats):
        return []
    inputs = source_inputs("train", pair_sources(variant)) | benchmark_inputs(variant, "chat_clean")
    return [variant.add("held_out_pairs", HeldOutPairsSettings(data=data.narrowed(ChatSettings)), inputs=inputs)]


def run(task: Task[HeldOutPairsSettings]) -> dict[str, Any]:
    from pipeline.data.chats.jobs import read_selection, write_held_out

    write_held_out(read_selection(task, task.settings.data), task.out)
    return {}


STAGE = Stage(
    name="held_out_pairs",
    title="Holding out pairs",
    settings=HeldOutPairsSettings,
    plan=plan,
    run=run,
    reads=SOURCE_STAGES,
    estimate=estimates.indexing,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
