"""Turns a Hub model or a `transformers` folder into a model folder of ours, which needs no network."""

import logging
import sys
from typing import Any

from pipeline.models.adopting import adopt
from pipeline.models.folders import save_model
from pipeline.runtime import Runtime
from pipeline.store.runner import Task, main

log = logging.getLogger("pipeline.stages")


def run(task: Task) -> dict[str, Any]:
    Runtime.start("cpu", "fp32", task.threads)
    settings = task.job.settings
    saved, commit = adopt(settings["hub"] or str(task.model("init")), chats=settings["chats"])
    model = saved.model
    save_model(task.out / "model", model, model.trained_state(), saved.tokenizer, saved.training)
    log.info(f"{model.parameter_counts()['parameters']:,} parameters" + (f", at commit {commit}" if commit else ""))
    if settings["chats"]:
        template = "its own chat template" if saved.tokenizer.template else "no chat template, so it gets ours"
        packing = "" if model.settings.packs else ". It cannot keep packed chats apart, so each gets its own row"
        log.info("it has %s%s", template, packing)
    return {"remote": {"commit": commit}} if commit else {}


if __name__ == "__main__":
    sys.exit(main(run))
