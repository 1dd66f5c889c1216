"""Hashes one shard of documents for deduplication."""

import sys
from typing import Any

from pipeline.data.cleaning.fingerprints import Fingerprints
from pipeline.data.documents import read_batches
from pipeline.store.runner import Task, main


def run(task: Task) -> dict[str, Any]:
    batches = read_batches(task.input("documents") / "documents.parquet", task.job.settings["shard"])
    prints = Fingerprints.write(task.out, batches, minhash=task.job.settings["near_duplicates"])
    return {"counts": {"documents": len(prints)}}


if __name__ == "__main__":
    sys.exit(main(run))
