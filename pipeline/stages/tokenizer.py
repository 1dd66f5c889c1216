"""Trains or fetches the tokenizer, or takes that of the model that training starts from."""

import logging
import sys
from pathlib import Path
from typing import Any

from pipeline.config.tokenizers import tokenizer_settings
from pipeline.data.sampling import corpus_of
from pipeline.machine import available_cpus
from pipeline.store.runner import Task, main
from pipeline.tokenization.base import build_tokenizer, load_tokenizer

log = logging.getLogger("pipeline.stages")


def run(task: Task) -> dict[str, Any]:
    job = task.job
    if "tokenizer" in job.settings:
        shards = [folder / "train.parquet" for folder in task.inputs("train")]
        corpus = corpus_of(shards, job.settings.get("data", {}).get("seed", 0), min(task.threads, available_cpus()))
        tokenizer = build_tokenizer(tokenizer_settings(job.settings["tokenizer"] | job.options), corpus)
    elif "start" in job.inputs:
        tokenizer = load_tokenizer(task.input("start") / "model")
    else:
        tokenizer = load_tokenizer(Path(job.paths["tokenizer_config.json"]).parent)
    tokenizer.save(task.out)
    log.info(f"{tokenizer.vocab_size:,} ids")
    return {"counts": {"vocab_size": tokenizer.vocab_size}}


if __name__ == "__main__":
    sys.exit(main(run))
