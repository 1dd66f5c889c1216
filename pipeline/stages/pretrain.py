"""Pretrains on the token files, or goes on from the last checkpoint."""

import sys
from typing import Any

from pipeline.config.training import PretrainSettings
from pipeline.data.batches import TokenWindows
from pipeline.data.token_files import TokenStream
from pipeline.stages.training_job import init_model, stage_settings
from pipeline.store.runner import Task, main
from pipeline.tokenization.base import load_tokenizer
from pipeline.training.assembly import Assignment
from pipeline.training.run import train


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
    assignment = Assignment(
        stage=job.stage,
        settings=settings,
        shape=job.settings["model"],
        start=init_model(job),
        tokenizer=tokenizer,
        train=TokenWindows(streams, weights, settings.seq_len, job.settings["data"]["seed"], separator),
        validation=TokenWindows([validation], [1.0], settings.seq_len, separator=separator),
        seed=job.settings["seed"],
        free_batch=job.settings["pretrain"]["global_batch"] == "auto",
    )
    return train(assignment, job.options["device"], task.threads, task.out, task.work)


if __name__ == "__main__":
    sys.exit(main(run))
