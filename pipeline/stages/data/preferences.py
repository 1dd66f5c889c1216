"""Applies the chat template to the preference pairs, and tokenises them."""

import logging
import sys
from functools import partial
from typing import Any

from pipeline.config.data import ChatSettings
from pipeline.config.data_roles import PREFERENCES
from pipeline.config.jobs import ChatJobSettings, RowLengthSettings
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Result, Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning import estimates
from pipeline.stages.planning.models import TOKENIZER_STAGES, rendering
from pipeline.stages.planning.roles import HOLDOUT_EDGES, role_inputs, role_parts
from pipeline.stages.planning.sources import SOURCE_STAGES
from pipeline.store.atomic import write_json
from pipeline.store.jobs import Job
from pipeline.store.manifests import add_counts, describe_dropped

log = logging.getLogger("pipeline.stages")


class PreferencesSettings(ChatJobSettings):
    dpo: RowLengthSettings


def plan(variant: Variant) -> list[Job]:
    config = variant.config
    if not config.data.preferences:
        return []
    limits, inputs = rendering(variant)
    inputs |= role_inputs(variant, PREFERENCES)
    length = RowLengthSettings(seq_len=config.dpo.seq_len)
    settings = PreferencesSettings(data=config.data.narrowed(ChatSettings), model=limits, dpo=length)
    return [variant.add("preferences", settings, inputs=inputs, modules=[variant.setup.tokenizer.module])]


def run(task: Task[PreferencesSettings]) -> dict[str, Any]:
    from pipeline.data.chats.jobs import read_selection, row_limits
    from pipeline.data.chats.lengths import choose_lengths
    from pipeline.data.chats.pairs import spool_pairs, write_pairs
    from pipeline.data.chats.rendering import Renderer
    from pipeline.data.cleaning.verdicts import Verdict, dropped
    from pipeline.tokenization.base import load_tokenizer

    include_reasoning = task.settings.data.include_reasoning
    tokenizer = load_tokenizer(task.input("tokenizer"))
    selection = read_selection(task, task.settings.data)
    by_source = [{"dropped": dropped(own)} for own in selection.verdicts]
    renderer = Renderer(tokenizer, by_source, include_reasoning=include_reasoning)
    train, held_out = (
        spool_pairs(task.work / verdict.name, selection.documents(verdict), renderer, by_source)
        for verdict in (Verdict.TRAIN, Verdict.VALIDATION)
    )
    renderer.report()
    context = row_limits(task).max_seq_len
    lengths = choose_lengths(train, task.settings.dpo.seq_len, context, "dpo")
    sizes = {
        "train_pairs": write_pairs(train, lengths, context, task.out / "train", by_source),
        "validation_pairs": write_pairs(held_out, lengths, context, task.out / "val", by_source),
        "seq_len": lengths.default,
    }
    write_json(task.out / "style.json", {"include_reasoning": include_reasoning})
    counts = add_counts([*by_source, sizes])
    log.info(
        f"{counts['train_pairs']:,} pairs in sequences of {lengths.default} tokens, "
        f"{counts['validation_pairs']:,} held out{describe_dropped(counts['dropped'])}"
    )
    return {"counts": counts, "source_counts": by_source}


STAGE = Stage(
    name="preferences",
    title="Rendering pairs",
    settings=PreferencesSettings,
    plan=plan,
    run=run,
    reads=(*SOURCE_STAGES, *TOKENIZER_STAGES, "adopt", "holdout"),
    side_edges=HOLDOUT_EDGES,
    publishes=Result(
        "preferences",
        ("style.json",),
        further_files=r"(train|val)(-long\d+)?(-\d+)?\.safetensors",
        needs="needs data.preferences in the config",
        parts=partial(role_parts, PREFERENCES),
    ),
    estimate=estimates.indexing,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
