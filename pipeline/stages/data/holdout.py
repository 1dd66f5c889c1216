"""The one stage that sees every data role, and decides which records each may train on.

It splits validation records off the chats, pairs and problems. Then it drops each training record that asks a
validation or test prompt of any role, or that repeats the validation text. It also lists all held-out examples, for
which `scan` searches the pretraining text.
"""

import json
import sys
from pathlib import Path
from typing import Any

from pipeline.config.base import Settings
from pipeline.config.data import ChatSettings, OverlapSettings
from pipeline.config.data_roles import DATA_ROLES, TRAINED_CHAT_ROLES, Schema, Use
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.errors import UserError
from pipeline.stages.planning import estimates
from pipeline.stages.planning.roles import EXAMPLES_FILE, role_sources
from pipeline.stages.planning.sources import (
    SOURCE_STAGES,
    overlap_rules,
    ranked_on,
    source_inputs,
    validation_sources,
)
from pipeline.store.jobs import Job, Ref


class HoldoutSettings(Settings):
    data: ChatSettings
    roles: tuple[str, ...]
    """The roles that it splits. Each has the inputs `train/ROLE` and `validation/ROLE`."""
    tests: dict[str, Schema]
    """The roles that are only scored, with their schemas. Each has the inputs `test/ROLE`."""
    overlap: OverlapSettings
    """When a record counts as repeating the validation text."""


def _validation_text(variant: Variant) -> dict[str, Ref]:
    """The text that the run is validated and ranked on. An experiment's own split includes that of its base."""
    split = variant.job("split")
    if documents := split.ref("val.") if split else ranked_on(variant):
        return {"split text/0": documents}
    return source_inputs("named text", validation_sources(variant.base or variant) or validation_sources(variant))


def plan(variant: Variant) -> list[Job]:
    config = variant.config
    trained = [role for role in TRAINED_CHAT_ROLES if role.sources(config)]
    if not (trained or config.data.text):
        return []
    tests = [role for role in DATA_ROLES.values() if role.use is Use.TEST and role_sources(variant, role)]
    if not (trained or tests):
        return []
    inputs = _validation_text(variant) if trained else {}
    for role in trained:
        inputs |= source_inputs(f"train/{role.name}", role_sources(variant, role))
        inputs |= source_inputs(f"validation/{role.name}", role_sources(variant, role.validation))
    for role in tests:
        inputs |= source_inputs(f"test/{role.name}", role_sources(variant, role))
    settings = HoldoutSettings(
        data=config.data.narrowed(ChatSettings),
        roles=tuple(role.name for role in trained),
        tests={role.name: role.schema for role in tests},
        overlap=overlap_rules(variant) if config.data.text else OverlapSettings(),
    )
    return [variant.add("holdout", settings, inputs=inputs)]


def run(task: Task[HoldoutSettings]) -> dict[str, Any]:
    from pipeline.data.chats.selection import Selection
    from pipeline.data.cleaning.prompts import HeldOutPrompts
    from pipeline.data.cleaning.verdicts import Verdict
    from pipeline.data.documents import read_documents

    def files(edge: str) -> list[Path]:
        return task.input_files(edge, "documents.parquet")

    settings = task.settings
    tests = HeldOutPrompts()
    for role, schema in settings.tests.items():
        tests.add_files(files(f"test/{role}"), schema)

    selections = {}
    validation = HeldOutPrompts()
    for role in settings.roles:
        named = files(f"validation/{role}")
        selection = Selection.deduplicated(files(f"train/{role}"), named, settings.data.chat_clean, task.work / role)
        # Test prompts go before the split, since the validation records choose the weights.
        selection.drop_prompts(tests, Verdict.BENCHMARK_PROMPT)
        if not named:
            selection.split_off_validation(settings.data)
        validation.add_chats(selection.chats(Verdict.VALIDATION))
        selections[role] = selection

    text_files = task.input_files("split text", "val.parquet") + files("named text")
    validation_text = [document.text for path in text_files for document in read_documents(path)]
    for role, selection in selections.items():
        selection.drop_prompts(validation, Verdict.PROMPT_HELD_OUT)
        selection.drop_validation_text(validation_text, settings.overlap)
        reasons = (Verdict.BENCHMARK_PROMPT, Verdict.PROMPT_HELD_OUT, Verdict.IN_VALIDATION_TEXT)
        if (count := sum(map(selection.count, reasons))) and not selection.count(Verdict.TRAIN):
            raise UserError(
                f"data.{role}: nothing is left to train on, since {count:,} records also occur in the validation or "
                "benchmark data. Train on other prompts than those that are scored."
            )
        selection.save(task.out / role)

    stock_openings = {opening for selection in selections.values() for opening in selection.stock_openings()}
    with (task.out / EXAMPLES_FILE).open("w", encoding="utf-8") as file:
        for held_out in (tests, validation):
            file.writelines(json.dumps(example) + "\n" for example in held_out.examples(stock_openings))
    return {}


STAGE = Stage(
    name="holdout",
    title="Holding out prompts",
    settings=HoldoutSettings,
    plan=plan,
    run=run,
    reads=(*SOURCE_STAGES, "split"),
    estimate=estimates.indexing,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
