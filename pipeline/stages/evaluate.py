"""Scores and samples each model, in float32 on every device."""

import logging
import sys
from typing import Any

from pipeline.config.outputs import EvalSettings
from pipeline.evaluation.suite import HeldOut, evaluate
from pipeline.models.folders import load_model
from pipeline.runtime import Runtime
from pipeline.store.atomic import read_json, write_json
from pipeline.store.runner import Task, main

log = logging.getLogger("pipeline.stages")

HEADLINES = ("bits_per_byte", "chat_loss", "exact_match", "token_f1", "preference_accuracy")


def run(task: Task) -> dict[str, Any]:
    job = task.job
    runtime = Runtime.start(job.options["device"], "fp32", task.threads)
    folders = {"start": task.model("start")} if job.paths else {}
    folders |= {name.removeprefix("model/"): task.model(name) for name in job.inputs if name.startswith("model/")}
    files = {"documents": "val.parquet", "tokens": "tokens.bin", "chats": "", "pairs": "", "reference": ""}
    held_out = HeldOut(
        **{name: task.input(name) / file if name in job.inputs else None for name, file in files.items()}
    )
    scores, samples = {}, {}
    for name, folder in folders.items():
        saved = load_model(folder)
        saved.model.to(runtime.device)
        scores[name], samples[name] = evaluate(
            saved, held_out, EvalSettings(**job.settings["eval"]), job.settings["seed"]
        )
        if f"tasks/{name}" in job.inputs:
            scores[name]["tasks"] = read_json(task.input(f"tasks/{name}") / "scores.json")
        log.info(
            "%s: %s", name, ", ".join(f"{key} {scores[name][key]:.3f}" for key in HEADLINES if key in scores[name])
        )
    write_json(task.out / "metrics.json", scores)
    write_json(task.out / "samples.json", samples)
    return {"device": str(runtime.device)}


if __name__ == "__main__":
    sys.exit(main(run))
