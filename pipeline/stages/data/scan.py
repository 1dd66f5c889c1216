"""Searches one shard of the pretraining text for held-out and benchmark examples, and tells `clean` what to cut.

`clean` doesn't take this stage's job as an input, or every edit to the chats would change the key of pretraining. Its
key holds the file of cuts, which exists only if something was found. `Variant.add` explains how that is planned.
"""

import json
import logging
import sys
from typing import Any

from pipeline.config.base import Settings, Unkeyed
from pipeline.engine.jobs.job_output import counted
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning import estimates
from pipeline.stages.planning.roles import CUTS_FILE, EXAMPLES_FILE
from pipeline.stages.planning.sources import SOURCE_STAGES, text_shards
from pipeline.store.atomic import write_json
from pipeline.store.jobs import Job

log = logging.getLogger("pipeline.stages")


class ScanSettings(Settings):
    shard: tuple[int, int]
    label: Unkeyed[str]


def plan(variant: Variant) -> list[Job]:
    holdout = variant.job("holdout")
    if holdout is None or "pretrain" not in variant.config.stages:
        return []
    return [
        variant.add(
            "scan",
            ScanSettings(shard=shard.place, label=shard.source.label),
            slot=f"scan {number}",
            inputs={"documents": shard.job.ref(), "examples": holdout.ref(EXAMPLES_FILE)},
        )
        for number, shard in enumerate(text_shards(variant))
    ]


def run(task: Task[ScanSettings]) -> dict[str, Any]:
    from pipeline.data.cleaning.cuts import find_cuts
    from pipeline.data.cleaning.passages import PassageFinder
    from pipeline.data.cleaning.prompts import Example

    with (task.input("examples") / EXAMPLES_FILE).open(encoding="utf-8") as lines:
        finder = PassageFinder(Example(*json.loads(line)) for line in lines)
    cuts = find_cuts(task.input("documents") / "documents.parquet", task.settings.shard, finder)
    if cuts:
        write_json(task.out / CUTS_FILE, list(cuts.items()))
    log.info(
        f"{task.settings.label}: {len(cuts):,} documents contain held-out or benchmark examples",
        extra=counted({"documents with held-out examples": len(cuts)}),
    )
    return {"counts": {"documents_with_examples": len(cuts)}}


STAGE = Stage(
    name="scan",
    title="Searching the text for held-out examples",
    settings=ScanSettings,
    plan=plan,
    run=run,
    reads=(*SOURCE_STAGES, "holdout"),
    estimate=estimates.streaming,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
