"""The preflight check of a GGUF export: it fails before training if llama.cpp cannot run the model or its tokenizer."""

import sys
from typing import Any

from pipeline.config.base import Settings
from pipeline.config.training import LoraSettings
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.errors import UserError
from pipeline.stages.planning.models import START, loading_modules, models_before, tokenizer_job, with_model_input
from pipeline.store.jobs import Job


class ExportableSettings(Settings):
    arch: str | None
    """The architecture of a new model. None if training starts from a folder, whose config is checked instead."""
    chat: bool
    suits: bool
    """False if the config alone shows that llama.cpp cannot run the tokenizer."""
    lora_targets: tuple[str, ...] = ()


def plan(variant: Variant) -> list[Job]:
    setup = variant.setup
    if "gguf" not in setup.model.exports:
        return []
    inputs = {"tokenizer": tokenizer_job(variant).ref()}
    edges: dict[str, Any] = {"inputs": inputs}
    if setup.start:
        edges = with_model_input(variant, "model", models_before(variant)[START], inputs)
    chat = variant.config.data.teaches_answers
    suits = bool(setup.start) or variant.config.tokenizer.suits_gguf
    loras = (stage.lora for stage in variant.config.stages.values() if isinstance(stage.lora, LoraSettings))
    targets = tuple(target for lora in loras for target in lora.targets)
    settings = ExportableSettings(
        arch=None if setup.start else setup.model.arch, chat=chat, suits=suits, lora_targets=targets
    )
    return [variant.add("exportable", settings, modules=loading_modules(setup), **edges)]


def run(task: Task[ExportableSettings]) -> dict[str, Any]:
    from pipeline.export.serving import check
    from pipeline.tokenization.base import ChatStyle, load_tokenizer

    if not task.settings.suits:
        raise UserError("export: llama.cpp would split text differently. Take another tokenizer, such as the default.")
    tokenizer = load_tokenizer(task.input("tokenizer"))
    chat = ChatStyle() if task.settings.chat or tokenizer.template else None
    tokenizer.save(task.work / "tokenizer", chat)
    check(task.settings.arch or task.model("model"), task.work / "tokenizer", chat, task.settings.lora_targets)
    return {}


STAGE = Stage(
    name="exportable",
    title="Check of the export",
    settings=ExportableSettings,
    plan=plan,
    run=run,
    reads=("adopt", "tokenizer", "fetch_tokenizer"),
    preflight_for="export",
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
