"""Finds duplicates across all shards, and writes the validation documents."""

import logging
import sys
from typing import Any

from pipeline.config.data import DataSettings
from pipeline.data.cleaning.fingerprints import Fingerprints
from pipeline.data.cleaning.splitting import split
from pipeline.store.runner import Task, main

log = logging.getLogger("pipeline.stages")


def run(task: Task) -> dict[str, Any]:
    documents = [folder / "documents.parquet" for folder in task.inputs("documents")]
    counts = split(
        list(zip(documents, task.job.settings["shards"], strict=True)),
        [Fingerprints(folder) for folder in task.inputs("fingerprints")],
        [folder / "documents.parquet" for folder in task.inputs("validation")]
        + [folder / "val.parquet" for folder in task.inputs("ranked on")],
        DataSettings(**task.job.settings["data"]),
        task.out,
        task.work,
    )
    log.info(f"{counts['validation_documents']:,} validation documents ({counts['validation_bytes'] / 1e6:.3g} MB)")
    return {"counts": counts}


if __name__ == "__main__":
    sys.exit(main(run))
