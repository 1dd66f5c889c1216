"""Writes one shard's training documents, without those that were dropped or held out."""

import logging
import sys
from typing import Any

import numpy as np

from pipeline.config.data import CleanSettings
from pipeline.data.cleaning.contamination import Contamination, benchmark_texts, training_documents
from pipeline.data.cleaning.verdicts import Verdict, dropped
from pipeline.data.documents import read_documents, write_documents
from pipeline.store.runner import Task, main

log = logging.getLogger("pipeline.stages")


def run(task: Task) -> dict[str, Any]:
    job = task.job
    contamination = Contamination(
        [document.text for document in read_documents(task.input("validation") / "val.parquet")],
        benchmark_texts(folder / "documents.parquet" for folder in task.inputs("benchmark")),
        CleanSettings(**job.settings["data"]["clean"]),
    )
    verdicts = np.load(task.input("verdicts") / job.inputs["verdicts"].part)
    documents = training_documents(
        task.input("documents") / "documents.parquet", job.settings["shard"], verdicts, contamination
    )
    count, size = write_documents(task.out / "train.parquet", documents)
    reasons = "".join(f", dropped {number:,} {reason}" for reason, number in dropped(verdicts).items())
    log.info(f"{job.options['label']}: {count:,} training documents{reasons}")
    kept = count + int((verdicts == Verdict.VALIDATION).sum())
    return {"counts": {"kept": kept, "dropped": dropped(verdicts), "train_documents": count, "train_bytes": size}}


if __name__ == "__main__":
    sys.exit(main(run))
