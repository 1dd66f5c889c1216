"""Applies the chat template to the chats, tokenises them and packs them into rows."""

import logging
import sys
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from pipeline.config.answers import ANSWERS_FILE, AnswerFormat, AnswerSettings
from pipeline.config.data import ChatSettings
from pipeline.config.data_roles import CHATS
from pipeline.config.jobs import ChatJobSettings, RowLengthSettings
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Result, Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning import estimates
from pipeline.stages.planning.json_schemas import answer_settings
from pipeline.stages.planning.models import TOKENIZER_STAGES, rendering
from pipeline.stages.planning.roles import HOLDOUT_EDGES, role_inputs, role_parts, role_sources
from pipeline.stages.planning.sources import SOURCE_STAGES, required_files
from pipeline.store.atomic import write_json
from pipeline.store.entries import Entry
from pipeline.store.jobs import STORE, Job, Ref
from pipeline.store.manifests import add_counts, describe_dropped

if TYPE_CHECKING:
    from pipeline.data.chats.selection import Selection
    from pipeline.tokenization.base import Tokenizer

log = logging.getLogger("pipeline.stages")

ANSWER_PARTS = ("answer", "reasoning")
LEAST_PREDICTION_TOKENS = 64


class ChatsSettings(ChatJobSettings):
    sft: RowLengthSettings
    weights: tuple[float, ...]
    answers: AnswerSettings = AnswerSettings()
    columns: list[dict[str, list[str]]] = []
    """As in `AnswerFormat`."""


def _verdict_digests(holdout: Ref) -> dict[str, str]:
    """They are empty if that job of the holdout stage has not run."""
    entry = Entry.of(STORE, holdout)
    outputs = entry.outputs() if entry.manifest_file.exists() else {}
    return {name: digest for name, digest in outputs.items() if name.startswith(holdout.part)}


def _keeps_other_verdicts(job: Job, holdout: Ref | None) -> bool:
    """Whether `keep` holds on to chats that were chosen when other prompts were held out."""
    stored = Entry.of(STORE, job).job() if job.kept else None
    if not (holdout and stored and "holdout" in stored.inputs):
        return False
    now = _verdict_digests(holdout)
    before = _verdict_digests(stored.inputs["holdout"])
    return bool(now and before) and now != before


def plan(variant: Variant) -> list[Job]:
    data = variant.config.data
    if not data.has_chats:
        return []
    train = role_sources(variant, CHATS)
    limits, inputs = rendering(variant)
    inputs |= role_inputs(variant, CHATS)
    rules = data.narrowed(ChatSettings)
    if data.chat_validation:  # Nothing is split off, so the settings of the split stay out of the key.
        rules = ChatSettings(seed=data.seed, include_reasoning=data.include_reasoning, chat_clean=data.chat_clean)
    settings = ChatsSettings(
        data=rules,
        model=limits,
        sft=RowLengthSettings(seq_len=variant.config.sft.seq_len),
        weights=tuple(source.weight for source in train),
        answers=answer_settings(variant),
        columns=[
            {part: list(names) for part, names in source.mapped.items() if part not in ANSWER_PARTS}
            for source in data.chats
            if source.mapped
        ],
    )
    files = required_files(data.chat_tokens, "data.chat_tokens", ("train.pt", "val.pt")) if data.chat_tokens else {}
    job = variant.add("chats", settings, inputs=inputs, files=files, modules=[variant.setup.tokenizer.module])
    if _keeps_other_verdicts(job, inputs.get("holdout")):
        variant.graph.notices.append(
            "warning: keep: the kept model may have been trained on chats whose prompts are held out now, so its "
            "scores may be too good. Remove `keep` to train without them."
        )
    return [job]


def _answer_format(settings: ChatsSettings, selection: "Selection", tokenizer: "Tokenizer") -> AnswerFormat:
    from pipeline.data.answers.detection import describe, find_format
    from pipeline.data.cleaning.verdicts import Verdict

    answers = AnswerFormat()
    if tokenizer.has_plain_ids or settings.answers.declared_kind:
        documents = (document for _, document in selection.documents(Verdict.TRAIN))
        answers = find_format(documents, settings.answers, include_reasoning=settings.data.include_reasoning)
    if answers.is_structured:
        from pipeline.tokenization.grammars import grammar_for

        grammar_for(tokenizer, answers)  # A schema that cannot be followed is refused before training.
    log.info(describe(answers))
    return replace(answers, columns=settings.columns)


