"""Turns one shard of documents into a token file, or checks a token file that the user brought."""

import logging
import sys
from pathlib import Path
from typing import Any

from pipeline.data.token_files import adopt_tokens, write_tokens
from pipeline.machine import available_cpus
from pipeline.store.runner import Task, main
from pipeline.tokenization.base import load_tokenizer

log = logging.getLogger("pipeline.stages")


def run(task: Task) -> dict[str, Any]:
    tokenizer, target = load_tokenizer(task.input("tokenizer")), task.out / "tokens.bin"
    if task.job.paths:
        (path,) = task.job.paths.values()
        counts = adopt_tokens(Path(path), tokenizer, target)
    else:
        documents = task.input("documents") / f"{task.job.inputs['documents'].part}parquet"
        counts = write_tokens(documents, tokenizer, target, min(task.threads, available_cpus()))
    log.info(f"{counts['tokens']:,} tokens")
    record = {"counts": counts, "dtype": tokenizer.dtype.base.name, "vocab_size": tokenizer.vocab_size}
    if facts := tokenizer.file_facts():
        side = task.job.settings["side"]
        record["folder_config"] = facts | {f"{side}_{name}": count for name, count in counts.items()}
    return record


if __name__ == "__main__":
    sys.exit(main(run))
