"""Writes the last trained model for use elsewhere: as GGUF, with packed weights, or in its source project's layout."""

import importlib
import logging
import sys
from typing import Any

from pipeline.config.base import Settings
from pipeline.config.foreign import layouts
from pipeline.config.outputs import ExportSettings
from pipeline.config.setup import Setup
from pipeline.config.training_stages import STAGES
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Result, Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning import estimates
from pipeline.stages.planning.models import loading_modules, model_folder, model_parts, models_before, with_model_input
from pipeline.store.atomic import files_under
from pipeline.store.jobs import Job

log = logging.getLogger("pipeline.stages")

GGUF = "model.gguf"
MODELFILE = "Modelfile"


class ExportJobSettings(Settings):
    format: str
    export: ExportSettings = ExportSettings()


def _lacks(setup: Setup) -> dict[str, str]:
    """The files that this model cannot be exported as, each with the reason."""
    arch = setup.model.arch
    lacks = {name: obstacle for name, layout in layouts().items() if (obstacle := layout.obstacle(setup.model))}
    if "gguf" not in setup.model.exports:
        lacks[GGUF] = f"needs a qwen3, llama, lfm2 or Hub model: llama.cpp cannot run {arch} models"
    elif not setup.start and not setup.config.tokenizer.suits_gguf:
        lacks[GGUF] = "needs another tokenizer, such as the default: llama.cpp would split text differently"
    if GGUF in lacks:
        lacks[MODELFILE] = lacks[GGUF]
    if "packed" not in setup.model.exports:
        lacks["packed"] = f"needs ternary weights, and {arch} models have none"
    return lacks


def _formats(setup: Setup) -> dict[str, list[str]]:
    """The formats that this model can be exported in, each with its files."""
    formats = {"gguf": [GGUF, MODELFILE], "packed": model_folder(setup, "packed")}
    for name, layout in layouts().items():
        formats[name] = [f"{name}/", *(f"{name}/{file}" for file in layout.files)]
    lacks = _lacks(setup)
    return {name: files for name, files in formats.items() if files[0].rstrip("/") not in lacks}


def plan(variant: Variant) -> list[Job]:
    _, last = models_before(variant).popitem()
    jobs = []
    for kind in _formats(variant.setup):
        settings = ExportJobSettings(format=kind, export=variant.config.export if kind == "gguf" else ExportSettings())
        modules = loading_modules(variant.setup) + [one.module for name, one in layouts().items() if name == kind]
        jobs.append(variant.add("export", settings, modules=modules, **with_model_input(variant, "model", last, {})))
    return jobs


def run(task: Task[ExportJobSettings]) -> dict[str, Any]:
    from pipeline.export.packed import write_packed
    from pipeline.export.serving import write_served

    kind = task.settings.format
    if kind == "gguf":
        seq_len = task.manifest("model").get("resolved", {}).get("seq_len", 0) if "model" in task.job.inputs else 0
        files = task.out / GGUF, task.out / MODELFILE
        write_served(task.model("model"), *files, task.settings.export.type, task.threads, seq_len)
    elif kind == "packed":
        write_packed(task.model("model"), task.out / kind)
    else:
        importlib.import_module(layouts()[kind].module).export(task.model("model"), task.out / kind)
    log.info(f"{sum(path.stat().st_size for path in files_under(task.out).values()) / 1e6:,.1f} MB")
    return {}


STAGE = Stage(
    name="export",
    title="Export",
    settings=ExportJobSettings,
    plan=plan,
    run=run,
    reads=STAGES,
    publishes=Result(
        "export",
        lambda setup: [file for files in _formats(setup).values() for file in files],
        lacks=_lacks,
        needs="needs a family that has an export",
        parts=lambda variant: model_parts(variant, "export"),
        on_request=True,
    ),
    programs=lambda job: ExportJobSettings.model_validate(job.settings).export.programs,
    estimate=estimates.scoring,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