def run(task: Task[ChatsSettings]) -> dict[str, Any]:
    from pipeline.data.answers.spelling import spelled_chat
    from pipeline.data.chats.jobs import HELD_OUT, TRAINING, read_selection, row_limits, write_chats
    from pipeline.data.chats.lengths import choose_lengths
    from pipeline.data.chats.tokenizing import spool_chats, spool_tokens
    from pipeline.data.chats.writing import truncation_counts, warn_about_long_chats, write_training, write_validation
    from pipeline.data.cleaning.verdicts import Verdict
    from pipeline.tokenization.base import load_tokenizer

    settings = task.settings
    data = settings.data
    tokenizer = load_tokenizer(task.input("tokenizer"))
    if task.files:
        train, held_out, cleaned = spool_tokens(task.files["train.pt"], task.files["val.pt"], tokenizer, task.work)
        (task.out / HELD_OUT).touch()
        answers = AnswerFormat()
    else:
        selection = read_selection(task, data)
        answers = _answer_format(settings, selection, tokenizer)
        train, held_out, cleaned = spool_chats(
            selection, tokenizer, task.work, answers, include_reasoning=data.include_reasoning
        )
        write_chats(task.out / HELD_OUT, selection.chats(Verdict.VALIDATION))
        if answers.is_structured:
            spelled = (spelled_chat(chat, answers) for chat in selection.chats(Verdict.TRAIN))
            write_chats(task.out / TRAINING, spelled)
    limits = row_limits(task)
    context = limits.max_seq_len
    lengths = choose_lengths(train, settings.sft.seq_len, context, is_structured=answers.is_structured)
    # `data.chat_validation` is scored whole, even if `sft.seq_len` limits the training rows.
    held_lengths = replace(lengths, limit=context) if task.inputs("validation") else lengths
    warn_about_long_chats(train, lengths.limit, context, "chat")
    warn_about_long_chats(held_out, held_lengths.limit, context, "held-out chat")
    packed = write_validation(held_out, held_lengths, task.out, seed=data.seed, pack=limits.can_pack)
    packed |= write_training(train, settings.weights or [1.0], lengths, task.out, seed=data.seed, pack=limits.can_pack)
    write_json(task.out / "style.json", {"include_reasoning": data.include_reasoning})
    max_tokens = max(LEAST_PREDICTION_TOKENS, 2 * int(train.fit(None).targets.max(initial=0)))
    write_json(task.out / ANSWERS_FILE, asdict(replace(answers, max_tokens=max_tokens)))
    by_source = [
        add_counts(
            [
                own,
                truncation_counts(train, lengths.limit, source),
                truncation_counts(held_out, held_lengths.limit, source),
            ]
        )
        for source, own in enumerate(cleaned)
    ]
    counts = add_counts([*by_source, packed])
    rows = f"{counts['rows'] - counts['long_rows']:,} sequences of {lengths.default} tokens"
    if counts["long_rows"]:
        rows += f" and {counts['long_rows']:,} longer"
    truncated = f", {counts['cut']:,} truncated" if counts["cut"] else ""
    log.info(
        f"{counts['train_chats']:,} chats in {rows}, "
        f"{counts['validation_chats']:,} held out{truncated}{describe_dropped(counts['dropped'])}"
    )
    return {"counts": counts} if task.files else {"counts": counts, "source_counts": by_source}


STAGE = Stage(
    name="chats",
    title="Packing chats",
    settings=ChatsSettings,
    plan=plan,
    run=run,
    reads=(*SOURCE_STAGES, *TOKENIZER_STAGES, "adopt", "holdout"),
    side_edges=HOLDOUT_EDGES,
    publishes=Result(
        "chats",
        ("val.jsonl", "style.json"),
        further_files=r"(train|val)(-long\d+)?(-\d+)?\.safetensors|train\.jsonl|answers\.json",
        needs="needs data.chats in the config",
        parts=partial(role_parts, CHATS),
    ),
    estimate=estimates.indexing,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
