"""Hashes one shard of documents for deduplication."""

import sys
from typing import Any

from pipeline.config.base import Settings
from pipeline.stages.planning import estimates
from pipeline.stages.planning.sources import SOURCE_STAGES, text_shards
from pipeline.store.jobs import Job
from pipeline.workflow.declarations import Stage, Task
from pipeline.workflow.runner import main
from pipeline.workflow.variant import Variant


class FingerprintSettings(Settings):
    shard: tuple[int, int]
    near_duplicates: bool


def plan(variant: Variant) -> list[Job]:
    return [
        variant.add(
            "fingerprint",
            FingerprintSettings(shard=shard.place, near_duplicates=variant.config.data.clean.near_duplicates),
            slot=f"fingerprint {number}",
            inputs={"documents": shard.job.ref()},
        )
        for number, shard in enumerate(text_shards(variant))
    ]


def run(task: Task[FingerprintSettings]) -> dict[str, Any]:
    from pipeline.data.cleaning.fingerprints import Fingerprints
    from pipeline.data.documents import read_batches

    batches = read_batches(task.input("documents") / "documents.parquet", task.settings.shard)
    prints = Fingerprints.write(task.out, batches, minhash=task.settings.near_duplicates)
    return {"counts": {"documents": len(prints)}}


STAGE = Stage(
    name="fingerprint",
    title="Fingerprinting",
    settings=FingerprintSettings,
    plan=plan,
    run=run,
    reads=SOURCE_STAGES,
    estimate=estimates.streaming,
    intermediate=True,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
