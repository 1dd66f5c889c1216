"""Cleans, splits, renders and packs the chats."""

import json
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.config.data import DataSettings
from pipeline.data.chats.packing import Spool
from pipeline.data.chats.preparing import account, choose_length, prepare
from pipeline.data.chats.pretokenised import read_chat_tokens
from pipeline.data.cleaning.verdicts import Verdict, dropped
from pipeline.stages.chat_job import read_selection, row_limits
from pipeline.store.atomic import write_json
from pipeline.store.manifests import add_counts
from pipeline.store.runner import Task, main
from pipeline.tokenization.base import Tokenizer, load_tokenizer
from pipeline.tokenization.chat import Rendered, render

log = logging.getLogger("pipeline.stages")


def _from_tokens(task: Task, tokenizer: Tokenizer) -> tuple[Spool, Spool, list[dict[str, Any]]]:
    train, held_out = (
        Spool(
            task.work / name, ((0, chat) for chat in read_chat_tokens(Path(task.job.paths[name]), tokenizer.vocab_size))
        )
        for name in ("train.pt", "val.pt")
    )
    (task.out / "val.jsonl").touch()
    return train, held_out, [{"read": len(train.lengths) + len(held_out.lengths)}]


def _from_text(task: Task, tokenizer: Tokenizer, data: DataSettings) -> tuple[Spool, Spool, list[dict[str, Any]]]:
    selection = read_selection(task, data)

    def rendered(verdict: Verdict) -> Iterator[tuple[int, Rendered]]:
        for source, chat in selection.chats(verdict):
            yield source, render(tokenizer, chat, include_reasoning=data.include_reasoning)

    with (task.out / "val.jsonl").open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(chat) + "\n" for _, chat in selection.chats(Verdict.VALIDATION))
    cleaned = [{"dropped": dropped(own)} for own in selection.verdicts] + [{"dropped": {}} for _ in selection.named]
    train = Spool(task.work / "train", rendered(Verdict.TRAIN))
    return train, Spool(task.work / "val", rendered(Verdict.VALIDATION)), cleaned


def run(task: Task) -> dict[str, Any]:
    settings = task.job.settings
    data, tokenizer = DataSettings(**settings["data"]), load_tokenizer(task.input("tokenizer"))
    model = row_limits(task)
    train, held_out, cleaned = _from_tokens(task, tokenizer) if task.job.paths else _from_text(task, tokenizer, data)
    seq_len = choose_length(train, settings["sft"]["seq_len"], model["max_seq_len"])
    packed = prepare(
        train, held_out, settings["weights"] or [1.0], seq_len, task.out, seed=data.seed, pack=model["can_pack"]
    )
    write_json(task.out / "style.json", {"include_reasoning": data.include_reasoning})
    by_source = [
        add_counts([own, account(train, seq_len, source), account(held_out, seq_len, source)])
        for source, own in enumerate(cleaned)
    ]
    counts = add_counts([*by_source, packed])
    reasons = "".join(f", dropped {count:,} {reason}" for reason, count in counts["dropped"].items())
    log.info(
        f"{counts['train_chats']:,} chats in {counts['rows']:,} rows of {seq_len} tokens, "
        f"{counts['validation_chats']:,} held out, {counts['cut']:,} cut at a turn{reasons}"
    )
    return {"counts": counts} | ({} if task.job.paths else {"source_counts": by_source})


if __name__ == "__main__":
    sys.exit(main(run))
