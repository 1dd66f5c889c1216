"""The paths that users ask for, which are the declared outputs of the publish rules."""

from pathlib import PurePosixPath
from typing import Any

from pipeline.config.training import STAGES
from pipeline.planning.plan import Plan
from pipeline.store.jobs import STORE

FILES = dict.fromkeys(STAGES, ("metrics.jsonl",)) | {
    "eval": ("metrics.json",),
    "report": ("report.html", "tables/runs.csv"),
}
EXPORTS = {"gguf": "model.gguf", "packed": "packed"}
CAPTIONS = {
    "report.html": ("Report", "report"),
    "runs.csv": ("Report", "runs"),
    "metrics.json": ("Scores", "scores"),
    "metrics.jsonl": ("Training", "metrics"),
}


def _own(plan: Plan, name: str) -> tuple[str, dict[str, Any]]:
    """The kind of a result, and the settings of its last job."""
    return name.rpartition("/")[2], plan.graph.jobs[plan.publications[name].parts[-1].key].settings


def folders(plan: Plan, name: str) -> list[str]:
    kind, settings = _own(plan, name)
    names = ["model"] if kind in (*STAGES, "start") else []
    names += ["adapter"] if kind in STAGES and settings[kind]["lora"] else []
    names += [EXPORTS["packed"]] if settings.get("format") == "packed" else []
    return [str(STORE.parent / plan.publications[name].folder / target) for target in names]


def files(plan: Plan, name: str) -> list[str]:
    (kind, settings), publication = _own(plan, name), plan.publications[name]
    names = [*FILES.get(kind, ()), *([EXPORTS["gguf"]] if settings.get("format") == "gguf" else [])]
    return [str(STORE.parent / publication.folder / target) for target in (*names, publication.manifest)]


def caption(name: str, file: str) -> dict[str, Any]:
    """The options of Snakemake's `report()` for a file, if it belongs there."""
    if (base := PurePosixPath(file).name) not in CAPTIONS:
        return {}
    (category, text), (run, _, result) = CAPTIONS[base], name.rpartition("/")
    labels = {"run": run.rpartition("/")[2] or "base", "result": result, "file": base}
    return {"caption": f"captions/{text}.rst", "category": category, "labels": labels}


def refusals(plan: Plan) -> dict[str, str]:
    """The usual targets that this config doesn't have, and why."""
    model, reasons = plan.main.model, dict[str, str]()
    needs = {
        "pretrain": "data.text, and no later init,",
        "sft": "data.chats, and no dpo.init,",
        "dpo": "data.preferences",
    }
    for stage in STAGES:
        if stage not in plan.main.models:
            reasons[f"{stage}/model"] = f"needs {needs[stage]} in the config"
    if "sft" not in plan.main.models or not plan.main.config.sft.lora:
        reasons["sft/adapter"] = "needs sft.lora in the config"
    if "gguf" not in model.exports:
        reasons["export/model.gguf"] = f"needs a qwen3 or llama model: llama.cpp cannot run {model.arch} models"
    if "packed" not in model.exports:
        reasons["export/packed"] = f"needs ternary weights, and {model.arch} models have none"
    return {str(STORE.parent / path): reason for path, reason in reasons.items()}
