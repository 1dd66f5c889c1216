"""Turns one shard of documents into a token file, or checks a token file that the user brought."""

import logging
import sys
from pathlib import Path
from typing import Any, Literal

from pipeline.config.base import Settings
from pipeline.config.setup import Setup
from pipeline.engine.jobs.job_output import counted
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Result, Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.errors import UserError
from pipeline.machine import available_cpus
from pipeline.stages.planning import estimates
from pipeline.stages.planning.models import TOKENIZER_STAGES, tokenizer_job
from pipeline.stages.planning.sources import shard_name, text_shards, token_files
from pipeline.store.atomic import read_json_or_empty
from pipeline.store.jobs import Job, Ref
from pipeline.store.publishing import Part

log = logging.getLogger("pipeline.stages")


class TokensSettings(Settings):
    side: Literal["train", "val"]
    count: int | None = None
    """The number of tokens in a file of the user's, if the `config.json` beside it gives one."""


def _sources(variant: Variant) -> list[tuple[dict[str, Ref], dict[str, Path]]]:
    """The inputs and the files of each job."""
    if split := variant.job("split"):
        documents = [*(job.ref("train.") for job in variant.jobs("clean")), split.ref("val.")]
        return [({"documents": ref}, {}) for ref in documents]
    return [({}, {path.name: path}) for path in token_files(variant)]


def _stated_count(variant: Variant, side: str) -> int | None:
    """The number of tokens that the `config.json` in another tool's folder gives for this side."""
    tokens = variant.config.data.tokens
    if not tokens or variant.setup.tokenizer.has_text or (side == "train" and len(token_files(variant)) > 2):
        return None
    count = read_json_or_empty(tokens.home / "config.json").get(f"{side}_tokens")
    if count is not None and not (isinstance(count, int) and count > 1):
        raise UserError(f"{tokens.home / 'config.json'}: {side}_tokens: expected a count above 1, found {count!r}")
    return count


def plan(variant: Variant) -> list[Job]:
    """A job for each shard of training text, and last that of the validation text."""
    if "pretrain" not in variant.config.stages:
        return []
    sources = _sources(variant)
    jobs = []
    for number, (inputs, files) in enumerate(sources):
        is_last = number == len(sources) - 1
        side: Literal["train", "val"] = "val" if is_last else "train"
        job = variant.add(
            "tokens",
            TokensSettings(side=side, count=_stated_count(variant, side)),
            slot="tokens of validation" if is_last else f"tokens {number}",
            inputs=inputs | {"tokenizer": tokenizer_job(variant).ref()},
            files=files,
            modules=[variant.setup.tokenizer.module],
        )
        jobs.append(job)
    return jobs


def run(task: Task[TokensSettings]) -> dict[str, Any]:
    from pipeline.data.token_files import adopt_tokens, write_tokens
    from pipeline.tokenization.base import load_tokenizer

    tokenizer = load_tokenizer(task.input("tokenizer"))
    target = task.out / "tokens.bin"
    if task.files:
        (path,) = task.files.values()
        counts = adopt_tokens(path, tokenizer, target, task.settings.count)
    else:
        documents = task.input("documents") / f"{task.settings.side}.parquet"
        counts = write_tokens(documents, tokenizer, target, min(task.threads, available_cpus()))
    log.info(
        f"{counts['tokens']:,} {'validation' if task.settings.side == 'val' else 'training'} tokens",
        extra=counted({"tokens": counts["tokens"]}),
    )
    record = {"counts": counts, "dtype": tokenizer.dtype.base.name, "vocab_size": tokenizer.vocab_size}
    if facts := tokenizer.token_file_metadata():
        record["folder_config"] = facts | {
            f"{task.settings.side}_{name}": counts[name] for name in ("tokens", "bytes") if name in counts
        }
    return record


def _files(setup: Setup) -> list[str]:
    _, val_stem, suffix = setup.tokenizer.token_files
    beside = ("config.json", *setup.tokenizer.files) if setup.tokenizer.kept_with_tokens else ()
    return [val_stem + suffix, *beside]


def _parts(variant: Variant) -> list[Part]:
    kind = variant.setup.tokenizer
    stem, val_stem, suffix = kind.token_files
    *train, validation = variant.jobs("tokens")
    labels = {number: shard.source.label for number, shard in enumerate(text_shards(variant))}
    parts = [Part(tokenizer_job(variant).entry_name)] if kind.kept_with_tokens else []
    for number, job in enumerate(train):
        name = shard_name(stem, number, len(train), suffix)
        parts.append(Part(job.entry_name, {"tokens.bin": name}, labels.get(number)))
    return [*parts, Part(validation.entry_name, {"tokens.bin": val_stem + suffix})]


STAGE = Stage(
    name="tokens",
    title="Tokenising",
    settings=TokensSettings,
    plan=plan,
    run=run,
    reads=("clean", "split", *TOKENIZER_STAGES),
    publishes=Result(
        "tokens",
        _files,
        further_files=r"train\w*(-\d+)?\.(bin|dat)",
        needs="needs pretraining in the config",
        parts=_parts,
    ),
    threads=4,
    estimate=estimates.streaming,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
