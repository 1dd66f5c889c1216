"""Hashes one shard of documents for deduplication."""

import importlib.metadata
import sys
from typing import Any

from pipeline.config.base import Settings
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning import estimates
from pipeline.stages.planning.sources import SOURCE_STAGES, text_shards
from pipeline.store.jobs import Job


class FingerprintSettings(Settings):
    shard: tuple[int, int]
    near_duplicates: bool
    rensa_version: str = "0.5.0"
    """MinHash signatures can be compared only if one version of rensa made them."""


def plan(variant: Variant) -> list[Job]:
    near_duplicates = variant.config.data.clean.near_duplicates
    hashing = {"rensa_version": importlib.metadata.version("rensa")} if near_duplicates else {}
    return [
        variant.add(
            "fingerprint",
            FingerprintSettings(shard=shard.place, near_duplicates=near_duplicates, **hashing),
            slot=f"fingerprint {number}",
            inputs={"documents": shard.job.ref()},
        )
        for number, shard in enumerate(text_shards(variant))
    ]


def run(task: Task[FingerprintSettings]) -> dict[str, Any]:
    from pipeline.data.cleaning.fingerprints import Fingerprints
    from pipeline.data.documents import read_batches

    batches = read_batches(task.input("documents") / "documents.parquet", task.settings.shard)
    fingerprints = Fingerprints.write(task.out, batches, minhash=task.settings.near_duplicates)
    return {"counts": {"documents": len(fingerprints)}}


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
