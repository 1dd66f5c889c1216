"""Converts a Hub model, an adapter or another tool's folder to a snakelm model folder, for use without a network."""

import importlib
import logging
import sys
from pathlib import Path
from typing import Any

from pipeline.config.base import Settings
from pipeline.config.families import LORA_MODULE
from pipeline.config.foreign import ADAPTER_CONFIG, STOCK_IMPORTER
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Result, Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning.models import START, loading_modules, model_folder, model_parts, start_files
from pipeline.store.jobs import Job

log = logging.getLogger("pipeline.stages")


class AdoptSettings(Settings):
    hub: str | None
    """None for a local folder."""
    chats: bool
    importer: str = STOCK_IMPORTER


def plan(variant: Variant) -> list[Job]:
    start = variant.setup.start
    if start is None or start.importer is None:
        return []
    chats = variant.config.data.teaches_answers
    settings = AdoptSettings(hub=None if start.folder else start.name, chats=chats, importer=start.importer)
    modules = [*variant.setup.model.modules(), *loading_modules(variant.setup), start.importer]
    if ADAPTER_CONFIG in start_files(variant):
        modules.append(LORA_MODULE)
    return [variant.add("adopt", settings, files=start_files(variant), modules=modules)]


def _folder(task: Task[AdoptSettings]) -> Path:
    return task.files[ADAPTER_CONFIG].parent if ADAPTER_CONFIG in task.files else task.model("init")


def run(task: Task[AdoptSettings]) -> dict[str, Any]:
    from pipeline.devices.allocator import return_freed_memory
    from pipeline.devices.runtime import Runtime
    from pipeline.models.folders import save_model

    Runtime.start("cpu", "fp32", task.threads)
    return_freed_memory()
    adopt = importlib.import_module(task.settings.importer).adopt
    saved, commit = adopt(task.settings.hub or str(_folder(task)), chats=task.settings.chats)
    model = saved.model
    save_model(task.out / "model", model, model.trained_state(), saved.tokenizer, saved.training)
    log.info(f"{model.parameter_counts()['parameters']:,} parameters" + (f", at commit {commit}" if commit else ""))
    if task.settings.chats:
        log.info(
            "the model has %s%s",
            "a chat template" if saved.tokenizer.template else "no chat template, so it gets ChatML",
            "" if model.settings.packs else ". It cannot mask attention between packed chats, so each gets its own row",
        )
    return {"remote": {"commit": commit}} if commit else {}


STAGE = Stage(
    name="adopt",
    title="Starting model",
    settings=AdoptSettings,
    plan=plan,
    run=run,
    publishes=Result(
        START,
        lambda setup: model_folder(setup, "model"),
        needs="needs a Hub model or another tool's folder as an init in the config",
        parts=lambda variant: model_parts(variant, "adopt"),
    ),
    local=True,
    threads=2,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
