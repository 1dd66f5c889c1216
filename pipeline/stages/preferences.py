"""Cleans, splits and renders the preference pairs."""

import logging
import sys
from typing import Any

from pipeline.config.data import DataSettings
from pipeline.data.chats.pairs import spool_pairs, write_pairs
from pipeline.data.chats.preparing import choose_length
from pipeline.data.cleaning.verdicts import Verdict, dropped
from pipeline.stages.chat_job import read_selection, row_limits
from pipeline.store.atomic import write_json
from pipeline.store.manifests import add_counts
from pipeline.store.runner import Task, main
from pipeline.tokenization.base import load_tokenizer

log = logging.getLogger("pipeline.stages")


def run(task: Task) -> dict[str, Any]:
    data, tokenizer = DataSettings(**task.job.settings["data"]), load_tokenizer(task.input("tokenizer"))
    selection = read_selection(task, data)
    by_source: list[Any] = [{"dropped": dropped(own)} for own in selection.verdicts]
    train, held_out = (
        spool_pairs(
            task.work / verdict.name, selection.chats(verdict), tokenizer, by_source, reasons=data.include_reasoning
        )
        for verdict in (Verdict.TRAIN, Verdict.VALIDATION)
    )
    seq_len = choose_length(train, task.job.settings["dpo"]["seq_len"], row_limits(task)["max_seq_len"], "dpo")
    kept = [
        write_pairs(spool, seq_len, task.out / side, by_source) for side, spool in (("train", train), ("val", held_out))
    ]
    write_json(task.out / "style.json", {"include_reasoning": data.include_reasoning})
    counts: dict[str, Any] = add_counts(by_source) | {
        "train_pairs": kept[0],
        "validation_pairs": kept[1],
        "seq_len": seq_len,
    }
    reasons = "".join(f", dropped {count:,} {reason}" for reason, count in counts["dropped"].items())
    log.info(f"{kept[0]:,} pairs of at most {seq_len} tokens, {kept[1]:,} held out{reasons}")
    return {"counts": counts, "source_counts": by_source}


if __name__ == "__main__":
    sys.exit(main(run))
