"""Scores every answer of the preference pairs once, so that DPO needs no second model in memory."""

import sys
from typing import Any, Literal

from pipeline.config.jobs import OnDeviceSettings
from pipeline.config.training import DpoSettings
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning import estimates
from pipeline.stages.planning.models import models_before, parent_stages, with_model_input
from pipeline.stages.planning.training import backend_requirements, changes_to_parent
from pipeline.store.jobs import Job

COMPUTING_KEYS = ("precision", "lora", "batch_size", "kernels", "matmul", "compile")


class ReferenceSettings(OnDeviceSettings):
    backend: str
    dpo: DpoSettings
    """Only what decides how the policy is computed, so that runs with other learning rates share a reference."""
    model_changes: dict[str, Any] = {}


def plan(variant: Variant) -> list[Job]:
    config = variant.config
    if "dpo" not in config.stages:
        return []
    dpo = config.dpo
    optimizer: Literal["mezo", "sgd"] = "mezo" if dpo.optimizer == "mezo" else "sgd"
    settings = ReferenceSettings(
        device=config.device,
        backend=dpo.backend(config.device),
        dpo=DpoSettings(optimizer=optimizer, **{key: getattr(dpo, key) for key in COMPUTING_KEYS}),
        model_changes=changes_to_parent(variant, "dpo"),
    )
    _, parent = models_before(variant, "dpo").popitem()
    sources = with_model_input(variant, "model", parent, {"pairs": variant.jobs("preferences")[0].ref()})
    modules, extras = backend_requirements(variant, dpo)
    return [variant.add("reference", settings, modules=modules, extras=extras, **sources)]


def run(task: Task[ReferenceSettings]) -> dict[str, Any]:
    """Stores each answer's log-probability: `train` and `policy_val` as DPO computes them, `val` as evaluation does."""
    from safetensors.numpy import save_file

    from pipeline.data.batches import PackedChats
    from pipeline.devices.runtime import Runtime
    from pipeline.evaluation.likelihood import log_probabilities
    from pipeline.models.folders import load_model
    from pipeline.training.reference import ReferenceScorer
    from pipeline.training.start_model import load_start

    settings = task.settings
    folder = task.model("model")
    train = PackedChats.of(task.input("pairs"), "train")
    held_out = PackedChats.of(task.input("pairs"), "val")
    device = Runtime.start(settings.device, "fp32", task.threads).device
    scores = {"val": log_probabilities(load_model(folder).model.to(device), held_out)}
    start = load_start(folder, settings.model_changes, settings.dpo)
    scorer = ReferenceScorer(start.model, settings.dpo, settings.device, task.threads, train)
    scores["train"] = scorer.log_probabilities(train)
    scores["policy_val"] = scorer.log_probabilities(held_out)
    save_file(scores, task.out / "reference.safetensors")
    return {"device": scorer.runtime.name, "precision": scorer.runtime.precision}


STAGE = Stage(
    name="reference",
    title="Scoring the reference",
    settings=ReferenceSettings,
    plan=plan,
    run=run,
    reads=(*parent_stages("dpo"), "preferences"),
    gpu=True,
    threads=None,
    estimate=estimates.scoring,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
