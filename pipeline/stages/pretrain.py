"""Pretrains on the token files, or goes on from the last checkpoint."""

import sys
from typing import Any

from pipeline.config.training import PretrainSettings
from pipeline.data.batches import TokenWindows
from pipeline.data.token_files import TokenStream
from pipeline.stages.training_job import main, stage_settings, train_job
from pipeline.store.runner import Task
from pipeline.tokenization.base import load_tokenizer


def run(task: Task) -> dict[str, Any]:
    job = task.job
    settings, tokenizer = stage_settings(job, PretrainSettings), load_tokenizer(task.input("tokenizer"))
    shards = (folder / "tokens.bin" for folder in task.inputs("train"))
    streams = [
        TokenStream([next(shards) for _ in range(source["shards"])], tokenizer) for source in job.settings["sources"]
    ]
    weights = [source["weight"] for source in job.settings["sources"]]
    separator = tokenizer.end_of_text if settings.mask_documents else None
    validation = TokenStream([task.input("validation") / "tokens.bin"], tokenizer)
    return train_job(
        task,
        settings,
        TokenWindows(streams, weights, settings.seq_len, job.settings["data"]["seed"], separator),
        TokenWindows([validation], [1.0], settings.seq_len, separator=separator),
        tokenizer=tokenizer,
    )


if __name__ == "__main__":
    sys.exit(main(run))
