"""Writes the last trained model for use elsewhere: as GGUF, or with its ternary weights packed."""

import logging
import sys
from typing import Any

from pipeline.config.base import Settings
from pipeline.config.outputs import ExportSettings
from pipeline.config.setup import Setup
from pipeline.stages.planning import estimates
from pipeline.stages.planning.models import generation_keys, loading_modules, model_folder, models_before, reading
from pipeline.store.atomic import files_under
from pipeline.store.jobs import Job
from pipeline.store.publishing import Part
from pipeline.workflow.declarations import Result, Stage, Task
from pipeline.workflow.runner import main
from pipeline.workflow.variant import Variant

log = logging.getLogger("pipeline.stages")


class ExportJobSettings(Settings):
    format: str
    export: ExportSettings = ExportSettings()


def plan(variant: Variant) -> list[Job]:
    _, last = models_before(variant).popitem()
    jobs = []
    for kind in variant.setup.model.exports:
        settings = ExportJobSettings(format=kind, export=variant.config.export if kind == "gguf" else ExportSettings())
        sources = reading(variant, "model", last, {})
        jobs.append(variant.add("export", settings, modules=loading_modules(variant.setup), **sources))
    return jobs


def run(task: Task[ExportJobSettings]) -> dict[str, Any]:
    from pipeline.export.gguf_file import write_gguf
    from pipeline.export.packed import write_packed

    if task.settings.format == "gguf":
        write_gguf(task.model("model"), task.out / "model.gguf", task.settings.export.type)
    else:
        write_packed(task.model("model"), task.out / "packed")
    log.info(f"{sum(path.stat().st_size for path in files_under(task.out).values()) / 1e6:,.1f} MB")
    return {}


def _files(setup: Setup) -> list[str]:
    files = {"gguf": ["model.gguf"], "packed": model_folder(setup, "packed")}
    return [name for kind in setup.model.exports for name in files[kind]]


def _lacks(setup: Setup) -> dict[str, str]:
    arch = setup.model.arch
    lacks = {}
    if "gguf" not in setup.model.exports:
        lacks["model.gguf"] = f"needs a qwen3 or llama model: llama.cpp cannot run {arch} models"
    if "packed" not in setup.model.exports:
        lacks["packed"] = f"needs ternary weights, and {arch} models have none"
    return lacks


def _parts(variant: Variant) -> list[Part]:
    return [Part(job.entry_name, model_keys=generation_keys(variant.setup.model)) for job in variant.jobs("export")]


STAGE = Stage(
    name="export",
    title="Export",
    settings=ExportJobSettings,
    plan=plan,
    run=run,
    reads=("pretrain", "sft", "dpo"),
    publishes=Result(
        "export", _files, lacks=_lacks, needs="needs a family that has an export", parts=_parts, on_request=True
    ),
    estimate=estimates.scoring,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
