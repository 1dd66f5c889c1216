"""Trains or reads the tokenizer, or takes that of the model that training starts from."""

import logging
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from pipeline.config.answers import AnswerSettings
from pipeline.config.base import Settings, Unkeyed
from pipeline.config.data import ChatSettings, DataSeedSettings
from pipeline.config.data_roles import CHATS
from pipeline.config.keys import split_values
from pipeline.config.tokenizer_base import TokenizerSettings
from pipeline.config.tokenizers import saved_tokenizer_settings
from pipeline.data.sources.listing import visible_files
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Result, Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.machine import available_cpus
from pipeline.stages.planning import estimates
from pipeline.stages.planning.continuing import continued, learned_tokenizer
from pipeline.stages.planning.json_schemas import answer_settings
from pipeline.stages.planning.models import start_files
from pipeline.stages.planning.roles import HOLDOUT_EDGES, role_inputs
from pipeline.stages.planning.sources import SOURCE_STAGES, numbered, required_files
from pipeline.store.jobs import Job

if TYPE_CHECKING:
    from pipeline.tokenization.base import Corpus

log = logging.getLogger("pipeline.stages")


class TokenizerJobSettings(Settings):
    tokenizer: Annotated[SerializeAsAny[TokenizerSettings], BeforeValidator(saved_tokenizer_settings)] | None = None
    """None means a saved tokenizer: that of the input `start`, or the one among the job's files."""
    data: DataSeedSettings = DataSeedSettings()
    learned_with: dict[str, Any] | None = None
    """With `continue_from`, the settings with which the saved tokenizer was trained."""
    most_ids: int | None = None
    """The largest vocabulary that `model.size: auto` allows."""
    chats: ChatSettings | None = None
    """These two are set if it learns from the chats, because the run has no text."""
    answers: AnswerSettings | None = None
    path: Unkeyed[str | None] = None
    """The path of a local tokenizer. The key has its files and the name `local` instead."""


def _saved_tokenizer(variant: Variant) -> dict[str, Any] | None:
    """The `inputs` or `files` of a tokenizer that comes with the start model or with the token files."""
    if adopted := variant.job("adopt"):
        return {"inputs": {"start": adopted.ref("model/")}}
    if variant.setup.start:
        files = start_files(variant).items()
        return {"files": {name: path for name, path in files if "token" in name or "template" in name}}
    if (tokens := variant.config.data.tokens) and variant.setup.tokenizer.kept_with_tokens:
        return {"files": required_files(tokens.home, "data.tokens", variant.setup.tokenizer.files)}
    return None


def plan(variant: Variant) -> list[Job]:
    config = variant.config
    tokenizer = config.tokenizer
    modules = [variant.setup.tokenizer.module]
    if stand_in := variant.setup.stand_in:
        variant.graph.notices.append("data.tokens: has no tokenizer, which generation and bits per byte would need")
        return [variant.add("tokenizer", TokenizerJobSettings(tokenizer=stand_in), modules=modules)]
    if saved := _saved_tokenizer(variant):
        return [variant.add("tokenizer", TokenizerJobSettings(), modules=modules, **saved)]
    if tokenizer.learns and (earlier := continued(variant, config.first_stage)):
        keys = split_values(tokenizer)[0]
        files = learned_tokenizer(variant, earlier, keys)
        return [variant.add("tokenizer", TokenizerJobSettings(learned_with=keys), files=files, modules=modules)]
    if tokenizer.learns:
        minutes = config.stages[config.first_stage].minutes if variant.setup.model.size == "auto" else None
        settings = TokenizerJobSettings(
            tokenizer=tokenizer,
            data=config.data.narrowed(DataSeedSettings),
            most_ids=tokenizer.most_ids(minutes) if minutes else None,
        )
        inputs = numbered("train", variant.jobs("clean"))
        if not config.data.text:
            inputs = role_inputs(variant, CHATS)
            own = {"chats": config.data.narrowed(ChatSettings), "answers": answer_settings(variant)}
            settings = settings.model_copy(update=own)
        return [variant.add("tokenizer", settings, inputs=inputs, modules=modules)]
    if tokenizer.location and (path := Path(os.path.expanduser(tokenizer.location))).exists():
        files = {name: file for name, file in visible_files(path).items() if path.is_file() or "token" in name}
        settings = TokenizerJobSettings(tokenizer=tokenizer.model_copy(update={"name": "local"}), path=str(path))
        return [variant.add("tokenizer", settings, files=files, modules=modules)]
    stage = "fetch_tokenizer" if tokenizer.location else "tokenizer"
    return [variant.add(stage, TokenizerJobSettings(tokenizer=tokenizer), slot="tokenizer", modules=modules)]


def _corpus(task: Task[TokenizerJobSettings]) -> "Corpus":
    from pipeline.data.sampling import corpus_of, corpus_of_chats

    settings = task.settings
    threads = min(task.threads, available_cpus())
    if not (settings.chats and settings.answers):
        return corpus_of(task.input_files("train", "train.parquet"), settings.data.seed, threads)

    from pipeline.data.answers.detection import find_format
    from pipeline.data.chats.jobs import read_selection
    from pipeline.data.cleaning.verdicts import Verdict

    selection = read_selection(task, settings.chats)
    documents = (document for _, document in selection.documents(Verdict.TRAIN))
    answers = find_format(documents, settings.answers, include_reasoning=settings.chats.include_reasoning)
    return corpus_of_chats(partial(selection.chats, Verdict.TRAIN), answers, settings.data.seed, threads)


def run(task: Task[TokenizerJobSettings]) -> dict[str, Any]:
    from pipeline.tokenization.base import build_tokenizer, load_tokenizer

    settings = task.settings
    if settings.tokenizer:
        located = settings.tokenizer.model_copy(update={"name": settings.path} if settings.path else {})
        tokenizer = build_tokenizer(located, replace(_corpus(task), most_ids=settings.most_ids))
    elif "start" in task.job.inputs:
        tokenizer = load_tokenizer(task.model("start"))
    else:
        tokenizer = load_tokenizer(task.files["tokenizer_config.json"].parent)
    tokenizer.save(task.out)
    log.info(f"a vocabulary of {tokenizer.vocab_size:,}")
    return {"counts": {"vocab_size": tokenizer.vocab_size}}


STAGE = Stage(
    name="tokenizer",
    title="Tokenizer",
    settings=TokenizerJobSettings,
    plan=plan,
    run=run,
    reads=("clean", "adopt", *SOURCE_STAGES, "holdout"),
    side_edges=HOLDOUT_EDGES,
    publishes=Result("tokenizer", lambda setup: ("./", *setup.tokenizer.files)),
    threads=None,
    estimate=estimates.streaming,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
